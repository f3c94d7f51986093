"""One tick's readings from one GPU: from its table, and from hwmon whatever that lacks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from gpuhooks.hardware.amd import topology
from gpuhooks.hardware.amd.controls import watts_in
from gpuhooks.hardware.amd.handle import Handle
from gpuhooks.hardware.amd.metrics import Table, first, of_partition
from gpuhooks.hardware.amd.package import table_of
from gpuhooks.hardware.amd.sysfs import MIB, PciDevice
from gpuhooks.hardware.device import MAX_MEM_MHZ, MAX_POWER_W, MAX_SM_MHZ
from gpuhooks.hardware.errors import DriverError, Lost
from gpuhooks.hardware.readings import Memory, Reading, Reason, mask_of

_PEAK = 3  # times its default cap is more than a package draws, even for an instant
_AT_REST = 1 / 6  # of its default cap is taken to be what a package draws with no work
_COUNTER_SLACK_S = 60  # the longest interval, by which a tick's time can be out of date
# A column's field in the table, the file that stands in, that file's unit, and the highest value.
_COLUMNS = {
    "util_pct": ("busy_pct", "gpu_busy_percent", 1, 100),
    "mem_util_pct": ("memory_busy_pct", "mem_busy_percent", 1, 100),
    "gpu_temp_c": ("hotspot_c", "hwmon/temp2_input", 1000, 150),
    "mem_temp_c": ("memory_c", "hwmon/temp3_input", 1000, 150),
    "sm_clock_mhz": ("mhz", "hwmon/freq1_input", 10**6, MAX_SM_MHZ),
    "mem_clock_mhz": ("memory_mhz", "hwmon/freq2_input", 10**6, MAX_MEM_MHZ),
}
_BITS = {Reason.POWER_CAP: 0xFF | 0xFF << 16, Reason.HEAT: 0xFFFF << 32}  # the second are current
_TICKS = {
    "power_ticks": Reason.POWER_CAP,
    "heat_ticks": Reason.HEAT,
    "memory_heat_ticks": Reason.HEAT,
}


class AmdTelemetry:
    def __init__(self, device: Handle) -> None:
        self._device, self._pci = device, device.pci
        self._chiplets = device.node.properties.get("num_xcc") or 1
        self._failure: DriverError | None = None  # this tick's first
        self._table: Table = {}
        self._processes: Memory | None = None
        self._counted: tuple[int, float] | None = None  # with its tick
        self._now = 0.0

    def read(self, now: float, *, relist: bool = True) -> Reading:
        self._now, device = now, self._device
        reading = self.glance()
        if (listed := device.processes()) != self._processes:
            self._processes = listed
        reading.process_memory_mib = self._processes
        reading.values["memory_used_mib"] = self._memory_used_mib()
        return reading

    def glance(self) -> Reading:
        """All but the memory and the processes."""
        self._failure, before, device = None, self._table, self._device
        table = self._table = table_of(self._pci)
        reading = Reading({column: self._value(self._pci, table, column) for column in _COLUMNS})
        reading.traits, values = device.traits, reading.values
        if self._failure and all(value is None for value in values.values()):
            raise self._failure
        mhz = of_partition(table, "mhz", device.node.partition, self._chiplets)
        values["sm_clock_mhz"] = _mean(mhz, MAX_SM_MHZ) or values["sm_clock_mhz"]
        activity = self._activity(table, values["util_pct"])
        at = device.members.index((self._pci, device.node.partition))
        if device.is_partition:  # The socket's figures are a partition's only when they are 0.
            values["util_pct"] = activity[at]
            values["mem_util_pct"] = 0 if values["mem_util_pct"] == 0 else None
        watts = values["power_w"] = self._package_w(table)
        if watts is not None and len(activity) > 1:
            reading.even_power_w = watts / len(activity)
            values["power_w"] = round(self._own_w(watts, self._weights(activity), at), 1)
        if (reasons := _reasons(before, table)) is not None:
            # What holds back a neighbour is nothing to a GPU with no work.
            values["event_reasons"] = mask_of([Reason.IDLE] if values["util_pct"] == 0 else reasons)
        return reading

    def _number(self, pci: PciDevice, name: str) -> int | None:
        try:
            return pci.number(name)
        except DriverError as error:
            if isinstance(error, Lost) and pci is self._pci:
                raise
            self._failure = self._failure or error
            return None

    def _value(self, pci: PciDevice, table: Table, column: str) -> float | None:
        field, name, unit, highest = _COLUMNS[column]
        if (value := first(table, field)) is not None and value <= highest:
            return value
        value = self._number(pci, name)
        return None if value is None or value > highest * unit else round(value / unit)

    def _activity(self, table: Table, own_pct: float | None) -> list[float | None]:
        """How busy each GPU behind the meter is."""
        members = self._device.members
        if not self._device.is_partition:
            return [own_pct if pci is self._pci else self._partners_pct(pci) for pci, _ in members]
        busy = (of_partition(table, "chiplet_busy_pct", n, self._chiplets) for _, n in members)
        known = [_mean(pcts, 100) for pcts in busy]
        return [0 if pct is None and own_pct == 0 else pct for pct in known]

    def _partners_pct(self, pci: PciDevice) -> float | None:
        try:
            return self._value(pci, table_of(pci), "util_pct")
        except Lost:
            return 0

    def _weights(self, activity: list[float | None]) -> list[float]:
        """Before 1.6 a table has no figure for a partition. One with a process counts as busy."""
        device = self._device
        if None not in activity:
            return [pct or 0 for pct in activity]
        if not device.is_partition:
            return [1] * len(activity)
        found = topology.processes(device.sysfs, device.gpu_ids.values())
        return [bool(found.get(device.gpu_ids.get(n, 0))) for _, n in device.members]

    def _own_w(self, watts: float, weights: list[float], at: int) -> float:
        """An estimate: an even part of the power at rest, and of the rest a part by activity."""
        at_rest_w = min(watts, _AT_REST * (self._default_w() or watts))
        if not (total := sum(weights)):
            return watts / len(weights)
        return at_rest_w / len(weights) + (watts - at_rest_w) * weights[at] / total

    def _default_w(self) -> float | None:
        with contextlib.suppress(DriverError):  # it is asked for again
            return self._device.default_w()
        return None

    def _highest_w(self) -> float:
        return _PEAK * (self._default_w() or MAX_POWER_W / _PEAK)

    def _package_w(self, table: Table) -> float | None:
        pci, highest_w = self._device.metered, self._highest_w()
        with contextlib.suppress(DriverError):  # the meter may be on the other die
            watts: float | None = first(table if pci is self._pci else table_of(pci), "watts")
            if not watts or watts > highest_w:
                watts = watts_in(pci, "hwmon/power1_input") or watts_in(pci, "hwmon/power1_average")
            return round(watts, 1) if watts and watts <= highest_w else None
        return None

    def _memory_used_mib(self) -> int | None:
        device, listed = self._device, self._processes
        if device.is_partition:  # the driver's figure is for the whole socket
            is_known = listed is not None and None not in listed.values()
            return sum(filter(None, (listed or {}).values())) if is_known else None
        with contextlib.suppress(DriverError):  # the other values stand
            used = device.pci.number(f"mem_info_{device.memory_pool}_used")
            if used is not None and used // MIB <= (device.memory_total_mib or 0):
                return used // MIB
        return None

    def add_counters(self, reading: Reading) -> None:
        with contextlib.suppress(DriverError):  # `read` tells of a GPU that fails
            reading.energy_mj = self._energy_mj()
        with contextlib.suppress(DriverError):
            reading.power_limit_w = self._device.enforced_limit_w()

    def _energy_mj(self) -> int | None:
        """It never wraps. A leap is impossible, and a fall is a reset if it is so twice."""
        counted = self._device.energy_mj()
        before, tick = self._counted or (counted or 0, self._now)
        if counted is not None and counted < before:
            counted = self._device.energy_mj()
        most_mj = 1000 * self._highest_w() * (self._now - tick + _COUNTER_SLACK_S)
        if counted is None or counted - before > most_mj:
            return None
        self._counted = counted, self._now
        return counted

    def add_enforced_limit(self, reading: Reading) -> None:
        with contextlib.suppress(DriverError):
            reading.enforced_limit_w = self._device.enforced_limit_w()

    def add_process_util(self, reading: Reading) -> None:
        reading.process_util_asked = True  # and unknown: the driver keeps no busy time

    def find_slices(self, uuids: Iterable[str]) -> None:
        """Each partition is a GPU of its own."""

    def allow_gpm(self, allowed: bool, *, progress: bool = False) -> None:
        """The driver's files have no such counters."""

    def close(self) -> None:
        """No file stays open."""


class AmdHealth:
    """The driver queues no events, and a count of errors is too dear for a tick: see vitals.py."""

    def new_xids(self) -> list[tuple[int, int | None]]:
        return []

    def new_ecc_errors(self) -> int:
        return 0

    def close(self) -> None:
        pass


def _mean(values: Sequence[int], highest: int) -> float | None:
    return round(sum(values) / len(values)) if values and max(values) <= highest else None


def _reasons(before: Table, table: Table) -> list[Reason] | None:
    """None is unknown. From 1.6, a limit counts if it held for half the time since `before`."""
    if (bits := first(table, "throttle_bits")) is not None:
        return [reason for reason, its in _BITS.items() if bits & its]

    def rise(name: str) -> int:
        earlier, later = first(before, name), first(table, name)
        return 0 if earlier is None or later is None else later - earlier

    if (ticks := rise("ticks")) <= 0:
        return None
    return [reason for name, reason in _TICKS.items() if ticks <= 2 * rise(name) <= 4 * ticks]
