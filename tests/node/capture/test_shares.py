"""The jobs' shares of a GPU, its idle part and its unattributed part add up to its meter."""

import os
import random
import signal
import time

import pytest

from gpuhooks.analysis.report.findings import findings
from gpuhooks.analysis.report.gpus import gpu_report
from gpuhooks.analysis.report.heading import share_line
from gpuhooks.analysis.report.processes import process_reports
from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.records import rows
from gpuhooks.records.energy import weight
from support.odd import mps_server
from support.replay import Replay


@pytest.fixture
def replay(tmp_path):
    with Replay(tmp_path) as replay:
        yield replay


def parts(*summaries):
    """The jobs' shares, then the idle and the unattributed joules."""
    energies = [summary.gpus[0].energy for summary in summaries]
    rest = [sum(getattr(e, name) or 0 for e in energies) for name in ("idle_j", "unattributed_j")]
    return [energy.joules for energy in energies] + rest


def test_energy_goes_by_measured_use_and_a_strangers_to_nobody(replay):
    replay.show(watts=100)
    jobs = [replay.start(job) for job in (1, 2, 3)]
    (a,), (b,), (c,) = replay.pids.values()
    stranger = replay.outsider()
    replay.run(10)
    memory = {a: 1000, b: 2000, c: 3000, stranger: 10}
    replay.show(watts=600, util=100, memory=memory, work={a: 60, b: 20, stranger: 20})
    replay.run(20)
    ended = [replay.end(job) for job in jobs]
    assert parts(*ended) == pytest.approx([6000, 2000, 0, 3000, 2000], rel=0.01)
    first, _, waiting = (gpu_report(summary, summary.gpus[0]) for summary in ended)
    assert (first.energy_scope, first.energy_split) == ("share", "use")
    assert "an estimate, by measured use" in share_line([first])
    assert (first.memory_peak_mib, first.util_mean_pct) == (1000, 40)
    assert (waiting.memory_peak_mib, waiting.util_mean_pct) == (3000, 0)
    assert [found.kind for found in findings(ended[2:])] == ["holding", "foreign"]
    assert [weight(summary, summary.gpus[0]) for summary in ended] == pytest.approx([1 / 3] * 3)


def test_work_that_ends_with_its_job_counts_to_the_last_though_the_driver_forgets_it(replay):
    replay.show(watts=100)
    jobs = [replay.start(job, mps_pct=pct) for job, pct in ((1, 5), (2, 95))]
    replay.run(2)
    (a,), (b,) = replay.pids.values()
    replay.show(watts=500, util=100, memory={a: 400, b: 400}, work={a: 50, b: 50})
    replay.run(38)
    for pid in (a, b):  # between two samples, as the job's end is
        os.kill(pid, signal.SIGKILL)
        while os.path.exists(f"/proc/{pid}"):
            time.sleep(0.001)
    replay.show(watts=100)
    assert parts(*map(replay.end, jobs))[:2] == pytest.approx([7600, 7600], rel=0.01)


def test_a_newcomer_is_not_told_of_a_power_limit_that_lapsed_as_it_came(replay):
    def set_limit(watts):
        with replay.sim.changing(0) as state:
            state.power_limit_mw = watts * 1000

    set_limit(500)
    replay.start(1)
    replay.run(7)
    set_limit(700)
    newcomer = replay.start(2)
    replay.run(10)
    summary = replay.end(newcomer)
    limits = gpu_report(summary, summary.gpus[0]).power_limits
    assert [limit.power_w for limit in limits] == [700]


def test_under_mps_it_goes_by_the_granted_share_of_those_that_have_a_client(replay):
    replay.show(watts=100)
    jobs = [replay.start(job, mps_pct=pct) for job, pct in ((1, 10), (2, 30), (3, 60))]
    replay.run(2)
    (a,), (b,), _ = replay.pids.values()
    with mps_server(replay.sim) as server:
        replay.show(watts=500, util=100, memory={a: 400, b: 400, server: 66}, work={server: 100})
        replay.run(10)
    ended = [replay.end(job) for job in jobs]
    assert parts(*ended) == pytest.approx([1000, 3000, 0, 1200, 0], rel=0.01)
    client = gpu_report(ended[0], ended[0].gpus[0])
    assert (client.energy_split, client.memory_peak_mib) == ("grant", 400)
    assert client.util_mean_pct is None
    assert [process.gpu_util_mean_pct for process in process_reports(ended[:2])] == [None, None]
    assert findings(ended[:2]) == []
    assert weight(ended[1], ended[1].gpus[0]) == 0.3


