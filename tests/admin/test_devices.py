import json
import os
import subprocess
import sys

import pytest

NODE = "h100,a100:1g.5gb+1g.5gb+3g.20gb,a100,display"
MIG = """\
version: v1
mig-configs:
  as-it-is:
    - {devices: all, mig-enabled: false}
    - {devices: [1], mig-enabled: true, mig-devices: {3g.20gb: 1, 1g.5gb: 2}}
  a100s:
    - {device-filter: "0x20B010DE", devices: all, mig-enabled: false}
    - {devices: [2], mig-enabled: false}
  absent:
    - {device-filter: "0x233510DE", devices: all, mig-enabled: false}
"""


@pytest.fixture
def devices(tmp_path):
    def run(*args, stdin=""):
        return subprocess.run(
            [sys.executable, "-m", "gpuhooks", "devices", "--root", tmp_path, *args],
            input=stdin,
            capture_output=True,
            text=True,
            env={**os.environ, "SLURM_CONF": str(tmp_path / "slurm.conf")},
            timeout=60,
        )

    config = f"simulate: {{gpus: '{NODE}', minors: [2, 0, 3, 1]}}\n"
    (tmp_path / "gpuhooks.yaml").write_text(config + "filters: {big: {min-memory: 80GB}}")
    return run


def indices(result):
    assert result.returncode == 0, result.stderr
    return [gpu["nvml_index"] for gpu in json.loads(result.stdout)]


def test_json_has_every_number_of_every_gpu(devices):
    gpus = json.loads(devices("--json").stdout)
    assert [(gpu["nvml_index"], gpu["minor"], gpu["device_id"]) for gpu in gpus] == [
        (0, 2, "0x233010DE"),
        (1, 0, "0x20B010DE"),
        (2, 3, "0x20B010DE"),
        (3, 1, "0x1FB010DE"),
    ]
    assert all(gpu["simulated"] and gpu["uuid"].startswith("GPU-") for gpu in gpus)


def test_the_table_shows_slices_clocks_and_that_it_is_simulated(devices):
    text = devices("--clocks").stdout
    assert text.splitlines()[1].split()[:2] == ["0", "2"]
    assert (text.count("(simulated)"), text.count(" MIG-")) == (4, 3)
    assert "345-1980 MHz in steps of 15" in text
    assert "200-700 W, default 700 W" in text
    assert "default 700 W\n  GPM        yes" in text
    assert "default 400 W\n  GPM        no, so gpu-clock=auto is refused" in text


def test_a_gpu_that_two_entries_select_is_listed_once(devices):
    assert indices(devices("-f", "-", "-c", "a100s", "--json", stdin=MIG)) == [1, 2]


def test_a_filter_from_the_site_config(devices):
    assert indices(devices("--filter", "BIG", "--json")) == [0]


def test_an_empty_selection_is_said_but_is_no_error(devices):
    result = devices("-f", "-", "-c", "absent", stdin=MIG)
    assert (result.returncode, result.stdout) == (0, "")
    assert "none of this node's 4 GPUs" in result.stderr


def test_assert_names_each_gpu_that_differs(devices, tmp_path):
    (tmp_path / "mig.yaml").write_text(MIG)
    assert devices("-f", tmp_path / "mig.yaml", "-c", "as-it-is", "--assert").returncode == 0
    result = devices("-f", tmp_path / "mig.yaml", "-c", "a100s", "--assert")
    assert result.returncode == 1
    assert [line.split()[2] for line in result.stderr.splitlines()] == ["0", "1", "3"]
    assert "expected MIG off, found 2 x 1g.5gb, 1 x 3g.20gb" in result.stderr


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["-f", "-"], "standard input has several configs, so name one of: as-it-is, a100s"),
        (["-f", "no-such-file"], "can't read no-such-file"),
        (["--assert"], "add -f FILE"),
        (["--filter", "bigg"], "did you mean big?"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(devices, args, said):
    result = devices(*args, stdin=MIG)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert said in line
