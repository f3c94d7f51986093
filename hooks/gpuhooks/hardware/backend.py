"""What a vendor's folder provides. Every method may raise the types in errors.py, or hang."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Protocol, Union

from gpuhooks.hardware.device import ClockRange, Gpu, Inventory, Simulation
from gpuhooks.hardware.errors import Lost
from gpuhooks.hardware.vitals import KernelEvent, Vitals, lost_for
from gpuhooks.system.data import dataclass
from gpuhooks.system.deadline import Call, Deadline, calls_for, wait_for_most
from gpuhooks.system.errors import Failure

if TYPE_CHECKING:
    from gpuhooks.hardware.readings import Memory, Reading

ATTACH_S = 10.0  # so long after the last GPU that answered, one that has not is taken to hang

SettingValue = Union[ClockRange, float, str]  # of a field of Settings
ControlValue = list[float]  # as the journal stores it
ProcessUse = dict[int, tuple["int | None", "int | None"]]  # MiB and utilisation, by PID


@dataclass(frozen=True)
class Control:
    """One thing that the driver can set on one GPU."""

    serves: tuple[str, ...]  # the fields of Settings that it can carry out
    write: Callable[[ControlValue], None]
    read: Callable[[], ControlValue] | None = None  # None: it can't be read; writing [] resets it
    default: Callable[[], ControlValue] | None = list  # None: only the site knows it
    unreadable_after: ControlValue | None = None  # once this is written, reading it back can fail
    is_anothers: bool = False  # it serves a group of GPUs, and is journalled under their first


class Writer(Protocol):
    """The reconcile's way to change a control, which journals its earlier value first."""

    def put(self, control: str, value: ControlValue) -> None: ...

    def in_use(self, control: str) -> ControlValue | None:
        """What this reconcile has put there so far."""

    def before(self, control: str) -> ControlValue | None:
        """What was there before our first change."""


class Telemetry(Protocol):
    """The sampler's readings of one GPU. It remembers what the GPU does not support."""

    def read(self, now: float, *, relist: bool = True) -> Reading:
        """Raise only if nothing could be read. One failing call loses only its own values."""

    def add_counters(self, reading: Reading) -> None: ...

    def add_enforced_limit(self, reading: Reading) -> None: ...

    def add_process_util(self, reading: Reading) -> None: ...

    def find_slices(self, uuids: Iterable[str]) -> None:
        """Slices can be made while jobs run on others."""

    def allow_gpm(self, allowed: bool, *, progress: bool = False) -> None:
        """With `progress`, readings also have `pipe_pct` and `dram_pct`, which are not rounded."""

    def close(self) -> None: ...


class Health(Protocol):
    """A GPU's faults since we began to watch. It never raises: the readings report a lost GPU."""

    def new_xids(self) -> list[tuple[int, int | None]]:
        """Each with the GPU instance that it struck, under MIG."""

    def new_ecc_errors(self) -> int: ...

    def close(self) -> None: ...


class Device(Protocol):
    """One GPU. A reading is None where the GPU has no such value."""

    def power_group(self) -> list[str]:
        """As in `Gpu`."""

    def energy_mj(self) -> int | None:
        """In a `power_group`, an even part of the group's counter."""

    def power_w(self) -> float | None:
        """In a `power_group`, an estimate of its own part."""

    def power_limit_w(self) -> float: ...

    def enforced_limit_w(self) -> float | None:
        """The limit in force, which a BMC can hold below the one that is set."""

    def compute_mode(self) -> str | None: ...

    def clocks(self) -> tuple[int | None, int | None]:
        """The memory and SM clocks now, in MHz."""

    def telemetry(self) -> Telemetry: ...

    def health(self) -> Health: ...

    def vitals(self, *, thorough: bool = False) -> Vitals:
        """It is cheap unless `thorough`. That the GPU is lost is an answer, not an error."""

    def processes(self, *, computing: bool = False) -> Memory | None:
        """All on the GPU, or only those with a compute context. None: they can't be listed."""

    def process_use(self) -> ProcessUse:
        """With the driver's estimate of their utilisation over the last few seconds."""

    def controls(self) -> Mapping[str, Control]:
        """By the name that journals and records store, in the order of undoing."""

    def apply(self, setting: str, value: SettingValue, writer: Writer) -> tuple[SettingValue, str]:
        """Carry out one field of Settings. Return what took effect, and through which control."""


class Backend(Protocol):
    """One vendor's driver, which it connects to at first use. Don't fork after that."""

    vendor_name: str  # for messages
    kernel_word: bytes  # that its driver's messages in the kernel log start with
    simulation: Simulation | None

    def inventory(self, deadline: Deadline, lag_s: float = ...) -> Inventory:
        """List the GPUs. One that fails, or lags `lag_s` behind the others, is in `unreadable`."""

    def count(self) -> int: ...

    def describe(self, index: int) -> Gpu:
        """One row of the inventory. It touches no other GPU."""

    def device_at(self, index: int) -> tuple[str, Device]:
        """With its UUID. This is much cheaper than an inventory."""

    def expect(self, uuid: str, index: int | None) -> None:
        """Have `device` look at this index first, so that it need touch no other GPU."""

    def device(self, uuid: str) -> Device: ...

    def forget(self, uuid: str) -> None:
        """Drop a device that failed, so that the next `device` looks for it afresh."""

    def kernel_event(self, message: str) -> KernelEvent | None:
        """What a message in the kernel log says of a GPU. This needs no driver."""

    def runtime_minors(self) -> list[int]:
        """Every GPU's, as the runtime numbers them. Empty if a UUID always selects one there."""

    def hides_gpus(self) -> bool:
        """Whether this process is kept from some of the node's GPUs, as in a job's cgroup."""

    def close(self) -> None:
        """Let go of every GPU. The next use connects again."""


class Reserver(Protocol):
    """Keeps some of a GPU's memory. It needs a process of its own."""

    def gpus(self) -> list[tuple[str, str, int]]:
        """The UUID, name and MiB of each."""

    def reserve(self, mib: int) -> None:
        """On the first GPU, for as long as this process lives."""


def inventory_of(backend: Backend, deadline: Deadline, lag_s: float) -> Inventory:
    reads = calls_for(backend.describe, range(Call(backend.count).result(deadline)))
    wait_for_most(reads.values(), deadline, lag_s)
    inventory = Inventory([], vendor=backend.vendor_name.lower())
    for index, read in reads.items():
        try:
            inventory.gpus.append(read.result(Deadline(0)))
        except Failure as error:
            inventory.unreadable[index] = str(error)
    return inventory


def vitals_of(backend: Backend, uuid: str, thorough: bool) -> Vitals:
    """All is unknown if the driver fails. Like any call of the driver's, it can hang."""
    try:
        return backend.device(uuid).vitals(thorough=thorough)
    except Lost as error:
        return lost_for(error)
    except Failure:
        return Vitals()
