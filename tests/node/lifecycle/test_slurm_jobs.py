"""A job's GPUs are set, measured and put back under a real Slurm, however it starts and ends."""

import json
import os
import re
import shutil
from pathlib import Path

import psutil
import pytest

from support.cluster import NODES, SLOWNESS
from support.site import said
from support.slurm_site import REQUEST, SET, USER

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-jobs")]

TWO_BY_TWO = ("-N2", "--ntasks-per-node=2", "--gres=gpu:2", REQUEST)


def watch_four_tasks(lab, job):
    """Check the settings of a job whose four tasks run `work`. Return each load's place."""
    pids = {(node, task): lab.worker(job, node, task) for node in NODES for task in (0, 1)}
    minors = lab.minors(job)
    for node, task in pids:
        seen = lab.first_seen(job, node, task)
        assert [minor for minor in range(4) if seen[minor][0] == 1320] == minors[node]
        assert [minor for minor in range(4) if seen[minor][1] == 300] == minors[node]
        assert lab.changed(node) == dict.fromkeys(minors[node], SET)
    return {pid: (node, [lab.uuid(minors[node][task], node)]) for (node, task), pid in pids.items()}


def check_report(lab, job, places):
    report = lab.report(job, user=USER)
    assert (report["complete"], report["nodes"]) == (True, ["n1", "n2"])
    assert {p["pid"]: (p["node"], p["gpus"]) for p in report["processes"] if p["gpus"]} == places
    assert [(gpu["node"], [gpu["uuid"]]) for gpu in report["gpus"]] == list(places.values())
    for gpu in report["gpus"]:
        assert (gpu["sm_clock_mean_mhz"], gpu["energy_method"]) == (1320, "counter")
        assert 0 < gpu["energy_j"] <= 300 * report["duration_s"]
        assert [setting["restore"] for setting in gpu["settings"].values()] == ["done", "done"]
    assert report["energy_j"] == pytest.approx(sum(gpu["energy_j"] for gpu in report["gpus"]))
    assert [said(report, kind) for kind in ("foreign", "drift", "fault")] == ["", "", ""]
    assert [lab.changed(node) for node in NODES] == [{}, {}]
    return report


def test_a_batch_job_on_two_nodes_is_set_from_its_first_line_and_put_back(lab):
    neighbour = lab.start("-wn1", "--gres=gpu:1")  # so that the nodes' numbers differ
    first_line = f"{lab.installation.gpuhooks} simulate show --json >$SLURM_JOB_ID.n1.batch.gpus"
    job = lab.submit(*TWO_BY_TWO, script=f"{first_line}\nsrun ./work\nexit 3")
    places = watch_four_tasks(lab, job)
    assert lab.minors(job) == {"n1": [1, 2], "n2": [0, 1]}
    at_first = lab.first_seen(job, "n1", "batch")
    assert {minor for minor, seen in at_first.items() if seen == (1320, 300)} == {1, 2}

    assert lab.finish(job) == "FAILED"
    assert check_report(lab, job, places)["exit_code"] == 3
    assert (lab.written("n1"), lab.written("n2")) == ({1, 2}, {0, 1})
    page = lab.cli("report", job, user=USER).stdout
    assert all(word in page for word in ("n1", "n2", "exit 3", "1320", "SIMULATED"))
    assert lab.slurm.output(job) == ""
    assert lab.finish(neighbour) == "COMPLETED"


@pytest.mark.parametrize("command", [["srun"], ["salloc", "srun"]], ids=["srun", "salloc"])
def test_an_interactive_job_is_served_alike(lab, command):
    argv = [command[0], f"--job-name={command[0]}", *TWO_BY_TWO, *command[1:], "./work", 3]
    with lab.slurm.popen(*argv, user=USER) as client:
        job = lab.job_named(command[0])
        try:
            places = watch_four_tasks(lab, job)
        finally:
            lab.finish(job)
        client.communicate(timeout=60 * SLOWNESS)

    assert client.returncode == 3
    report = check_report(lab, job, places)
    assert (report["exit_code"], report["name"]) == (3, command[0])


@pytest.mark.parametrize("state", ["CANCELLED", "TIMEOUT"])
def test_a_job_that_slurm_ends_is_put_back_and_recorded(lab, state):
    job = lab.submit(*TWO_BY_TWO, script="srun ./work")
    places = watch_four_tasks(lab, job)
    if state == "TIMEOUT":
        lab.slurm.time_out(job)
    else:
        lab.slurm.run("scancel", job, user=USER, check=True)

    assert lab.slurm.wait(job)["JobState"] == state
    report = check_report(lab, job, places)
    # Slurm tells the Epilog of such a job that its exit code is 0.
    assert (report["ended_by"], report["exit_code"]) == (state, None)
    assert state in lab.cli("report", job, user=USER).stdout.splitlines()[0]


def test_the_end_of_one_job_touches_nothing_of_its_users_other_job(lab):
    short = lab.start("-wn1", "--gres=gpu:2", REQUEST, script="./work")
    long = lab.start("-wn1", "--gres=gpu:2", "--comment=gpu-clock=900", script="./work")
    pids = {job: lab.worker(job, "n1") for job in (short, long)}
    slow = {"clock": [900, 900]}
    assert lab.changed() == {0: SET, 1: SET, 2: slow, 3: slow}
    (sampler,), writes = lab.processes("sampler"), len(lab.sim().writes())

    assert lab.finish(short) == "COMPLETED"
    lab.wait_for_samples(long)
    assert lab.changed() == {2: slow, 3: slow}
    assert {index for index, _ in lab.sim().writes()[writes:]} == {lab.index(0), lab.index(1)}
    assert psutil.Process(pids[long]).status() != psutil.STATUS_ZOMBIE
    assert lab.processes("sampler") == [sampler]
    rows = json.loads(lab.cli("ps", long, "--json", user=USER).stdout)
    assert {row["pid"]: row["gpus"] for row in rows if row["gpus"]} == {pids[long]: [lab.uuid(2)]}

    assert lab.finish(long) == "COMPLETED"
    for job, other, minor in ((short, long, 0), (long, short, 2)):
        found = {process["pid"]: process["gpus"] for process in lab.report(job)["processes"]}
        assert found[pids[job]] == [lab.uuid(minor)]
        assert pids[other] not in found


