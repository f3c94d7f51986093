"""Reads the energy counters side by side, and knows when each one answered."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.records.summary import Summary
from gpuhooks.system.deadline import Call, Deadline, boot_time

_Reading = tuple["int | None", float]  # millijoules, and seconds since boot
TOGETHER_S = 1.0  # readings this close count as one moment
_PROMPT_S = 2.0  # and a reading this soon as the job's start


class Counters:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.calls: dict[str, Call[_Reading]] = {}

    def _read(self, uuid: str) -> _Reading:
        return self._worker.backend.device(uuid).energy_mj(), boot_time()

    def ask(self, uuids: Iterable[str]) -> None:
        """Each has a thread at once. In turn, eight would keep the hook waiting for 27 ms."""
        for uuid in uuids:
            if uuid not in self.calls:
                self.calls[uuid] = Call(functools.partial(self._read, uuid))

    def wait(self, deadline: Deadline) -> None:
        for uuid, call in self.calls.items():
            if not call.done(deadline) or call.error:
                why = str(call.error or "the driver did not answer in time")
                self._worker.log.warning("counter_unread", gpu=uuid, error=why)

    def awaited(self) -> list[Call[_Reading]]:
        return [call for call in self.calls.values() if not call.done()]

    def readings(self) -> dict[str, _Reading]:
        done = Deadline(0)
        return {uuid: call.result(done) for uuid, call in self.calls.items() if call.succeeded()}

    def origin(self, began_boot_s: float) -> float:
        """When the record starts. The job has its GPUs also while the driver keeps us waiting."""
        first = min((at for _, at in self.readings().values()), default=began_boot_s)
        return first if first - began_boot_s <= _PROMPT_S else began_boot_s

    def put_starts(self, summary: Summary) -> bool:
        """Return whether any was new to the record."""
        readings = {uuid: its for uuid, its in self.readings().items() if its[0] is not None}
        new = [g for g in summary.gpus if g.uuid in readings and g.energy_start_mj is None]
        for gpu in new:
            gpu.energy_start_mj, at = readings[gpu.uuid]
            late_s = at - summary.started_boot_s
            is_late = late_s > TOGETHER_S or 0 < summary.prolog_s < late_s
            gpu.late_start_s = round(late_s, 3) if is_late else 0
        return bool(new)

    def put_ends(self, summary: Summary) -> bool:
        """Return whether any was new to the record, whose duration must be known."""
        readings = self.readings()
        new = [g for g in summary.gpus if g.uuid in readings and g.energy_end_mj is None]
        for gpu in new:
            gpu.energy_end_mj, at = readings[gpu.uuid]
            late_s = at - summary.started_boot_s - (summary.duration_s or 0)
            gpu.late_end_s = round(late_s, 3) if late_s > TOGETHER_S else 0
        return bool(new)
