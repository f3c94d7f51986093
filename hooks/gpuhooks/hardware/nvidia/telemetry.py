"""One tick's readings from one GPU."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

from gpuhooks.hardware.device import MAX_POWER_W, Traits
from gpuhooks.hardware.errors import (
    Disconnected,
    DriverError,
    Lost,
    NotFound,
    NotSupported,
    Rejected,
)
from gpuhooks.hardware.nvidia import gpm, nvml, processes
from gpuhooks.hardware.nvidia.nvml import Handle, optional, pynvml
from gpuhooks.hardware.readings import Memory, Reading, forget_impossible
from gpuhooks.system import proc

# The memory's temperature, then the module's mean and instant power.
_BOARD_FIELDS = (82,)
_MODULE_FIELDS = (82, (185, 1), (186, 1))
_NO_SUCH_FIELD = (2, 3)  # INVALID_ARGUMENT, NOT_SUPPORTED
_FIELD_TYPES = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal")
_SETTLED = 30  # ticks with the same processes, after which one has to end to be replaced
_PEAK = 3  # times its highest limit is more than a GPU draws, even for an instant
_COUNTER_SLACK_S = 60  # the longest interval, by which a tick's time can be out of date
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
        self._total_mib: int | None = None
        self.failure: DriverError | None = None  # this tick's first
        self._used: int | None = None
        self._listed_at_used: int | None = None
        self._computing: Memory | None = None
        self._unchanged = 0
        self._processes: Memory | None = None

    def _get(self, *call: Any) -> Any:
        """None however it fails, bar a lost GPU. What is not supported is not asked for again."""
        try:
            # Bound once, since the layers between here and the binding cost as much as it does.
            return (self._bound.get(call) or self._bind(call))()
        except nvml.FAILURES as cause:
            error = nvml.error_for(f"nvmlDeviceGet{call[0]}", cause)
        if isinstance(error, Lost):
            raise error
        if isinstance(error, NotSupported):
            self._bound[call] = _nothing
        elif not isinstance(error, (Rejected, NotFound)):
            self.failure = self.failure or error
        return None

    def _bind(self, call: tuple[Any, ...]) -> Callable[[], Any]:
        function = getattr(pynvml, f"nvmlDeviceGet{call[0]}", None)
        bound = function and functools.partial(function, self.device.handle, *call[1:])
        return self._bound.setdefault(call, bound or _nothing)

    def _memory(self, reading: Reading) -> None:
        self._used = None
        # Version 1 counts the driver's own reservation as used; nvidia-smi does not.
        memory = self._get("MemoryInfo", pynvml.nvmlMemory_v2) or self._get("MemoryInfo")
        if nvml.adds_up(memory):
            self._total_mib, used = nvml.mib(memory.total), memory.used
            used_mib = reading.values["memory_used_mib"] = nvml.mib(used, self._total_mib)
            self._used = None if used_mib is None else used

    def _list_processes(self, reading: Reading) -> None:
        """The lists cost more than all of dmon's columns, so they wait for a sign of change.

        The memory is not sign enough: one program can follow another of the same size.
        """
        is_same = self._used is not None and self._used == self._listed_at_used
        self._unchanged += 1
        if not (is_same and self._is_settled()):
            lists = (processes.listed(self._get, k, self._total_mib) for k in processes.KINDS)
            computing = next(lists)
            if not is_same or computing != self._computing:
                found = processes.merged(computing, *lists)
                self._listed_at_used, self._computing = self._used, computing
                if found != self._processes:
                    self._processes, self._unchanged = found, 0
        reading.process_memory_mib = self._processes

    def _is_settled(self) -> bool:
        pids = self._processes
        if not pids:
            return pids is not None
        return self._unchanged > _SETTLED and all(map(proc.exists, pids))


class Slice(_Source):
    """A MIG device."""

    def __init__(self, device: Handle) -> None:
        super().__init__(device)
        self.uuid = device.uuid()
        self.gpu_instance_id = device.need("GpuInstanceId", 0, nvml.MAX_INSTANCE)
        self.memory_total_mib = device.memory_total_mib()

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
        self._may_use_gpm, self._wants_progress, self._probed = True, False, False
        self._slices: list[Slice] = []
        self._now, self._has_process_util = 0.0, True
        self._util_since_us = time.time_ns() // 1000
        self._was_idle = True  # at every tick since the processes' utilisation was last read
        self._traits: Traits | None = None
        self._fields: tuple[object, ...] = _MODULE_FIELDS
        self._highest_w: float = MAX_POWER_W
        self._counted: tuple[int, float, float] | None = None  # with its tick and the real time
        self._parts = (
            self._model, self._power, self._utilization, self._clocks, self._temperatures,
            self._memory, self._engines, self._list_processes, self._activity,
        )  # fmt: skip

    def read(self, now: float, *, relist: bool = True) -> Reading:
        if not self.device.session.is_open:
            raise Disconnected("the driver was reloaded")
        self.failure = None
        reading, self._now = Reading({}), now
        for source in (self, *self._slices) if relist else ():
            source._listed_at_used = None
        self._fill(reading, self._parts)
        values = reading.values
        forget_impossible(values)
        if self.failure and all(value is None for value in values.values()):
            raise self.failure
        self._was_idle &= values.get("util_pct") == 0 and not values.get("sm_active_pct")
        return reading

    def add_counters(self, reading: Reading) -> None:
        self._fill(reading, [self._model, self._counters])

    def add_enforced_limit(self, reading: Reading) -> None:
        self._fill(reading, [self._model, self._enforced_limit])

    def add_process_util(self, reading: Reading) -> None:
        self._fill(reading, [self._process_util])

    def _fill(self, reading: Reading, parts: Iterable[Callable[[Reading], None]]) -> None:
        for part in parts:
            try:
                part(reading)
            except DriverError as error:
                self.failure = self.failure or error
                if isinstance(error, Lost) and not reading.lost:
                    reading.errors, reading.lost = (str(error),), True

    def close(self) -> None:
        for source in (self, *self._slices):
            if source.gpm and self.device.session.is_open:
                source.gpm.free()
        self.gpm, self._slices, self._probed = None, [], False

    def _model(self, reading: Reading) -> None:
        if self._traits is None:
            device = self.device
            name, device_id = nvml.text(device.get("Name")), nvml.device_id(device.get("PciInfo"))
            low, high = device.power_range_w() or (0, 0)
            self._highest_w = min(MAX_POWER_W, _PEAK * high) if low < high else MAX_POWER_W
            self._traits = nvml.traits_of(name, device_id)
        reading.traits = self._traits

    def _power(self, reading: Reading) -> None:
        watts = nvml.watts(self._get("PowerUsage"), self._highest_w)
        reading.values["power_w"] = watts and round(watts, 1)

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
        if fields := self._get("FieldValues", self._fields):
            celsius, *module_mw = map(_value_of, fields)
            reading.values["mem_temp_c"] = celsius or None  # 0: there is no sensor
            for milliwatts in module_mw:
                if watts := nvml.watts(milliwatts, self._highest_w):
                    reading.module_power_w = round(watts, 1)
                    break
            # Any model may be on a module, so each is asked until the driver says that it is not.
            if module_mw and all(field.nvmlReturn in _NO_SUCH_FIELD for field in fields[1:]):
                self._fields = _BOARD_FIELDS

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
        slices = [Slice(handle) for handle in device.mig()[1]]
        if self._may_use_gpm and device.has_gpm():
            self.gpm = (
                None if slices else optional(lambda: gpm.Gpm(device, progress=self._wants_progress))
            )
            for part in slices:
                part.gpm = optional(lambda part=part: gpm.Gpm(device, part.gpu_instance_id))  # type: ignore[misc]
        self._slices, self._probed = slices, True

    def find_slices(self, uuids: Iterable[str]) -> None:
        if self._probed and set(uuids) - {part.uuid for part in self._slices}:
            self.close()

    def allow_gpm(self, allowed: bool, *, progress: bool = False) -> None:
        if allowed != self._may_use_gpm or progress != self._wants_progress:
            self._may_use_gpm, self._wants_progress = allowed, progress
            self.close()

    def _counters(self, reading: Reading) -> None:
        reading.energy_mj = self._energy_mj()
        reading.power_limit_w = nvml.watts(self._get("PowerManagementLimit"), self._highest_w)

    def _enforced_limit(self, reading: Reading) -> None:
        reading.enforced_limit_w = nvml.watts(self._get("EnforcedPowerLimit"), self._highest_w)

    def _energy_mj(self) -> int | None:
        """A leap is impossible. A fall is a restart of the counter, if it is so twice."""
        for is_second in (False, True):
            if (counted := nvml.counter(self._get("TotalEnergyConsumption"))) is None:
                return None
            before, tick, real = self._counted or (counted, self._now, time.monotonic())
            span_s = max(self._now - tick, time.monotonic() - real) + _COUNTER_SLACK_S
            if counted - before <= self._highest_w * 1000 * span_s and (
                is_second or counted >= before
            ):
                self._counted = counted, self._now, time.monotonic()
                return counted
        return None

    def _process_util(self, reading: Reading) -> None:
        reading.process_util_asked = True
        was_idle, self._was_idle = self._was_idle, True
        if not self._has_process_util:
            return
        # If the wall clock stepped back, the old mark would hide every new sample.
        now_us = time.time_ns() // 1000
        since = min(self._util_since_us, now_us)
        try:
            samples = processes.samples_since(self.device, since)
        except NotSupported:
            self._has_process_util = False
            return
        self._util_since_us = max(
            (s.timeStamp for s in samples if s.timeStamp > since), default=now_us
        )
        if (utils := processes.utilization(samples, was_idle)) is not None:
            reading.process_util_pct = {**utils}


def _value_of(field: Any) -> Any:
    if field.nvmlReturn or (kind := field.valueType) >= len(_FIELD_TYPES):
        return None
    return getattr(field.value, _FIELD_TYPES[kind])
