"""Under a real slurmdbd: jobs' summaries in sacct, as the real reportseff reads them."""

import json
import os
import shutil
import sys

import pytest

from gpuhooks.node.filing.sacct.figures import part_of
from gpuhooks.node.filing.sacct.merge import Outcome, merge
from gpuhooks.records import admin_comment, store
from gpuhooks.slurm import admin_comments
from gpuhooks.slurm.clients import Clients
from support.cluster import NODES
from support.slurm_site import USER, open_lab

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-sacct")]

ON = {"sacct": True}
GPU = "--gres=gpu:1"
# Each node and each element has figures of its own.
LOAD = """\
n=$((${{SLURM_ARRAY_TASK_ID:-0}} + SLURM_NODEID + 1))
{gpuhooks} simulate load --gpu 0 --memory $((n * 9000)) --seconds 3600 &
echo $! >"$SLURM_JOB_ID.$SLURMD_NODENAME.0.pid"
./hold
kill $!
"""


@pytest.fixture(scope="module")
def shared_lab(installation):
    with open_lab(installation, extra_conf="PrologFlags=Alloc", accounting=True) as lab:
        lab.write_command("load", LOAD.format(gpuhooks=installation.gpuhooks))
        yield lab


def comments(lab, job, *options):
    sacct = ("sacct", "-XnP", "-o", "JobID,AdminComment", "-j", job, *options)
    return [line.split("|") for line in lab.slurm.run(*sacct, check=True).stdout.splitlines()]


def writes(lab):
    listed = lab.slurm.run("sacctmgr", "-nP", "list", "transactions", "format=Info", check=True)
    return listed.stdout.count("admin_comment=")


def reportseff(lab, *jobs):
    main = "from reportseff.console import main; main()"
    options = ("--parsable", "--no-color", "--format=JobID,GPUEff,GPUMem")
    done = lab.slurm.run(sys.executable, "-c", main, *options, *jobs, check=True)
    rows = (line.split("|") for line in done.stdout.split()[1:])
    return {job: [cell.rstrip("%") for cell in cells] for job, *cells in rows}


def on_login_node(lab, *argv, **options):
    """It shares no disk with the nodes."""
    env = {"GPUHOOKS_ROOT": str(lab.folder / "login")}
    return lab.cli("report", *argv, node="login", user=USER, env=env, **options)


def gpu_figures(report):
    return [report["efficiency"][key] for key in ("gpu_util_pct", "gpu_memory_pct")]


def test_reportseff_and_a_login_node_get_the_figures_of_our_report(lab):
    lab.configure(accounting=ON)
    wide = lab.start("-N2", "--gres=gpu:2", "--job-name=wide", script="srun ./load")
    array = lab.submit(GPU, "--array=1-2", script="./load")
    squeue = ("squeue", "-hr", "-tR", "-j", array, "-o", "%A %N")
    lab.until(lambda: len(lab.slurm.run(*squeue).stdout.split()) == 4, "the elements")
    places = [line.split() for line in lab.slurm.run(*squeue).stdout.splitlines()]
    for job, node in [*places, *((wide, node) for node in NODES)]:
        lab.worker(job, node)
        lab.wait_for_samples(job, node)
    for job in (wide, *dict(places)):
        (lab.work / f"{job}.go").touch()
    waited = json.loads(on_login_node(lab, wide, "--wait=1m", "--json").stdout)
    lab.slurm.wait(array), lab.slurm.wait(wide)
    lab.assert_at_rest(*NODES)

    reports = {job: lab.report(job) for job in (wide, f"{array}_1", f"{array}_2")}
    printed = reportseff(lab, wide, array)
    assert printed.keys() == reports.keys()
    for job, report in reports.items():
        assert min(gpu_figures(report)) > 5
        # reportseff rounds each node's mean, and then their mean.
        assert [*map(float, printed[job])] == pytest.approx(gpu_figures(report), abs=0.101)
        stored = json.loads(on_login_node(lab, job, "--json").stdout)
        assert (report["source"], stored["source"]) == ("records", "accounting")
        same = ("job_id", "name", "user", "nodes", "energy_j", "complete", "simulated", "exit_code")
        assert [stored[key] for key in same] == [report[key] for key in same]
        assert gpu_figures(stored) == gpu_figures(report)
        known = report["efficiency"] | {"quiet_pct": None}
        assert stored["efficiency"] == pytest.approx(known, abs=0.101)
    assert len({figures[1] for figures in printed.values()}) == 3
    assert waited["energy_j"] == reports[wide]["energy_j"]

    page = on_login_node(lab, wide).stdout
    assert ("SIMULATED" in page, "Slurm's accounting" in page) == (True, True)
    elements = json.loads(on_login_node(lab, array, "--json").stdout)["elements"]
    assert [element["array_task_id"] for element in elements] == ["1", "2"]
    assert json.loads(on_login_node(lab, "--json").stdout)["job_id"] in (wide, *dict(places))
    assert "leave --html out" in on_login_node(lab, wide, "--html=-", check=False).stderr
    results = json.loads(lab.cli("doctor", "--json", check=False).stdout)
    assert [result["level"] for result in results if result["check"] == "sacct"] == ["ok"]


