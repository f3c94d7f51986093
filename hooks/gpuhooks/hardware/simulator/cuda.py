"""Stands in for libcuda.so.1, as far as a hold needs it. Its memory is a load on the GPU."""

from __future__ import annotations

import os
import time
import uuid
from typing import Any

from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.physics import Load

_MIB = 2**20
_CONTEXT_MIB = 520  # about what an empty context takes of an H100
_OUT_OF_MEMORY, _NO_DEVICE, _NO_CONTEXT = 2, 100, 201
_ERRORS = {
    _OUT_OF_MEMORY: b"out of memory",
    _NO_DEVICE: b"no CUDA-capable device is detected",
    _NO_CONTEXT: b"invalid device context",
}


class Library:
    """Each function takes ctypes arguments as C gets them, and returns CUDA's code."""

    def __init__(self, folder: str) -> None:
        self._node = Node.at(folder)
        self._visible: list[int] = []  # NVML indices, by ordinal
        self._loads: dict[int, Load] = {}  # by NVML index
        self._current: int | None = None

    def cuGetErrorString(self, code: int, text: Any) -> int:
        text._obj.value = _ERRORS[code]
        return 0

    def cuInit(self, flags: int) -> int:
        only = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._visible = [at for at, name in enumerate(self._node.uuids) if only in (None, name)]
        if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":  # the hungriest counts as fastest
            self._visible.sort(key=lambda at: -self._node.cards[at].model.power_limits_w[-1])
        return 0 if self._visible else _NO_DEVICE

    def cuDeviceGetCount(self, count: Any) -> int:
        count._obj.value = len(self._visible)
        return 0

    def cuDeviceGet(self, device: Any, ordinal: int) -> int:
        device._obj.value = self._visible[ordinal]
        return 0

    def cuDeviceGetName(self, name: Any, size: int, device: Any) -> int:
        name.value = self._node.cards[device.value].model.name.encode()
        return 0

    def cuDeviceTotalMem_v2(self, total: Any, device: Any) -> int:
        total._obj.value = self._total_mib(device.value) * _MIB
        return 0

    def cuDeviceGetUuid(self, raw: Any, device: Any) -> int:
        raw.raw = uuid.UUID(self._node.uuids[device.value][4:]).bytes
        return 0

    def cuDeviceGetUuid_v2(self, raw: Any, device: Any) -> int:
        if not self._node.cards[device.value].mig_profiles:
            return self.cuDeviceGetUuid(raw, device)
        raw.raw = uuid.UUID(self._node.uuid("MIG", device.value, 1)[4:]).bytes
        return 0

    def cuDevicePrimaryCtxRetain(self, context: Any, device: Any) -> int:
        context._obj.value = 1 + device.value
        return self._take(device.value, _CONTEXT_MIB)

    def cuCtxSetCurrent(self, context: Any) -> int:
        self._current = context.value - 1
        return 0

    def cuMemGetInfo_v2(self, free: Any, total: Any) -> int:
        if self._current is None:
            return _NO_CONTEXT
        free._obj.value = self._free_mib(self._current) * _MIB
        total._obj.value = self._total_mib(self._current) * _MIB
        return 0

    def cuMemAlloc_v2(self, address: Any, size: Any) -> int:
        if self._current is None:
            return _NO_CONTEXT
        return self._take(self._current, -(-size.value // _MIB))

    def _total_mib(self, index: int) -> int:
        model = self._node.cards[index].model
        return model.memory_mib - model.reserved_mib

    def _free_mib(self, index: int) -> int:
        used = sum(load.memory_mib for load in self._node.running(index))
        return max(0, self._total_mib(index) - used)

    def _take(self, index: int, mib: int) -> int:
        if mib > self._free_mib(index):
            return _OUT_OF_MEMORY
        load = self._loads.setdefault(index, Load(os.getpid(), "hold", 0, time.monotonic()))
        load.memory_mib += mib
        self._node.save_load(index, load)
        return 0
