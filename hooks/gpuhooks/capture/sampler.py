"""The node's one sampler. It lives while some job is claimed, and reads each GPU once a tick."""

from __future__ import annotations

import contextlib
import math
import os
import select
from typing import Protocol

from gpuhooks import files
from gpuhooks.capture import wake
from gpuhooks.capture.gpus import Gpus
from gpuhooks.capture.job import JobCapture
from gpuhooks.capture.processes import Owners
from gpuhooks.control.claims import Claim, Claims, split_id
from gpuhooks.deadline import Deadline, TimedOut, boot_time
from gpuhooks.gpu.driver import Driver
from gpuhooks.layout import Layout
from gpuhooks.records.events import Events
from gpuhooks.slurm.membership import is_running

_CHORES_EVERY_S = 1.0
_WAIT_FOR_SLOW_S = 2.0
_FIRST_SHIP_S, _SHIP_EVERY_S = 10.0, 300.0


class StartHelper(Protocol):
    def __call__(self, role: str, *arguments: str) -> None: ...


class Sampler:
    def __init__(self, layout: Layout, start_helper: StartHelper) -> None:
        self._layout, self._claims, self._start_helper = layout, Claims(layout), start_helper
        self._jobs: dict[str, JobCapture] = {}
        self._sharers: dict[str, list[Claim]] = {}
        self._owners = Owners()
        self._gpus: Gpus | None = None
        self._events: Events | None = None
        self._last_sign_of_life: dict[str, float] = {}
        self._resets = 0
        self._chores_at = self._ship_at = 0.0

    def run(self) -> None:
        try:
            lock = files.lock(self._layout.lock("sampler"), Deadline(0.2))
        except TimedOut:
            return
        with contextlib.suppress(OSError):
            files.write(f"{self._layout.private}/sampler.pid", str(os.getpid()))
        fifo = wake.listen(self._layout)
        try:
            while not self._leave_if_idle(lock, fifo):
                self._sample_until_poked(fifo)
        except Exception:
            if self._events:
                self._events.log.exception("sampler_crashed")
            raise

    def _leave_if_idle(self, lock: int, fifo: int) -> bool:
        self._follow_claims()
        if self._jobs:
            return False
        # Under the claims lock, so that a Prolog finds either a sampler that will see its claim,
        # or none.
        with contextlib.suppress(FileNotFoundError), self._claims.lock():
            if any(claim.sampled for claim in self._claims.live()):
                return False
            files.remove(f"{self._layout.private}/sampler.pid")
            os.close(fifo)
            os.close(lock)
        return True

    def _follow_claims(self) -> None:
        live = self._claims.live()
        for name in [name for name in self._jobs if not self._claims.is_live(name)]:
            self._jobs.pop(name).close()
            del self._last_sign_of_life[name]
        for claim in live:
            if claim.id not in self._jobs and claim.sampled and claim.summary:
                self._gpus = self._gpus or Gpus(Driver(claim.site.simulation), claim.site.gpm)
                self._events = self._events or Events(claim.site.log, claim.job.node, "sampler")
                with contextlib.suppress(OSError, TimedOut):  # it has just ended
                    self._jobs[claim.id] = JobCapture(self._claims, claim, claim.summary)
                    self._last_sign_of_life[claim.id] = boot_time()
                    self._ship_at = min(self._ship_at or math.inf, boot_time() + _FIRST_SHIP_S)
                    self._events.log.info("capture_started", job=claim.job.id)
        self._sharers = {}
        for claim in live:
            for hold in claim.holds:
                if not hold.passive:
                    self._sharers.setdefault(hold.uuid, []).append(claim)
        if self._gpus:
            self._gpus.keep_only({uuid for job in self._jobs.values() for uuid in job.uuids})

    def _sample_until_poked(self, fifo: int) -> None:
        while True:
            self._tick(boot_time())
            if boot_time() >= self._chores_at:
                self._do_chores(boot_time())
                if not all(map(self._claims.is_live, self._jobs)):  # its Epilog was killed
                    return
            wake_at = min([self._chores_at, *(job.due for job in self._jobs.values())])
            if select.select([fifo], [], [], max(0, wake_at - boot_time()))[0]:
                os.read(fifo, 2**16)
                return
            if not self._jobs:
                return

    def _tick(self, now: float) -> None:
        due = [job for job in self._jobs.values() if job.due <= now]
        if not due or not self._gpus:
            return
        uuids = {uuid for job in due for uuid in job.uuids}
        results = self._gpus.read(uuids, now, Deadline(1.0))
        readings = [result for result in results.values() if not isinstance(result, str)]
        on_gpus = {pid for reading in readings for pid in reading.process_memory_mib or ()}
        jobs = [job.claim.job for job in self._jobs.values()]
        self._owners.scan(now, {job.runner_pid: job.id for job in jobs if job.runner_pid}, on_gpus)
        for job in due:
            if job.interval_s > _WAIT_FOR_SLOW_S and not results.keys() >= set(job.uuids):
                job.due = boot_time() + 0.2  # by its next tick, that reading would be stale
                continue
            # On a common grid, so that jobs with the same interval share their readings.
            job.due = (math.floor(boot_time() / job.interval_s + 0.1) + 1) * job.interval_s
            # Once a claim has ended, these may be readings of a GPU that is being put back.
            if self._claims.is_live(job.claim.id) and job.sample(
                now, results, self._owners, self._sharers
            ):
                self._last_sign_of_life[job.claim.id] = now

    def _do_chores(self, now: float) -> None:
        self._chores_at = now + _CHORES_EVERY_S
        gpus = [gpu for job in self._jobs.values() for gpu in job.totals.gpus.values()]
        resets = sum(gpu.counter_resets for gpu in gpus)
        repair, self._resets = resets > self._resets, resets  # a reload has lost the settings
        for name, job in self._jobs.items():
            job.sweep_drop_folder()
            site, runner = job.claim.site, job.claim.job.runner_pid
            if runner:
                repair |= not is_running(runner, split_id(name)[1])
            elif now - self._last_sign_of_life[name] > site.orphan_check_s + job.interval_s:
                self._last_sign_of_life[name], repair = now, True
            if site.archive and now >= self._ship_at:
                self._ship_at = now + _SHIP_EVERY_S
                self._start_helper("ship", *site.ship_arguments())
        if repair:
            self._start_helper("recover")
