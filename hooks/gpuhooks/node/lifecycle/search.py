"""Finds a job's GPUs at the driver, touching as few of the others as it can.

Slurm's files give a GPU's minor or UUID, and the driver can be asked only by its own index. Each
question attaches that GPU, which takes seconds without persistence mode, and for ever if it hangs.
So the likeliest index is asked first, and the node remembers the answers until it reboots.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable
from typing import Any

from gpuhooks.hardware.device import Gpu, Inventory
from gpuhooks.hardware.errors import NotInstalled
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.slurm.mapping import Allocation, JobMapping
from gpuhooks.system import files
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Call, Deadline, TimedOut, calls_for, wait_for_any
from gpuhooks.system.errors import Failure

# A guess that is silent may be another job's GPU that hangs, so one more index is asked. If that is
# silent too, the GPUs are cold, and each further question would only lengthen the driver's queue.
_SILENT_S, _COLD_S = 0.3, 2.5


class Search:
    """It starts at once, and can be waited for any number of times."""

    def __init__(self, hook: Hook, worker: Worker) -> None:
        self._positions, self._backend = hook.positions, worker.backend
        self._path = f"{worker.layout.private}/indices"
        self._indices = _load(self._path)
        self._count = Call(self._backend.count)
        self._vendor = self._backend.vendor_name.lower()
        self._mapping = Call(lambda: JobMapping(hook.job, hook.env, self._vendor))
        self._asked: dict[int, Call[Gpu]] = {}
        self._spares, self._is_warm = 0, False
        self._next_spare = Deadline(_SILENT_S)

    @property
    def conf(self) -> SlurmConf | None:
        return self._mapping.result(Deadline(0)).conf if self._mapping.succeeded() else None

    def _calls(self) -> list[Call[Any]]:
        return [self._mapping, self._count, *self._asked.values()]

    def answers(self) -> int:
        return sum(call.succeeded() for call in self._calls())

    def is_waiting(self) -> bool:
        return not all(call.done() for call in self._calls())

    def errors(self) -> list[Exception]:
        return [call.error for call in self._calls() if call.error]

    def may_yet_succeed(self) -> bool:
        curable = [error for error in self.errors() if not isinstance(error, NotInstalled)]
        return self.is_waiting() or bool(curable)

    def ask_again(self, *, reconnect: bool) -> None:
        """Repeat what has failed. A GPU that has been reset shows only to a new connection."""
        if reconnect and not self.is_waiting():
            with contextlib.suppress(Failure):  # the next question meets it too
                self._backend.close()
        if self._count.error:
            self._count = Call(self._backend.count)
        self._asked = {index: call for index, call in self._asked.items() if not call.error}

    def wait(
        self, deadline: Deadline, silence_s: float, meanwhile: Callable[[list[str]], None]
    ) -> None:
        """Until the job's GPUs are found, or nothing has answered for `silence_s`.

        While it is kept waiting, `meanwhile` hears of the UUIDs of those found so far.
        """
        patience = deadline.within(silence_s)
        if not (self._mapping.done(patience) and self._mapping.succeeded()):
            return
        mapping = self._mapping.result(patience)
        if (listed := mapping.wanted()) == []:
            return
        if not (self._count.done(patience) and self._count.succeeded()):
            return
        wanted = None if listed is None else {_key(name): position for position, name in listed}
        patience, judged = deadline.within(silence_s), -1
        while (waiting := self._ask(wanted)) and patience.left():
            if wait_for_any(waiting, patience.within(_SILENT_S)):
                patience = deadline.within(silence_s)
                self._is_warm |= any(call.succeeded() and call.took_s < 0.1 for call in waiting)
                self._next_spare = Deadline(_SILENT_S if self._is_warm else _COLD_S)
                continue
            if judged != (judged := self.answers()):
                allocation = self._resolve()
                if not allocation.doubts:
                    break
                meanwhile([slot.gpu.uuid for slot in allocation.slots if slot.gpu])
            if not self._next_spare.left():
                self._spares += 1
                self._next_spare = Deadline(0 if self._is_warm else _COLD_S)
        if wanted:
            self._remember()

    def _ask(self, wanted: dict[str, int] | None) -> list[Call[Gpu]]:
        """Ask what is due, and return the answers that are awaited. None: all are needed."""
        # Listed first: one that finishes after this is still waited for, which takes no time.
        waiting = [call for call in self._asked.values() if not call.done()]
        due = [
            index for index in range(self._count.result(Deadline(0))) if index not in self._asked
        ]
        if wanted is not None:
            found = {key for gpu in self._found() for key in _keys(gpu)}
            if not (missing := {key: at for key, at in wanted.items() if key not in found}):
                return []
            room = max(0, len(missing) + self._spares - len(waiting))
            due = self._candidates(missing, due, bool(waiting))[:room]
        if due and not self._asked:
            self._next_spare = Deadline(_SILENT_S)
        self._asked |= calls_for(self._backend.describe, due)
        return waiting + [self._asked[index] for index in due]

    def _candidates(self, missing: dict[str, int], unasked: list[int], waiting: bool) -> list[int]:
        def is_out_of_date(index: int) -> bool:
            call = self._asked.get(index)
            return call.succeeded() if call else index not in unasked

        known = {key: self._indices[key] for key in missing if key in self._indices}
        likely = [index for index in known.values() if not is_out_of_date(index)]
        if len(likely) < len(missing):
            likely += [int(key) if key.isdecimal() else at for key, at in missing.items()]
            others = set(self._indices.values()) - set(known.values())
            likely = [index for index in (*likely, *unasked) if index not in others]
            if not waiting and not set(likely) & set(unasked):
                likely = unasked  # the driver has numbered its GPUs anew
        return [index for index in dict.fromkeys(likely) if index in unasked]

    def _found(self) -> list[Gpu]:
        calls = (self._asked[index] for index in sorted(self._asked))
        return [call.result(Deadline(0)) for call in calls if call.succeeded()]

    def _remember(self) -> None:
        learnt = {key: gpu.nvml_index for gpu in self._found() for key in _keys(gpu)}
        if not learnt.items() <= self._indices.items():
            with contextlib.suppress(OSError):  # it only saves time
                files.write(self._path, json.dumps(_load(self._path) | learnt))
            self._indices |= learnt

    def unreadable(self) -> dict[int, str]:
        """Why each GPU that was asked has not answered, by the driver's index."""
        return {
            index: str(call.error or "the driver did not answer in time")
            for index, call in sorted(self._asked.items())
            if not call.succeeded()
        }

    def _resolve(self) -> Allocation:
        gpus = self._found()
        count = self._count.result(Deadline(0)) if self._count.succeeded() else 0
        unread = set(range(count)) - {gpu.nvml_index for gpu in gpus}
        why = self.unreadable()
        inventory = Inventory(
            gpus, {index: why.get(index, "not asked") for index in sorted(unread)}, self._vendor
        )
        return self._mapping.result(Deadline(0)).resolve(inventory)

    def allocation(self) -> Allocation:
        """What is known by now."""
        try:
            self._mapping.result(Deadline(0), "gres.conf's mount")
        except Failure as error:
            return Allocation([], [], [str(error)], unidentified=self._positions)
        allocation = self._resolve()
        if not allocation.doubts:  # also with no driver, if the job's GPUs are another vendor's
            return allocation
        try:
            self._count.result(Deadline(0))
        except Failure as error:
            return replace(allocation, doubts=[str(error)])
        if allocation.unidentified and (unreadable := self.unreadable()):
            numbers = ",".join(map(str, allocation.unidentified))
            which = f"GPU{'s' * (len(allocation.unidentified) > 1)} {numbers}"
            name = Inventory(self._found(), vendor=self._vendor).name_of
            why = "; ".join(f"{name(i)} can't be read: {why}" for i, why in unreadable.items())
            return replace(allocation, doubts=[f"Slurm's {which} can't be identified ({why})."])
        return allocation

    def is_only_late(self) -> bool:
        errors = self.errors()
        return bool(errors or self.is_waiting()) and all(isinstance(e, TimedOut) for e in errors)


def _key(minor_or_uuid: int | str) -> str:
    """Before R470 a slice was named MIG-GPU-UUID/GI/CI, after its GPU."""
    name = str(minor_or_uuid).lower()
    return name.removeprefix("mig-").partition("/")[0] if "/" in name else name


def _keys(gpu: Gpu) -> Iterable[str]:
    names = (gpu.minor, gpu.uuid, *(mig.uuid for mig in gpu.mig_devices))
    return (_key(name) for name in names if name is not None)


def _load(path: str) -> dict[str, int]:
    """The driver's index for each minor and UUID. It is only a guess, which the driver confirms."""
    try:
        return {str(key): int(index) for key, index in json.loads(files.read(path, 2**16)).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
