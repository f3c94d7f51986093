"""Reads the energy counters of a job's GPUs from inside the job, and never waits long for one."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from gpuhooks.hardware import errors, vendors
from gpuhooks.study.own_gpus import OwnGpus, claimed_by_others, is_a_stranger, own_gpus
from gpuhooks.system.deadline import Call, Deadline, boot_time

if TYPE_CHECKING:
    from gpuhooks.hardware.backend import Backend
    from gpuhooks.study.this_job import ThisJob

_CONNECT_S = 5.0  # Without persistence mode, the driver takes seconds to attach a GPU.
_ANSWER_S, _LATE_S = 2.0, 0.5
_STEP_S = 0.1  # A counter moves this seldom on an H100, and about as often on other models.
_OVER_LIMIT, _UNRATED_W, _CPU_W = 1.25, 1000.0, 500.0  # The counter of a module has its CPU too.
_SHARED_METER = "its meter also serves a GPU that is not ours; `gpuhooks report` has an estimate"


class Reading(NamedTuple):
    counter_mj: int
    power_w: float | None
    limit_w: float
    at_s: float  # when the counter answered


class Readings(NamedTuple):
    at_s: float  # since boot
    gpus: dict[str, Reading | None]  # all of the job's, by UUID

    @property
    def counters_mj(self) -> dict[str, int]:
        """Those that answered in time to stand for this moment."""
        answered = ((uuid, its) for uuid, its in self.gpus.items() if its)
        return {uuid: its.counter_mj for uuid, its in answered if its.at_s < self.at_s + _LATE_S}

    def carried_to(self, at_s: float) -> Readings:
        """As they would be a moment later, at the present power. Any longer would be a guess."""
        if (later_s := at_s - self.at_s) > _STEP_S:
            return self

        def carried(its: Reading) -> Reading:
            more_mj = round(1000 * later_s * (its.power_w or 0))
            return its._replace(counter_mj=its.counter_mj + more_mj, at_s=its.at_s + later_s)

        return Readings(at_s, {uuid: its and carried(its) for uuid, its in self.gpus.items()})


class Counters:
    """Any thread may use it. It connects at the first reading, and must not cross a fork."""

    def __init__(self, job: ThisJob | None, warn: Callable[[str], None]) -> None:
        self._job, self._warn = job, warn
        self._lock = threading.RLock()  # A signal's handler may mark a phase too.
        self._connecting: Call[None] | None = None
        self._own = OwnGpus([], {})
        self._limits_w: dict[str, float] = {}  # of the GPUs that have answered
        self._calls: dict[str, Call[Reading | None]] = {}
        self._alone_until: dict[str, float] = {}
        self._given_up: set[str] = set()
        self._neighbours: tuple[int, set[str]] = (0, set())
        self.simulated = False

    @property
    def lacks_some(self) -> bool:
        """Whether the job has GPUs here that the Prolog could not name."""
        return bool(self._own.unidentified)

    def read(self) -> Readings:
        with self._lock:
            if not self._connecting:
                self._connecting, patience = Call(self._connect), Deadline(_CONNECT_S)
                if self._connecting.done(patience):
                    self._ask(patience)  # This attaches the GPUs, so the next reading is prompt.
                else:
                    self._warn("energy is not measured: the driver does not answer")
            at_s = boot_time()
            return Readings(at_s, self._ask(Deadline(_ANSWER_S)))

    def _connect(self) -> None:
        try:
            verdicts = self._job.verdicts() if self._job else []
            told = [verdict["exports"] for verdict in verdicts] or [os.environ]
            folder = told[0].get("GPUHOOKS_SIMULATOR")
            simulation = vendors.simulation_in(folder) if folder else None
            if folder and not simulation:
                return
            self.simulated = bool(simulation)
            self._backend: Backend = vendors.open_backend(simulation)
            self._own = own_gpus(self._job, self._backend)
        except errors.NotInstalled:  # as on a laptop
            return
        except Exception as error:  # also a bug: this may be inside the user's program
            self._warn(f"energy is not measured: {error}")
        for uuid, why in self._own.parts.items():
            self._warn(f"the energy of {uuid} is left out: {why}")

    def _ask(self, patience: Deadline) -> dict[str, Reading | None]:
        own = self._own
        found: dict[str, Reading | None] = dict.fromkeys([*own.whole, *own.parts])
        shared = self._shared() if own.whole else set()
        # A GPU that hangs keeps its one thread, and is not asked again until that returns.
        asked = {
            uuid: Call(functools.partial(self._read, uuid))
            for uuid in own.whole
            if uuid not in self._given_up | shared
            if uuid not in self._calls or self._calls[uuid].done()
        }
        self._calls |= asked
        for uuid, call in asked.items():
            if call.done(patience):
                found[uuid] = call.result(patience)
            else:
                self._warn(f"the energy of {uuid} is left out: the driver does not answer")
        for uuid in shared.intersection(own.whole):
            self._warn(f"the energy of {uuid} is left out: another job has it too")
        return found

    def _shared(self) -> set[str]:
        with contextlib.suppress(OSError):  # No hook has run on this node.
            changed = os.stat(self._job.layout.verdicts).st_mtime_ns if self._job else 0
            if changed != self._neighbours[0]:
                self._neighbours = changed, claimed_by_others(self._job)
        return self._neighbours[1]

    def _read(self, uuid: str) -> Reading | None:
        try:
            device = self._backend.device(uuid)
            if uuid not in self._limits_w and not {*device.power_group()} <= {*self._own.whole}:
                self._given_up.add(uuid)
                raise errors.DriverError(_SHARED_METER)
            if (counter_mj := device.energy_mj()) is None:
                raise errors.DriverError("its driver gives no energy counter")
            at_s = boot_time()
            if at_s >= self._alone_until.get(uuid, 0):
                if any(map(is_a_stranger, device.processes(computing=True) or ())):
                    raise errors.DriverError("another user's process computes on it")
                self._alone_until[uuid] = at_s + _STEP_S  # Quick marks can't afford a look each.
            if uuid not in self._limits_w:
                self._limits_w[uuid] = device.enforced_limit_w() or _UNRATED_W
            return Reading(counter_mj, device.power_w(), self._limits_w[uuid], at_s)
        except (errors.NotFound, errors.NotPermitted):  # It is bound to another task.
            self._given_up.add(uuid)
        except errors.Disconnected:  # The program has shut NVML down, or the driver was reloaded.
            self._backend.forget(uuid)
        except Exception as error:
            self._warn(f"the energy of {uuid} is left out: {error}")
        return None


def used_between(first: Readings, last: Readings) -> tuple[dict[str, float | None], float]:
    """Each GPU's joules, and how far off their sum may be."""
    by_gpu: dict[str, float | None] = dict.fromkeys(last.gpus)
    error_j = 0.0
    for uuid, end in last.gpus.items():
        start = first.gpus.get(uuid)
        if start and end and (used := _used(start, end, last.at_s - first.at_s)):
            by_gpu[uuid] = round(used[0], 3)
            late_s = max(start.at_s - first.at_s, end.at_s - last.at_s)
            error_j += used[1] + late_s * end.limit_w
    return by_gpu, round(error_j, 3)


def _used(start: Reading, end: Reading, seconds: float) -> tuple[float, float] | None:
    joules, most_w = (end.counter_mj - start.counter_mj) / 1000, _OVER_LIMIT * end.limit_w
    powers_w = [its.power_w for its in (start, end) if its.power_w is not None]
    if seconds < 2 * _STEP_S:  # The counter may not have moved at all, or by a whole step.
        if not powers_w:
            return None
        joules = seconds * sum(powers_w) / len(powers_w)
        return joules, max(joules, most_w * seconds - joules)
    # The limit may have been raised since we asked. A counter that falls has been reset.
    if not 0 < joules <= (3 * most_w + _CPU_W) * (seconds + _ANSWER_S):
        return None
    # Each reading is up to a step old. Power is a mean over a second, and hides a new burst,
    # so only the limit says what the GPU can have drawn in that step.
    return joules, _STEP_S * max(end.limit_w, joules / seconds, *powers_w)