@pytest.mark.parametrize("seed", range(4))
def test_however_jobs_come_go_and_work_nothing_is_lost_or_counted_twice(replay, seed):
    chance, running, ended = random.Random(seed), {}, []
    replay.show()
    for job in range(1, 25):
        if len(running) > 1 and chance.random() < 0.45:
            ended.append(replay.end(running.pop(chance.choice(list(running)))))
        elif len(running) < 4:
            running[job] = replay.start(job, interval_s=chance.choice([1, 2, 5]))
        pids = [replay.pids[job][0] for job in running if chance.random() < 0.7]
        work = {pid: chance.choice([0, 10, 45]) for pid in pids}
        util = min(100, sum(work.values()))
        replay.show(watts=80 + 6 * util, util=util, memory=dict.fromkeys(pids, 500), work=work)
        replay.run(chance.randint(0, 4))
    ended += map(replay.end, running.values())
    assert min(parts(*ended)) >= 0
    assert sum(parts(*ended)) == pytest.approx(replay.counter_mj(0) / 1000, abs=0.05)


def test_time_that_no_sampler_saw_goes_by_the_granted_share(replay):
    replay.show(watts=100)
    jobs = [replay.start(job, mps_pct=pct) for job, pct in ((1, 25), (2, 75))]
    replay.run(10)  # to just after a cut
    replay.kill_sampler()
    replay.run(40)
    replay.restart_sampler()
    replay.run(4)
    assert parts(*map(replay.end, jobs)) == pytest.approx([1000, 3000, 1400, 0], rel=0.01)


def test_a_gpu_with_no_counter_is_split_too(tmp_path):
    with Replay(tmp_path, "display") as replay:
        replay.show(watts=10)
        jobs = [replay.start(job) for job in (1, 2)]
        replay.run(2)
        (a,), (b,) = replay.pids.values()
        replay.show(watts=50, util=100, memory={a: 1, b: 1}, work={a: 75, b: 25})
        replay.run(40)
        # To within one sample's energy.
        assert parts(*map(replay.end, jobs)) == pytest.approx([1200, 400, 420, 0], abs=50)


@pytest.mark.parametrize("model", ["h100", "a100"])
def test_a_mig_job_gets_its_own_slices_figures(tmp_path, model):
    with Replay(tmp_path, f"{model}:1g.10gb+3g.40gb+2g.20gb") as replay:
        jobs = [replay.start(job, migs=[job]) for job in (1, 2)]
        (small,), (large,) = replay.pids.values()
        for mig, pid, work in ((1, small, "matmul"), (2, large, "hold")):
            replay.sim.save_load(0, Load(pid, work, 1000 * mig, time.monotonic(), mig=mig))
        replay.pin(0, {"power_mw": "300000", "energy_mj": "0"})
        replay.run(12)
        replay.sim.raise_xid(0, 31, mig=2)
        ended = [replay.end(job) for job in jobs]
    working, waiting = (gpu_report(summary, summary.gpus[0]) for summary in ended)
    assert (working.memory_peak_mib, working.memory_total_mib) == (1008, 10240)
    assert (waiting.memory_peak_mib, waiting.util_mean_pct) == (2008, None)
    for summary, pid, memory_mib in zip(ended, (small, large), (1000, 2000)):
        (process,) = summary.totals.processes.values()
        assert (process.pid, process.gpu_memory_peak_mib) == (pid, memory_mib)
    assert {row["memory_used_mib"] for row in rows.read(jobs[1].record, rows.SAMPLES)} == {"2008"}
    assert sum(parts(*ended)) == pytest.approx(3600)
    assert findings(ended[:1]) == []
    kinds = [found.kind for found in findings(ended[1:])]
    if model == "h100":
        assert (working.sm_active_mean_pct, waiting.sm_active_mean_pct) == (95, 0)
        assert working.energy_j > 0.8 * 3600 > 0.1 * 3600 > waiting.energy_j
        assert kinds == ["xid", "holding"]
    else:
        assert (working.sm_active_mean_pct, working.energy_split) == (None, "grant")
        assert parts(*ended) == pytest.approx([450, 1350, 1800, 0])
        assert kinds == ["xid"]
