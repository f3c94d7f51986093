"""The sampler's side of one job: its rows and its totals."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping

from gpuhooks import files
from gpuhooks.capture import tally
from gpuhooks.capture.processes import JobProcesses, Owners
from gpuhooks.control import drop
from gpuhooks.control.claims import Claim, Claims
from gpuhooks.deadline import Deadline
from gpuhooks.errors import Failure
from gpuhooks.gpu.telemetry import Reading
from gpuhooks.records import rows, store
from gpuhooks.records.summary import FORMAT, Summary
from gpuhooks.records.totals import GpuTotals, Totals
from gpuhooks.slurm.membership import read_stat

_SAVE_EVERY_S = 2.0


class JobCapture:
    def __init__(self, claims: Claims, claim: Claim, summary: Summary) -> None:
        self.claim, self._summary = claim, summary
        self._claims, self._labelled = claims, False
        self._drop = f"{claims.layout.drop}/{claim.id}"
        marker = f"{claims.layout.claims}/{claim.id}/capture.lock"
        resumed = os.path.exists(marker)
        self._lock = files.lock(marker, Deadline(0))  # the Epilog waits for it
        self.totals = store.load_totals(claim.record) or Totals(FORMAT)
        self.totals.sampler_restarts += resumed
        self.uuids = [gpu.uuid for gpu in summary.gpus if gpu.captured]
        self.interval_s = summary.interval_s
        self.due = 0.0
        self._saved_s = -_SAVE_EVERY_S
        self._missing: set[int] = set()
        self._processes = JobProcesses(claim, self.totals)
        half = claim.site.max_bytes // 2
        self._files = {n: rows.RowFile(claim.record, n, claim.readers, half) for n in rows.COLUMNS}

    def sample(
        self,
        now: float,
        results: Mapping[str, Reading | str],
        owners: Owners,
        sharers: Mapping[str, list[Claim]],
    ) -> bool:
        """Record one tick. Return whether the job has a process on this node."""
        totals = self.totals
        totals.elapsed_s = elapsed_s = round(max(0, now - self._summary.started_boot_s), 3)
        stamp = {"time": round(time.time(), 3), "elapsed_s": elapsed_s}
        pids = owners.of(self.claim)
        totals.attribution = next((owner.by for owner in pids.values()), totals.attribution)
        readings = {}
        for gpu in self._summary.gpus:
            if not gpu.captured or (result := results.get(gpu.uuid)) is None:
                continue
            seen = totals.gpus.setdefault(gpu.uuid, GpuTotals())
            if isinstance(result, str):
                seen.failing = True
                tally.add_error(seen, result)
                continue
            readings[gpu.uuid] = result
            others = [claim for claim in sharers.get(gpu.uuid, []) if claim.id != self.claim.id]
            share = self._share(gpu.uuid, result, owners, others)
            seen.part.add(1 if share is None else 1 / (1 + len(others)))
            tally.add_reading(seen, gpu, result, elapsed_s, self.interval_s, share)
            self._look_for_strangers(seen, result, owners, [self.claim, *others])

        samples = [{"gpu": u, "energy_mj": r.energy_mj, **r.values} for u, r in readings.items()]
        self._append(rows.SAMPLES, [{**stamp, **row} for row in samples])
        processes = self._processes.sample(pids, readings, elapsed_s)
        self._append(rows.PROCESSES, [{**stamp, **row} for row in processes])
        if elapsed_s - self._saved_s >= min(_SAVE_EVERY_S, elapsed_s / 4):
            self._saved_s = elapsed_s
            self._save()
        return bool(pids)

    def _share(
        self, uuid: str, reading: Reading, owners: Owners, others: list[Claim]
    ) -> float | None:
        """By the jobs' GPU utilisation as last read, and evenly while none of them works."""
        hold = self.claim.hold(uuid)
        if not others or hold is None or hold.passive:
            return None
        utils = reading.latest_process_util_pct
        used = [sum(utils.get(pid, 0) for pid in owners.of(c)) for c in (self.claim, *others)]
        return used[0] / sum(used) if sum(used) else 1 / len(used)

    def _look_for_strangers(
        self, seen: GpuTotals, reading: Reading, owners: Owners, claims: list[Claim]
    ) -> None:
        listed = set(reading.process_memory_mib or ())
        foreign = False
        for pid in listed.difference(*(owners.of(claim) for claim in claims)) if listed else ():
            # Once may be a process that has just ended; twice is another PID namespace.
            if not owners.exists(pid):
                seen.unseen_pids |= pid in self._missing
                self._missing = {pid, *(self._missing & listed)}
                continue
            with contextlib.suppress(OSError):
                stat = read_stat(pid)
                foreign |= not stat.zombie and not stat.name.startswith("nvidia-cuda-mps")
        seen.foreign_samples += foreign

    def _append(self, name: str, new: list[dict[str, object]]) -> None:
        try:
            self._files[name].append(new)
        except OSError:
            self.totals.rows_lost += len(new)
        self.totals.thinned |= self._files[name].thinned

    def _save(self) -> None:
        claim = self.claim
        with contextlib.suppress(OSError):
            if not os.path.exists(f"{claim.record}/{store.SUMMARY}"):  # the Prolog had no room
                store.save(claim.record, self._summary, claim.readers)
            store.save_totals(claim.record, self.totals, claim.readers)

    def sweep_drop_folder(self) -> None:
        drop.sweep(self._drop)
        if not self._labelled and (labels := drop.labels(self._drop, self.claim.job.uid)):
            self._label(labels)

    def _label(self, labels: dict[str, str]) -> None:
        """Name a running job's record, under the lock of whoever opens or closes it."""
        claims, claim = self._claims, self.claim
        with contextlib.suppress(Failure, OSError), claims.lock_one(claim.id, Deadline(0)):
            if claims.is_live(claim.id):
                summary = store.load_summary(claim.record)
                vars(summary).update(labels)
                store.save(claim.record, summary, claim.readers)
                self._labelled = True

    def close(self) -> None:
        self._save()
        for file in self._files.values():
            file.close()
        os.close(self._lock)
