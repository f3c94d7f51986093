"""One tick's readings from one GPU."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

from gpuhooks.hardware.errors import Disconnected, DriverError, NotFound, NotSupported, Rejected
from gpuhooks.hardware.nvidia import gpm, nvml, processes
from gpuhooks.hardware.nvidia.nvml import Handle, optional, pynvml
from gpuhooks.hardware.readings import Memory, Reading, forget_impossible

_MEMORY_TEMPERATURE_FIELD = (82,)
_ENGINES = {
    "enc_pct": "EncoderUtilization",
    "dec_pct": "DecoderUtilization",
    "jpg_pct": "JpgUtilization",
    "ofa_pct": "OfaUtilization",
}


def _nothing() -> None:
    return None


class _Source:
    """What a GPU and a MIG device have in common."""

    def __init__(self, device: Handle) -> None:
        self.device = device
        self.gpm: gpm.Gpm | None = None
        self._bound: dict[tuple[Any, ...], Callable[[], Any]] = {}
        self._used: int | None = None
        self._listed_at_used: int | None = None
        self._processes: Memory | None = None

    def _get(self, *call: Any) -> Any:
        """None where there is no such value. What is not supported is not asked for again."""
        try:
            # Bound once, since the layers between here and the binding cost as much as it does.
            return (self._bound.get(call) or self._bind(call))()
        except pynvml.NVMLError as cause:
            error = nvml.error_for(f"nvmlDeviceGet{call[0]}", cause)
        if isinstance(error, NotSupported):
            self._bound[call] = _nothing
        elif not isinstance(error, (Rejected, NotFound)):
            raise error
        return None

    def _bind(self, call: tuple[Any, ...]) -> Callable[[], Any]:
        function = getattr(pynvml, f"nvmlDeviceGet{call[0]}", None)
        bound = function and functools.partial(function, self.device.handle, *call[1:])
        return self._bound.setdefault(call, bound or _nothing)

    def _memory(self, reading: Reading) -> None:
        self._used = None
        # Version 1 counts the driver's own reservation as used; nvidia-smi does not.
        memory = self._get("MemoryInfo", pynvml.nvmlMemory_v2) or self._get("MemoryInfo")
        if memory:
            self._used = memory.used
            reading.values["memory_used_mib"] = nvml.mib(memory.used)

    def _list_processes(self, reading: Reading) -> None:
        """The lists cost more than all of dmon's columns, and change only when the memory does."""
        if self._used is None or self._used != self._listed_at_used:
            found = processes.memory_mib(self._get)
            self._listed_at_used = self._used
            self._processes = self._processes if found == self._processes else found
        reading.process_memory_mib = self._processes


class Slice(_Source):
    """A MIG device."""

    def __init__(self, device: Handle) -> None:
        super().__init__(device)
        self.uuid: str = device.call("GetUUID")
        self.gpu_instance_id: int = device.call("GetGpuInstanceId")
        memory = self._get("MemoryInfo")
        self.memory_total_mib: int | None = nvml.mib(memory.total) if memory else None

    def read(self, now: float) -> Reading:
        reading = Reading({})
        self._memory(reading)
        self._list_processes(reading)
        if self.gpm:
            self.gpm.read(now, reading.values)
        forget_impossible(reading.values)
        return reading


