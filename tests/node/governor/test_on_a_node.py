"""gpu-clock=auto through the hooks and the sampler: who may have it, and what takes it away."""

import contextlib
import os
import signal
import time

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.node.capture import service
from gpuhooks.node.control import governed, wake
from gpuhooks.node.control.claims import Claims
from gpuhooks.records import store
from gpuhooks.system.proc import is_running, read_stat
from support.depth import kill_steps
from support.forkserver import ForkServer
from support.site import until
from support.workers import wait_for_workers

pytestmark = [pytest.mark.slow, pytest.mark.root]
AUTO = "gpu-clock=auto gpu-slowdown=50%"  # with which it need not wait for credit
QUICK = {"governor": {"window": "1.5s"}}


@contextlib.contextmanager
def working(node, job=7, minors=(0, 1), comment=AUTO, **config):
    node.configure(**{**QUICK, **config})
    node.prolog(job, ",".join(map(str, minors)), comment)
    with node.step(job, f"sh -c 'echo $$ >{node.folder}/{job}.pid; read -r _'"):
        path = node.folder / f"{job}.pid"
        pid = int(until(lambda: path.exists() and path.read_text(), "the job's process"))
        for minor in minors:
            node.sim().save_load(node.index(minor), Load(pid, "membw", 5190, time.monotonic()))
        yield


def locks(node):
    return {minor: its["clock"][1] for minor, its in node.changed().items() if "clock" in its}


def probing(node, count=2):
    until(lambda: len(locks(node)) == count, "a probe", timeout=60)


def receipt(node, job=7):
    folder = str(node.records(job)[-1])
    return (totals := store.load_totals(folder) or store.load(folder).totals) and totals.governor


def has_recorded_a_lock(node):
    (job,) = (claims := Claims(node.layout())).live_ids()
    return all(any(at.clock_mhz for at in gpu.timeline) for gpu in claims.drafts.load(job).gpus)


def in_state(node, state):
    until(lambda: receipt(node).state == state and not locks(node), f"the state {state}")


def finish(node, *jobs):
    for job in jobs:
        node.epilog(job)
    node.assert_at_rest()


def test_it_works_under_a_ceiling_and_gives_way_to_a_sharer_and_to_mode_off(node):
    node.share_gpus()
    with working(node, ceiling="600W"):
        probing(node)
        assert {its["power"] for its in node.changed().values()} == {600}
        node.prolog(8, "1")
        assert 1 not in locks(node)  # before the newcomer has begun
        in_state(node, "shared")
        node.epilog(8)
        probing(node)
        node.configure(mode="off")
        in_state(node, "stopped")
    finish(node, 7)
    assert node.report(7)["gpus"][0]["settings"]["clock"]["restore"] == "done"


@pytest.mark.long(but=1)
@pytest.mark.parametrize("by", ["hook", "recover", "epilog"])
def test_a_dead_samplers_lock_is_lifted(node, by):
    with working(node):
        probing(node)
        os.kill(sampler := service.announced_pid(node.layout()), signal.SIGSTOP)
        wait_for_workers(node.layout().events)
        until(lambda: has_recorded_a_lock(node), "the record, which has it a moment after the GPU")
        start_ticks = read_stat(sampler).start_ticks
        os.kill(sampler, signal.SIGKILL)
        until(lambda: not (is_running(sampler, start_ticks) or wake.poke(node.layout())), "its end")
        if by == "hook":
            node.prolog(8, "3")
        elif by == "recover":
            node.cli("recover")
        else:
            node.epilog(7)
        assert locks(node) == {}
        if by != "epilog":  # The next sampler owns up to the time that nobody watched.
            until(lambda: receipt(node).state_s.get("unread") and receipt(node).saved_error_j, "it")
    finish(node, 7, 8)


@pytest.mark.long
def test_a_hung_samplers_lock_is_lifted(node):
    with working(node):
        probing(node)
        os.kill(pid := service.announced_pid(node.layout()), signal.SIGSTOP)
        (claim,) = Claims(node.layout()).live_ids()
        until(lambda: not governed.clock_mhz(node.layout(), claim), "its choice to lapse")
        node.cli("recover")
        assert locks(node) == {}
        os.kill(pid, signal.SIGCONT)
    finish(node, 7)


@pytest.mark.long
@pytest.mark.parametrize("effect", ["error", "ignore"])
def test_a_clock_that_does_not_take_ends_the_probing_and_claims_no_saving(node, effect):
    node.sim().set_faults(Fault("*SetGpuLocked*", effect))
    with working(node):
        until(lambda: receipt(node) and receipt(node).state_s.get("unset", 0) > 9, "rest", 90)
    finish(node, 7)
    assert (receipt(node).saved_j, receipt(node).curve, node.sick()) == (0, [], {})


@pytest.mark.long
def test_the_reference_is_the_baseline_and_persistence_stays_on_between_probes(node):
    simulate = {**node.config["simulate"], "persistence": False}
    with working(node, minors=[0], simulate=simulate):
        probing(node, 1)
        until(lambda: not locks(node), "the reference")
        assert node.sim().state(node.index(0)).persistence == 1
    node.epilog(7)
    assert node.sim().state(node.index(0)).persistence == 0
    with working(node, 8, [0], baseline=[{"clock": 1500}], simulate=simulate):
        until(lambda: locks(node)[0] < 1500, "a probe", 60)
        until(lambda: locks(node)[0] == 1500, "the reference")
    node.epilog(8)
    assert locks(node) == {0: 1500}


def test_a_helper_killed_at_any_step_strands_nothing(node):
    node.configure(capture={"interval": "1s"})
    with ForkServer(node) as hooks:
        for step in kill_steps(2, 5):
            hooks.run("prolog", node.variables(job := 100 + step, "0", AUTO))
            node.end_processes()
            (claim,) = Claims(node.layout()).live_ids()
            governed.choose(node.layout(), claim, 1200, until_boot_s=10**9)
            killed_at = hooks.run("govern", {}, victim="both", step=step, arguments=[claim])
            assert killed_at or locks(node) == {0: 1200}
            if step % 2:
                governed.choose(node.layout(), claim, 1200, until_boot_s=0)
                hooks.run("recover", {})
                assert locks(node) == {}, killed_at
            hooks.run("epilog", node.variables(job, SLURM_JOB_EXIT_CODE=0))
            assert node.changed() == {}, killed_at
            if not killed_at:
                break
    assert step > 10
    node.assert_at_rest()


@pytest.mark.long
@pytest.mark.parametrize("only", ["clock.json", "govern"])
def test_a_sampler_killed_at_each_step_of_a_change_strands_nothing(node, only):
    with ForkServer(node) as sampler:
        for step in range(1, 5):
            with working(node, job := 100 + step, [0]):
                node.end_processes()
                sampler.start("sampler", {}, victim="hook", step=step, only=only)
                assert sampler.wait()
                node.cli("recover")
                assert locks(node) == {}
            finish(node, job)
