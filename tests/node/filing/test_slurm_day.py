"""A mixed day under a real slurmdbd. What the records say of each job is held against sacct."""

import json

import pytest

from support.cluster import NODES
from support.ledgers import being
from support.slurm_site import OTHER_USER, USER, open_lab

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

CONF = """
AccountingStorageTRES=gres/gpu,gres/shard
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
SHARDS_A_GPU = 16
FIELDS = ("JobIDRaw", "JobID", "JobName", "User", "State", "ExitCode", "DerivedExitCode", "QOS",
          "ElapsedRaw", "AllocTRES", "Submit", "Start", "End", "Elapsed")  # fmt: skip
AS_SACCT = {"JobID": "job_id", "State": "state", "Submit": "submit", "Start": "start",
            "End": "end", "Elapsed": "elapsed"}  # fmt: skip
GPU = "--gres=gpu:1"
NO_SLURM = {"PATH": "/nowhere"}  # so that a report shows what the nodes have stored


@pytest.fixture
def lab(installation):
    options = {"node_gres": f"gpu:4,shard:{4 * SHARDS_A_GPU}", "accounting": True}
    with open_lab(installation, extra_conf=CONF, **options) as lab:
        lab.write_command("begin", 'touch "$SLURM_JOB_ID.began"; ./hold')
        yield lab
        lab.assert_no_crash()


def in_foreground(lab, command, name, *argv):
    """Start srun or salloc, and return its process and its job's id."""
    process = lab.slurm.popen(command, f"--job-name={name}", GPU, *argv, user=USER)
    job = lab.job_named(name)
    lab.until((lab.work / f"{job}.began").exists, f"the step of job {job}")
    return process, job


def jobs_that_end_by_themselves(lab):
    follow_up = f"sbatch {GPU} --job-name=evaluate --output=/dev/null --wrap=true"
    jobs = [
        lab.submit(GPU, "--job-name=two\nlines|FAILED|", script="true"),
        lab.submit(GPU, script="exit 3"),
        lab.submit(GPU, script="kill -KILL $$"),
        lab.submit(GPU, script="srun false; echo done"),
        lab.submit(GPU, ":", GPU, script="sleep 1"),
        array := lab.submit(GPU, "--array=0-2", "--job-name=train", script=follow_up),
    ]
    inherited = (f"SLURM_ARRAY_JOB_ID={array}", "SLURM_ARRAY_TASK_ID=0")
    jobs.append(lab.submit(GPU, script="true", user=OTHER_USER, exported=inherited))
    for command, *argv in (
        ("srun", "true"),
        ("srun", "false"),
        ("salloc", "sh", "-c", "srun true; exit 5"),
    ):
        lab.slurm.run(command, GPU, *argv, user=USER)
    for job in jobs:
        lab.slurm.wait(job)
    return array


def jobs_that_slurm_ends(lab):
    loud = 'trap "yes | head -c 70000; exit 0" TERM; ./hold & wait'
    late, cancelled = lab.start(GPU, script=loud), lab.start(GPU)
    srun, late_step = in_foreground(lab, "srun", "late-step", "./begin")
    salloc, cancelled_shell = in_foreground(lab, "salloc", "cancelled-shell", "srun", "./begin")
    with srun, salloc:
        lab.slurm.run("scancel", cancelled, cancelled_shell, user=USER, check=True)
        for job in (late, late_step):
            lab.slurm.time_out(job)
        srun.communicate(), salloc.communicate()


def jobs_that_are_interrupted(lab):
    """Return the job that was suspended."""
    shards = [lab.start("-wn1", f"--gres=shard:{count}") for count in (1, 15)]
    wide = lab.start("-N2", GPU, script="srun ./work")
    pausing, requeued = lab.start("-wn1", GPU), lab.start("-wn1", GPU)
    for node in NODES:
        lab.worker(wide, node)
    lab.slurm.run("scontrol", "suspend", f"{wide},{pausing}", check=True)

    victims = [
        lab.start("-wn2", GPU, option) for option in ("--no-requeue", "--requeue", "--no-requeue")
    ]
    # An attempt that is requeued before the database has its start gets no elapsed time there.
    lab.until(lambda: victims[-1] in {row["JobIDRaw"] for row in sacct(lab)}, "the accounting")
    lab.slurm.run("scontrol", "requeue", requeued, check=True)
    urgent = lab.submit("-wn2", "--gres=gpu:3", "--partition=urgent", script="true")
    lab.slurm.wait(urgent)
    for job in (requeued, victims[1]):
        (lab.work / f"{job}.go").touch()
        lab.until(lambda job=job: lab.slurm.job(job)["JobState"] == "PENDING", "the requeue")
    lab.wait_for_samples(wide, ticks=25)
    # Slurm would wait two minutes. 22.05 runs this Prolog only on a node that has been quiet.
    lab.slurm.run("scontrol", "update", f"JobId={requeued}", "StartTime=now", check=True)
    lab.slurm.wait(requeued)
    lab.slurm.run("scontrol", "resume", wide, check=True)
    lab.slurm.run("scancel", pausing, victims[1], check=True)
    lab.wait_for_samples(wide, ticks=5)
    for job in (*shards, wide):
        lab.finish(job)
    return wide


def a_node_fails(lab):
    alone = lab.start("-wn1", "--gres=shard:1")
    srun, job = in_foreground(lab, "srun", "on-failed-node", "-wn2", "./begin")
    with srun:
        lab.wait_for_samples(job, "n2")
        lab.slurm.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test", check=True)
        srun.communicate()
    lab.slurm.run("scontrol", "update", "NodeName=n2", "State=RESUME")
    lab.finish(alone)


