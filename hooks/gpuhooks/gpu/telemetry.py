"""One tick's readings from one GPU."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass, field
from typing import Any

import pynvml

from gpuhooks.gpu.nvml import FUNCTION_NOT_FOUND, MIB, Device, DriverError, call, optional

_MEMORY_TEMPERATURE_FIELD = 82
_GPM_METRICS = {"sm_active_pct": 2, "tensor_active_pct": 5, "dram_active_pct": 10}
_ENGINES = {"enc_pct": "Encoder", "dec_pct": "Decoder", "jpg_pct": "Jpg", "ofa_pct": "Ofa"}


@dataclass
class Reading:
    values: dict[str, float | None]  # by column of samples.csv
    process_memory_mib: dict[int, int | None] | None = None  # by PID; None: no list to be had
    # The dear calls (milliseconds, where the rest take microseconds) are not made every tick.
    energy_mj: int | None = None
    power_limit_w: float | None = None
    process_util_pct: dict[int, float] | None = None  # since the last such reading
    latest_process_util_pct: dict[int, float] = field(default_factory=dict)  # of any tick
    errors: list[str] = field(default_factory=list)


class Telemetry:
    def __init__(self, device: Device, *, gpm: bool = True) -> None:
        self.device = device
        self._gpm: _Gpm | None = None
        self._gpm_probed = not gpm
        self._util_since_us = time.time_ns() // 1000

    def read(self, *, counters: bool, process_util: bool) -> Reading:
        """Raise DriverError if nothing could be read. One failing call loses only its values."""
        reading = Reading({})
        parts = [self._power, self._utilization, self._clocks, self._temperatures, self._memory]
        parts += [self._engines, self._activity, self._processes]
        parts += [self._counters] * counters + [self._process_util] * process_util
        for part in parts:
            try:
                part(reading)
            except DriverError as error:
                reading.errors.append(str(error))
        if reading.errors and all(value is None for value in reading.values.values()):
            raise DriverError(reading.errors[0])
        return reading

    def close(self) -> None:
        if self._gpm:
            self._gpm.free()

    def _power(self, reading: Reading) -> None:
        reading.values["power_w"] = self.device.power_w()

    def _utilization(self, reading: Reading) -> None:
        if rates := self.device.get("UtilizationRates"):
            reading.values.update(util_pct=rates.gpu, mem_util_pct=rates.memory)

    def _clocks(self, reading: Reading) -> None:
        mem_mhz, sm_mhz = self.device.clocks()
        reading.values.update(mem_clock_mhz=mem_mhz, sm_clock_mhz=sm_mhz)
        reasons = self.device.get("CurrentClocksEventReasons")
        if reasons is None:
            reasons = self.device.get("CurrentClocksThrottleReasons")
        reading.values["event_reasons"] = reasons

    def _temperatures(self, reading: Reading) -> None:
        celsius = self.device.get("Temperature", 0)
        if celsius is None:
            celsius = self.device.get("TemperatureV", 0)
        reading.values["gpu_temp_c"] = celsius
        fields = self.device.get("FieldValues", [_MEMORY_TEMPERATURE_FIELD])
        if fields and fields[0].nvmlReturn == 0:
            # Cards with no sensor answer 0.
            reading.values["mem_temp_c"] = fields[0].value.uiVal or None

    def _memory(self, reading: Reading) -> None:
        # Version 1 counts the driver's own reservation as used; nvidia-smi does not.
        memory = self.device.get("MemoryInfo", pynvml.nvmlMemory_v2)
        if memory := memory or self.device.get("MemoryInfo"):
            reading.values["memory_used_mib"] = memory.used // MIB

    def _engines(self, reading: Reading) -> None:
        for column, engine in _ENGINES.items():
            if use := self.device.get(engine + "Utilization"):
                reading.values[column] = use[0]

    def _activity(self, reading: Reading) -> None:
        if not self._gpm_probed:
            support = optional(lambda: call("nvmlGpmQueryDeviceSupport", self.device.handle))
            self._gpm_probed = True
            if support and support.isSupportedDevice:
                self._gpm = optional(lambda: _Gpm(self.device))
        if self._gpm:
            reading.values.update(optional(self._gpm.read) or {})

    def _processes(self, reading: Reading) -> None:
        for kind in ("Compute", "Graphics", "MPSCompute"):
            listed = optional(lambda kind=kind: self._running(kind))  # type: ignore[misc]
            if listed is None:
                continue
            found = reading.process_memory_mib = reading.process_memory_mib or {}
            for process in listed:  # an MPS client is in two lists
                used = process.usedGpuMemory
                found.setdefault(process.pid, None if used is None else used // MIB)

    def _running(self, kind: str) -> Any:
        try:
            return self.device.call(f"Get{kind}RunningProcesses_v3")
        except DriverError as error:
            if error.code != FUNCTION_NOT_FOUND:
                raise
        return self.device.call(f"Get{kind}RunningProcesses_v2")

    def _counters(self, reading: Reading) -> None:
        reading.energy_mj = self.device.energy_mj()
        reading.power_limit_w = optional(self.device.power_limit_w)

    def _process_util(self, reading: Reading) -> None:
        # If the wall clock stepped back, the old mark would hide every new sample.
        since = min(self._util_since_us, time.time_ns() // 1000)
        try:
            samples = self.device.call("GetProcessUtilization", since)
        except DriverError as error:
            if error.rejected:
                return
            if error.code != pynvml.NVML_ERROR_NOT_FOUND:  # routine: every process was idle
                raise
            samples = []
        self._util_since_us = max((s.timeStamp for s in samples), default=time.time_ns() // 1000)
        reading.process_util_pct = {s.pid: s.smUtil for s in samples if s.pid and s.smUtil <= 100}


class _Gpm:
    """Activity between this tick's GPM sample and the one before."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._samples = [call("nvmlGpmSampleAlloc") for _ in range(2)]
        self._taken_at: float | None = None
        self._query = pynvml.c_nvmlGpmMetricsGet_t()
        self._query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        self._query.numMetrics = len(_GPM_METRICS)
        for slot, metric_id in enumerate(_GPM_METRICS.values()):
            self._query.metrics[slot].metricId = metric_id

    def read(self) -> dict[str, float]:
        before = self._taken_at
        if before is not None and time.monotonic() - before <= 0.1:
            return {}  # NVML wants more than 100 ms between the two
        call("nvmlGpmSampleGet", self._device.handle, self._samples[1])
        self._taken_at = time.monotonic()
        self._query.sample1, self._query.sample2 = self._samples
        self._samples.reverse()
        if before is None:
            return {}
        call("nvmlGpmMetricsGet", self._query)
        return {
            column: round(metric.value, 2)
            for column, metric in zip(_GPM_METRICS, self._query.metrics)
            if metric.nvmlReturn == 0 and math.isfinite(metric.value)  # an H100 does answer NaN
        }

    def free(self) -> None:
        with contextlib.suppress(DriverError):
            for sample in self._samples:
                call("nvmlGpmSampleFree", sample)
