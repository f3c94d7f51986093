"""gpuhooks import: the logs of nvidia-smi --query-gpu and of dcgmi dmon."""

import csv
import datetime
import json
import random

import pytest

from gpuhooks.cli.main import main

START = datetime.datetime(2026, 3, 1, 23, 59, 58)
UNITS = {"power.draw": "W", "utilization.gpu": "%", "memory.used": "MiB"}


@pytest.fixture
def run(tmp_path, capsys):
    def run(text, *options, status=0):
        (path := tmp_path / "log").write_text(text)
        assert main(["import", str(path), *options]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def figures(run):
    def figures(text, *options, keys=("power_mean_w", "energy_j")):
        gpus = json.loads(run(text, "--json", *options).out)["gpus"]
        return [tuple(gpu[key] for key in keys) for gpu in gpus]

    return figures


@pytest.fixture
def rows(run):
    return lambda text: list(csv.DictReader(run(text, "--format=csv").out.splitlines()))


def query(fields, times=(0, 1, 2, 3), gpus=2, form=""):
    """GPU n draws (n + 1) * 100 W. `form` has nvidia-smi's words, or "loop" for many headers."""
    fields = fields.split(",")
    header = ", ".join(f"{f} [{UNITS[f]}]" if f in UNITS else f for f in fields) + "\n"
    text = ""
    for seconds in times:
        text += header if "loop" in form or not (text or "noheader" in form) else ""
        for gpu in range(gpus):
            at = START + datetime.timedelta(seconds=seconds + gpu * 0.004)
            cells = {
                "timestamp": f"{at:%Y/%m/%d %H:%M:%S.%f}"[:-3], "index": gpu, "name": "NVIDIA L4",
                "uuid": f"GPU-{gpu}f", "pci.bus_id": f"00000000:{gpu}B:00.0", "memory.used": 1024,
                "power.draw": f"{gpu + 1}00.00", "utilization.gpu": 100,
            }  # fmt: skip
            units = {} if "nounits" in form else UNITS
            text += ", ".join(f"{cells[f]} {units.get(f, '')}".strip() for f in fields) + "\n"
    return text


@pytest.mark.parametrize("form", ["", "nounits", "noheader", "noheader,nounits", "loop"])
@pytest.mark.parametrize(
    ("naming", "names"),
    [
        ("index", [(0, None), (1, None)]),
        ("uuid", [(None, "GPU-0f"), (None, "GPU-1f")]),
        ("pci.bus_id", [(None, "00000000:0B:00.0"), (None, "00000000:1B:00.0")]),
        ("name", [(None, "#1"), (None, "#2")]),
    ],
)
def test_a_query_in_any_form_gives_each_gpus_energy(figures, form, naming, names):
    fields = f"timestamp,{naming},power.draw,utilization.gpu,memory.used"
    options = ["--columns", fields] if "noheader" in form else []
    keys = ("nvml_index", "gpu", "energy_j", "util_mean_pct", "memory_peak_mib")
    found = figures(query(fields, (0, 2, 4, 6), form=form), *options, keys=keys)
    assert found == [(*names[0], 800, 100, 1024), (*names[1], 1600, 100, 1024)]


def test_a_row_stands_for_the_time_until_the_next_but_not_for_a_pause(figures):
    def text(watts, times):
        return query("timestamp,index,power.draw", times, 1).replace("100.00", watts)

    quick, slow = text("500.00", [n / 10 for n in range(100)]), text("100.00", range(900, 1000, 5))
    assert figures(quick + slow)[0][1] == pytest.approx(500 * 10 + 100 * 95, rel=0.01)


def test_unnamed_gpus_are_counted_from_jittery_times(figures):
    for seed in range(20):
        rng = random.Random(seed)
        gpus, interval_s = rng.choice([1, 2, 3, 8]), rng.choice([0.2, 1, 30])
        times = [(n + rng.random() / 20) * interval_s for n in range(30)]
        expected = [(w, w * 30 * interval_s) for w in range(100, gpus * 100 + 1, 100)]
        found = figures(query("timestamp,power.draw", times, gpus))
        assert found == [pytest.approx(each, rel=0.01) for each in expected], seed


def test_unnamed_gpus_are_never_mixed_up(run, figures):
    untimed = query("power.draw")
    assert figures(untimed, keys=("gpu", "energy_j")) == [("all", 1200)]
    assert "--gpus" in run(untimed).err
    assert figures(untimed, "--gpus=2") == [(100, 400), (200, 800)]
    assert figures(query("power.draw", form="loop")) == [(100, 400), (200, 800)]
    assert figures(2 * untimed, keys=("gpu",)) == [("all",)]
    failed = untimed.replace("200.00 W", "Unable to determine the device handle", 1)
    assert "may have been a GPU's turn" in run(failed, "--gpus=2", status=2).err
    lines = query("timestamp,power.draw", range(40), 3).splitlines(keepends=True)
    for lost, why in ((50, "say so with --gpus"), (100, "don't come in rounds of 3")):
        assert why in run("".join(lines[:lost] + lines[lost + 1 :]), status=2).err


def test_what_the_driver_could_not_read_is_unknown(figures, rows):
    text = (
        "index, name, power.draw [W], power.draw.instant [W], clocks_throttle_reasons.active\n"
        "0, =A, [N/A], 70.50 W, 0x0000000000000024\n"
        "Unable to determine the device handle for GPU1, 0000:3B:00.0: Unknown Error\n"
        "2, B, [Not Supported], 4294967.29 W, [GPU is lost]\n"
    )
    assert figures(text) == [(70.5, 70.5), (None, None)]
    found = [(row["name"], row["power_w"], row["event_reasons"]) for row in rows(text)]
    assert found == [(r"\x3dA", "70.5", "36"), ("B", "", "")]


def dcgmi(names, *rows):
    lines = [("#Entity", *names.split()), ("ID", " W"), *rows]
    return "".join("".join(f"{cell:<16}" for cell in line) + "\n" for line in lines)


@pytest.mark.parametrize(
    "text",
    [
        query("timestamp,index,power.draw", (0, 1), 1),
        query("index,power.draw,timestamp", (0, 1), 1),
        query("index,power.draw,memory.used", (0, 1), 1, "nounits"),
        dcgmi("POWER FBUSD", *[("GPU 0", "100.000", 1024)] * 2),
    ],
)
def test_a_line_cut_anywhere_gives_no_wrong_number(rows, text):
    whole, start = rows(text), text.rindex("\n", 0, -1) + 1
    for end in range(start, len(text.rstrip()) + 2):
        assert rows(text[:end]) in (whole, whole[:1]), text[:end]
    again = rows(text[: start + 13] + text)  # killed, and started again
    assert [row["power_w"] for row in again] == ["100.0"] * 3


def test_dcgms_names_and_ratios_become_ours(run, rows, figures):
    text = 2 * dcgmi(
        "DVNAM POWER SMACT GPUTL PCITX",
        ("GPU 1", "NVIDIA A30", "120.500", "0.873", "", 77),
        ("GPU-I 4", "NVIDIA A30", "120.500", "N/A", "N/A", "N/A"),
        ("GPU 1 LINK 2", "", "N/A", "N/A", "N/A", 5),
    )
    keys = ("nvml_index", "gpu", "energy_j")
    assert figures(text, "--interval=2s", keys=keys) == [(1, None, 482), (None, "GPU-I 4", None)]
    gpu, instance = rows(text)[:2]
    wanted = ("dvnam", "sm_active_pct", "util_pct", "pcitx")
    assert [gpu[key] for key in wanted] == ["NVIDIA A30", "87.3", "", "77"]
    assert (instance["power_w"], instance["board_power_w"]) == ("", "120.5")
    assert "assumes one a second" in run(text).err
    assert "needs a unit" in run(text, "--interval=2000", status=2).err
    old = "# Entity    POWER  GPUTL\n      Id        W\n   GPU 0   50.000    100\n"
    assert figures(old) == figures("GPU 0 50.000\n", "--columns=entity,POWER") == [(50, 50)]


def test_dcgms_counter_needs_no_interval_and_leaves_out_pauses_and_reloads(run, figures):
    joules = (1000, 1500, 1500, "N/A", 2000, 900_000, 900_500, 10, 510)
    text = dcgmi(
        "POWER TOTEC", *(("GPU 0", "100.000", j if j == "N/A" else j * 1000) for j in joules)
    )
    assert figures(text, keys=("energy_j", "energy_source")) == [(2000, "counter")]
    assert run(text + "\n\ndmon was stopped due to receiving a signal\n").err == ""


def test_a_single_query_ahead_of_dmons_rows_does_not_hide_them(figures):
    assert figures(query("index,power.draw", (0,)) + "# gpu pwr\n0 70\n") == [(70, 70)]


@pytest.mark.parametrize(
    ("text", "options", "why"),
    [
        (query("timestamp,index,power.draw", form="noheader"), [], "timestamp,index,power.draw"),
        ("index, power.draw [mW]\n0, 70000\n", [], "power.draw is in 'mW'"),
        ("0, 70 MiB\n", ["--columns=index,power.draw"], ":1: power.draw is in 'MiB'"),
        ("timestamp, power.draw\n01/02/2026 10:00:00, 70\n", [], ":2: '01/02/2026' is not a date"),
        (dcgmi("POWER GPUTL", ("GPU 0", "1,5", 3)), [], ":3: POWER is '1,5'"),
        (query("uuid,power.draw"), ["--format=dmon"], "needs each GPU's index"),
        (query("index,power.draw"), ["--gpus=2"], "leave out --gpus"),
    ],
)
def test_what_might_be_misread_is_refused(run, text, options, why):
    assert why in run(text, *options, status=2).err
