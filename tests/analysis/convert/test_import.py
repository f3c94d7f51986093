"""gpuhooks import: the saved text of nvidia-smi dmon and pmon."""

import csv
import datetime
import gzip
import io
import json
import random
import time

import pytest

from gpuhooks.analysis.convert import dmon
from gpuhooks.cli.main import main
from gpuhooks.system.errors import InputError
from support.paths import DATA

RECORDING = DATA / "h100/dmon.txt"
COUNTER_J = 33_073  # over the same time
HEADER = "# gpu pwr gtemp mtemp sm mem\n# Idx W C C % %\n"
ROWS = "  0 100 40 - 20 5\n  0 200 41 - 40 5\n"
PMON = "# gpu pid type sm mem fb command\n# Idx # C/G % % MB name\n"


@pytest.fixture
def cli(tmp_path, capsys):
    def cli(text, *options, status=0):
        path = tmp_path / "dmon.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        assert main(["import", str(path), *options]) == status
        return capsys.readouterr()

    return cli


@pytest.fixture
def run(cli):
    def run(text, *options, status=0):
        out, err = cli(text, "--json", *options, status=status)
        return json.loads(out or "null"), err

    return run


@pytest.fixture
def column(cli):
    def column(name, text, *options):
        out, _ = cli(text, "--format=csv", *options)
        return [row[name] for row in csv.DictReader(io.StringIO(out))]

    return column


@pytest.fixture
def london(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "GMT0BST,M3.5.0/1,M10.5.0")
        time.tzset()
        yield
    time.tzset()


def test_the_h100_recording(run, cli):
    result, err = run(RECORDING.read_bytes())
    (gpu,) = result["gpus"]
    assert (result["rows"], gpu["power_mean_w"], gpu["energy_j"]) == (114, 289.6, 33013)
    assert gpu["energy_j"] == pytest.approx(COUNTER_J, rel=0.02)
    assert (gpu["interval_assumed"], err) == (False, "")
    # Written again, it is dmon's own text to the byte, but for the repeated headers.
    lines = RECORDING.read_text().splitlines(keepends=True)
    again = cli(RECORDING.read_bytes(), "--format=dmon").out
    assert again == "".join(lines[:2] + [line for line in lines if line[0] != "#"])


FORMS = {
    "plain": HEADER + ROWS,
    "old": "# gpu pwr temp sm\n0 100 40 20\n0 200 40 40",
    "unknown": "# gpu novel sm jpg pwr\n0 x 20 - 100\n0 y 40 - 200\n",
    "reordered": "#pwr, sm, mem, mclk, gpu\n100, 20, 0, 9, 0\n200, 40, 0, 9, 0\n",
    "spreadsheet": '"#gpu";"pwr (W)";"été";"sm";\n0;100,0;;20;\n;;;;\n0;"200";;40;\n',
    "tabs": "gpu\tmtemp\tpwr\tsm\n0\t\t100\t20\n0\t\t200\t40\n",
    "windows": "\ufeff" + (HEADER + ROWS).replace("\n", "\r\n"),
    "powershell": (HEADER + ROWS).replace("\n", "\r\n").encode("utf-16"),
    "gzipped powershell": gzip.compress((HEADER + ROWS).encode("utf-16")),
    "truncated by logrotate": "\0" * 100 + HEADER + ROWS,
    "latin-1": ("# température\n" + HEADER + ROWS).encode("latin-1"),
    "gzip": gzip.compress((HEADER + ROWS).encode()),
    "repeated": HEADER + ROWS.replace("\n", "\n\n" + HEADER),
    "changed": "# gpu pwr sm\n0 100 20\n# gpu sm mem pwr\n0 40 1 200\n",
    "remark": HEADER + ROWS.replace("\n", "\n# gpu pwr looks low\n"),
    "interrupted": HEADER + ROWS.replace("\n ", "\n^C "),
}


@pytest.mark.parametrize("form", FORMS)
def test_columns_go_by_their_names_however_the_file_was_saved(run, form):
    result, err = run(FORMS[form], "--interval", "1s")
    (gpu,) = result["gpus"]
    assert (gpu["power_mean_w"], gpu["util_mean_pct"], gpu["energy_j"]) == (150, 30, 300)
    assert err == ""


def test_rows_without_a_header_need_their_columns_named(run):
    text = " 0, 100, 20\n 0, 200, 40\n"
    assert "--columns" in run(text, status=2)[1]
    assert run(text, "--columns=gpu,pwr,sm")[0]["gpus"][0]["energy_j"] == 300
    assert "gpu among them" in run(text, "--columns=pwr,sm,mem", status=2)[1]


