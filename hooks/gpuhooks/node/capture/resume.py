"""Brings a job's totals up to its last row, when a sampler takes over from one that has ended.

Rows reach the disk at once, and the totals only every few seconds.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping

from gpuhooks.hardware.readings import Reading, Values
from gpuhooks.node.capture import tally
from gpuhooks.node.capture.job_gpu import JobGpu
from gpuhooks.records import rows
from gpuhooks.records.totals import Totals

_TAIL_BYTES = 2**20  # more than the rows between two saves
Row = tuple[float, str, Values]  # the time, the GPU and the rest


def catch_up(last: Iterable[Row], totals: Totals, job_gpus: Mapping[str, JobGpu]) -> None:
    """On a shared GPU the rows don't say which part was this job's, so there a gap stays."""
    for elapsed_s, uuid, values in last:
        job_gpu = job_gpus.get(uuid)
        if job_gpu is None or elapsed_s <= job_gpu.seen.last_s:
            continue
        gpu, seen = job_gpu.gpu, job_gpu.seen
        if seen.share or gpu.jobs_at_start > 1 or gpu.mig_uuids:
            continue
        counter_mj, reading = values.pop("energy_mj"), Reading(values)
        reading.energy_mj = None if counter_mj is None else int(counter_mj)
        # A row does not say whose the memory was.
        held_mib = min(values["memory_used_mib"] or 0, seen.held_mib.peak or 0)
        interval_s = job_gpu.summary.interval_s
        tally.add_reading(seen, gpu, reading, elapsed_s, interval_s, None, held_mib=held_mib)
        job_gpu.ticks.append((elapsed_s, values, tally.is_busy(values)))
        totals.elapsed_s = max(totals.elapsed_s, elapsed_s)


def last_rows(record: str) -> Iterator[Row]:
    try:
        with open(os.path.join(record, rows.SAMPLES), "rb") as file:
            if (status := os.fstat(file.fileno())).st_uid != os.geteuid():
                return  # On a spool with no ACLs, the job's user owns the rows and can edit them.
            file.seek(max(0, status.st_size - _TAIL_BYTES))
            lines = os.fsdecode(file.read(_TAIL_BYTES)).split("\n")[1:-1]
    except OSError:  # a new job has no rows, and those that can't be read stay a gap
        return
    columns = rows.COLUMNS[rows.SAMPLES][3:]
    for cells in (line.split(",") for line in lines):
        if len(cells) == 3 + len(columns):
            try:
                numbers = [rows.number(cell) if cell else None for cell in cells[3:]]
                yield float(cells[1]), cells[2], dict(zip(columns, numbers))
            except ValueError:  # the header, or a torn row
                continue
