"""Under a real Slurm: who asks it what and when, and what is known while it is silent."""

import json
import re
import shutil

import pytest

from support.cluster import NODES, SLOWNESS
from support.records import write_record
from support.site import ALLOW
from support.slurm_site import OTHER_USER, USER, open_lab

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-facts")]

GPU = "--gres=gpu:1"
NO_SLURM = {"PATH": "/nowhere"}


@pytest.fixture(scope="module")
def shared_lab(installation):
    with open_lab(installation, extra_conf="PrologFlags=Alloc", accounting=True) as lab:
        lab.slurm.run("sacctmgr", "--immediate", "add", "qos", "benchmark", check=True)
        yield lab


def stored(lab, job):
    return json.loads(lab.cli("report", job, "--json", env=NO_SLURM).stdout)


def test_only_the_first_node_asks_once_at_the_start_and_the_others_never(lab):
    lab.slurm.run("sdiag", "--reset", check=True)
    job = lab.start("-N2", GPU, "--job-name=wide", "--time=90", "--cpus-per-task=3")
    for node in NODES:
        lab.wait_for_samples(job, node)
        lab.events(node)
    lab.until(lambda: stored(lab, job)["name"], "Slurm's answer")
    report = stored(lab, job)
    calls = re.findall(r"REQUEST_JOB\w*INFO\w* .*count:(\d+)", lab.slurm.run("sdiag").stdout)
    assert sum(map(int, calls)) == 1
    facts = [report[key] for key in ("name", "qos", "time_limit_s", "cpus", "state")]
    assert facts == ["wide", "normal", 5400, 6, None]

    lab.finish(job)
    lab.assert_at_rest(*NODES)
    assert [path.parent.suffix for path in lab.spool.glob(f"*/{job}/*/slurm.json")] == [".n1"]
    assert stored(lab, job)["exit_code"] == 0


def test_while_the_controller_is_silent_the_end_is_unknown_and_it_is_filed_afterwards(lab):
    (archive := lab.folder / "archive").mkdir(exist_ok=True)
    archive.chmod(0o1777)
    lab.configure(paths={"archive": str(archive)})
    job = lab.start("-wn1", GPU)
    lab.until(lambda: stored(lab, job)["name"], "Slurm's answer")

    def lines():
        found = (path.read_text() for path in archive.glob("ledger/n1/*.jsonl"))
        return [json.loads(x) for text in found for x in text.splitlines() if f'"{job}"' in x]

    epilog = lab.hooks / "epilog"
    text = epilog.read_text()
    gate = f"touch {lab.work}/came; until [ -e {lab.work}/down ]; do /bin/sleep 0.1; done"
    epilog.write_text(text.replace("\nours()", f"\n{gate}\nours()"))
    (lab.work / f"{job}.go").touch()
    lab.until((lab.work / "came").exists, "the Epilog")
    with lab.slurm.controller_down():
        (lab.work / "down").touch()
        lab.until(lambda: lines() and list(archive.glob(f"*/{job}/*/summary.json")), "the sinks")
        lab.until(lambda: "slurm_unanswered" in lab.logged(), "the complaint")
        done = lab.cli("report", job)
        assert ("end unknown" in done.stdout, "only Slurm knows" in done.stderr) == (True, True)
        assert "state" not in lines()[0]
    lab.slurm.wait(job)
    lab.write_command("epilog", text).rename(epilog)
    lab.assert_at_rest(*NODES)
    assert lines()[-1]["state"] == "COMPLETED"
    (copy,) = archive.glob(f"*/{job}/*/slurm.json")
    assert json.loads(copy.read_text())["state"] == "COMPLETED"


