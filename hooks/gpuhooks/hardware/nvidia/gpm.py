"""GPU performance monitoring: what the SMs, tensor cores and memory did between two samples."""

from __future__ import annotations

import contextlib
import math

from gpuhooks.hardware.errors import DriverError
from gpuhooks.hardware.nvidia.nvml import Handle, call, optional, pynvml

METRICS = {"sm_active_pct": 2, "tensor_active_pct": 5, "dram_active_pct": 10}
_MIN_APART_S = 0.15  # NVML wants more than 100 ms


def is_supported(device: Handle) -> bool:
    support = optional(lambda: call("nvmlGpmQueryDeviceSupport", device.handle))
    return bool(support and support.isSupportedDevice)


class Gpm:
    def __init__(self, device: Handle, gpu_instance_id: int | None = None) -> None:
        self._take: tuple[str, object] | tuple[str, object, int] = (
            ("nvmlGpmSampleGet", device.handle)
            if gpu_instance_id is None
            else ("nvmlGpmMigSampleGet", device.handle, gpu_instance_id)
        )
        self._samples = [call("nvmlGpmSampleAlloc") for _ in range(2)]
        self._taken_at: float | None = None
        self._query = pynvml.c_nvmlGpmMetricsGet_t()
        self._query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        self._query.numMetrics = len(METRICS)
        self._metrics = list(zip(METRICS, self._query.metrics))
        for column, metric in self._metrics:
            metric.metricId = METRICS[column]

    def read(self, now: float, values: dict[str, float | None]) -> None:
        """Add the activity since the last call to `values`."""
        before = self._taken_at
        if before is not None and now - before < _MIN_APART_S:
            return
        try:
            call(*self._take, self._samples[1])
            self._taken_at = now
            self._query.sample1, self._query.sample2 = self._samples
            self._samples.reverse()
            if before is None:
                return
            call("nvmlGpmMetricsGet", self._query)
        except DriverError:  # NO_DATA is routine, and the other readings tell of a lost GPU
            return
        for column, metric in self._metrics:
            if metric.nvmlReturn == 0 and math.isfinite(metric.value):  # an H100 does answer NaN
                values[column] = round(metric.value, 1)

    def free(self) -> None:
        with contextlib.suppress(DriverError):
            for sample in self._samples:
                call("nvmlGpmSampleFree", sample)