class NvidiaTelemetry(_Source):
    def __init__(self, device: Handle) -> None:
        super().__init__(device)
        self._may_use_gpm, self._probed = True, False
        self._slices: list[Slice] = []
        self._now, self._has_process_util = 0.0, True
        self._util_since_us = time.time_ns() // 1000
        self._parts = (
            self._power, self._utilization, self._clocks, self._temperatures, self._memory,
            self._engines, self._list_processes, self._activity,
        )  # fmt: skip

    def read(self, now: float, *, relist: bool = True) -> Reading:
        if not self.device.session.is_open:
            raise Disconnected("the driver was reloaded")
        reading, self._now = Reading({}), now
        for source in (self, *self._slices) if relist else ():
            source._listed_at_used = None
        _fill(reading, self._parts)
        forget_impossible(reading.values)
        if reading.errors and all(value is None for value in reading.values.values()):
            raise DriverError(reading.errors[0])
        return reading

    def add_counters(self, reading: Reading) -> None:
        _fill(reading, [self._counters])

    def add_process_util(self, reading: Reading) -> None:
        _fill(reading, [self._process_util])

    def close(self) -> None:
        for source in (self, *self._slices):
            if source.gpm and self.device.session.is_open:
                source.gpm.free()
        self.gpm, self._slices, self._probed = None, [], False

    def _power(self, reading: Reading) -> None:
        milliwatts = self._get("PowerUsage")
        reading.values["power_w"] = None if milliwatts is None else round(milliwatts / 1000, 1)

    def _utilization(self, reading: Reading) -> None:
        if rates := self._get("UtilizationRates"):
            reading.values["util_pct"], reading.values["mem_util_pct"] = rates.gpu, rates.memory

    def _clocks(self, reading: Reading) -> None:
        reading.values["mem_clock_mhz"] = self._get("ClockInfo", nvml.MEMORY_CLOCK)
        reading.values["sm_clock_mhz"] = self._get("ClockInfo", nvml.SM_CLOCK)
        reasons = self._get("CurrentClocksEventReasons")
        if reasons is None:
            reasons = self._get("CurrentClocksThrottleReasons")
        reading.values["event_reasons"] = reasons  # the column has NVML's own bits

    def _temperatures(self, reading: Reading) -> None:
        celsius = self._get("Temperature", 0)
        if celsius is None:
            celsius = self._get("TemperatureV", 0)
        reading.values["gpu_temp_c"] = celsius
        fields = self._get("FieldValues", _MEMORY_TEMPERATURE_FIELD)
        if fields and (field := fields[0]).nvmlReturn == 0:
            reading.values["mem_temp_c"] = field.value.uiVal or None  # 0: there is no sensor

    def _engines(self, reading: Reading) -> None:
        for column, name in _ENGINES.items():
            if use := self._get(name):
                reading.values[column] = use[0]

    def _activity(self, reading: Reading) -> None:
        if not self._probed:
            self._probe()
        if self.gpm:
            self.gpm.read(self._now, reading.values)
        if self._slices:
            reading.slices = [(part, part.read(self._now)) for part in self._slices]

    def _probe(self) -> None:
        device = self.device
        slices = [Slice(handle) for handle in device.mig_handles() or ()]
        if self._may_use_gpm and gpm.is_supported(device):
            self.gpm = None if slices else optional(lambda: gpm.Gpm(device))
            for part in slices:
                part.gpm = optional(lambda part=part: gpm.Gpm(device, part.gpu_instance_id))  # type: ignore[misc]
        self._slices, self._probed = slices, True

    def find_slices(self, uuids: Iterable[str]) -> None:
        if self._probed and set(uuids) - {part.uuid for part in self._slices}:
            self.close()

    def allow_gpm(self, allowed: bool) -> None:
        if allowed != self._may_use_gpm:
            self._may_use_gpm = allowed
            self.close()

    def _counters(self, reading: Reading) -> None:
        reading.energy_mj = nvml.counter(self._get("TotalEnergyConsumption"))
        reading.power_limit_w = nvml.thousandths(self._get("PowerManagementLimit"))

    def _process_util(self, reading: Reading) -> None:
        if not self._has_process_util:
            return
        # If the wall clock stepped back, the old mark would hide every new sample.
        since = min(self._util_since_us, time.time_ns() // 1000)
        try:
            samples = self.device.call("GetProcessUtilization", since)
        except Rejected as error:
            self._has_process_util = not isinstance(error, NotSupported)
            return
        except NotFound:  # routine: every process was idle
            samples = []
        self._util_since_us = max((s.timeStamp for s in samples), default=time.time_ns() // 1000)
        reading.process_util_pct = {s.pid: s.smUtil for s in samples if s.pid and s.smUtil <= 100}


def _fill(reading: Reading, parts: Iterable[Callable[[Reading], None]]) -> None:
    for part in parts:
        try:
            part(reading)
        except DriverError as error:
            reading.errors += (str(error),)
