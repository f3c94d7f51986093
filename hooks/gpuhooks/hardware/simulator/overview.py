"""What `gpuhooks simulate show` shows: each GPU's clocks and power, as its driver gives them."""

from __future__ import annotations

from dataclasses import dataclass

from gpuhooks.hardware.backend import Backend
from gpuhooks.system.deadline import Deadline

_PATIENCE_S = 10


@dataclass(frozen=True)
class GpuNow:
    """Its fields are the keys of `simulate show --json`."""

    nvml_index: int
    minor: int | None
    uuid: str
    sm_clock_mhz: int | None
    mem_clock_mhz: int | None
    power_w: float | None
    power_limit_w: float


def overview(backend: Backend) -> list[GpuNow]:
    rows = []
    for gpu in backend.inventory(Deadline(_PATIENCE_S)).gpus:
        device = backend.device(gpu.uuid)
        mem_mhz, sm_mhz = device.clocks()
        watts, limit = device.power_w(), device.power_limit_w()
        rows.append(GpuNow(gpu.nvml_index, gpu.minor, gpu.uuid, sm_mhz, mem_mhz, watts, limit))
    return rows
