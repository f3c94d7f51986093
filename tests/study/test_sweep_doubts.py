"""Which runs a sweep can use, of those in which the driver's answers were odd."""

import pytest

from gpuhooks.records import store, sweep
from gpuhooks.records.summary import CAP, CEILING, CONFIG, JOB, Applied, InForce, Setting
from gpuhooks.records.sweep import Point, Sweep, Trial
from gpuhooks.system.layout import user_records
from support.records import tell
from support.replay import Replay, phases
from support.study import cli_json, completed


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(replay, job, **in_force):
    """A job that has a locked clock, or a power limit."""
    replay.kill_sampler()
    claim = replay.start(job, exit_code=0)
    summary = replay.summaries[claim.id]
    name = "power" if "power_w" in in_force else "clock"
    applied = Applied(
        in_force.get("clock_min_mhz"), in_force.get("clock_mhz"), in_force.get("power_w")
    )
    summary.gpus[0].settings[name] = Setting("as applied", "option", applied)
    summary.gpus[0].timeline = [InForce(0, JOB, **in_force, sources={name: JOB})]
    replay.claims.drafts.save(claim.id, summary)
    replay.restart_sampler()
    return claim


def reasons(replay, claims, point):
    """Why each run is spoiled, by job id."""
    trials = []
    for claim in claims:
        summary = replay.summaries[claim.id]
        store.save(folder := store.folder_for(user_records(), summary), summary, claim.readers)
        tell(folder, **vars(completed()))
        trials.append(Trial(point, len(trials) + 1, summary.job_id, summary.started_at))
    sweep.save(".", Sweep(1, ["job.sh"], None, "slurm", [], 1, trials))
    return {run["job_id"]: run["reasons"] for run in cli_json("sweep", "report", ".")["spoiled"]}


def test_the_recorded_bursts_at_the_top_clock_spoil_no_run_and_a_lost_lock_does(tmp_path):
    burst = phases()["burst"]
    dip = next(row for row in burst if row["event_reasons"] == "0x0" and row["sm_mhz"] == "1335")
    as_dip = {"sm_mhz": dip["sm_mhz"], "event_reasons": dip["event_reasons"]}
    with Replay(tmp_path) as replay:
        claims = []
        for job, dips in ((1, {10, 20, 60}), (2, set(range(len(burst))))):
            replay.pin(0, burst[0])
            claims.append(start(replay, job, clock_mhz=1980, clock_min_mhz=1980))
            replay.play([{**row, **as_dip} if at in dips else row for at, row in enumerate(burst)])
            replay.end(claims[-1])
        found = reasons(replay, claims, Point(1980))
    assert {job: [why[:5] for why in its] for job, its in found.items()} == {"2": ["drift"]}


def test_a_gh200s_run_is_used_unless_its_limit_was_held_down(tmp_path):
    with Replay(tmp_path, "gh200") as replay:
        claims = []
        for job, enforced_mw in ((1, None), (2, 450_000)):
            with replay.sim.changing(0) as state:
                state.power_limit_mw, state.enforced_limit_mw = 600_000, enforced_mw
            claims.append(start(replay, job, power_w=600))
            for _ in range(35):
                counter_mj = replay.counter_mj(0) + 200_000  # the CPU's
                replay.show(watts=400, util=100, energy_mj=counter_mj, module_power_mw=600_000)
                replay.run(1)
            replay.end(claims[-1])
        found = reasons(replay, claims, Point(power_limit_w=600))
    assert found == {"2": ["gpu-power was held down to 450 W"]}


def test_a_cap_spoils_a_run_and_a_lasting_ceiling_one_that_reaches_it_or_sweeps_the_power(tmp_path):
    with Replay(tmp_path) as replay:
        replay.show(watts=400, util=100, sm_mhz=1980)
        claims = []
        for job, by, reason in ((1, CONFIG, 0), (2, CAP, 0), (5, CONFIG, 0x4)):
            replay.show(watts=400, util=100, sm_mhz=1980, event_reasons=reason)
            claims.append(claim := start(replay, job, clock_mhz=1980))
            replay.run(5)
            (entry,) = replay.end(claim).gpus[0].timeline
            vars(entry).update(source=CEILING, power_w=560, ceiling_w=560, ceiling_by=by)
        held = "the site's ceiling held it to 560 W"
        assert reasons(replay, claims, Point(1980)) == {"2": [held], "5": [held]}
        with replay.sim.changing(0) as state:
            state.power_limit_mw = 600_000
        for job in (3, 4):
            claims.append(claim := start(replay, job, power_w=600))
            replay.run(5)
            (entry,) = replay.end(claim).gpus[0].timeline
        vars(entry).update(source=CEILING, power_w=560, ceiling_w=560, ceiling_by=CONFIG)
        assert reasons(replay, claims[3:], Point(power_limit_w=600)) == {"4": [held]}


def test_a_prologs_wait_for_the_driver_is_no_part_of_a_runs_time(tmp_path):
    with Replay(tmp_path) as replay:
        replay.show(watts=400, util=100, sm_mhz=1980)
        claim = start(replay, 1, clock_mhz=1980)
        replay.run(30)
        summary = replay.end(claim)
        summary.duration_s += 12
        summary.prolog_s = summary.gpus[0].late_start_s = 12
        assert reasons(replay, [claim], Point(1980)) == {}
    (setting,) = cli_json("sweep", "report", ".")["settings"]
    assert (setting["time_s"], setting["energy_j"]) == (30, 12_000)
