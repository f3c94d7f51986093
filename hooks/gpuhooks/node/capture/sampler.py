"""The node's one sampler. It lives while some job is claimed, and reads each GPU once a tick."""

from __future__ import annotations

import contextlib
import math
import os
import select
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gpuhooks.hardware.vendors import open_backend
from gpuhooks.node.capture import mps_servers, service
from gpuhooks.node.capture.config_watch import ConfigWatch
from gpuhooks.node.capture.health_watch import HealthWatch
from gpuhooks.node.capture.job import JobCapture
from gpuhooks.node.capture.job_gpu import JobGpu
from gpuhooks.node.capture.node_meter import NodeMeter
from gpuhooks.node.capture.owners import Owners
from gpuhooks.node.capture.reader import Every, NoReading
from gpuhooks.node.capture.sampled_gpu import SampledGpu
from gpuhooks.node.capture.spool import Spool
from gpuhooks.node.capture.threads import ReaderThreads
from gpuhooks.node.control import wake
from gpuhooks.node.control.claims import Claim, Claims, split_id
from gpuhooks.node.filing.request import ROLE, SNAPSHOT_AFTER_S, Request
from gpuhooks.node.logs import Log, crashes
from gpuhooks.node.mps import daemons
from gpuhooks.node.site import Site
from gpuhooks.system import files
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Call, Deadline, TimedOut, boot_time
from gpuhooks.system.errors import EXPECTED, Failure
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import is_running

if TYPE_CHECKING:
    from gpuhooks.node.capture.governing import JobGovernor
    from gpuhooks.node.filing.exporters.publish import Refresher

_CHORES_EVERY_S = 1.0
_WAIT_FOR_SLOW_S = 2.0
_WAIT_FOR_NEWS_S = 0.5  # an Epilog is waiting too
_WAIT_FOR_LOG_S = 1.0
# An ended job's GPU is let go once the Epilogs, which need the driver more, are done.
_LET_GO_SOONEST_S, _LET_GO_LATEST_S, _LET_GO_AGAIN_S = 1.0, 5.0, 60.0
_FILING_EVERY_S = 300.0  # for whatever the archive has refused so far


