"""The node's ledger: a line for each closed record, in a file for each day on which some ended.

Lines are only ever added. A record that changes, as when a restore succeeds late, gets another
line, and readers take the one that was written last.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterable
from typing import Any

from gpuhooks.records import energy, faults
from gpuhooks.records.summary import COMPLETE, Energy, GpuRecord, Summary
from gpuhooks.records.totals import GpuTotals, Stat
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout
from gpuhooks.system.text import printable

Entry = dict[str, Any]
FORMAT = 1
KEY = ("job_id", "attempt", "node", "started_at")
MAX_FILE_BYTES = 2**30
_LOCK_PATIENCE_S = 10


def shared_folder(archive: str | None, named: str | None) -> str | None:
    return named or (os.path.join(archive, "ledger") if archive else None)


def file_name(ended_at: float) -> str:
    return time.strftime("%Y-%m-%d.jsonl", time.gmtime(ended_at))


class Ledger:
    def __init__(self, layout: Layout) -> None:
        self.folder = f"{layout.lib}/ledger"
        self.unsent = f"{self.folder}/unsent"  # an empty file for each day that has news
        self.sent_to = f"{self.folder}/sent-to"  # the shared folder's inode, a space, its path

    def lock(self) -> contextlib.AbstractContextManager[None]:
        return files.locked(self.folder, Deadline(_LOCK_PATIENCE_S), folder=True)

    def mark_unsent(self, name: str) -> None:
        os.close(os.open(f"{self.unsent}/{name}", os.O_WRONLY | os.O_CREAT, 0o600))

    def destination(self) -> str:
        with contextlib.suppress(OSError):
            return files.read(self.sent_to, 2**13).decode(errors="replace")
        return ""


def add(layout: Layout, summary: Summary) -> None:
    """Enter a closed record, unless the ledger has it as it is now."""
    ledger, entry = Ledger(layout), entry_for(summary)
    name = file_name(summary.started_at + (summary.duration_s or 0))
    for folder in (layout.lib, ledger.folder, ledger.unsent):
        files.make_folder(folder, 0o700)
    with ledger.lock(), DayFile(f"{ledger.folder}/{name}", 0o600) as day:
        if earlier := _latest(day.lines, entry):
            entry = _revised(earlier, entry, lost_totals=summary.totals is None)
            if entry == earlier:
                return
        entry["written_at"] = round(max(time.time(), entry["written_at"] + 0.001), 3)
        ledger.mark_unsent(name)
        day.append([json.dumps(entry, allow_nan=False, separators=(",", ":")).encode()])


def waiting(layout: Layout, archive: str | None, named: str | None) -> bool:
    """Whether the shared ledger lacks something. This looks at the node's own disk alone."""
    ledger, shared = Ledger(layout), shared_folder(archive, named)
    if not shared or not os.path.isdir(ledger.unsent):
        return False
    return bool(files.names_in(ledger.unsent)) or ledger.destination().partition(" ")[2] != shared


def entry_for(summary: Summary) -> Entry:
    totals = summary.totals.gpus if summary.totals else {}
    gpus = [(gpu, totals.get(gpu.uuid) or GpuTotals()) for gpu in summary.gpus]
    weights = [(energy.weight(summary, gpu), seen) for gpu, seen in gpus if not gpu.withheld]
    duration_s = summary.duration_s
    metered = [gpu.energy for gpu in summary.gpus if gpu.energy]

    def gpu_seconds(of: Iterable[GpuRecord]) -> float | None:
        return duration_s and duration_s * sum(energy.weight(summary, gpu) for gpu in of)

    return _tidy({
        "format": FORMAT,
        **{name: getattr(summary, name) for name in KEY},
        "duration_s": duration_s,
        "cluster": summary.cluster,
        "user": summary.user or str(summary.uid),
        "account": summary.account,
        "partition": summary.partition,
        "name": summary.name,
        "incomplete": summary.state != COMPLETE or None,
        "simulated": summary.simulated or None,
        "gpu_s": gpu_seconds(summary.gpus),
        "measured_s": sum(weight * seen.measured_s for weight, seen in weights),
        "wasted_s": sum(weight * seen.wasted_s for weight, seen in weights),
        "energy_j": sum(map(_joules, metered)) if metered else None,
        "unmetered_s": gpu_seconds(gpu for gpu in summary.gpus if not gpu.energy) or None,
        "written_at": 0,
        # Last, so that readers can cut it off.
        "gpus": [_gpu_entry(gpu, seen, summary.interval_s) for gpu, seen in gpus],
    })  # fmt: skip


