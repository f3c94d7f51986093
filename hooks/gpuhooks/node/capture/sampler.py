"""The node's one sampler. It lives while some job is claimed, and reads each GPU once a tick."""

from __future__ import annotations

import contextlib
import math
import os
import select
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from gpuhooks.hardware.nvidia.driver import Driver
from gpuhooks.node.capture import wake
from gpuhooks.node.capture.job import JobCapture
from gpuhooks.node.capture.job_gpu import JobGpu
from gpuhooks.node.capture.owners import Owners
from gpuhooks.node.capture.reader import Every
from gpuhooks.node.capture.sampled_gpu import SampledGpu
from gpuhooks.node.capture.threads import Gpus
from gpuhooks.node.control.claims import Claim, Claims, split_id
from gpuhooks.node.mps import daemons
from gpuhooks.node.site import Site
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline, TimedOut, boot_time
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import is_running

if TYPE_CHECKING:
    from gpuhooks.node.filing.exporters.publish import Refresher

_CHORES_EVERY_S = 1.0
_WAIT_FOR_SLOW_S = 2.0
_WAIT_FOR_NEWS_S = 0.5  # an Epilog is waiting too
_FIRST_SHIP_S, _SHIP_EVERY_S = 10.0, 300.0


class StartHelper(Protocol):
    def __call__(self, role: str, *arguments: str) -> None: ...


