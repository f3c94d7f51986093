import grp
import json
import os
import subprocess
import sys

import pytest

SITE = f"""\
filters: {{h100: {{device-filter: 0x233010DE}}, display: {{name: "*Display*"}}}}
baseline: [{{devices: h100, power: 100%}}]
rules:
  - {{match: {{devices: display}}, hide: true}}
  - match: {{partition: gpu, user: ada, node: "n[1-2]", account: phys, qos: high}}
    allow: {{clock: true, power: [150, 400], mps: true}}
  - match: {{group: "{grp.getgrgid(os.getgid()).gr_name}"}}
    allow: {{clock: true}}
"""
ADA = ["-u", "ada", "--group", "x", "-p", "gpu", "-A", "phys", "-q", "high", "--node", "n1"]
FIVE_KEYS = {"nvml_index": 0, "minor": 2, "uuid": "GPU-1", "device_id": "0x233010DE", "name": "H"}


@pytest.fixture
def gpuhooks(tmp_path):
    def run(*args, stdin=""):
        places = ["--config", tmp_path / "site.yaml", "--root", tmp_path]
        command = [sys.executable, "-m", "gpuhooks", *args, *places]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=60)

    (tmp_path / "site.yaml").write_text(SITE)
    return run


def test_the_rule_and_the_plan_are_printed(gpuhooks):
    request = ["--gpu-clock", "1040", "--comment", "gpu-power=300 gpu-mps"]
    result = gpuhooks("explain", *ADA, "--simulate", "3xh100,display", "--gpus", "0,2,3", *request)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines()[1:] == [
        "Job: user ada, partition gpu, account phys, qos high, node n1",
        "",
        "GPU 0, 2: NVIDIA H100 80GB HBM3 (simulated)",
        "  rule 2 (line 5), mode enforce",
        "  asked     clock 1040 (option), power 300 (comment)",
        "  set       clock 1035 MHz, power 300 W",
        "  baseline  power 700 W",
        "",
        "GPU 3: NVIDIA DGX Display (simulated)",
        "  rule 1 (line 4), mode enforce",
        "  set       nothing",
        "  hidden from tasks",
        "",
        "Notice: gpu-clock=1040 becomes 1035 MHz, the nearest that NVIDIA H100 80GB HBM3 "
        "supports and the site allows",
        "The job would run, sampled every 1 s, with a private MPS daemon.",
    ]


def test_a_refusal_from_saved_devices_exits_1(gpuhooks, tmp_path):
    saved = tmp_path / "n1.json"
    saved.write_text(gpuhooks("devices", "--simulate", "h100", "--json").stdout)
    result = gpuhooks("explain", *ADA, "--devices", saved, "--gpu-power", "900")
    assert result.returncode == 1
    assert "Refusal: gpu-power=900 is refused" in result.stdout
    assert "200-400 W" in result.stdout


def test_five_keys_are_enough_and_the_callers_groups_are_looked_up(gpuhooks):
    args = ["explain", "--devices", "-", "--gpu-clock", "1320", "--json"]
    plan = json.loads(gpuhooks(*args, stdin=json.dumps([FIVE_KEYS])).stdout)
    [gpu] = plan["gpus"]
    assert (gpu["rule"], gpu["settings"]["clock"]) == (3, {"min_mhz": 1320, "max_mhz": 1320})
    assert (plan["refusals"], plan["simulated"]) == ([], False)


def test_a_mig_gpu_is_shared(gpuhooks):
    result = gpuhooks("explain", *ADA, "--simulate", "a100:1g.5gb", "--gpu-clock", "low")
    assert result.returncode == 1
    assert "shares its GPU" in result.stdout


@pytest.mark.parametrize(
    ("saved", "args", "said"),
    [
        ("NVML  MINOR", [], "standard input is not from `gpuhooks devices --json`"),
        (json.dumps(FIVE_KEYS), [], "expected a list"),
        ('[{"uuid": "GPU-1"}]', [], "lacks a required key"),
        (json.dumps([{**FIVE_KEYS, "device_id": "H100"}]), [], "'H100' is not an id"),
        (json.dumps([FIVE_KEYS]), ["--gpus", "1"], "no GPU '1'; the indices are 0"),
    ],
    ids=["table", "object", "keys", "id", "index"],
)
def test_bad_input_is_one_line_and_exit_2(gpuhooks, saved, args, said):
    result = gpuhooks("explain", "--devices", "-", *args, stdin=saved)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert said in line


AUTO_SITE = """\
rules:
  - match: {}
    defaults: {clock: auto, slowdown: 7%}
    allow: {clock: [900, 1500], power: true}
"""


def test_auto_is_shown_with_its_range_and_bound_or_why_it_is_refused(gpuhooks, tmp_path):
    (tmp_path / "site.yaml").write_text(AUTO_SITE)
    assert gpuhooks("explain", "--simulate=h100", "--gpu-power=300").stdout.splitlines()[5:8] == [
        "  asked     clock auto (default), power 300 (option)",
        "  set       clock auto, power 300 W",
        "  governor  may lock 900-1500 MHz, for a slowdown of up to 7 %",
    ]
    asked = ("explain", "--gpu-clock=auto", "--gpu-slowdown=10%")
    terms = json.loads(gpuhooks(*asked, "--simulate=h100", "--json").stdout)["governing"]
    assert (terms["clocks_mhz"][0], terms["slowdown"], terms["has_other_nodes"]) == (
        900,
        0.1,
        False,
    )
    refused = gpuhooks(*asked, "--simulate=a100")
    assert (refused.returncode, "has no GPM counters" in refused.stdout) == (1, True)
    declined = gpuhooks("explain", "--simulate=h100", "--gpu-clock=default").stdout
    assert ("set       nothing" in declined, "governor " in declined) == (True, False)


def test_a_list_saved_by_an_older_version_is_not_taken_to_deny_gpm(gpuhooks, tmp_path):
    (tmp_path / "site.yaml").write_text(AUTO_SITE)
    (gpu,) = json.loads(gpuhooks("devices", "--simulate=h100", "--json").stdout)
    assert "may lock" in gpuhooks("explain", "--devices=-", stdin=json.dumps([gpu])).stdout
    del gpu["gpm"]
    older = gpuhooks("explain", "--devices=-", stdin=json.dumps([gpu]))
    assert (older.returncode, "the saved list does not say if" in older.stdout) == (0, True)