def _joules(used: Energy) -> float:
    """With the job's portion of what no sharer used, so that the jobs add up to the meter."""
    return used.joules + (used.idle_j or 0) + (used.unattributed_j or 0)


def _gpu_entry(gpu: GpuRecord, seen: GpuTotals, interval_s: float) -> Entry:
    clock, temperature = (
        seen.stats.get(f"loaded_{column}", Stat()) for column in ("sm_clock_mhz", "gpu_temp_c")
    )
    slowed = [samples for cause, samples in seen.throttled.items() if cause != "power cap"]
    applied = [
        f"{name} {'-'.join(f'{v:g}' for v in vars(setting.applied).values() if v is not None)}"
        for name, setting in sorted(gpu.settings.items())
        if setting.applied and setting.applied.mode is None
    ]
    own_faults = faults.of_gpu(seen)
    if energy.counter_restarted(gpu, seen):
        own_faults.append("the energy counter went backwards")
    return _tidy({
        "uuid": gpu.uuid,
        "index": gpu.nvml_index,
        "model": gpu.name,
        "limits": ", ".join(filter(None, [gpu.baseline, *applied])) or None,
        "sampled_s": round(seen.samples * interval_s, 1),
        "loaded_s": round(clock.weight * interval_s, 1) or None,
        "clock_mhz": clock.mean and round(clock.mean),
        "temp_c": temperature.mean and round(temperature.mean, 1),
        "slowed_s": max(slowed, default=0) * interval_s or None,  # heat often sets both
        "capped_s": seen.throttled.get("power cap", 0) * interval_s or None,
        "faults": [printable(fault, 200) for fault in own_faults] or None,
        "restore_failed": any(s.restore == "failed" for s in gpu.settings.values()) or None,
    })  # fmt: skip


def _tidy(entry: Entry) -> Entry:
    """DuckDB rejects a line with half a surrogate pair, which a job's name could have."""
    for name, value in entry.items():
        if isinstance(value, str):
            entry[name] = printable(value, 100)
        elif isinstance(value, float):
            entry[name] = round(value, 3)
    return {name: value for name, value in entry.items() if value is not None}


def parse(line: bytes) -> Entry | None:
    with contextlib.suppress(ValueError):
        if isinstance(entry := json.loads(line), dict):
            return entry
    return None


def _latest(lines: list[bytes], entry: Entry) -> Entry | None:
    start = json.dumps(entry["started_at"]).encode()
    for found in filter(None, (parse(line) for line in reversed(lines) if start in line)):
        if all(found.get(name) == entry[name] for name in KEY) and "written_at" in found:
            return found
    return None


def _revised(earlier: Entry, entry: Entry, lost_totals: bool) -> Entry:
    """A restore that once failed stays so. The totals are lost if the record was pruned."""
    both = [*earlier.get("gpus", []), *entry["gpus"]]
    failed = {gpu["uuid"]: {"restore_failed": True} for gpu in both if "restore_failed" in gpu}
    if lost_totals and earlier.get("incomplete") == entry.get("incomplete"):
        entry = earlier
    gpus = [gpu | failed.get(gpu["uuid"], {}) for gpu in entry.get("gpus", [])]
    return entry | {"gpus": gpus, "written_at": earlier["written_at"]}


class DayFile:
    """For a file's only writer. It clears away a last line that a crash or a full disk tore."""

    def __init__(self, path: str, mode: int) -> None:
        self._path, self._mode = path, mode

    def __enter__(self) -> DayFile:
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        self._file = open(os.open(self._path, flags, self._mode), "r+b", buffering=0)
        try:
            *self.lines, tail = self._file.readall().split(b"\n")
            if tail and parse(tail):
                self._file.write(b"\n")
                self.lines.append(tail)
            elif tail:
                self._file.truncate(self._file.tell() - len(tail))
        except OSError:
            self._file.close()
            raise
        return self

    def append(self, lines: list[bytes]) -> None:
        data = b"".join(line + b"\n" for line in lines)
        while data:
            data = data[self._file.write(data) :]

    def __exit__(self, *_: object) -> None:
        with self._file:  # also with nothing added: the writer before may have died unsynced
            os.fsync(self._file.fileno())