def sacct(lab):
    """A row for each attempt that started."""
    options = ("-aDXnp", "--delimiter=<>", "--starttime=now-1hour", f"--format={','.join(FIELDS)}")
    cells = lab.slurm.run("sacct", *options, check=True).stdout.split("<>")[:-1]
    rows = [
        dict(zip(FIELDS, map(str.strip, cells[at:]))) for at in range(0, len(cells), len(FIELDS))
    ]
    return [row for row in rows if row["AllocTRES"] and row["Start"][0].isdigit()]


def gpus_in(row):
    tres = dict(item.split("=") for item in row["AllocTRES"].split(","))
    if "gres/shard" in tres:
        return int(tres["gres/shard"]) / SHARDS_A_GPU
    return int(tres["gres/gpu"])


def as_sacct_would_say(report):
    job_id = report["job_id"]
    if report["array_job_id"]:
        job_id = f"{report['array_job_id']}_{report['array_task_id']}"
    if report["het_job_id"]:
        job_id = f"{report['het_job_id']}+{report['het_job_offset']}"
    return {
        "JobID": job_id,
        "User": report["user"],
        "State": report["state"],
        "QOS": report["qos"],
        "ElapsedRaw": str(report["elapsed_s"]),
    }


def test_every_job_of_a_mixed_day_is_as_sacct_has_it(lab, cli):
    array = jobs_that_end_by_themselves(lab)
    jobs_that_slurm_ends(lab)
    suspended = jobs_that_are_interrupted(lab)
    a_node_fails(lab)
    lab.slurm.wait_idle()
    lab.assert_at_rest(*NODES)
    lab.until(lambda: all(row["State"] != "RUNNING" for row in sacct(lab)), "the accounting")

    rows = sacct(lab)
    listed = json.loads(lab.cli("jobs", "--all-users", "-n99", "--json", env=NO_SLURM).stdout)
    reports = {(report["job_id"], report["attempt"]): report for report in listed}
    assert sorted(job for job, _ in reports) == sorted(row["JobIDRaw"] for row in rows)
    seconds, attempts = {}, {}
    for row in rows:
        job, state = row["JobIDRaw"], row["State"].split()[0]
        attempts[job] = attempts.get(job, -1) + 1
        report, elapsed_s = reports[job, attempts[job]], int(row["ElapsedRaw"])
        ours = as_sacct_would_say(report)
        assert ours == {name: {**row, "State": state}[name] for name in ours}
        assert report["name"] == row["JobName"].replace("\n", r"\x0a")
        assert sum(gpu["share"] for gpu in report["gpus"]) == gpus_in(row), row
        if state in ("COMPLETED", "FAILED"):
            status = f"{report['exit_code'] or 0}:{report['exit_signal'] or 0}"
            assert status == row["ExitCode"], row
            assert report["ended_by"] is None
            # The database misses the failure of a lone srun's step if its job ends first.
            if state == "COMPLETED":
                failed = row["DerivedExitCode"] != "0:0"
                assert report["steps_failed"] == (None if failed and report["attempt"] else failed)
        else:
            assert (report["ended_by"], report["exit_code"]) == (state, None)
        # A record begins with its Prolog, which a busy machine starts late.
        assert -8 <= report["gpu_hours"] * 3600 / gpus_in(row) - elapsed_s <= 1.01, row
        seconds[job] = seconds.get(job, 0) + report["gpu_hours"] * 3600
    states = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "REQUEUED", "NODE_FAIL"}
    assert {report["state"] for report in listed} == states
    assert {1 / 16, 15 / 16, 1, 2, 3} == set(map(gpus_in, rows))

    options = ("--root", lab.folder, "--config", lab.config_path, "--by", "job", "--json")
    usage = json.loads(cli("usage", *options).out)
    billed = {row["job_id_raw"]: row["gpu_hours"] * 3600 for row in usage["rows"]}
    assert billed == pytest.approx(seconds, abs=0.02)
    assert (usage["total"]["jobs"], usage["total"]["estimated_gpu_hours"]) == (len(seconds), 0)
    for row in usage["rows"]:
        last = [each for each in rows if each["JobIDRaw"] == row["job_id_raw"]][-1]
        theirs = [last[name].split()[0] for name in AS_SACCT]
        assert [row[key] for key in AS_SACCT.values()] == theirs
    by_qos = json.loads(cli("usage", *options, "--by", "qos").out)["rows"]
    assert [row["qos"] for row in by_qos] == ["normal"]
    cli("usage", *options, "--mine")  # for its imports
    with being(USER):
        own = json.loads(cli("usage", *options).out)["rows"]
    assert own == [pytest.approx(row) for row in usage["rows"] if row["user"] == USER]

    paused = reports[suspended, 0]
    assert paused["suspended_s"] >= 5
    assert paused["duration_s"] - paused["gpu_hours"] * 3600 / 2 >= 5
    assert "suspended for" in lab.cli("report", suspended).stdout
    elements = json.loads(lab.cli("report", array, "--json", env=NO_SLURM).stdout)["elements"]
    assert [(each["name"], each["array_task_id"]) for each in elements] == [
        ("train", n) for n in "012"
    ]
    assert [report["exit_code"] for report in listed if report["steps_failed"]].count(0) == 1
    assert sum(report["name"] == "evaluate" for report in listed) == 3
