"""Energy studies under a real Slurm, beginning with the commands of docs/users/studies.md."""

import csv
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpuhooks.hardware.simulator import physics
from gpuhooks.hardware.simulator.models import MODELS
from support import spank
from support.cluster import PATH, SLOWNESS, public_folder
from support.depth import IS_LONG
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
            simulate={"gpus": "4xa100", "meter": "cray"},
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


# Four runs go wrong the first time, and each then takes less energy than a whole run does.
SOLVER = f"""\
load='gpuhooks simulate load --amount'
[ -n "$SLURM_RESTART_COUNT" ] && exec $load 0.1  # from its checkpoint
[ -e retrying ] || case $GPUHOOKS_SWEEP_RUN in
    1260MHz-1) exit 1 ;;
    510MHz-? | default-1) echo $SLURM_JOB_ID >$GPUHOOKS_SWEEP_RUN.held; exec ./hold ;;
esac
exec $load {AMOUNT_S}
"""


def requeue(lab, job):
    lab.slurm.run("scontrol", "requeue", job, check=True)


def restart_last(lab, job):
    """Slurm would wait two minutes. 22.05 runs this Prolog only on a node that has been quiet."""
    queue = ("squeue", "--noheader", "--format=%i %T")
    alone = [job, "PENDING"]
    lab.slurm.until(lambda: lab.slurm.run(*queue).stdout.split() == alone, "the others' end", 180)
    time.sleep(2.1)
    lab.slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now", check=True)


def overheat(lab, job):
    (index,) = (gpu["nvml_index"] for gpu in lab.report(job)["gpus"] if gpu["node"] == "n2")
    lab.sim("n2").sicken(index, "slowdown", 0x20)
    lab.wait_for_samples(job, "n2", ticks=2)
    lab.sim("n2").sicken(index, "slowdown", 0)
    lab.finish(job)


def spoil_the_held_runs(lab):
    """In the order in which they start, since the others may be waiting for their GPUs."""
    todo = {
        "510MHz-1.held": lambda lab, job: lab.slurm.time_out(job),
        "510MHz-2.held": overheat,
        "default-1.held": requeue,
    }
    while todo:
        name, *_ = lab.until(lambda: [n for n in todo if (lab.work / n).exists()], "a held run")
        todo.pop(name)(lab, lab.noted(name))
    restart_last(lab, lab.noted("default-1.held"))


def test_the_guide_names_four_spoiled_runs_and_then_finds_the_simulators_optimum(lab):
    lab.write_command("solver", SOLVER)
    (lab.work / "params.toml").write_text("steps = 500\n")
    # Only this interpreter has matplotlib and tqdm. The jobs use the nodes' installation.
    login = f"import sys; sys.path[0] = '{lab.installation.lib}'; import gpuhooks.__main__"
    login = f'gpuhooks() {{ {sys.executable} -c "{login}" "$@"; }}\n'
    write_job, submit, *others = re.findall(r"(?s)```sh\n(.*?)```", GUIDE)
    with ThreadPoolExecutor() as pool:
        script = login + write_job.replace("set -e\n", "") + submit
        submitting = pool.submit(shell, lab, script, status=1)
        try:
            spoil_the_held_runs(lab)
        except BaseException:
            lab.slurm.cancel_jobs()
            raise
        said = submitting.result().stderr
    assert all(text in said for text in ("9/9", "3 of 8 runs ended but", "1 of 8 runs failed"))

    study = json.loads(shell(lab, "gpuhooks sweep report sweep-job --json").stdout)
    warm_up, *runs = study["each_run"]
    assert (warm_up["setting"], warm_up["repeat"], warm_up["used"]) == ("default", 0, False)
    assert min(run["started_at"] for run in runs) > warm_up["started_at"] + AMOUNT_S
    spoiled = {(run["setting"], run["repeat"]): run["spoiled"] for run in runs if not run["used"]}
    expected = {
        ("510 MHz", 1): "ended by Slurm: TIMEOUT",
        ("510 MHz", 2): "throttled: n2:",
        ("1260 MHz", 1): "a step failed",
        ("default", 1): "it was requeued",
    }
    assert {run: len(its) for run, its in spoiled.items()} == dict.fromkeys(expected, 1), spoiled
    assert {run: its[0][: len(expected[run])] for run, its in spoiled.items()} == expected, spoiled
    assert (len(study["spoiled"]), study["least_energy"]["clock_mhz"] != 510) == (4, True)
    assert any("shared a node" in warning for warning in study["warnings"])

    (lab.work / "retrying").touch()
    done = shell(lab, login + submit.replace("--warm-up", "--retry") + "".join(others))
    assert "8 runs, 4 to start" in done.stderr
    least = re.findall(r"Least energy: +(\d+ \w+|default)", done.stdout)
    assert least[0] == "510 MHz"
    assert least[1] in ("1260 MHz", "default")  # with the rest of the nodes
    assert "with the hosts' measured energy" in done.stdout
    assert least[3:] in (["150 W", "1200 MHz"], ["400 W", "1200 MHz"])
    assert (lab.work / "energy.pdf").read_bytes().startswith(b"%PDF")
    with open(lab.work / "energy.csv") as file:
        assert [row["runs"] for row in csv.DictReader(file)] == ["2"] * 4

    study = json.loads(shell(lab, "gpuhooks sweep report sweep-job --json").stdout)
    clocks = [setting["clock_mhz"] or 1410 for setting in study["settings"]]
    assert (study["runs"], study["spoiled"], study["simulated"]) == (8, [], True)
    # 510 MHz leads by more than what four seconds more of start-up would cost.
    assert study["least_energy"]["clock_mhz"] == min(clocks, key=lambda mhz: ideal(mhz)[2]) == 510
    assert (study["least_energy"]["on_edge"], study["reference"]["setting"]) == (False, "default")
    for setting, clock in zip(study["settings"], clocks):
        mhz, seconds, joules, idle_w = ideal(clock)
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

    assert "8 runs, 0 to start\n" in shell(lab, submit).stderr


