"""Energy studies under a real Slurm, beginning with the commands of docs/users/studies.md."""

import csv
import json
import re
import sys
from pathlib import Path

import pytest

from gpuhooks.hardware.simulator import physics
from gpuhooks.hardware.simulator.models import MODELS
from support import spank
from support.cluster import PATH, SLOWNESS, public_folder
from support.paths import CHECKOUT
from support.slurm_site import USER, open_lab

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.xdist_group("slurm-study")]

GUIDE = (CHECKOUT / "docs/users/studies.md").read_text()
AMOUNT_S = 3 * SLOWNESS  # so that it outweighs a job's start-up
ALLOW = {"clock": [210, 1410], "power": [100, 400]}


@pytest.fixture(scope="module")
def lab(installation):
    with public_folder() as folder, open_lab(installation) as lab:
        (archive := folder / "archive").mkdir()
        archive.chmod(0o1777)
        lab.configure(
            simulate={"gpus": "4xa100"},
            capture={"interval": f"{0.5 * SLOWNESS:g}s"},
            rules=[{"match": {}, "allow": ALLOW}],
            paths={"archive": str(archive)},
        )
        lab.archive = archive
        lab.shell_env = {"PATH": f"{installation.gpuhooks.parent}:{PATH}"}
        yield lab


def shell(lab, script, user=None, status=0):
    """As on a login node, which has the archive and none of the nodes' spools."""
    env = {**lab.shell_env, "GPUHOOKS_ROOT": str(lab.folder / "login")}
    done = lab.slurm.run("sh", "-ec", script, user=user, env=env, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def ideal(mhz):
    """The clock that one simulated A100 holds, and its seconds and joules for the solver."""
    model = MODELS["a100"]
    state = physics.default_state(model, 0)
    state.gpu_lock = [mhz, mhz]
    loaded = physics.readings(model, state, [physics.Load(1, "matmul", 0, 0)], at=0)
    seconds = AMOUNT_S * model.sm_clocks[-1] / loaded["sm_mhz"]
    idle_w = physics.readings(model, state, [], at=0)["power_mw"] / 1000
    return loaded["sm_mhz"], seconds, seconds * loaded["power_mw"] / 1000, idle_w


def test_the_guide_finds_the_simulators_optimum(lab):
    lab.write_command("solver", f"exec gpuhooks simulate load --amount {AMOUNT_S}")
    (lab.work / "params.toml").write_text("steps = 500\n")
    # Only this interpreter has matplotlib and tqdm. The jobs use the nodes' installation.
    login = f"import sys; sys.path[0] = '{lab.installation.lib}'; import gpuhooks.__main__"
    blocks = re.findall(r"(?s)```sh\n(.*?)```", GUIDE)
    done = shell(lab, f'gpuhooks() {{ {sys.executable} -c "{login}" "$@"; }}\n' + "".join(blocks))
    assert "10/10" in done.stderr
    least = re.findall(r"Least energy: +(\d+ \w+)", done.stdout)
    assert least[0] == "510 MHz"
    assert least[1] in ("1110 MHz", "1260 MHz", "1410 MHz")  # with the rest of the nodes
    assert least[2:] in (["150 W", "1200 MHz"], ["400 W", "1200 MHz"])
    assert (lab.work / "energy.pdf").read_bytes().startswith(b"%PDF")
    with open(lab.work / "energy.csv") as file:
        assert [row["runs"] for row in csv.DictReader(file)] == ["2"] * 5

    study = json.loads(shell(lab, "gpuhooks sweep report sweep-job --json").stdout)
    clocks = [setting["clock_mhz"] for setting in study["settings"]]
    assert (study["runs"], study["spoiled"], study["simulated"]) == (10, [], True)
    # 510 MHz leads by more than what four seconds more of start-up would cost.
    assert study["least_energy"]["clock_mhz"] == min(clocks, key=lambda mhz: ideal(mhz)[2]) == 510
    assert not study["least_energy"]["on_edge"]
    for setting in study["settings"]:
        mhz, seconds, joules, idle_w = ideal(setting["clock_mhz"])
        assert setting["time_s"] > seconds
        expected = 2 * (joules + idle_w * (setting["time_s"] - seconds))
        assert setting["energy_j"] == pytest.approx(expected, rel=0.15)
        assert setting["observed_clock_mhz"] == pytest.approx(mhz, rel=0.03)

    job = study["least_energy"]["job_ids"][0]
    report = json.loads(shell(lab, f"gpuhooks report {job} --json").stdout)
    (solve,) = report["phases"]
    assert 0.85 * 2 * ideal(510)[2] < solve["energy_j"] < report["energy_j"]
    assert solve["metrics"]["steps"]["per_joule"] == pytest.approx(500 / solve["energy_j"])
    (folder,) = map(Path, report["provenance"])
    assert folder == lab.work / f"sweep-job/provenance-{job}"
    assert (folder / "job-script").read_text() == (lab.work / "job.sh").read_text()
    assert json.loads((folder / "provenance.json").read_text())["nodes"] == ["n1", "n2"]

    assert "10 runs, 0 to start" in shell(lab, blocks[1]).stderr


def submitted(lab, options, status=0):
    done = shell(lab, f"gpuhooks sweep submit --json {options}", user=USER, status=status)
    return json.loads(done.stdout)["runs"]


def test_with_no_plugin_the_comment_is_kept_and_a_cancelled_run_is_resumed(lab):
    header = '#SBATCH --gres=gpu:1 --comment "Ann\'s run #2, gpu-clock=900" # why\n'
    lab.write_command("held.sh", header + "./hold")
    command = "--gpu-clock 705,1005 --same-nodes held.sh"
    first, second = submitted(lab, command)
    queued = lab.slurm.job(second["job_id"])
    assert queued["Comment"] == f"Ann's run #2, gpu-clock=900 gpu-clock={second['clock_mhz']:g}"
    assert queued["ReqNodeList"] == lab.slurm.job(first["job_id"])["NodeList"]
    assert queued["Dependency"].startswith(f"afterany:{first['job_id']}")

    lab.slurm.run("scancel", second["job_id"], check=True)
    same, again = submitted(lab, command)
    assert (same, again["clock_mhz"]) == (first, second["clock_mhz"])
    assert again["job_id"] != second["job_id"]
    for run in (first, again):
        assert lab.finish(run["job_id"]) == "COMPLETED"
        clock = lab.report(run["job_id"])["gpus"][0]["settings"]["clock"]
        assert clock["applied"]["max_mhz"] == run["clock_mhz"]


def test_with_the_plugin_a_setting_overrules_the_scripts_own_and_runs_cool_down(lab):
    plugstack = lab.folder / "plugstack.conf"
    plugstack.write_text(f"optional {spank.build(lab.folder)}\n")
    lab.write_command("own.sh", "#SBATCH --gres=gpu:1 --gpu-power=100 --comment=mine\ntrue")
    try:
        runs = submitted(lab, "--gpu-power 50%,75% --cooldown 1s own.sh")
    finally:
        plugstack.write_text("")
    reports = [lab.report(run["job_id"]) for run in runs]
    for run, report in zip(runs, reports):
        assert (run["outcome"], lab.slurm.job(run["job_id"])["Comment"]) == ("done", "mine")
        watts = report["gpus"][0]["settings"]["power"]["applied"]["watts"]
        assert watts == 4 * run["power_limit_pct"]
    assert reports[1]["started_at"] >= reports[0]["started_at"] + reports[0]["duration_s"] + 1