def test_a_reader_asks_for_what_the_records_lack_and_believes_no_other_users_folder(lab):
    array = lab.submit(GPU, "--array=1-2", "--job-name=train", script="exit 4")
    other = lab.submit(GPU, script="true", user=OTHER_USER)
    lab.slurm.wait(array), lab.slurm.wait(other)
    lab.assert_at_rest(*NODES)
    for path in [*lab.spool.glob("*/*/*/slurm.json"), *lab.spool.glob("*/.arrays")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    (record,) = lab.records(other)
    forged = record.parents[1] / array / record.name
    shutil.copytree(record, forged)
    summary = json.loads((record / "summary.json").read_text())
    summary |= {"job_id": array, "started_at": summary["started_at"] + 60, "slurm": None}
    (forged / "summary.json").write_text(json.dumps(summary))

    for user in (USER, None):
        elements = lab.report(array, user=user)["elements"]
        assert [(e["array_task_id"], e["name"], e["state"]) for e in elements] == [
            ("1", "train", "FAILED"), ("2", "train", "FAILED"),
        ]  # fmt: skip


def test_rules_and_exemptions_go_by_qos(lab):
    idle = {"warn_after": f"{SLOWNESS:g}s", "cancel_after": f"{2 * SLOWNESS:g}s"}
    rules = [{"match": {"qos": "bench*"}, "allow": ALLOW}, {"match": {}}]
    lab.configure(
        rules=rules, idle={**idle, "exempt": [{"qos": "benchmark", "partition": "other"}]}
    )
    request = ("-wn1", GPU, "--comment=gpu-power=300")
    exempt = lab.start("-wn2", GPU, "--qos=benchmark", "--partition=other")
    granted = lab.start(*request, "--qos=benchmark")
    assert lab.changed() == {0: {"power": 300}}
    refused = lab.submit(*request, script="true")
    assert lab.slurm.wait(refused)["JobState"] != "COMPLETED"
    assert lab.report(refused)["gpus"][0]["rule"] == 2
    assert lab.slurm.wait(granted)["JobState"] == "CANCELLED"
    assert lab.finish(exempt) == "COMPLETED"
    assert "gpuhooks" not in lab.slurm.output(exempt)


def test_an_exemption_by_qos_holds_where_no_rule_needs_the_qos(lab):
    idle = {"warn_after": f"{SLOWNESS:g}s", "cancel_after": f"{2 * SLOWNESS:g}s"}
    lab.configure(idle={**idle, "exempt": [{"qos": "Benchmark"}]})
    exempt = lab.start("-wn1", GPU, "--qos=benchmark")
    assert lab.slurm.wait(lab.start("-wn1", GPU))["JobState"] == "CANCELLED"
    assert (lab.finish(exempt), lab.slurm.output(exempt)) == ("COMPLETED", "")


def test_an_attempt_that_is_requeued_at_once_is_settled(lab):
    """The database may never learn when it began."""
    job = lab.start(GPU)
    lab.slurm.run("scontrol", "requeue", job, check=True)
    lab.until(lambda: lab.slurm.job(job)["JobState"] == "PENDING", "the requeue")
    lab.assert_at_rest(*NODES)
    assert [stored(lab, job)[key] for key in ("ended_by", "exit_code")] == ["REQUEUED", None]


def test_a_running_jobs_hours_stand_still_while_it_is_suspended(lab):
    job = lab.start("-wn1", GPU)
    lab.wait_for_samples(job, ticks=5)
    lab.slurm.run("scontrol", "suspend", job, check=True)
    ran_s = int(lab.slurm.job(job)["RunTime"].rpartition(":")[2])
    lab.until(lambda: lab.report(job)["duration_s"] > ran_s + 5, "the record to go on")
    report = lab.report(job)
    assert (report["gpu_hours"] * 3600, report["suspended_s"] > 2) == (
        pytest.approx(ran_s + 1, abs=0.01),
        True,
    )


def test_wait_is_for_the_job_that_has_the_id_now(lab):
    job = lab.submit(GPU, "--hold", script="true")
    write_record(lab.spool, job, days_ago=30, name="older", exit_code=0, cluster="lab")
    done = lab.cli("report", job, "--wait=0s", check=False)
    assert (done.returncode, done.stdout, "no record yet" in done.stderr) == (1, "", True)
    lab.slurm.run("scontrol", "release", job, check=True)
    assert lab.report(job, "--wait")["state"] == "COMPLETED"
