"""Who is on each of the node's GPUs, asked in a way that a hung driver can't hold up."""

from __future__ import annotations

from dataclasses import dataclass, field

from gpuhooks.hardware import vendors
from gpuhooks.hardware.backend import ProcessUse
from gpuhooks.hardware.errors import NotInstalled
from gpuhooks.system.child import Child
from gpuhooks.system.deadline import Call, Deadline, calls_for, wait_for_any
from gpuhooks.system.errors import Failure

_Row = tuple[int, int, str, "int | None", "int | None"]  # the fields of a Use
_Answer = tuple[list[_Row], list[str], list[str]]
_COLD_NODE_S = 60.0  # without persistence mode, the GPUs attach one after another


@dataclass
class Use:
    """One process on one GPU."""

    pid: int
    nvml_index: int
    uuid: str
    memory_mib: int | None
    util_pct: int | None


@dataclass
class Survey:
    uses: list[Use] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    uuids: list[str] = field(default_factory=list)  # of the GPUs that answered


class Surveyor:
    def __init__(self, simulator: str | None, seconds: float) -> None:
        """`simulator` is the folder of a simulated node; None stands for the real driver.

        It gives up once the driver has been silent for `seconds`.
        """
        self._simulator, self._seconds = simulator, seconds
        self._child: Child[_Answer] | None = None
        self._deadline: Deadline | None = None

    def start(self) -> None:
        """The child loads the binding and asks, while the caller does something else."""
        if self._child and not Deadline(0.5).poll(self._child.is_gone):
            return  # a second one would only get stuck beside it
        self._deadline = Deadline(self._seconds + _COLD_NODE_S)
        self._child = Child(lambda: _ask(self._simulator, self._seconds))

    def finish(self) -> Survey:
        deadline, self._deadline = self._deadline, None
        if not (self._child and deadline):
            return Survey(problems=["the driver is still not answering"])
        try:
            uses, problems, uuids = self._child.result(deadline)
        except Failure as error:
            return Survey(problems=[str(error)])
        return Survey([Use(*use) for use in uses], problems, uuids)


def _ask(simulator: str | None, silence_s: float) -> _Answer:
    simulation = vendors.simulation_in(simulator) if simulator else None
    if simulator and not simulation:
        raise Failure(f"the simulated GPUs in {simulator} are gone")
    backend = vendors.open_backend(simulation)
    try:
        count = Call(backend.count).result(Deadline(silence_s))
    except NotInstalled:  # a node with no GPU
        return [], [], []

    def read(index: int) -> tuple[str, ProcessUse]:
        uuid, device = backend.device_at(index)
        return uuid, device.process_use()

    calls = calls_for(read, range(count))
    waiting = list(calls.values())
    while wait_for_any(waiting, Deadline(silence_s)):
        waiting = [call for call in waiting if not call.done()]
    uses, problems, uuids = [], [], []
    for index, call in calls.items():
        try:
            uuid, by_pid = call.result(Deadline(0))
        except Failure as error:
            problems.append(f"GPU {index}: {error}")
        else:
            uses += [(pid, index, uuid, *use) for pid, use in by_pid.items()]
            uuids.append(uuid)
    return uses, problems, uuids
