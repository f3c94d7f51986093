"""The sampler's side of one job: its rows and its totals."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping

from gpuhooks.hardware.readings import Reading
from gpuhooks.node.capture import resume, tally
from gpuhooks.node.capture.drift import Drift
from gpuhooks.node.capture.host import JobHost
from gpuhooks.node.capture.idle_stage import idle_stage
from gpuhooks.node.capture.job_gpu import JobGpu
from gpuhooks.node.capture.owners import Owners
from gpuhooks.node.capture.processes import JobProcesses
from gpuhooks.node.capture.recent_use import RecentUse
from gpuhooks.node.capture.sampled_gpu import SampledGpu
from gpuhooks.node.capture.spool import Spool
from gpuhooks.node.capture.stopped import are_stopped
from gpuhooks.node.control import drop
from gpuhooks.node.control.claims import Claim, Claims
from gpuhooks.records import rows, store
from gpuhooks.records.gpu_totals import GpuTotals, gap_limit_s
from gpuhooks.records.summary import FORMAT, GpuRecord, Summary
from gpuhooks.records.totals import ROUND_S, SAVE_EVERY_S, Totals
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline, boot_time
from gpuhooks.system.errors import Failure

_LOOK_EVERY_S = 0.9
_LIMIT_AGE_S = 6.0  # the limit in force is read more often than this
_NEW_S = 90.0  # After a job's Prolog, the driver's first answer can take this long.

Complain = Callable[[Claim, str, Exception], None]  # logs what could not be done for a job


class JobCapture:
    """All that touches the record is done by the spool's thread."""

    def __init__(
        self, claims: Claims, claim: Claim, summary: Summary, spool: Spool, complain: Complain
    ) -> None:
        self.claim, self.summary = claim, summary
        self._claims, self._spool, self._complain = claims, spool, complain
        self._queued: set[Callable[[], None]] = set()
        self._drop = f"{claims.layout.drop}/{claim.id}"
        marker = f"{claims.layout.claims}/{claim.id}/capture.lock"
        follows_a_crash = os.path.exists(marker)
        try:
            saved, last_rows = spool.fetch(self._load)
        except Failure:
            if follows_a_crash or boot_time() - summary.started_boot_s - summary.prolog_s > _NEW_S:
                raise  # To begin afresh would overwrite an earlier sampler's totals.
            saved, last_rows = None, []
        self._lock = files.lock(marker, Deadline(0))  # the Epilog waits for it
        if not claims.is_live(claim.id):  # its Epilog had the lock first, and closes the record
            os.close(self._lock)
            raise Failure("the job has ended")
        self.totals = totals = saved or Totals(FORMAT)
        totals.sampler_restarts += follows_a_crash
        self.job_gpus: dict[str, JobGpu] = {}
        self._recent: list[RecentUse] = []
        self._add_new_gpus()
        resume.catch_up(last_rows, totals, self.job_gpus)
        self.interval_s = summary.interval_s
        self.due = 0.0
        self._save_at_s = 0.0
        self._idle_stage = 0
        self._pids: Iterable[int] = ()
        self._stopped, self._look_at_s, self._gap_s = False, 0.0, gap_limit_s(self.interval_s)
        self._processes = JobProcesses(claim, totals, self.interval_s)
        self._host = JobHost(claim, summary, totals)
        half = claim.site.max_bytes // 2
        self._files = {
            name: rows.RowFile(
                claim.record,
                name,
                claim.readers,
                half,
                self.interval_s,
                totals.row_spacing_s.get(name),
            )
            for name in rows.COLUMNS
        }

    def _load(self) -> tuple[Totals | None, list[resume.Row]]:
        self._read_slurm_facts()
        return store.load_totals(self.claim.record), list(resume.last_rows(self.claim.record))

    def _add_new_gpus(self) -> None:
        for gpu in self.summary.gpus:
            if gpu.captured and gpu.uuid not in self.job_gpus and self.claim.gpu(gpu.uuid):
                seen = self.totals.gpus.setdefault(gpu.uuid, GpuTotals())
                drift = Drift(functools.partial(self._is_ceiling, gpu))
                self.job_gpus[gpu.uuid] = JobGpu(self.claim, self.summary, gpu, seen, drift)
                self._recent.append(RecentUse(self.job_gpus[gpu.uuid], self.totals))
                self.due = 0

    @property
    def awaits_a_gpu(self) -> bool:
        """Whether one has had no sample yet, and may be only late."""
        return self.totals.elapsed_s - self.summary.prolog_s < _NEW_S and not all(
            job_gpu.seen.samples for job_gpu in self.job_gpus.values()
        )

    def sample(
        self,
        now: float,
        unix_time: str,
        readings: Mapping[str, Reading],
        sampled: Mapping[str, SampledGpu],
        owners: Owners,
    ) -> bool:
        """Record one tick. Return whether the job has a process on this node."""
        totals = self.totals
        before_s = totals.elapsed_s
        totals.elapsed_s = elapsed_s = round(max(0, now - self.summary.started_boot_s), 3)
        stamp = f"{unix_time},{elapsed_s},"
        ours = {uuid: readings[uuid] for uuid in self.job_gpus if uuid in readings}
        unnamed = [uuid for uuid in ours if sampled[uuid].has_unnamed_work]
        processes = self._processes.sample(owners, ours, unnamed, elapsed_s)
        self._append(rows.PROCESSES, stamp, processes)
        self._host.sample(owners, elapsed_s)
        cpu_pct, host = self._processes.busiest_cpu_pct, totals.host
        samples = [sampled[u].sample(self.job_gpus[u], elapsed_s, cpu_pct, host) for u in ours]
        self._append(rows.SAMPLES, stamp, samples)
        self._pids = pids = owners.of(self.claim)
        if pids:
            totals.attribution = next(iter(pids.values())).by
            if self._is_stopped(pids, elapsed_s) and elapsed_s - before_s <= self._gap_s:
                totals.stopped_s += elapsed_s - before_s
        if elapsed_s >= self._save_at_s or any(j.needs_save for j in self.job_gpus.values()):
            self.save()
        return bool(pids)

    def _is_stopped(self, pids: Iterable[int], elapsed_s: float) -> bool:
        """A job that works, on its GPUs or its CPUs, is not looked at. Others are once a second."""
        was_stopped = self._stopped
        if self._processes.busiest_cpu_pct or any(j.worked for j in self.job_gpus.values()):
            self._stopped = False
        elif elapsed_s >= self._look_at_s:
            self._stopped, self._look_at_s = are_stopped(pids), elapsed_s + _LOOK_EVERY_S
        if was_stopped and not self._stopped:
            self._save_at_s = 0  # it may end at once, and its TaskEpilog must know
        return self._stopped

    def _append(self, name: str, stamp: str, new: list[str]) -> None:
        if not new:
            return
        file, lines, count = self._files[name], stamp + f"\n{stamp}".join(new) + "\n", len(new)

        def write() -> None:
            try:
                self.totals.rows_lost += 0 if file.append(lines) else count
            except OSError as error:
                self.totals.rows_lost += count
                self._complain(self.claim, "write its rows", error)
            try:
                file.thin()
            except OSError as error:
                self._complain(self.claim, "thin its rows", error)
            self.totals.thinned |= file.thinned
            if file.spacing_s and file.spacing_s != self.totals.row_spacing_s.get(name):
                self.totals.row_spacing_s[name] = file.spacing_s
                self._save_at_s = 0  # Readers tell the peaks from the other rows by it.

        if self._spool.is_full:
            self.totals.rows_lost += count
        else:
            self._spool.add(write, len(lines))

    def _once(self, work: Callable[[], None]) -> None:
        """Have the spool's thread do it, unless it is waiting for that already."""

        def do() -> None:
            self._queued.discard(work)
            work()

        if work not in self._queued:
            self._queued.add(work)
            self._spool.add(do)

    def save(self) -> None:
        claim, elapsed_s = self.claim, self.totals.elapsed_s
        pause_s = min(SAVE_EVERY_S, 10 * self.interval_s, elapsed_s / 3)
        if not claim.site.textfile and not claim.policing.watches_idle:
            pause_s = max(pause_s, min(ROUND_S, 30 * self.interval_s, elapsed_s / 20))
        # All jobs save at the last tick before each of the node's snapshots.
        now = self.summary.started_boot_s + elapsed_s
        to_round_s = ROUND_S - (now + self.interval_s / 2) % ROUND_S
        self._save_at_s = elapsed_s + min(pause_s, to_round_s + 0.1) - self.interval_s / 2
        for job_gpu in self.job_gpus.values():
            tally.add_values(job_gpu.seen, job_gpu.ticks, self.interval_s)
            job_gpu.ticks.clear()
            job_gpu.needs_save = False
        for recent in self._recent:
            recent.update()
        recorded = {process.pid for process in self.totals.processes.values()}
        self.totals.pids = sorted(recorded.intersection(self._pids))
        self._once(self._write_totals)

    def _write_totals(self) -> None:
        """After a hang, ticks go on beside this. None comes within the encoding, which is in C."""
        claim = self.claim
        try:
            if not os.path.exists(f"{claim.record}/{store.SUMMARY}"):  # the Prolog had no room
                store.save(claim.record, self.summary, claim.readers)
            store.save_totals(claim.record, self.totals, claim.readers)
        except OSError as error:
            self._complain(claim, "save its totals", error)

    def follow(self, claim: Claim | None) -> None:
        """A late GPU may have answered, or a reconcile have changed what is in force."""
        if claim and claim.ended_boot_s and not self.claim.ended_boot_s:
            self.due = 0  # for its last sample
        self.claim = claim or self.claim
        if draft := self._claims.drafts.load(self.claim.id):
            for at, new in enumerate(draft.gpus):
                if job_gpu := self.job_gpus.get(new.uuid):
                    draft.gpus[at] = job_gpu.gpu
                    vars(job_gpu.gpu).update(vars(new))
            self.summary.gpus = draft.gpus
            self._add_new_gpus()
        # They come after the job's start, with the shards by which a shared GPU is split.
        if self.summary.slurm is None and any(gpu.shareable for gpu in self.claim.gpus):
            self._once(self._read_slurm_facts)

    def _read_slurm_facts(self) -> None:
        store.add_slurm_facts(self.claim.record, self.summary)

    def _is_ceiling(self, gpu: GpuRecord, watts: float) -> bool:
        """The GPU has a new ceiling a moment before the timeline does, and readings can be late."""
        ceilings = [entry.ceiling_w for entry in gpu.timeline[-3:]]
        if orders := self._claims.orders():
            ceilings.append(orders.ceiling_w(gpu.uuid))
        return any(abs(watts - ceiling_w) <= 0.5 for ceiling_w in ceilings if ceiling_w)

    def notice_reloads(self) -> bool:
        """Return whether an energy counter has begun anew since the last call."""
        reloaded = [j for j in self.job_gpus.values() if j.seen.counter_resets > j.resets_noticed]
        for job_gpu in reloaded:
            job_gpu.resets_noticed = job_gpu.seen.counter_resets
            self._claims.journals.mark_reloaded(job_gpu.gpu.uuid)
        return bool(reloaded)

    def has_passed_ceiling(self) -> bool:
        """Whether someone has raised a GPU above its ceiling since the last call."""
        found = False
        for job_gpu in self.job_gpus.values():
            timeline, limits = job_gpu.gpu.timeline, job_gpu.seen.limits
            if timeline and limits and (ceiling_w := timeline[-1].ceiling_w):
                is_known = self.totals.elapsed_s > timeline[-1].at_s + _LIMIT_AGE_S
                case = (timeline[-1].at_s, limits[-1].at_s)
                if is_known and limits[-1].power_w > ceiling_w + 0.5 and case != job_gpu.passed:
                    job_gpu.passed, found = case, True
        return found

    def new_idle_stage(self) -> int | None:
        """If it has changed: what is due, or 0 as the job works again."""
        stage = idle_stage(self.claim.policing, self.summary, self.totals)
        if stage == self._idle_stage:
            return None
        self._idle_stage = stage
        self.save()  # the helper goes by this file
        return stage

    def sweep_drop_folder(self) -> None:
        with contextlib.suppress(OSError), os.scandir(self._drop) as entries:
            if next(entries, None) is None:  # as it usually is
                return
        if self._collect_marks in self._queued:  # The spool hangs, and /run must not fill up.
            drop.sweep(self._drop)
        self._once(self._collect_marks)
        if os.path.lexists(f"{self._drop}/{drop.REFRESH}"):  # A report in the job waits.
            self.save()
            self._once(self._answer_refresh)

    def _answer_refresh(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(f"{self._drop}/{drop.REFRESH}")

    def _collect_marks(self) -> None:
        drop.collect_marks(self._drop, self.claim, self.summary.started_boot_s)
        drop.sweep(self._drop)

    def close(self) -> None:
        def finish() -> None:
            try:
                for file in self._files.values():
                    with contextlib.suppress(OSError):  # NFS may tell of a failed write only now
                        file.close()
            finally:
                os.close(self._lock)

        self._host.finish()
        self.save()
        self._spool.add(finish)
        self._spool.flush()
