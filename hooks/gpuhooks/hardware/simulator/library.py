"""Stands in for libnvidia-ml.so.1: finds the GPU, injects faults, and returns NVML's codes."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml

from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.simulator import timing
from gpuhooks.hardware.simulator.device import SimulatedDevice, put_handle
from gpuhooks.hardware.simulator.faults import Fault, Faults, Refused
from gpuhooks.hardware.simulator.identity import bus_id
from gpuhooks.hardware.simulator.node import Node

_Function = Callable[..., Any]
_NO_ATTACH = 2
_TAKE_A_HANDLE = (
    "nvmlGpmQueryDeviceSupport", "nvmlGpmSampleGet", "nvmlGpmMigSampleGet",
    "nvmlDeviceRegisterEvents",
)  # fmt: skip


def install(simulation: Simulation) -> None:
    if isinstance(pynvml.nvmlLib, Library) and pynvml.nvmlLib.node.simulation == simulation:
        return
    pynvml.nvmlLib = Library(Node(simulation))
    pynvml._nvmlGetFunctionPointer_cache.clear()


class Library:
    """A handle is 1 + 8 * (NVML index) + (0 for the GPU, or the number of a MIG device from 1)."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._open: dict[int, int] = {}  # the descriptor of each GPU that is attached
        self._attaching = [threading.Lock() for _ in node.cards]
        self.open_inits = 0
        self._reloads = 0
        self._gpm_samples: dict[int, tuple[int, float]] = {}  # the handle and the time of each
        self._event_sets: dict[int, list[int]] = {}  # the GPU, and how many Xids it has had

    def __getattr__(self, name: str) -> _Function:
        own = getattr(type(self), "_" + name, None)
        on_device = getattr(SimulatedDevice, name.removeprefix("nvmlDevice"), None)
        if not (own or on_device) or any(
            f.effect == "missing" for f in self.node.faults_for(name, None)
        ):
            raise AttributeError(name)

        recorded_s = 0 if timing.is_setter(name) else timing.recorded_s(name)

        def function(*args: Any) -> Any:
            if name == "nvmlErrorString":
                return b"Error %d" % args[0]
            due, told = time.monotonic() + recorded_s, self.node.faults()
            try:
                self._check(name, told)
                if not own:
                    self._on_device(name, told, on_device, *args)
                elif "GetHandleBy" in name:  # these know which GPU is meant
                    own(self, *args)
                else:
                    index = self._device(args[0]).index if name in _TAKE_A_HANDLE else None
                    faults = self.node.inject(name, index, told)
                    own(self, *args)
                    _lie(faults, name, args)
            except Refused as refusal:
                return refusal.code
            finally:
                if self.node.timing(told).getters and (left := due - time.monotonic()) > 0:
                    time.sleep(left)
            return pynvml.NVML_SUCCESS

        return function

    def _check(self, name: str, told: Faults) -> None:
        if name == "nvmlInitWithFlags":
            return
        if not self.open_inits:
            raise Refused(pynvml.NVML_ERROR_UNINITIALIZED)
        if name != "nvmlShutdown" and self._reloads != told.reloads:
            raise Refused(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    def _device(self, handle: Any) -> SimulatedDevice:
        return SimulatedDevice(self.node, *divmod(_address(handle) - 1, 8))

    def _on_device(self, name: str, told: Faults, method: Any, handle: Any, *args: Any) -> None:
        device = self._device(handle)
        if any(part in name for part in device.model.unsupported):
            raise Refused(pynvml.NVML_ERROR_NOT_SUPPORTED)
        setter = timing.is_setter(name)
        if setter and not self.node.privileged:
            raise Refused(pynvml.NVML_ERROR_NO_PERMISSION)
        faults = self.node.inject(name, device.index, told)
        if all(fault.effect != "ignore" for fault in faults):
            if setter:
                timing.spend(self.node, self.node.timing(told).setter_s)
            method(device, *args)
            _lie(faults, name, args)
            if setter:
                self.node.log("writes", device.index, name)

    def _nvmlInitWithFlags(self, flags: int) -> None:
        """As in NVML, an init within another is only counted, and does not reconnect."""
        if not self.open_inits:
            timing.spend(self.node, self.node.timing().init_s)
            self._reloads = self.node.faults().reloads
            if self.node.privileged:
                self.node.log("inits", os.getpid())
            # nvml.h says that an init leaves the GPUs alone, yet it has a flag to ask for that.
            # We take the dearer reading.
            for index in () if flags & _NO_ATTACH else range(len(self.node.cards)):
                with contextlib.suppress(Refused):  # a bad GPU does not fail the init
                    self._attach(index)
        self.open_inits += 1

    def _attach(self, index: int) -> None:
        with self._attaching[index]:
            if index not in self._open:
                self.node.inject("attach", index)
                self._open[index] = timing.open_gpu(self.node, index)

    def _nvmlShutdown(self) -> None:
        """NVML has no other way to let go of a GPU."""
        self.open_inits -= 1
        while self._open and not self.open_inits:
            os.close(self._open.popitem()[1])

    def _nvmlSystemGetDriverVersion(self, text: Any, size: Any) -> None:
        text.value = b"580.178.04"

    def _nvmlDeviceGetCount_v2(self, count: Any) -> None:
        count._obj.value = len(self._present())

    def _present(self) -> list[int]:
        missing = self.node.faults().missing
        return [index for index in range(len(self.node.cards)) if index not in missing]

    def _nvmlDeviceGetHandleByIndex_v2(self, index: Any, handle: Any) -> None:
        if index.value >= len(present := self._present()):
            raise Refused(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        self._give("nvmlDeviceGetHandleByIndex_v2", present[index.value], handle)

    def _nvmlDeviceGetHandleByPciBusId_v2(self, text: Any, handle: Any) -> None:
        ids = [bus_id(index) for index in range(len(self.node.cards))]
        if (wanted := text.value.decode().lower()[-len(ids[0]) :]) not in ids:
            raise Refused(pynvml.NVML_ERROR_NOT_FOUND)
        self._give("nvmlDeviceGetHandleByPciBusId_v2", ids.index(wanted), handle)

    def _give(self, name: str, index: int, handle: Any) -> None:
        self.node.inject(name, index)
        self._attach(index)
        put_handle(handle, 1 + 8 * index)

    def _nvmlDeviceGetHandleByUUID(self, uuid: Any, handle: Any) -> None:
        for other in range(len(self.node.cards)):  # as nvml.h says: if any GPU is lost
            for fault in self.node.faults_for("nvmlDeviceGetHandleByUUID", other):
                if fault.code == pynvml.NVML_ERROR_GPU_IS_LOST:
                    raise Refused(fault.code)
        for index in self._present():  # it attaches each GPU that it looks at
            if self.node.uuids[index] == uuid.value.decode():
                return self._give("nvmlDeviceGetHandleByUUID", index, handle)
            self._attach(index)
        raise Refused(pynvml.NVML_ERROR_NOT_FOUND)

    def _nvmlGpmQueryDeviceSupport(self, handle: Any, support: Any) -> None:
        support._obj.isSupportedDevice = self._device(handle).model.gpm

    def _nvmlGpmSampleAlloc(self, sample: Any) -> None:
        address = time.monotonic_ns()
        while self._gpm_samples.setdefault(address, new := (-1, float(address))) is not new:
            address += 1
        put_handle(sample, address)

    def _nvmlGpmSampleFree(self, sample: Any) -> None:
        del self._gpm_samples[_address(sample)]

    def _nvmlGpmSampleGet(self, handle: Any, sample: Any, mig: int = 0) -> None:
        device = self._device(handle)
        if not device.model.gpm or bool(mig) != bool(device.slices):
            raise Refused(pynvml.NVML_ERROR_NOT_SUPPORTED)
        self._gpm_samples[_address(sample)] = (_address(handle) + mig, time.monotonic())

    def _nvmlGpmMigSampleGet(self, handle: Any, gpu_instance_id: int, sample: Any) -> None:
        self._nvmlGpmSampleGet(handle, sample, gpu_instance_id)

    def _nvmlEventSetCreate(self, events: Any) -> None:
        address = time.monotonic_ns()
        while self._event_sets.setdefault(address, new := list[int]()) is not new:
            address += 1
        put_handle(events, address)

    def _nvmlEventSetFree(self, events: Any) -> None:
        del self._event_sets[_address(events)]

    def _nvmlDeviceRegisterEvents(self, handle: Any, kinds: Any, events: Any) -> None:
        device = self._device(handle)
        self._event_sets[_address(events)] += [device.index, len(device.state.xids or ())]

    def _nvmlEventSetWait_v2(self, events: Any, reference: Any, timeout_ms: Any) -> None:
        if not (watched := self._event_sets[_address(events)]):
            raise Refused(pynvml.NVML_ERROR_TIMEOUT)
        index, told = watched
        if not (new := (self.node.state(index).xids or [])[told:]):
            raise Refused(pynvml.NVML_ERROR_TIMEOUT)
        watched[1] += 1
        event, (xid, mig) = reference._obj, new[0]
        event.eventType, event.eventData, event.gpuInstanceId = 0x8, xid, mig or 0xFFFFFFFF

    def _nvmlGpmMetricsGet(self, reference: Any) -> None:
        query = reference._obj
        handle, first = self._gpm_samples[_address(query.sample1)]
        if handle < 0:
            raise Refused(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        device = self._device(handle)
        # A replay runs faster than its recording.
        if self._gpm_samples[_address(query.sample2)][1] - first <= 0.1 and not device.state.pinned:
            raise Refused(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        shown = device.shown()
        for metric in query.metrics[: query.numMetrics]:
            name = _GPM_METRICS.get(metric.metricId)
            metric.nvmlReturn = 0 if name else pynvml.NVML_ERROR_NOT_SUPPORTED
            metric.value = shown[name] if name else 0


_GPM_METRICS = {2: "sm_active", 5: "tensor_active", 10: "dram_bw", 11: "fp64", 12: "fp32"}


def _lie(faults: list[Fault], name: str, args: tuple[Any, ...]) -> None:
    for fault in faults:
        if fault.effect in ("wild", "garbled"):
            from gpuhooks.hardware.simulator import lies

            lies.tell(fault, name, args)


def _address(pointer: Any) -> int:
    if not (address := ctypes.cast(pointer, ctypes.c_void_p).value):
        raise Refused(pynvml.NVML_ERROR_INVALID_ARGUMENT)
    return address