def test_a_dash_is_unknown_and_not_zero(run, column):
    text = "# gpu pwr sm\n0 - 10\n1 100 -\n0 - 30\n1 - -\n"
    figures = [(g["power_mean_w"], g["energy_j"], g["util_mean_pct"]) for g in run(text)[0]["gpus"]]
    assert figures == [(None, None, 20), (100, 200, None)]
    assert column("power_w", text) == ["", "100", "", ""]


def test_the_interval_comes_from_the_times_or_the_option_or_is_said_to_be_assumed(run):
    timed = "#Time gpu pwr\n23:59:55 0 100\n00:00:00 0 100\n"
    assert run(timed)[0]["gpus"][0]["energy_j"] == 1000
    assert run(HEADER + ROWS, "--interval", "2s")[0]["gpus"][0]["energy_j"] == 600
    assert "assumes one a second" in run(HEADER + ROWS)[1]
    assert "more than 0" in run(HEADER + ROWS, "--interval", "0", status=2)[1]


@pytest.mark.parametrize("interval_s", [0.1, 0.8, 1.5, 5])
def test_whole_seconds_give_the_right_energy_at_any_interval_and_across_a_pause(run, interval_s):
    seconds = [start + n * interval_s for start in (0.35, 7200) for n in range(100)]
    rows = "".join(time.strftime("%H:%M:%S 0 100\n", time.gmtime(at)) for at in seconds)
    (gpu,) = run("#Time gpu pwr\n" + rows)[0]["gpus"]
    assert gpu["energy_j"] == pytest.approx(200 * interval_s * 100, rel=0.02)


def test_a_time_is_never_made_up(column, cli):
    untimed, start = "# gpu pwr\n0 1\n1 1\n0 1\n", "--start=2026-03-01T23:59:58Z"
    assert column("time", untimed) == ["", "", ""]
    assert column("elapsed_s", untimed, "--interval=5s") == ["0.0", "0.0", "5.0"]
    assert column("time", untimed, start) == ["1772409598.0", "1772409598.0", "1772409599.0"]
    timed = "#Time gpu pwr\n23:59:59 0 1\n00:00:00 0 1\n"
    assert (column("time", timed), column("elapsed_s", timed)) == (["", ""], ["0.0", "1.0"])
    assert cli(timed, "--format=dmon").out.split()[-3:] == ["00:00:00", "0", "1"]
    dated = cli(timed, "--format=dmon", "--start=2026-03-01").out
    assert dated.split()[-4:] == ["20260302", "00:00:00", "0", "1"]
    assert "write it as" in cli(timed, "--start=1/3/26", status=2).err


def test_the_end_of_summer_time_does_not_turn_the_clock_back(column, london):
    times = ("01:59:59", "01:00:00", "01:00:01")
    text = "#Date Time gpu pwr\n" + "".join(f"20261025 {at} 0 1\n" for at in times)
    assert column("time", text) == ["1792889999.0", "1792890000.0", "1792890001.0"]


def test_a_column_that_comes_late_or_is_not_ours_is_kept(column):
    text = "# gpu pwr\n0 1\n# gpu pwr rxpci smutil\n0 2 30 40\n"
    assert (column("rxpci", text), column("sm_active_pct", text)) == (["", "30"], ["", "40"])


def test_only_positive_integers_are_pids(run, column):
    pids = ["-", "Idx", "0", "-1", "1.5", "4242"]
    rows = "".join(f"0 {pid} C 50 1 900 =gpu sm worker\n" for pid in pids)
    (gpu,) = run("an extra leading line\n" + PMON + rows)[0]["gpus"]
    assert (gpu["pids"], gpu["samples"], gpu["energy_j"]) == ([4242], 6, None)
    assert set(column("command", PMON + rows)) == {r"\x3dgpu sm worker"}


def test_pmons_rows_add_neither_energy_nor_utilisation(run):
    (gpu,) = run(HEADER + ROWS + PMON + "0 7 C 1 1 9 python\n")[0]["gpus"]
    assert (gpu["energy_j"], gpu["util_mean_pct"], gpu["pids"]) == (300, 30, [7])


def test_what_is_skipped_is_counted_and_named(run):
    strays = "Epoch 1 \x07done\n^C\n0 GPUs were found on bus\n0 17" + HEADER
    result, err = run("0 1 2\n" + HEADER + strays + ROWS + "  0 3", "--interval=1s")
    assert (result["rows"], result["skipped_lines"], result["gpus"][0]["energy_j"]) == (2, 6, 300)
    assert "skipped 6 lines: line 1, before the first header: 0 1 2; " in err
    assert "line 4, not a row: Epoch 1 \\x07done; line 5, not a row: ^C; ..." in err


