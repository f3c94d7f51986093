"""Every file that a user can supply or edit is refused at a stated limit, and not read whole."""

import gzip
import json
import os
import subprocess
import sys

import pytest

from gpuhooks.records import rows
from support.synthetic import write_node

MIB = 2**20
HEADER = b"time,elapsed_s,gpu,power_w\n"
TABLE = "clock_mhz,time_s,energy_j\n"


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_node(spool := tmp_path / "root/var/spool/gpuhooks", 7, "n1")
    (folder,) = spool.glob("*/7/*")
    for path in folder.glob("*.csv*"):
        path.unlink()
    return folder


def packed(piece, mib):
    return gzip.compress(HEADER) + gzip.compress(piece * (MIB // len(piece))) * mib


@pytest.mark.parametrize(
    ("piece", "mib", "said"),
    [
        (b"a", 700, "unpacks to more than its limit of 128 MiB"),
        (b"a", 1, "longer than the limit of 64 KiB"),
        (b"\n", 5, "limit of 4,194,304 lines"),
        (b"1," * 300 + b"\n", 1, "limit of 256 columns"),
        (b'"\n",', 1, "damaged in row 1"),
    ],
    ids=["bomb", "line", "lines", "columns", "open quotes"],
)
def test_edited_rows_stop_an_export_and_cost_a_report_only_its_detail(
    record, cli, piece, mib, said
):
    for name in rows.COLUMNS:
        (record / f"{name}.gz").write_bytes(packed(piece, mib))
    assert said in cli("export", 7, status=1).err
    assert said in cli("export", 7, "--processes", status=1).err
    assert "<svg" in cli("report", 7, "--html", "-").out


def test_the_first_lines_are_read_without_unpacking_the_rest(record):
    """A wide job's report wants them from every node."""
    (record / "samples.csv.gz").write_bytes(packed(b"1,2\n", 700))
    assert len(list(rows.read(record, rows.SAMPLES, first_lines=10))) == 10 - HEADER.count(b"\n")


def test_rows_that_are_no_plain_file_or_have_a_huge_hole(record, cli):
    os.mkfifo(path := record / "samples.csv")
    assert "not a plain file" in cli("export", 7, status=1).err
    path.unlink()
    path.write_bytes(HEADER)
    os.truncate(path, 2**31)
    assert "limit of 64 KiB" in cli("export", 7, status=1).err
    os.truncate(path, 2**33)
    assert "limit of 4,096 MiB" in cli("export", 7, status=1).err


def test_real_rows_are_read_beyond_the_default_size_limit(record):
    piece = b"".join(b"%d,1,%s,1\n" % (n, os.urandom(30).hex().encode()) for n in range(2**14))
    member = gzip.compress(piece, 0)
    (record / "samples.csv.gz").write_bytes(gzip.compress(HEADER) + member * 130)
    assert next(rows.read(str(record), "samples.csv"))["time"] == "0"


def test_an_edited_summary_or_marks(record, cli):
    summary = json.loads((path := record / "summary.json").read_text())
    for change, said in (
        ({"more": [[]] * 600_000}, "limit of 1,000,000 values"),
        ({"gpus": summary["gpus"] * 200}, "limit of 256 GPUs"),
    ):
        path.write_text(json.dumps(summary | change))
        assert said in cli("report", 7, status=1).err
    path.write_text(json.dumps(summary | {"more": '\\",[{' * 400_000}))
    (record / "marks.jsonl").touch()
    os.truncate(record / "marks.jsonl", 2**33)
    assert "too many marks" in cli("report", 7).out


@pytest.mark.parametrize(
    ("command", "text", "said"),
    [
        ("import", lambda: "# gpu pwr\n" + "".join(f"{n} 9\n" for n in range(300_000)), "10,000 G"),
        ("import", lambda: "# gpu pwr" + " c" * 300_000 + "\n", "limit of 64 KiB"),
        ("import", lambda: "# gpu pwr" + "".join(f" c{n}" for n in range(300)), "256 columns"),
        ("import", lambda: "".join(f"# gpu pwr c{n}\n0 1 2\n" for n in range(300)), "256 columns"),
        ("import", lambda: "\n" * 100_001, "100,000 lines"),
        ("sweep report", lambda: TABLE + "1,1,1\n" * 50_001, "50,000 rows"),
        ("sweep report", lambda: TABLE + "1," * 300_000, "1,000 columns"),
        ("sweep report", lambda: TABLE[:-1] + "," * 900 + "\n1" * 3000, "2,000,000 cells"),
        ("sweep report", lambda: TABLE + "".join(f"{n},1,1\n" for n in range(1, 5002)), "5,000 s"),
    ],
)  # fmt: skip
def test_too_much_of_one_thing(tmp_path, cli, command, text, said):
    (path := tmp_path / "input").write_text(text())
    output = ["-o", tmp_path / "rows.csv"] if command == "import" else []
    assert said in cli(*command.split(), path, *output, status=2).err


def test_the_hole_that_logrotate_leaves_is_no_long_line(tmp_path, cli):
    (path := tmp_path / "dmon.log").write_bytes(bytes(3 * MIB - 5) + b"# gpu pwr\n0 250\n")
    assert json.loads(cli("import", path, "--json").out)["gpus"][0]["power_mean_w"] == 250


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("import /dev/zero", "limit of 1 GiB of NUL bytes"),
        ("import -", "limit of 64 KiB"),
        ("sweep report /dev/zero", "limit of 16 MiB"),
        ("sweep report -", "limit of 16 MiB"),
        ("explain --config /dev/zero", "limit of 1 MiB"),
        ("explain --devices -", "limit of 1 MiB"),
    ],
)
def test_input_without_an_end(command, said):
    script = f"ulimit -v 1000000; tr '\\0' a </dev/zero | \"$0\" -m gpuhooks {command}"
    done = subprocess.run(["sh", "-c", script, sys.executable], capture_output=True, text=True)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr


def test_a_sweeps_file_and_script_and_a_ledgers_day(tmp_path, cli):
    (ledger := tmp_path / "ledger").mkdir(0o755)
    (ledger / "n1").mkdir(0o755)
    day = ledger / "n1/2026-03-01.jsonl"
    for path, command, status in (
        (tmp_path / "sweep.json", ["sweep", "report", tmp_path], 2),
        (day, ["usage", "--since", "2026-01-01", "--ledger", ledger], 1),
    ):
        for make in (os.mkfifo, lambda path: path.symlink_to("/dev/zero")):
            make(path)
            assert "not a plain file" in cli(*command, status=status).err
            path.unlink()
        path.touch()
        os.truncate(path, 2**33)
        assert "larger than the limit" in cli(*command, status=status).err
    day.write_text("\n" * 1_000_001)
    assert "limit of 1,000,000 lines" in cli(*command, status=1).err
    (script := tmp_path / "job.sh").write_text("#!/bin/sh\n" + "#" * 4 * MIB)
    assert "limit of 4 MiB" in cli("sweep", "submit", "--gpu-clock", 900, script, status=2).err
