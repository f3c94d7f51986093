"""The sampler when it can't take a job up, and when it takes over from another."""

import contextlib
import itertools
import os
import signal
from pathlib import Path

import pytest

from gpuhooks.records import store
from support import mounts
from support.replay import Replay
from support.site import until


@pytest.mark.root
@pytest.mark.slow
@pytest.mark.parametrize("other_job", [False, True])
def test_a_job_that_finds_no_inode_is_logged_and_tried_again(node, other_job):
    with mounts.tmpfs(run := node.folder / "run") as remount:
        remount("nr_inodes=200")
        node.prolog(6, "1")
        node.wait_for_rows(6)
        (sampler,) = node.processes("sampler")
        sampler.send_signal(signal.SIGSTOP)
        node.waits_for_workers = False
        node.prolog(7)
        if not other_job:
            (claim,) = Path(node.layout().claims).glob("6.*")
            claim.rename(run / "aside")
        until(lambda: not os.listdir(node.layout().events), "the worker to write its log")
        (filler := run / "filler").mkdir()
        with contextlib.suppress(OSError):
            for number in itertools.count():
                (filler / str(number)).touch()
        sampler.send_signal(signal.SIGCONT)
        until(lambda: "capture_failed" in node.logged(), "the complaint")

        # It sleeps between its tries, which a sampler that spins would never do.
        slept = sampler.num_ctx_switches().voluntary
        until(lambda: sampler.num_ctx_switches().voluntary > slept + 1, "it to sleep")
        assert node.rows(7) == []
        for path in filler.iterdir():
            path.unlink()
        node.wait_for_rows(7)
        (event,) = (e for e in node.events() if e["event"] == "capture_failed" and e["job"] == "7")
        assert "No space left" in event["error"]
        node.end_processes()


def test_a_job_that_cannot_be_taken_up_is_tried_once_a_second(tmp_path):
    with Replay(tmp_path) as replay:
        replay.kill_sampler()
        claim = replay.start(7)
        os.mkdir(in_the_way := replay.claims.capture_lock(claim.id))
        replay.restart_sampler()
        looks = [replay.sampler.step(replay.now + tenth / 10) for tenth in range(30)]
        assert looks.count(False) == 3
        os.rmdir(in_the_way)
        replay.sampler.follow_claims(replay.now)
        replay.run(3)
        assert replay.end(claim).totals.gpus[replay.sim.uuids[0]].samples == 3


def test_rows_since_the_last_save_are_counted_by_the_next_sampler(tmp_path):
    with Replay(tmp_path) as replay:
        claim = replay.start(7)
        replay.show(watts=100)
        replay.run(600)
        replay.show(watts=400, util=100, event_reasons=4)
        replay.run(15)
        saved = Path(claim.record, store.TOTALS).read_text()
        assert store.load_totals(claim.record).elapsed_s < 610
        replay.kill_sampler()
        Path(claim.record, store.TOTALS).write_text(saved)  # as kill -9 leaves it
        replay.restart_sampler()
        replay.run(5)
        (seen,) = replay.end(claim).totals.gpus.values()
    assert (seen.samples, seen.gap_s, seen.throttled) == (620, 0, {"power cap": 20})
    assert seen.stats["power_w"].sum == 600 * 100 + 20 * 400


def test_a_spool_that_fails_when_the_job_is_taken_up_costs_only_those_rows(tmp_path):
    with Replay(tmp_path) as replay:
        replay.kill_sampler()
        claim = replay.start(7)
        (record := Path(claim.record)).rename(aside := tmp_path / "aside")
        record.touch()
        replay.restart_sampler()
        replay.run(2)
        record.unlink()
        aside.rename(record)
        replay.run(3)
        totals = replay.end(claim).totals
    assert (totals.gpus[replay.sim.uuids[0]].samples, totals.rows_lost >= 2) == (5, True)
