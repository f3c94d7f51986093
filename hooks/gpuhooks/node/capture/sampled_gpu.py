"""One GPU and the jobs on it. What they have in common is worked out once a tick."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpuhooks.hardware.readings import Memory, Reading, Values
from gpuhooks.node.capture import foreign, shares, tally
from gpuhooks.node.capture.incidents import Incidents
from gpuhooks.node.capture.job_gpu import JobGpu
from gpuhooks.node.capture.occupants import Occupants, held_mib
from gpuhooks.node.capture.owners import Owners
from gpuhooks.node.capture.reader import Needs
from gpuhooks.node.control.claims import Claim
from gpuhooks.records import rows
from gpuhooks.records.totals import HostTotals
from gpuhooks.system.data import replace
from gpuhooks.system.proc import exists

_NEW_PEAK = 1.05


class SampledGpu:
    def __init__(self, uuid: str, now: float, is_mps_server: Callable[[int], bool]) -> None:
        self.uuid, self.needs = uuid, Needs()
        self.job_gpus: list[JobGpu] = []
        self.claims: list[Claim] = []  # all that hold it, sampled yet or not
        self.meter = shares.Meter(now)
        self.row = ""  # of samples.csv, less its time
        self._reading = Reading({})
        self._limit_w: float | None = None
        self._busy: bool | None = None
        self._seen_busy = self._hidden_work = False
        self._names_work = False  # The driver has put some down to a process. Not all do.
        self._unexplained = 0  # windows in a row with work, and no process named for it
        self._sorted: tuple[object, int] | None = None
        self._listed: Memory | None = None
        self._others, self._incidents = Occupants(is_mps_server), Incidents()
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

    def regroup(self, job_gpus: list[JobGpu], reading: Reading | None, now: float) -> None:
        if any(job_gpu not in self.job_gpus for job_gpu in job_gpus):
            self._limit_w = None  # It may be another job's, which the newcomer's Prolog has undone.
        self.job_gpus, self._sorted = job_gpus, None
        self.meter.regroup([job_gpu for job_gpu in job_gpus if not job_gpu.passive], reading, now)
        self.needs = Needs(
            gpm=all(job_gpu.claim.site.gpm for job_gpu in job_gpus),
            progress=any(job_gpu.claim.governing for job_gpu in job_gpus),
            cuts=bool(self.meter.members),
            counter=self._lacks_a_counter(),
            slices=tuple(uuid for job_gpu in job_gpus for uuid in job_gpu.gpu.mig_uuids),
        )

    def _lacks_a_counter(self) -> bool:
        return any(job_gpu.seen.counter_mj is None for job_gpu in self.job_gpus)

    def take(self, reading: Reading, now: float, owners: Owners) -> None:
        """Every reading comes here, whichever jobs are due for a sample."""
        had_strangers = self._others.may_work()  # One of them may have died of an Xid.
        self._limit_w = reading.enforced_limit_w or self._limit_w
        if reading.values:
            self._reading = reading
            self.row = rows.sample_cells(self.uuid, reading.values, reading.energy_mj)
            self._sort_processes(reading, owners)
            self._busy = (
                self._weigh_slices(reading) if reading.slices else tally.is_busy(reading.values)
            )
            self._seen_busy |= bool(self._busy)
        self._incidents.add(
            reading, now, self.job_gpus, lambda *its: had_strangers or self._has_company(*its)
        )
        earlier = self._utils or {}
        if reading.values and reading.process_util_asked:
            self._end_window(reading.process_util_pct)
        elif not self._listed:
            self._utils, self._hidden_work = None, False
        if reading.values:
            self._busy = True if self._hidden_work else self._busy
            self.meter.add(now, reading.values.get("power_w"), self._busy)
        if reading.is_cut and self.meter.members:
            self._cut(reading, earlier, owners, now)

    def _end_window(self, utils: dict[int, float] | None) -> None:
        named = any((utils or {}).values())
        self._names_work |= named
        self._hidden_work = named and not self._seen_busy  # short bursts, between our looks
        self._unexplained = self._unexplained + 1 if self._seen_busy and not named else 0
        # Once may be the tail of a process that has ended, which the driver forgets.
        is_tail = self._names_work and self._unexplained == 1
        self._utils, self._seen_busy = {} if is_tail else utils, False

    @property
    def has_unnamed_work(self) -> bool:
        """An MPS client's is put down to the server, and a process's figure leaves out video."""
        return (
            self._unexplained > 1
            or (not self._names_work and bool(self._busy or self._unexplained))
            or any(map((self._utils or {}).get, self._others.servers))
            or any(map(self._reading.values.get, tally.VIDEO_ENGINES))
        )

    @property
    def has_others(self) -> bool:
        """Whether a change of its clock could slow anyone but its one job."""
        return len(self.claims) > 1 or self._others.may_work()

    def _has_company(self, job_gpu: JobGpu, instance: int | None) -> bool:
        elsewhere = {other.claim.id for other in self.job_gpus if not other.is_on(instance)}
        claims = {claim.id for claim in self.claims} - elsewhere - {job_gpu.claim.id}
        return bool(claims) or self._others.may_work()

    def _sort_processes(self, reading: Reading, owners: Owners) -> None:
        listed = reading.process_memory_mib
        for _, part in reading.slices:  # only root gets the list of the whole GPU
            if part.process_memory_mib is not None:
                listed = reading.process_memory_mib = {**(listed or {}), **part.process_memory_mib}
        if self._sorted == (listed, owners.version) and not self._others.absent:
            return
        self._sorted, self._listed = (listed, owners.version), listed
        for job_gpu in self.job_gpus:
            own = owners.of(job_gpu.claim)
            job_gpu.pids = [pid for pid in listed or () if pid in own]
            held = [(listed or {})[pid] for pid in job_gpu.pids]
            job_gpu.memory_mib = None if listed is None or None in held else sum(filter(None, held))
            its = job_gpu.gpu.mig_uuids
            job_gpu.instances = [p.gpu_instance_id for p, _ in reading.slices if p.uuid in its]
            if self.meter.members and not job_gpu.passive:
                self._whose.update(dict.fromkeys(job_gpu.pids, job_gpu))
        of_jobs = {pid for claim in self.claims for pid in listed or () if pid in owners.of(claim)}
        self._others.sort(listed or (), of_jobs, owners)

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

    def _cut(self, reading: Reading, earlier: dict[int, float], owners: Owners, now: float) -> None:
        use, listed = self._use, self._listed
        use.present = set(self.meter.members if listed is None else self._whose.values())
        # The driver forgets a process that has ended: take it to have gone on as it was.
        # The cut at a job's end comes with no new list, so there the kernel is asked.
        ended = {
            pid: util
            for pid, util in earlier.items()
            if pid in self._whose
            and (pid not in (listed or ()) or not (reading.values or exists(pid)))
        }
        for pid, util in {**ended, **(reading.process_util_pct or {})}.items():
            unlisted = (j for j in self.meter.members if pid in owners.of(j.claim))
            if job_gpu := self._whose.get(pid) or next(unlisted, None):
                use.measured[job_gpu] = use.measured.get(job_gpu, 0) + util
            elif pid in self._others.servers:
                use.unsplit += util
            else:
                use.foreign += util
        self.meter.cut(reading.energy_mj, use, now)
        self._use = shares.Use()
        self._whose = {
            pid: job_gpu
            for job_gpu in self.meter.members
            for pid in job_gpu.pids
            if pid not in self._others.servers
        }

    def sample(
        self, job_gpu: JobGpu, elapsed_s: float, cpu_pct: float, host: HostTotals | None
    ) -> str:
        """Add the last reading to a job's totals. Return its row, less the time."""
        reading, row, part, seen = self._reading, self.row, None, job_gpu.seen
        memory = self._listed
        jobs = 1 if job_gpu.passive else max(1, len(self.claims))
        if job_gpu.gpu.mig_uuids:
            part, memory = self._of_slices(job_gpu, jobs)
            row = rows.sample_cells(self.uuid, part.values, reading.energy_mj)
        elif jobs > 1:
            part = self._of_sharer(job_gpu, jobs)
        strangers = self._others.strangers(job_gpu, memory or ())
        values, held = part.values if part else reading.values, None
        if memory is not None and (not part or job_gpu.gpu.mig_uuids):
            used_mib = values.get("memory_used_mib")
            held = held_mib(memory, used_mib or 0, [stranger.pid for stranger in strangers])
            if used_mib and (older := [memory[s.pid] or 0 for s in strangers if s.is_older]):
                values = {**values, "memory_used_mib": max(0, used_mib - sum(older))}
        elif not part and reading.traits.memory_is_shared:
            held = 0
        job_gpu.worked = part.worked if part else self._busy
        job_gpu.ticks.append((elapsed_s, values, job_gpu.worked))
        if (used_mib := values.get("memory_used_mib") or 0) > job_gpu.memory_saved_mib:
            job_gpu.needs_save, job_gpu.memory_saved_mib = True, used_mib * _NEW_PEAK
        job_gpu.needs_save |= not seen.samples  # Its Prolog keeps the GPU open until it knows.
        seen.power_is_mean = reading.traits.power_is_mean
        seen.energy_covers = reading.traits.energy_covers
        step_s = tally.add_reading(
            seen, job_gpu.gpu, reading, elapsed_s, job_gpu.summary.interval_s,
            share=part, busy=self._busy, cpu_pct=cpu_pct, held_mib=held,
            unseen_pct=sum((self._utils or {}).values()) if self._hidden_work and not part else 0,
            host=host,
        )  # fmt: skip
        if self._limit_w and not (seen.limits and seen.limits[-1].power_w == self._limit_w):
            tally.add_limit(seen, self._limit_w)
        # A sharer's settings lapse a moment before the timeline says so.
        if job_gpu.gpu.timeline and not part:
            job_gpu.drift.add(seen.drifted, job_gpu.gpu.timeline[-1], reading, elapsed_s)
        seen.foreign_samples += any(not stranger.is_older for stranger in strangers)
        for stranger in strangers:
            util = None if self._utils is None else self._utils.get(stranger.pid, 0)
            util = None if not util and self.has_unnamed_work else util
            foreign.add(seen, stranger, (memory or {})[stranger.pid], util, step_s)
        if self.needs.counter and not self._lacks_a_counter():
            self.needs = replace(self.needs, counter=False)
        return row

    def _of_sharer(self, job_gpu: JobGpu, jobs: int) -> tally.Part:
        util: float | None = None
        worked: bool | None = None
        if self._listed is not None and not job_gpu.pids:
            # A process that we can't place may yet be the job's.
            # Before Volta, the driver lists an MPS server and none of its clients.
            servers = self._others.servers
            if not (self._others.may_work() or (servers and len(self._listed) == len(servers))):
                util, worked = 0, False
        elif self._utils is not None and job_gpu.pids:
            util = min(100, sum([self._utils.get(pid, 0) for pid in job_gpu.pids]))
            util, worked = (None, None) if not util and self.has_unnamed_work else (util, util > 0)
        worked = False if self._busy is False else worked
        own = {"util_pct": util, "memory_used_mib": job_gpu.memory_mib}
        return tally.Part({**self._reading.values, **own}, worked, jobs)

    def _of_slices(self, job_gpu: JobGpu, jobs: int) -> tuple[tally.Part, Memory | None]:
        ours = [pair for pair in self._reading.slices if pair[0].uuid in job_gpu.gpu.mig_uuids]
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
        is_known = bool(ours) and None not in lists
        memory = {pid: mib for listed in lists for pid, mib in (listed or {}).items()}
        worked = False if is_known and not memory else tally.is_busy(values)
        return tally.Part(values, worked, jobs), memory if is_known else None