class Sampler:
    def __init__(self, layout: Layout, start_helper: StartHelper) -> None:
        self._layout, self._claims, self._start_helper = layout, Claims(layout), start_helper
        self._jobs: dict[str, JobCapture] = {}
        self._boards: dict[str, SampledGpu] = {}
        self._runners: dict[int, str] = {}
        self._owners = Owners()
        self._gpus: Gpus | None = None
        self._log = layout.default_log
        self._refresher: Refresher | None = None
        self._last_sign_of_life: dict[str, float] = {}
        self._resets, self._mps_check, self._zombie_check = 0, Every(3), Every(10)
        self._chores_at = self._ship_at = self._ship_often_until = 0.0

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
            from gpuhooks.node.log import Events

            Events(self._log, self._layout.node, "sampler").log.exception("sampler_crashed")
            raise

    def _leave_if_idle(self, lock: int, fifo: int) -> bool:
        self.follow_claims(boot_time())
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

    def _sample_until_poked(self, fifo: int) -> None:
        while self.step(boot_time()):
            wake_at = min([self._chores_at, *[job.due for job in self._jobs.values()]])
            if select.select([fifo], [], [], max(0, wake_at - boot_time()))[0]:
                os.read(fifo, 2**16)
                return

    def follow_claims(self, now: float) -> None:
        live = self._claims.live()
        ended = [
            self._jobs.pop(name) for name in list(self._jobs) if not self._claims.is_live(name)
        ]
        for claim in live:
            if claim.id not in self._jobs and claim.sampled and claim.summary:
                self._gpus = self._gpus or Gpus(Driver(claim.site.simulation))
                self._log = claim.site.log
                with contextlib.suppress(OSError, TimedOut):  # it has just ended
                    self._jobs[claim.id] = JobCapture(self._claims, claim, claim.summary)
                    self._last_sign_of_life[claim.id] = now
                    self._ship_at = min(self._ship_at or math.inf, now + _FIRST_SHIP_S)
        if self._gpus:
            self._regroup(self._gpus, live, now)
        for job in ended:
            job.close()
            del self._last_sign_of_life[job.claim.id]
        jobs = [job.claim.job for job in self._jobs.values()]
        self._runners = {job.runner_pid: job.id for job in jobs if job.runner_pid}
        self._publish([job.claim.site for job in (*self._jobs.values(), *ended)], soon=True)

    def _regroup(self, gpus: Gpus, live: Sequence[Claim], now: float) -> None:
        """Where a job comes or goes, first settle up with those that were there."""
        tenants: dict[str, list[JobGpu]] = {uuid: [] for uuid in self._boards}
        for job in self._jobs.values():
            for uuid, tenant in job.tenants.items():
                tenants.setdefault(uuid, []).append(tenant)
                if uuid not in self._boards:
                    self._boards[uuid] = SampledGpu(uuid, gpus.reader(uuid), now)
        changed = {u: board for u, board in self._boards.items() if board.tenants != tenants[u]}
        cuts = {uuid: board.wants_cut(tenants[uuid]) for uuid, board in changed.items()}
        asked = {uuid: cut for uuid, cut in cuts.items() if cut or changed[uuid].tenants}
        news = gpus.news(asked, now, Deadline(_WAIT_FOR_NEWS_S))
        for uuid, board in changed.items():
            if uuid in news:
                board.take(news[uuid], now, self._owners)
            board.regroup(tenants[uuid], news.get(uuid))
        self._boards = {uuid: board for uuid, board in self._boards.items() if board.tenants}
        for uuid, board in self._boards.items():
            board.claims = [c for c in live if (hold := c.hold(uuid)) and not hold.passive]
        gpus.keep_only(self._boards)

    def step(self, now: float) -> bool:
        """Do what is due. Return False if the claims need another look."""
        live = self._tick(now)
        if now >= self._chores_at:
            self._do_chores(now)
            if not all(name in live or self._claims.is_live(name) for name in self._jobs):
                return False  # its Epilog was killed
        return bool(self._jobs)

    def _tick(self, now: float) -> set[str]:
        """Return the claims that were sampled."""
        due = [job for job in self._jobs.values() if job.due <= now]
        if not due or not self._gpus:
            return set()
        began, unix_time = time.monotonic(), f"{time.time():.3f}"
        results = self._gpus.read({u: 0 for job in due for u in job.tenants}, now, Deadline(1.0))
        on_gpus: set[int] = set()
        for reading in results.values():
            for part in (reading, *[of_slice for _, of_slice in reading.slices]):
                on_gpus.update(part.process_memory_mib or ())
        self._owners.refresh(now, self._runners, on_gpus)
        for uuid, reading in results.items():
            self._boards[uuid].take(reading, now, self._owners)
        readings = {uuid: reading for uuid, reading in results.items() if reading.values}
        answered = {uuid for uuid, reading in results.items() if reading.values or reading.errors}
        later, live = now + time.monotonic() - began, set[str]()
        for job in due:
            if job.interval_s > _WAIT_FOR_SLOW_S and not answered.issuperset(job.tenants):
                job.due = later + 0.2  # by its next tick, that reading would be stale
                continue
            # On a common grid, so that jobs with the same interval share their readings.
            job.due = (math.floor(later / job.interval_s + 0.1) + 1) * job.interval_s
            # Once a claim has ended, these may be readings of a GPU that is being put back.
            if self._claims.is_live(job.claim.id):
                live.add(job.claim.id)
                if job.sample(now, unix_time, readings, self._boards, self._owners):
                    self._last_sign_of_life[job.claim.id] = now
        return live

    def _do_chores(self, now: float) -> None:
        self._chores_at = math.floor(now) + _CHORES_EVERY_S  # on the grid: one waking serves both
        resets = sum(
            [gpu.counter_resets for j in self._jobs.values() for gpu in j.totals.gpus.values()]
        )
        repair, self._resets = resets > self._resets, resets  # a reload has lost the settings
        closely = self._zombie_check.due(now)
        for name, job in self._jobs.items():
            job.sweep_drop_folder()
            site, runner = job.claim.site, job.claim.job.runner_pid
            if runner:
                repair |= not os.access(f"/proc/{runner}", os.F_OK)
                repair |= closely and not is_running(runner, split_id(name)[1])
            elif now - self._last_sign_of_life[name] > site.orphan_check_s + job.interval_s:
                self._last_sign_of_life[name], repair = now, True
            if (stage := job.new_idle_stage()) is not None:
                if stage:
                    self._start_helper("idle", name)
                if job.claim.summary and job.claim.summary.node_count > 1:
                    # Its other nodes learn of this from the archive. The archiver may be busy.
                    self._ship_at, self._ship_often_until = now, now + 3 * _FIRST_SHIP_S
            if site.archive and now >= self._ship_at:
                often = now < self._ship_often_until
                self._ship_at = now + (_FIRST_SHIP_S if often else _SHIP_EVERY_S)
                self._start_helper("ship", *site.ship_arguments())
        if repair or (self._mps_check.due(now) and daemons.has_died(self._layout)):
            self._start_helper("recover")
        self._publish([job.claim.site for job in self._jobs.values()], soon=False)

    def _publish(self, sites: list[Site], soon: bool) -> None:
        if any(site.textfile or site.dcgm_mapping for site in sites):
            from gpuhooks.node.filing.exporters.publish import Refresher

            self._refresher = self._refresher or Refresher(self._layout)
            self._refresher.refresh(sites, soon=soon)