def test_with_a_shared_ledger_a_job_is_written_once_and_a_sites_value_stays(lab):
    (archive := lab.folder / "archive").mkdir(exist_ok=True)
    archive.chmod(0o1777)
    lab.configure(accounting=ON, paths={"archive": str(archive)})
    before = writes(lab)
    marked = lab.start(GPU)
    lab.slurm.run("scontrol", "update", f"jobid={marked}", "AdminComment=Ticket 7", check=True)
    wide = lab.submit("-N2", GPU, script="true")
    mixed = lab.submit("-wn1", GPU, ":", "-wn2", "--gres=gpu:2", script="true")
    lab.finish(marked), lab.slurm.wait(wide), lab.slurm.wait(mixed)
    lab.assert_at_rest(*NODES)

    assert comments(lab, marked) == [[marked, "Ticket 7"]]
    assert "sacct_skipped" in lab.logged("n1") | lab.logged("n2")
    stored = {job: admin_comment.ours(value) for job, value in comments(lab, f"{wide},{mixed}")}
    assert {
        job: ({name: len(node.gpus) for name, node in found.nodes.items()}, found.missing_nodes)
        for job, found in stored.items()
    } == {
        wide: ({"n1": 1, "n2": 1}, []),
        f"{mixed}+0": ({"n1": 1}, []),
        f"{mixed}+1": ({"n2": 2}, []),
    }
    assert lab.report(f"{mixed}+1")["nodes"] == ["n2"]
    assert (writes(lab) - before, list(archive.glob("ledger/*/sacct/*"))) == (3, [])
    shutil.rmtree(archive)


def test_a_late_write_stays_off_the_next_attempt_and_a_lone_node_says_what_lacks(lab, monkeypatch):
    job = lab.submit("-N2", GPU, script="true")
    lab.slurm.wait(job)
    lab.assert_at_rest(*NODES)
    assert comments(lab, job) == [[job, ""]]  # the key is off
    monkeypatch.setenv("PATH", os.pathsep.join([lab.slurm.env["PATH"], os.environ["PATH"]]))
    clients = Clients(str(lab.slurm.conf))
    (record,) = lab.spool.glob(f"*/{job}/*.n2")
    own = store.load_summary(str(record))

    def once():
        return merge(clients, own, {"n2": part_of(own)}, list(NODES), again=False).outcome

    lab.until(lambda: once() is Outcome.WROTE, "the job's row")
    report = json.loads(on_login_node(lab, job, "--json").stdout)
    facts = [report[key] for key in ("missing_nodes", "complete", "energy_partial")]
    assert facts == [["n1"], False, True]
    assert "n1: missing" in on_login_node(lab, job).stdout

    (first,) = admin_comments.read(clients, ("-j", job))
    lab.slurm.run("scontrol", "requeue", job, check=True)
    lab.slurm.run("scancel", job, check=True)
    lab.until(lambda: len(comments(lab, job, "-D")) == 2, "the next attempt's row")
    assert (once(), comments(lab, job)) == (Outcome.REQUEUED, [[job, ""]])
    # As if the requeue had come between the look and the write.
    admin_comments.write(clients, first.row, first.comment)
    assert comments(lab, job) == [[job, first.comment]]
    assert "no record" in on_login_node(lab, job, check=False).stderr
    assert (once(), comments(lab, job)) == (Outcome.REQUEUED, [[job, ""]])


def test_a_summary_waits_for_slurmdbd_and_holds_up_no_other_sink_but_off_drops_it(lab):
    lab.configure(accounting=ON)

    def end(job):
        lab.finish(job)
        complaint = {"event": "sacct_failed", "job": job}.items()
        lab.until(lambda: any(event.items() >= complaint for event in lab.events()), "a complaint")

    dropped, kept = (lab.start("-wn1", GPU) for _ in range(2))
    with lab.slurm.accounting_out_of_reach():
        end(dropped)
        ledger = lab.folder.glob("var/lib/gpuhooks/n1/ledger/*.jsonl")
        assert any(f'"{dropped}"' in path.read_text() for path in ledger)
        assert "on their way to sacct: 1" in lab.cli("status").stdout
        lab.configure(accounting=ON, mode="off")
        lab.until(lambda: not lab.processes("filing"), "the lane to end")
        lab.configure(accounting=ON)
        end(kept)
    lab.assert_at_rest(*NODES)
    stored = {job: bool(value) for job, value in comments(lab, f"{dropped},{kept}")}
    assert stored == {dropped: False, kept: True}