@pytest.mark.parametrize("row", ["    0    100   1980 ", " 0, 100, 1980"])
def test_a_last_row_cut_anywhere_gives_no_wrong_number(column, row):
    header = "#gpu, pwr, pclk" if "," in row else "# gpu pwr pclk"
    for length in range(len(row) + 1):
        whole = 1 + (length >= len(row.rstrip()))
        for end in ("", "^C\n"):
            text = f"{header}\n{row}\n{row[:length]}{end}"
            assert column("sm_clock_mhz", text) == ["1980"] * whole


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("\n", "the file is empty"),
        ("Failed to initialize NVML\n", "or of dcgmi dmon (line 1, not a row: Failed to"),
        (HEADER, "no data row"),
        (
            HEADER + "0 100 40\n",
            "no data row under the header (line 3, 3 cells under a header of 6",
        ),
        ("# gpu pwr pwr\n0 1 2\n", "pwr twice"),
        (HEADER + "0 1e9 40 - 20 5\n", ":3: pwr is '1e9'"),
        ("gpu;pclk\n0;1.980\n", ":2: pclk is '1.980'"),
        (HEADER + "- 100 40 - 20 5\n", "no GPU number"),
        ("#Time gpu pwr\n25:00:00 0 100\n", "not a time"),
        ("#Date,Time,gpu,pwr\n01/02/2026,10:00:00,0,100\n", "not a date"),
        (gzip.compress((HEADER + ROWS).encode(), mtime=0)[:-9], "ended before"),
    ],
)
def test_bad_input_is_refused_with_its_cause(run, text, why):
    assert why in run(text, status=2)[1]


def test_pmons_rounds_are_an_interval_apart(cli):
    rows = "".join(f"0 {pid} C 5 app\n" for pid in (7, 8, 7, 8, "-", "-", 9))
    written = cli("# gpu pid type sm command\n" + rows, "--interval=2s", "--format=csv").out
    found = csv.DictReader(written.splitlines())
    assert [float(row["elapsed_s"]) for row in found] == [0, 0, 2, 2, 4, 6, 8]


def test_the_input_is_never_the_output(cli, tmp_path):
    assert "name another" in cli(HEADER + ROWS, "-o", f"{tmp_path}/dmon.txt", status=2).err


NAMES = ["gtemp", "mtemp", "sm", "mem", "mclk", "pclk", "fb", "bar1", "smutil", "novel"]
STRAYS = ["", "^C", "Unable to determine the device handle for GPU0: Unknown Error", "# a remark"]


def dmon_run(rng):
    """The lines of one run of dmon with any options, and the rows that they hold."""
    names = ["pwr", *rng.sample(NAMES, rng.randrange(len(NAMES)))]
    rng.shuffle(names)
    stamps = rng.choice([[], ["Time"], ["Date", "Time"]])
    separator = rng.choice([" ", "     ", ", ", ";", "\t"])
    header = "#" + separator.join([*stamps, "gpu", *names])
    lines, rows = [header], []
    for _ in range(rng.randint(1, 5)):
        at = datetime.datetime(2010, 1, 1) + datetime.timedelta(seconds=rng.randrange(10**9))
        gpu = rng.randrange(16)
        values = {name: rng.choice([None, 0, rng.randrange(200_000)]) for name in names}
        cells = [f"{at:%Y%m%d}", f"{at:%H:%M:%S}"][2 - len(stamps) :]
        cells += ["-" if value is None else str(value) for value in (gpu, *values.values())]
        lines += [" " + separator.join(cells), *rng.sample([*STRAYS, header], rng.randrange(3))]
        time_s = at.hour * 3600 + at.minute * 60 + at.second if stamps else None
        rows.append(dmon.Row(gpu, at.date() if stamps[1:] else None, time_s, values))
    return lines, rows


def test_any_layouts_in_one_file_give_back_their_rows():
    for seed in range(500):
        rng, reader = random.Random(seed), dmon.Reader("x")
        runs = [dmon_run(rng) for _ in range(rng.randint(1, 3))]
        lines, ending = [line for its, _ in runs for line in its], rng.choice(["\n", " \n", "\r\n"])
        found = list(reader.rows(line + ending for line in lines))
        assert found == [row for _, rows in runs for row in rows], seed
        assert reader.skipped == sum(line in STRAYS[1:3] for line in lines), seed


def test_a_damaged_line_is_read_skipped_or_refused_and_spoils_no_other():
    for seed in range(1000):
        rng = random.Random(seed)
        (header, row, *rest), rows = dmon_run(rng)
        at, junk = rng.randrange(len(row)), rng.choices('0 9-,;"#:.\t\0²e\r', k=rng.randrange(4))
        lines = [header, row, row[:at] + "".join(junk) + row[at + 1 :], *rest]
        try:
            found = list(dmon.Reader("x").rows(line + "\n" for line in lines))
        except InputError as error:
            assert str(error).startswith("x:3: "), seed
        else:
            assert rows in (found, found[:1] + found[2:]), seed
