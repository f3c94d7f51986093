"""GPU performance monitoring: what the SMs, tensor cores and memory did between two samples."""

from __future__ import annotations

import contextlib
import math

from gpuhooks.hardware.errors import DriverError
from gpuhooks.hardware.nvidia.nvml import Handle, call, pynvml

METRICS = {"sm_active_pct": 2, "tensor_active_pct": 5, "dram_active_pct": 10}
_FLOAT_PIPES = (11, 12, 13)  # FP64, FP32 and FP16. The integer pipe also counts NCCL's spinning.
_NOT_SUPPORTED = 3
_MIN_APART_S = 0.15  # NVML wants more than 100 ms


class Gpm:
    def __init__(
        self, device: Handle, gpu_instance_id: int | None = None, *, progress: bool = False
    ) -> None:
        self._take: tuple[str, object] | tuple[str, object, int] = (
            ("nvmlGpmSampleGet", device.handle)
            if gpu_instance_id is None
            else ("nvmlGpmMigSampleGet", device.handle, gpu_instance_id)
        )
        self._samples = [call("nvmlGpmSampleAlloc") for _ in range(2)]
        self._taken_at: float | None = None
        self._query = pynvml.c_nvmlGpmMetricsGet_t()
        self._query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        ids = [*METRICS.values(), *(_FLOAT_PIPES if progress else ())]
        self._query.numMetrics = len(ids)
        asked = self._query.metrics[: len(ids)]
        for metric, number in zip(asked, ids):
            metric.metricId = number
        self._metrics = list(zip(METRICS, asked))
        self._pipes = [asked[1], *asked[len(METRICS) :]] if progress else []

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
            if metric.nvmlReturn == 0 and math.isfinite(pct := metric.value):  # an H100 gives NaNs
                values[column] = round(pct, 1)
        if self._pipes:
            pipes = [metric for metric in self._pipes if metric.nvmlReturn != _NOT_SUPPORTED]
            dram = self._metrics[-1][1]
            if all(not each.nvmlReturn and 0 <= each.value <= 100 for each in (*pipes, dram)):
                values["pipe_pct"], values["dram_pct"] = sum(m.value for m in pipes), dram.value

    def free(self) -> None:
        with contextlib.suppress(DriverError):
            for sample in self._samples:
                call("nvmlGpmSampleFree", sample)