class Sampler:
    def __init__(self, layout: Layout, start_helper: Callable[..., None]) -> None:
        self._layout, self._claims, self._start_helper = layout, Claims(layout), start_helper
        self._jobs: dict[str, JobCapture] = {}
        self._governors: dict[str, JobGovernor] = {}  # of those jobs that have one
        self._sampled: dict[str, SampledGpu] = {}
        self._runners: dict[int, str] = {}
        self._owners, self._spool = Owners(), Spool()
        self._health = HealthWatch(layout, start_helper, self._log)
        self._config_watch, self.meter = ConfigWatch(), NodeMeter(layout)
        self._letting_go: Call[None] | None = None
        self._let_go_at = math.inf
        self._threads: ReaderThreads | None = None
        self._site: Site | None = None  # that of the latest job
        self._waiting: set[str] = set()  # claims that could not be taken up, and are tried again
        self._complaints: set[tuple[str, str]] = set()  # claim and step, each logged once
        self._refresher: Refresher | None = None
        self._last_sign_of_life: dict[str, float] = {}
        self._mps_check, self._zombie_check = Every(3), Every(10)
        self._chores_at = self._filing_at = self._snapshots_at = 0.0

    def run(self) -> None:
        try:
            lock = files.lock(self._layout.sampler_pid, Deadline(0.2))
        except TimedOut:
            return
        service.announce(self._layout)
        fifo = wake.listen(self._layout)
        sys.excepthook = self._log_crash
        while not self._leave_if_idle(lock, fifo):
            self._sample_until_poked(fifo)

    def _log(self) -> Log:
        """A sampler that meets no trouble logs nothing, and is spared structlog's memory."""
        from gpuhooks.node.logs import structured

        folder = self._site.log if self._site else self._layout.default_log
        return structured.logger(self._layout, folder, "sampler")

    def _log_crash(self, _: object, error: BaseException, __: object) -> None:
        """A bug in one GPU's thread comes back at every tick, and is logged once."""
        if ("", repr(error)) not in self._complaints:
            self._complaints.add(("", repr(error)))
            crashes.log_unhandled(self._log(), error, "sampler_crashed")
            if self._site and self._site.exports:
                Request(self._site).start(self._layout)  # we may not live to publish it

    def _complain(self, claim: Claim, step: str, error: Exception) -> None:
        if (claim.id, step) not in self._complaints:
            self._complaints.add((claim.id, step))
            self._warn("capture_failed", job=claim.job.id, step=step, error=str(error))

    def _warn(self, event: str, **facts: str) -> None:
        """The log may be on the very disk that hangs."""
        Call(lambda: self._log().error(event, **facts)).done(Deadline(_WAIT_FOR_LOG_S))

    def _has_work(self) -> bool:
        return bool(self._jobs or self._waiting or self._spool.is_behind)

    def _leave_if_idle(self, lock: int, fifo: int) -> bool:
        self.follow_claims(boot_time())
        if self._has_work():
            return False
        # Under the claims lock, so that a Prolog finds either a sampler that will see its claim,
        # or none.
        with contextlib.suppress(FileNotFoundError), self._claims.lock():
            if any(claim.sampled for claim in self._claims.live()):
                return False
            os.close(fifo)
            os.close(lock)
        return True

    def _sample_until_poked(self, fifo: int) -> None:
        while self.step(boot_time()):
            self._let_go_of_gpus(boot_time())
            wake_at = min([self._chores_at, *[job.due for job in self._jobs.values()]])
            for governor in self._governors.values():
                wake_at = min(wake_at, governor.due)
            if select.select([fifo], [], [], max(0, wake_at - boot_time()))[0]:
                os.read(fifo, 2**16)
                return

    def _let_go_of_gpus(self, now: float) -> None:
        """A GPU can't be reset while we have it open."""
        threads = self._threads
        if not threads or (self._letting_go and not self._letting_go.done()):
            return
        if not threads.holds_too_many():
            self._let_go_at = math.inf
        elif now < self._let_go_at:
            if self._let_go_at == math.inf:
                self._let_go_at = now + _LET_GO_SOONEST_S
        elif now >= self._let_go_at + _LET_GO_LATEST_S or not self._claims.ended_ids():
            self._let_go_at = math.inf
            self._letting_go = Call(lambda: self._let_go(threads))

    def _let_go(self, threads: ReaderThreads) -> None:
        try:
            threads.let_go(self._layout)
        except EXPECTED as error:
            self._let_go_at = boot_time() + _LET_GO_AGAIN_S
            self._warn("gpu_kept_open", error=str(error))

    def follow_claims(self, now: float) -> None:
        live = self._claims.live()
        ended = [
            self._jobs.pop(name) for name in list(self._jobs) if not self._claims.is_live(name)
        ]
        by_id = {claim.id: claim for claim in live}
        for name, job in self._jobs.items():
            job.follow(by_id.get(name))
        new = [claim for claim in live if claim.sampled and claim.id not in self._jobs]
        self._waiting = {claim.id for claim in new if not self._take_up(claim, now)}
        if self._threads:
            self._regroup(self._threads, live, now)
        self.meter.regroup(ended)
        for job in ended:
            if governor := self._governors.pop(job.claim.id, None):
                governor.close(now)
            job.close()
            del self._last_sign_of_life[job.claim.id]
        self._spool.flush()
        kept = {"", *self._jobs, *self._waiting}
        self._complaints -= {pair for pair in self._complaints.copy() if pair[0] not in kept}
        jobs = [job.claim.job for job in self._jobs.values()]
        self._runners = {job.runner_pid: job.id for job in jobs if job.runner_pid}
        self._publish([job.claim.site for job in (*self._jobs.values(), *ended)], soon=True)

    def _take_up(self, claim: Claim, now: float) -> bool:
        self._threads = self._threads or ReaderThreads(open_backend(claim.site.simulation))
        self._site = claim.site
        try:
            if (draft := self._claims.drafts.load(claim.id)) is None:
                raise Failure("the draft of its record is torn")
            self._jobs[claim.id] = JobCapture(
                self._claims, claim, draft, self._spool, self._complain
            )
        except EXPECTED as error:
            if self._claims.is_live(claim.id):  # else it has only just ended
                self._complain(claim, "take it up", error)
            return False
        if claim.governing:
            from gpuhooks.node.capture.governing import JobGovernor

            job = self._jobs[claim.id]
            governor = JobGovernor(self._claims, job, claim.governing, self._start_helper)
            self._governors[claim.id] = governor
        self._last_sign_of_life[claim.id] = now
        self._filing_at = self._filing_at or now + _FILING_EVERY_S
        self._snapshots_at = self._snapshots_at or draft.started_boot_s + SNAPSHOT_AFTER_S
        return True

    def _regroup(self, threads: ReaderThreads, live: Sequence[Claim], now: float) -> None:
        """Where a job comes or goes, first settle up with those that were there."""
        job_gpus: dict[str, list[JobGpu]] = {uuid: [] for uuid in self._sampled}
        for job in self._jobs.values():
            for uuid, job_gpu in job.job_gpus.items():
                job_gpus.setdefault(uuid, []).append(job_gpu)
                if uuid not in self._sampled:
                    threads.watch(uuid, job_gpu.gpu.nvml_index)
                    self._sampled[uuid] = SampledGpu(uuid, now, self._is_mps_server)
        changed = {u: gpu for u, gpu in self._sampled.items() if gpu.job_gpus != job_gpus[u]}
        cuts = {uuid: gpu.wants_cut(job_gpus[uuid]) for uuid, gpu in changed.items()}
        asked = {uuid: cut for uuid, cut in cuts.items() if cut or changed[uuid].job_gpus}
        news = threads.news(asked, now, Deadline(_WAIT_FOR_NEWS_S))
        for uuid, gpu in changed.items():
            if uuid in news:
                gpu.take(news[uuid], now, self._owners)
                self._health.take(uuid, news[uuid], gpu.job_gpus)
            gpu.regroup(job_gpus[uuid], news.get(uuid), now)
        self._sampled = {uuid: gpu for uuid, gpu in self._sampled.items() if gpu.job_gpus}
        for uuid, gpu in self._sampled.items():
            gpu.claims = [c for c in live if (its := c.gpu(uuid)) and not its.passive]
        threads.keep_only(self._sampled)

    def _is_mps_server(self, pid: int) -> bool:
        simulated = bool(self._site and self._site.simulation)
        return mps_servers.is_server(pid, [self._layout], simulated=simulated)

    def step(self, now: float) -> bool:
        """Do what is due. Return False if the claims need another look."""
        self.meter.step(self._jobs.values(), now)
        live = self._tick(now)
        for governor in self._governors.values():
            governor.step(now)
        self._spool.flush()
        if now >= self._chores_at:
            self._do_chores(now)
            if self._waiting:
                return False
            if not all(name in live or self._claims.is_live(name) for name in self._jobs):
                return False  # its Epilog was killed
        return self._has_work()

    def _tick(self, now: float) -> set[str]:
        """Return the claims that were sampled."""
        due = [job for job in self._jobs.values() if job.due <= now]
        if not due or not self._threads:
            return set()
        began, unix_time = time.monotonic(), f"{time.time():.3f}"
        needs = {uuid: self._sampled[uuid].needs for job in due for uuid in job.job_gpus}
        for uuid in (uuid for job in due if job.claim.ended_boot_s for uuid in job.job_gpus):
            needs[uuid] = replace(needs[uuid], counter=True)
        results = self._threads.read(needs, now, Deadline(1.0))
        on_gpus: set[int] = set()
        for reading in results.values():
            for part in (reading, *[of_slice for _, of_slice in reading.slices]):
                on_gpus.update(part.process_memory_mib or ())
        self._owners.refresh(now, self._runners, on_gpus)
        for uuid, reading in results.items():
            self._sampled[uuid].take(reading, now, self._owners)
            self._health.take(uuid, reading, self._sampled[uuid].job_gpus)
        readings = {uuid: reading for uuid, reading in results.items() if reading.values}
        answered = {uuid for uuid, r in results.items() if r.values or isinstance(r, NoReading)}
        later, live = now + time.monotonic() - began, set[str]()
        for job in due:
            if job.interval_s > _WAIT_FOR_SLOW_S and not answered.issuperset(job.job_gpus):
                job.due = later + 0.2  # by its next tick, that reading would be stale
                continue
            # On a common grid, so that jobs with the same interval share their readings.
            job.due = (math.floor(later / job.interval_s + 0.1) + 1) * job.interval_s
            # Once a claim has ended, these may be readings of a GPU that is being put back.
            if self._claims.is_live(job.claim.id):
                live.add(job.claim.id)
                if job.sample(now, unix_time, readings, self._sampled, self._owners):
                    self._last_sign_of_life[job.claim.id] = now
                if governor := self._governors.get(job.claim.id):
                    governor.take(now, readings, self._sampled)
                if job.claim.ended_boot_s:
                    job.due = math.inf  # the Epilog's wait is no part of the job
                elif job.awaits_a_gpu:
                    job.due = min(job.due, later + _CHORES_EVERY_S)
        return live

    def _do_chores(self, now: float) -> None:
        self._chores_at = math.floor(now) + _CHORES_EVERY_S  # on the grid: one waking serves both
        jobs = self._jobs.values()
        repair = bool([job for job in jobs if job.notice_reloads()])  # which lose the settings
        is_edited = self._config_watch.has_news((job.claim for job in jobs), now)
        if [job for job in jobs if job.has_passed_ceiling()] or is_edited:
            self._start_helper("follow")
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
                self._spool.flush()
                if stage:
                    self._start_helper("idle", name)
                if job.summary.node_count > 1:  # its other nodes learn of this from the archive
                    with contextlib.suppress(OSError):  # else they do with the next round
                        files.write(self._layout.copy_running, "")
            if site.archive:
                self._serve_archive(site, now)
        self._spool.flush()
        if self._threads:
            self._threads.keep_only(self._sampled)  # one that was stuck may have come back
        if repair or (self._mps_check.due(now) and daemons.has_died(self._layout)):
            self._start_helper("recover")
        self._publish([job.claim.site for job in self._jobs.values()], soon=False)

    def _serve_archive(self, site: Site, now: float) -> None:
        if now >= self._filing_at:
            self._filing_at = now + _FILING_EVERY_S
            self._start_helper(ROLE, Request(site).argument())
        if now >= self._snapshots_at:
            self._snapshots_at = now + SNAPSHOT_AFTER_S
            # An earlier sampler's may still have the lock, as it hangs in the archive.
            with contextlib.suppress(TimedOut, OSError):
                os.close(files.lock(self._layout.snapshot_lock, Deadline(0)))
                self._start_helper("snapshots", str(os.getpid()))

    def _publish(self, sites: list[Site], soon: bool) -> None:
        if any(site.exports for site in sites):
            from gpuhooks.node.filing.exporters.publish import Refresher

            self._refresher = self._refresher or Refresher(self._layout)
            self._refresher.refresh(sites, soon=soon)
