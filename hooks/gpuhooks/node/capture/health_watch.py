"""The sampler's part in the health gate: it enters what its readers have noticed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from gpuhooks.hardware.readings import Reading
from gpuhooks.hardware.vendors import open_backend
from gpuhooks.hardware.vitals import Vitals
from gpuhooks.node.capture.job_gpu import JobGpu
from gpuhooks.node.health.checkup import Checkup
from gpuhooks.node.logs import Log
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.layout import Layout

_PATIENCE_S = 2.0  # the log may be on a disk that hangs
_MAX_AILMENTS = 8


class _LogWhenNeeded:
    """A sampler that meets no trouble is spared structlog's memory."""

    def __init__(self, make: Callable[[], Log]) -> None:
        self._make = make

    def __getattr__(self, name: str) -> Any:
        return getattr(self._make(), name)


class HealthWatch:
    def __init__(
        self, layout: Layout, start_helper: Callable[..., None], log: Callable[[], Log]
    ) -> None:
        self._layout, self._start_helper = layout, start_helper
        self._log = cast(Log, _LogWhenNeeded(log))

    def take(self, uuid: str, reading: Reading, job_gpus: Sequence[JobGpu]) -> None:
        if not (job_gpus and (reading.vitals or reading.xids)):
            return
        latest = job_gpus[-1]
        site, jobs = latest.claim.site, {uuid: latest.claim.job.id}
        checkup = Checkup(self._layout, site.health, open_backend(site.simulation), self._log, jobs)

        def enter() -> list[str]:
            checkup.read_kernel_log()  # It has these Xids too, which must not be news later.
            xids = list(dict.fromkeys(xid for xid, _ in reading.xids))
            now, names = reading.vitals or Vitals(), {"index": latest.gpu.nvml_index}
            return [ailment.cause for ailment in checkup.take(uuid, now, xids, names).sick]

        call = Call(enter)
        if call.done(Deadline(_PATIENCE_S)) and call.succeeded():
            for job_gpu in job_gpus:
                known = job_gpu.seen.ailments
                new = [cause for cause in call.result(Deadline(0)) if cause not in known]
                job_gpu.seen.ailments = [*known, *new][:_MAX_AILMENTS]
                job_gpu.needs_save |= bool(new)
        if checkup.turned_sick and not latest.claim.job.runner_pid:
            terms = latest.claim.job.slurm_conf, site.config_path or "", site.log
            self._start_helper("drain", *terms, "drain")
