"""Adds a GPU's errors and Xids to the totals of the jobs on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpuhooks.hardware.readings import Reading
from gpuhooks.node.capture.job_gpu import JobGpu
from gpuhooks.node.capture.reader import NoReading
from gpuhooks.records.gpu_totals import GpuTotals

_MAX_XIDS, _MAX_ERRORS = 64, 5
_FAILED_S = 60.0  # Until then, a GPU that gives no reading is only late.


class Incidents:
    def __init__(self) -> None:
        self._silent_since: float | None = None

    def add(
        self,
        reading: Reading,
        now: float,
        job_gpus: Sequence[JobGpu],
        has_company: Callable[[JobGpu, int | None], bool],
    ) -> None:
        """`has_company` says whether others could have caused an Xid on this GPU instance."""
        errors, since = list(reading.errors), self._silent_since
        if isinstance(reading, NoReading):
            self._silent_since = now if since is None else since
            if since is not None and now - since >= _FAILED_S:
                errors.append(reading.error or "the driver did not answer for over a minute")
        elif reading.values:
            self._silent_since = None
        if not (errors or reading.xids or reading.ecc_errors or isinstance(reading, NoReading)):
            return
        for job_gpu in job_gpus:
            seen, before = job_gpu.seen, _kinds(job_gpu.seen)
            seen.ecc_errors += reading.ecc_errors
            seen.lost |= reading.lost and bool(errors)
            if isinstance(reading, NoReading):
                seen.last_error = reading.error if seen.failing and not seen.errors else None
                seen.failing = True
            seen.errors += [error for error in errors if error not in seen.errors]
            del seen.errors[_MAX_ERRORS:]
            for xid, instance in reading.xids:
                if job_gpu.is_on(instance) and (xid in seen.xids or len(seen.xids) < _MAX_XIDS):
                    seen.xids[xid] = seen.xids.get(xid, 0) + 1
                    if xid not in seen.shared_xids and has_company(job_gpu, instance):
                        seen.shared_xids.append(xid)
            job_gpu.needs_save |= before != _kinds(seen)


def _kinds(seen: GpuTotals) -> tuple[object, ...]:
    return len(seen.errors), len(seen.xids), bool(seen.ecc_errors), seen.last_error