def submitted(lab, options, status=0):
    done = shell(lab, f"gpuhooks sweep submit --json {options}", user=USER, status=status)
    return json.loads(done.stdout)["runs"]


def test_with_no_plugin_the_comment_is_kept_and_a_cancelled_run_is_resumed(lab):
    header = '#SBATCH --gres=gpu:1 --comment "Ann\'s run #2, gpu-clock=900" # why\n'
    lab.write_command("held.sh", header + "./hold")
    command = "--gpu-clock 705,1005 --same-nodes held.sh"
    refused = shell(lab, "gpuhooks sweep submit --gpu-clock 705,default held.sh", status=2)
    assert "take the job's own gpu-clock request out" in refused.stderr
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


def test_a_run_that_locks_no_clock_declines_auto_unless_the_job_asks_for_it(lab):
    submit = "gpuhooks sweep submit --dry-run"
    lab.write_command("plain.sh", "#SBATCH --comment=gpu-clock=default\ntrue")
    lab.write_command("auto.sh", "#SBATCH --comment=gpu-clock=auto\ntrue")
    declined = shell(lab, f"{submit} --gpu-clock default plain.sh").stdout
    assert "'--comment=gpu-clock=default gpu-slowdown=0'" in declined
    assert "auto gpu-clock=705'" in shell(lab, f"{submit} --gpu-clock 705 auto.sh").stdout
    refused = shell(lab, f"{submit} --gpu-power 200 auto.sh", status=2)
    assert "the job asks for gpu-clock=auto" in refused.stderr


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


@pytest.mark.skipif(not IS_LONG, reason="only `make test-long` runs this")
def test_a_run_in_which_slurm_refused_one_of_two_sruns_does_not_win(lab):
    load = f"gpuhooks simulate load --amount {AMOUNT_S}"
    lab.write_command(
        "two-steps",
        "#SBATCH --gres=gpu:1\n"
        '[ "$GPUHOOKS_SWEEP_RUN" = 1410MHz-2 ] && more=--nodes=9\n'
        f"srun $more {load}\nsrun {load}\n",
    )
    shell(lab, "gpuhooks sweep submit --gpu-clock 1005,1410 --repeat 2 --wait two-steps || :")
    study = json.loads(shell(lab, "gpuhooks sweep report sweep-two-steps --json").stdout)
    (spoiled,) = (run for run in study["each_run"] if not run["used"])
    assert (spoiled["setting"], spoiled["repeat"]) == ("1410 MHz", 2)
    assert spoiled["spoiled"][0].startswith("it left out some of the work")