def test_the_sampler_lives_outside_the_job_and_leaves_after_it(lab):
    job = lab.start("-wn1", "--gres=gpu:1")
    lab.wait_for_samples(job)
    (sampler,) = lab.processes("sampler")
    groups = Path(f"/proc/{sampler.pid}/cgroup").read_text()
    assert f"job_{job}" not in groups
    assert ("/system.slice/gpuhooks-sampler-n1-" in groups) == Path("/run/systemd/system").is_dir()

    lab.finish(job)
    lab.until(lambda: not lab.processes(), "the sampler to leave")


def test_a_job_with_no_gpu_leaves_no_trace(lab):
    events = [lab.events(node) for node in NODES]
    job, state, output = lab.batch("-N2", REQUEST, script="srun env | grep GPUHOOKS; echo ran")
    assert (state, output) == ("COMPLETED", "ran\n")
    assert lab.records(job) == []
    assert [lab.events(node) for node in NODES] == events


def test_a_node_that_runs_no_step_is_reported_as_idle(lab):
    job = lab.start("-N2", "--gres=gpu:1", REQUEST, script="./work")
    assert lab.changed("n2") == {0: SET}
    lab.worker(job, "n1")
    lab.wait_for_samples(job, "n1", ticks=8)
    lab.wait_for_samples(job, "n2")
    lab.finish(job)
    (idle,) = [f["message"] for f in lab.report(job)["findings"] if f["kind"] == "idle"]
    assert re.match(f"n2:{lab.index(0)}: .*no work", idle)


def test_the_summary_ends_a_batch_jobs_output_once(lab):
    lab.configure(summary="always")
    job = lab.start("-wn1", "-n2", "--gres=gpu:2", script="srun ./work; echo last")
    lab.worker(job, "n1")
    lab.wait_for_samples(job)
    lab.finish(job)

    last, figures, *rest = lab.slurm.output(job).splitlines()
    assert last == "last"
    assert figures.startswith("gpuhooks: 2 simulated GPUs on n1 for ")
    assert not any("gpuhooks report" in line for line in rest)  # There is no archive.
    assert sum("simulated GPUs" in line for line in rest) == 0


def test_a_job_submitted_from_a_step_of_another_is_a_job_of_its_own(lab):
    lab.configure(summary="always")
    inner = "sbatch --parsable -wn2 --gres=gpu:2 --comment=gpu-clock=1040 ./inner"
    lab.write_command("inner", 'srun -n1 echo step; echo "$GPUHOOKS_GPUS"; ./hold')
    _, _, output = lab.batch(
        "-wn1", "--gres=gpu:1", "--comment=gpu-clock=1040", script=f"srun {inner}"
    )
    (job,) = (line for line in output.splitlines() if line.isdecimal())
    lab.wait_for_samples(job, "n2")
    lab.finish(job)

    notice, step, gpus, figures, *_ = lab.slurm.output(job).splitlines()
    assert "1035" in notice
    assert (step, gpus) == ("step", f"{lab.uuid(0, 'n2')},{lab.uuid(1, 'n2')}")
    assert figures.startswith("gpuhooks: 2 simulated GPUs on n2")


def test_the_report_has_the_jobs_name_and_array_ids(lab):
    array, *_ = lab.batch("--array=4,7", "--job-name=my sweep", "--gres=gpu:1", script="true")
    reports = [lab.report(f"{array}_{task}", user=USER) for task in (4, 7)]
    assert [(r["name"], r["array_job_id"], r["array_task_id"]) for r in reports] == [
        ("my sweep", array, "4"),
        ("my sweep", array, "7"),
    ]
    assert reports[0]["job_id"] != reports[1]["job_id"]
    shutil.rmtree(lab.records(reports[0]["job_id"])[0].parent)
    assert lab.report(array, user=USER)["unrecorded_elements"] == 1


def test_ps_totals_the_memory_cgroup_that_slurm_made(lab):
    if not (lab.slurm.cgroups and os.path.exists("/sys/fs/cgroup/cgroup.controllers")):
        pytest.skip("under cgroup v1 the test cluster has no memory controller")
    # A step of its own, so that only the whole job's cgroup has both parts.
    lab.write_command("fill", 'x=$(printf "%032000000d" 0); echo full >"$SLURM_JOB_ID.$1"; ./hold')
    job = lab.start("-wn1", "--gres=gpu:1", script="./fill batch & srun ./fill step; wait")
    for part in ("batch", "step"):
        lab.noted(f"{job}.{part}")
    total = lab.cli("ps", job, "--pipe", user=USER).stdout.splitlines()[-1]
    (counter,) = Path("/sys/fs/cgroup").glob(f"system.slice/n1_*/job_{job}/memory.current")
    mib = int(re.fullmatch(r"Total\|\|(\d+)\|\|", total)[1])
    assert 61 < mib == pytest.approx(int(counter.read_text()) / 2**20, rel=0.1)
