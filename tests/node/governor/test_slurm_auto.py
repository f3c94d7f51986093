"""gpu-clock=auto under a real Slurm, on programs that the simulator plays from a table."""

import os
import signal

import pytest

from gpuhooks.node.capture import service
from gpuhooks.records import store
from support import curves
from support.cluster import SLOWNESS
from support.site import kinds, until

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.xdist_group("slurm-auto")]
WINDOW_S = 1.5 * SLOWNESS


def start(lab, program, *options):
    lab.configure(governor={"window": f"{WINDOW_S:g}s"}, capture={"interval": "1s"})
    (lab.work / "curves.csv").write_text(curves.table())
    load = f"{lab.installation.gpuhooks} simulate load --table curves.csv --phases {program}"
    script = f"srun {load} --sync $SLURM_JOB_ID.sync --seconds 3600 &\n./hold; kill $!"
    return lab.start("--gres=gpu:1", "--comment=gpu-clock=auto", *options, script=script)


def receipt(lab, job, node):
    (folder,) = map(str, lab.spool.glob(f"*/{job}/*.{node}"))
    return (totals := store.load_totals(folder) or store.load(folder).totals) and totals.governor


def settled(lab, job, node):
    def has_settled():
        return (its := receipt(lab, job, node)) and its.state in ("holding", "no_gain") and its

    return until(has_settled, f"job {job} to settle", timeout=80 * WINDOW_S)


def test_memory_bound_work_ends_at_a_low_clock_and_compute_bound_work_near_the_top(lab):
    low, high = start(lab, "memory", "--nodelist=n1"), start(lab, "compute", "--nodelist=n2")
    assert settled(lab, low, "n1").best_mhz <= 1300
    assert (settled(lab, high, "n2").best_mhz or 1980) >= 1860
    until(lambda: lab.changed("n1"), "the clock to be held")
    os.kill(service.announced_pid(lab.layout("n1")), signal.SIGKILL)
    lab.cli("recover")
    assert lab.changed("n1") == {}
    for job in (low, high):
        assert lab.finish(job) == "COMPLETED"
        report = lab.report(job)
        assert "drift" not in kinds(report)
        assert "governor" in {entry["source"] for entry in report["gpus"][0]["timeline"]}
    assert receipt(lab, low, "n1").saved_j > 0


@pytest.mark.long
def test_a_job_on_two_nodes_probes_together_and_survives_a_kill_in_each_state(lab):
    job = start(lab, "memory", "--nodes=2")
    for state in ("watching", "probing", "holding"):

        def is_there(state=state):
            its = receipt(lab, job, "n2")
            return its and its.state == state and (state == "watching" or lab.changed("n2"))

        until(is_there, state, timeout=120 * WINDOW_S)
        os.kill(service.announced_pid(lab.layout("n2")), signal.SIGKILL)
        lab.cli("recover", node="n2")
        assert lab.changed("n2") == {}
    assert settled(lab, job, "n1").best_mhz <= 1300
    assert lab.finish(job) == "COMPLETED"
