"""One GPU and the jobs on it. What they have in common is worked out once a tick."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gpuhooks.hardware.readings import Memory, Reading, Slice, Values
from gpuhooks.node.capture import foreign, shares, tally
from gpuhooks.node.capture.job_gpu import JobGpu
from gpuhooks.node.capture.owners import Owners
from gpuhooks.node.capture.reader import Reader
from gpuhooks.node.control.claims import Claim
from gpuhooks.records import rows
from gpuhooks.records.totals import ForeignProcess
from gpuhooks.slurm.membership import MPS_NAME

_MAX_XIDS = 8
_NEW_PEAK = 1.05


class SampledGpu:
    def __init__(self, uuid: str, reader: Reader, now: float) -> None:
        self.uuid, self.reader = uuid, reader
        self.job_gpus: list[JobGpu] = []
        self.claims: list[Claim] = []  # all that hold it, sampled yet or not
        self.meter = shares.Meter(now)
        self.row = ""  # of samples.csv, less its time
        self._reading = Reading({})
        self._busy: bool | None = None
        self._seen_busy = self._hidden_work = False
        self._unexplained = 0  # windows in a row with work, and no process named for it
        self._sorted: tuple[object, int] | None = None
        self._listed: Memory | None = None
        self._foreign: dict[int, ForeignProcess] = {}
        self._servers: set[int] = set()  # of MPS
        self._absent: set[int] = set()  # from /proc
        self._utils: dict[int, float] | None = None  # by PID, as last read
        self._whose: dict[int, JobGpu] = {}  # since the last cut, so with those that have ended
        self._use = shares.Use()

    def wants_cut(self, job_gpus: Sequence[JobGpu]) -> bool:
        sharers = [job_gpu for job_gpu in job_gpus if not job_gpu.passive]
        return (
            bool(self.meter.members)
            or shares.is_shared(sharers)
            or any(map(shares.was_shared, sharers))
        )

    def regroup(self, job_gpus: list[JobGpu], reading: Reading | None) -> None:
        self.reader.new_slices = [
            u for j in job_gpus if j not in self.job_gpus for u in j.gpu.mig_uuids
        ]
        self.job_gpus, self._sorted = job_gpus, None
        self.meter.regroup([job_gpu for job_gpu in job_gpus if not job_gpu.passive], reading)
        self.reader.gpm = all(job_gpu.claim.site.gpm for job_gpu in job_gpus)
        self.reader.shared = bool(self.meter.members)

    def take(self, reading: Reading, now: float, owners: Owners) -> None:
        """Every reading comes here, whichever jobs are due for a sample."""
        if reading.values:
            self._reading = reading
            self.row = rows.sample_cells(self.uuid, reading.values, reading.energy_mj)
            self._sort_processes(reading, owners)
            self._busy = (
                self._weigh_slices(reading) if reading.slices else tally.is_busy(reading.values)
            )
            self._seen_busy |= bool(self._busy)
        if reading.errors or reading.xids or reading.ecc_errors:
            self._tell_of_faults(reading)
        earlier = self._utils or {}
        if reading.values and reading.process_util_pct is not None:
            self._utils = reading.process_util_pct
            # A job of short bursts can be at rest whenever we look.
            named = any(self._utils.values())
            self._hidden_work = named and not self._seen_busy
            self._unexplained = self._unexplained + 1 if self._seen_busy and not named else 0
            self._seen_busy = False
        elif not self._listed:
            self._utils, self._hidden_work = None, False
        if reading.values:
            self._busy = True if self._hidden_work else self._busy
            self.meter.add(now, reading.values.get("power_w"), self._busy)
        if reading.is_cut and self.meter.members:
            self._cut(reading, earlier, owners)

    def _sort_processes(self, reading: Reading, owners: Owners) -> None:
        listed = reading.process_memory_mib
        for _, part in reading.slices:  # only root gets the list of the whole GPU
            if part.process_memory_mib is not None:
                listed = reading.process_memory_mib = {**(listed or {}), **part.process_memory_mib}
        if self._sorted == (listed, owners.version) and not self._absent:
            return
        self._sorted, self._listed, others = (listed, owners.version), listed, set(listed or ())
        for job_gpu in self.job_gpus:
            own = owners.of(job_gpu.claim)
            job_gpu.pids = [pid for pid in listed or () if pid in own]
            held = [(listed or {})[pid] for pid in job_gpu.pids]
            job_gpu.memory_mib = None if listed is None or None in held else sum(filter(None, held))
            if self.meter.members and not job_gpu.passive:
                self._whose.update(dict.fromkeys(job_gpu.pids, job_gpu))
        for claim in self.claims:
            others.difference_update([pid for pid in others if pid in owners.of(claim)])
        self._foreign, self._servers, self._absent = {}, set(), set()
        for pid in others:
            try:
                found = foreign.identify(pid, owners)
            except OSError:
                self._absent.add(pid)
                continue
            if found and found.name.startswith(MPS_NAME):
                self._servers.add(pid)
            elif found:
                self._foreign[pid] = found

    def _weigh_slices(self, reading: Reading) -> bool | None:
        """Note who works on a sliced GPU, and return whether anyone does."""
        for part, its in reading.slices:
            percent = its.values.get("sm_active_pct")
            work = (percent or 0) * (part.memory_total_mib or 1)
            on_slice = [j for j in self.meter.members if part.uuid in j.gpu.mig_uuids]
            if not on_slice and its.process_memory_mib:
                self._use.foreign += 1 if percent is None else work
            for job_gpu in on_slice if work else ():
                measured = self._use.measured
                measured[job_gpu] = measured.get(job_gpu, 0) + work / len(on_slice)
        busy = [tally.is_busy(its.values) for _, its in reading.slices]
        return None if None in busy else any(busy)

    def _cut(self, reading: Reading, earlier: dict[int, float], owners: Owners) -> None:
        use, listed = self._use, self._listed
        use.present = set(self.meter.members if listed is None else self._whose.values())
        # The driver forgets a process that has ended: take it to have gone on as it was.
        ended = {pid: util for pid, util in earlier.items() if pid not in (listed or ())}
        ended = {pid: util for pid, util in ended.items() if pid in self._whose}
        for pid, util in {**ended, **(reading.process_util_pct or {})}.items():
            unlisted = (j for j in self.meter.members if pid in owners.of(j.claim))
            if job_gpu := self._whose.get(pid) or next(unlisted, None):
                use.measured[job_gpu] = use.measured.get(job_gpu, 0) + util
            elif pid in self._servers:
                use.unsplit += util
            else:
                use.foreign += util
        self.meter.cut(reading.energy_mj, use)
        self._use = shares.Use()
        self._whose = {
            pid: job_gpu
            for job_gpu in self.meter.members
            for pid in job_gpu.pids
            if pid not in self._servers
        }

    def _tell_of_faults(self, reading: Reading) -> None:
        for job_gpu in self.job_gpus:
            seen = job_gpu.seen
            kinds = len(seen.errors), len(seen.xids), bool(seen.ecc_errors)
            seen.ecc_errors += reading.ecc_errors
            seen.failing |= bool(reading.errors) and not reading.values
            for error in reading.errors:
                tally.add_error(seen, error)
            instances = [part.gpu_instance_id for part, _ in self._slices_of(job_gpu)]
            for xid, instance in reading.xids:
                struck = instance is None or not instances or instance in instances
                if struck and (xid in seen.xids or len(seen.xids) < _MAX_XIDS):
                    seen.xids[xid] = seen.xids.get(xid, 0) + 1
            job_gpu.needs_save |= kinds != (len(seen.errors), len(seen.xids), bool(seen.ecc_errors))

    def _slices_of(self, job_gpu: JobGpu) -> list[tuple[Slice, Reading]]:
        return [pair for pair in self._reading.slices if pair[0].uuid in job_gpu.gpu.mig_uuids]

    def sample(self, job_gpu: JobGpu, elapsed_s: float, cpu_pct: float) -> str:
        """Add the last reading to a job's totals. Return its row, less the time."""
        reading, row, part = self._reading, self.row, None
        pids: Collection[int] = self._listed or ()
        jobs = 1 if job_gpu.passive else max(1, len(self.claims))
        if job_gpu.gpu.mig_uuids:
            part, pids = self._of_slices(job_gpu, jobs)
            row = rows.sample_cells(self.uuid, part.values, reading.energy_mj)
        elif jobs > 1:
            part = self._of_sharer(job_gpu, jobs)
        others_mib = 0
        if self._foreign and (not part or job_gpu.gpu.mig_uuids):
            theirs = set(pids).intersection(self._foreign).difference(job_gpu.pids)
            others_mib = sum([(self._listed or {})[pid] or 0 for pid in theirs])
        values = part.values if part else reading.values
        job_gpu.worked = part.worked if part else self._busy
        job_gpu.ticks.append((elapsed_s, values))
        if (used_mib := values.get("memory_used_mib") or 0) > job_gpu.memory_saved_mib:
            job_gpu.needs_save, job_gpu.memory_saved_mib = True, used_mib * _NEW_PEAK
        step_s = tally.add_reading(
            job_gpu.seen, job_gpu.gpu, reading, elapsed_s, job_gpu.summary.interval_s,
            share=part, busy=self._busy, cpu_pct=cpu_pct, others_mib=others_mib,
        )  # fmt: skip
        if self._foreign or self._absent or job_gpu.missing:
            self._note_foreign(job_gpu, pids, step_s)
        return row

    def _of_sharer(self, job_gpu: JobGpu, jobs: int) -> tally.Part:
        util: float | None = None
        worked: bool | None = None
        if self._listed is not None and not job_gpu.pids:
            # A process that we can'j place may yet be the job's.
            # Before Volta, the driver lists an MPS server and none of its clients.
            only_servers = self._servers and len(self._listed) == len(self._servers)
            if not (self._foreign or self._absent or only_servers):
                util, worked = 0, False
        elif self._utils is not None and job_gpu.pids:
            util = min(100, sum([self._utils.get(pid, 0) for pid in job_gpu.pids]))
            util, worked = (
                (None, None) if not util and self._has_unnamed_work() else (util, util > 0)
            )
        worked = False if self._busy is False else worked
        own = {"util_pct": util, "memory_used_mib": job_gpu.memory_mib}
        return tally.Part({**self._reading.values, **own}, worked, jobs)

    def _has_unnamed_work(self) -> bool:
        """An MPS client's is put down to the server, and a process's figure leaves out video."""
        return (
            self._unexplained > 1  # once may be the tail of a process that has ended
            or any(map((self._utils or {}).get, self._servers))
            or any(map(self._reading.values.get, tally.VIDEO_ENGINES))
        )

    def _of_slices(self, job_gpu: JobGpu, jobs: int) -> tuple[tally.Part, Collection[int]]:
        ours = self._slices_of(job_gpu)
        # The compute instances of one GPU instance all show its memory and activity.
        distinct = list({part.gpu_instance_id: (part, r) for part, r in ours}.values())
        sizes = [part.memory_total_mib or 1 for part, _ in distinct]
        values: Values = {**self._reading.values, "memory_used_mib": None}
        for column in {column for _, r in distinct for column in r.values}:
            known = [v for _, r in distinct if (v := r.values.get(column)) is not None]
            if len(known) == len(distinct) and column == "memory_used_mib":
                values[column] = sum(known)
            elif len(known) == len(distinct):
                values[column] = round(sum(v * n for v, n in zip(known, sizes)) / sum(sizes), 1)
        if distinct and all(part.memory_total_mib for part, _ in distinct):
            job_gpu.seen.memory_total_mib = sum(sizes)
        lists = [r.process_memory_mib for _, r in ours]
        pids = {pid for listed in lists for pid in listed or ()}
        is_empty = bool(ours) and None not in lists and not pids
        return tally.Part(values, False if is_empty else tally.is_busy(values), jobs), pids

    def _note_foreign(self, job_gpu: JobGpu, pids: Collection[int], step_s: float) -> None:
        seen, listed = job_gpu.seen, self._listed or {}
        # Once may be a process that has just ended; twice is another PID namespace.
        absent = self._absent.intersection(pids)
        seen.unseen_pids |= bool(absent & job_gpu.missing)
        job_gpu.missing = absent
        found = [s for pid, s in self._foreign.items() if pid in pids and pid not in job_gpu.pids]
        seen.foreign_samples += bool(found)
        for process in found:
            util = None if self._utils is None else self._utils.get(process.pid, 0)
            foreign.add(seen, process, listed.get(process.pid), util, step_s)
