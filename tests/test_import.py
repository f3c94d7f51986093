"""gpuhooks import: the saved text of nvidia-smi dmon and pmon."""

import json
from pathlib import Path

import pytest

from gpuhooks.cli.main import main

RECORDING = Path(__file__).parent / "data/h100/dmon.txt"
HEADER = "# gpu pwr gtemp mtemp sm mem\n# Idx W C C % %\n"
ROWS = "  0 100 40 - 20 5\n  0 200 41 - 40 5\n"
PMON = "# gpu pid type sm mem fb command\n# Idx # C/G % % MB name\n"


@pytest.fixture
def run(tmp_path, capsys):
    def run(text, *options, status=0):
        path = tmp_path / "dmon.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        assert main(["import", str(path), "--json", *options]) == status
        out, err = capsys.readouterr()
        return json.loads(out or "null"), err

    return run


def test_the_h100_recording(run):
    result, err = run(RECORDING.read_bytes())
    (gpu,) = result["gpus"]
    assert (result["rows"], gpu["power_mean_w"], gpu["energy_j"]) == (114, 289.6, 33013)
    assert (gpu["interval_assumed"], err) == (False, "")


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROWS,
        "# gpu pwr temp sm\n0 100 40 20\n0 200 40 40",
        "# gpu novel sm jpg pwr\n0 x 20 - 100\n0 y 40 - 200\n",
        "#pwr, sm, mem, mclk, gpu\n100, 20, 0, 9, 0\n200, 40, 0, 9, 0\n",
        "gpu;pwr;sm\n0;100;20\n0;200;40\n",
        "\ufeff" + (HEADER + ROWS).replace("\n", "\r\n"),
        "$ nvidia-smi dmon\n" + HEADER + ROWS.replace("\n", "\n\n" + HEADER),
        "# gpu pwr sm\n0 100 20\n# gpu sm mem pwr\n0 40 1 200\n",
        HEADER + ROWS + "  0 3",
    ],
    ids=[
        "plain",
        "old",
        "unknown",
        "reordered",
        "semicolons",
        "windows",
        "repeated",
        "changed",
        "cut-short",
    ],
)
def test_columns_go_by_their_names(run, text):
    result, err = run(text, "--interval", "1s")
    (gpu,) = result["gpus"]
    assert (gpu["power_mean_w"], gpu["util_mean_pct"], gpu["energy_j"]) == (150, 30, 300)
    assert err == ""


def test_a_dash_is_unknown_and_not_zero(run):
    result, _ = run("# gpu pwr sm\n0 - 10\n1 100 -\n0 - 30\n1 - -\n")
    figures = [(g["power_mean_w"], g["energy_j"], g["util_mean_pct"]) for g in result["gpus"]]
    assert figures == [(None, None, 20), (100, 200, None)]


def test_the_interval_comes_from_the_times_or_the_option_or_is_said_to_be_assumed(run):
    timed = "#Time gpu pwr\n23:59:55 0 100\n00:00:00 0 100\n"
    assert run(timed)[0]["gpus"][0]["energy_j"] == 1000
    assert run(HEADER + ROWS, "--interval", "2s")[0]["gpus"][0]["energy_j"] == 600
    assert "assumes one a second" in run(HEADER + ROWS)[1]
    assert "more than 0" in run(HEADER + ROWS, "--interval", "0", status=2)[1]


def test_only_positive_integers_are_pids(run):
    pids = ["-", "Idx", "0", "-1", "1.5", "4242"]
    rows = "".join(f"0 {pid} C 50 1 900 gpu sm worker\n" for pid in pids)
    (gpu,) = run("an extra leading line\n" + PMON + rows)[0]["gpus"]
    assert (gpu["pids"], gpu["samples"], gpu["energy_j"]) == ([4242], 6, None)


def test_pmons_rows_add_no_energy(run):
    (gpu,) = run(HEADER + ROWS + PMON + "0 7 C 1 1 9 python\n")[0]["gpus"]
    assert (gpu["energy_j"], gpu["pids"]) == (300, [7])


def test_what_is_left_out_is_named(run):
    result, err = run(ROWS + HEADER + "Epoch 1 \x1b[31mdone\n" + ROWS)
    assert result["rows"] == 2
    assert "the 2 rows before the first header" in err
    assert "dmon.txt:5: not a row, and left out: Epoch 1 \\x1b[31mdone" in err


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "no header"),
        (ROWS, "no header"),
        (HEADER + "0 100 40\n" + ROWS, ":3: 3 cells under a header of 6"),
        ("# gpu pwr (edited!) sm\n0 100 20\n", ":2: 3 cells under a header of 4"),
        (HEADER + "0 1e9 40 - 20 5\n", ":3: pwr is '1e9'"),
        (HEADER + "- 100 40 - 20 5\n", "no GPU number"),
        ("#Time gpu pwr\n25:00:00 0 100\n", "not a time"),
        ((HEADER + ROWS).encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_input_is_refused_with_its_cause(run, text, why):
    assert why in run(text, status=2)[1]
