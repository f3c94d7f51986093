"""The nvmlDevice* entry points of one simulated GPU, with ctypes arguments as C gets them."""

from __future__ import annotations

import ctypes
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from gpuhooks.hardware.simulator import ills, physics
from gpuhooks.hardware.simulator.faults import Refused
from gpuhooks.hardware.simulator.node import Node

MIB = 2**20
_LINK_STATE = 165
_NO_INSTANCE = 0xFFFFFFFF


def put_handle(reference: Any, address: int) -> None:
    ctypes.cast(reference, ctypes.POINTER(ctypes.c_void_p))[0] = address


def _getter(read: Callable[[SimulatedDevice], Any]) -> Callable[..., None]:
    """An entry point that fills one output, or several from a tuple."""

    def entry(device: SimulatedDevice, *outputs: Any) -> None:
        answer = read(device)
        for output, value in zip(outputs, answer if isinstance(answer, tuple) else [answer]):
            output._obj.value = round(value)

    return entry


def _fill(count: Any, array: Any, items: Sequence[Any]) -> None:
    """NVML's way with lists: asked with too small an array, it says how many there are."""
    room, count._obj.value = count._obj.value, len(items)
    if room < len(items):
        raise Refused(pynvml.NVML_ERROR_INSUFFICIENT_SIZE)
    for slot, item in enumerate(items):
        array[slot] = item


def _valid(condition: bool) -> None:
    if not condition:
        raise Refused(pynvml.NVML_ERROR_INVALID_ARGUMENT)


class SimulatedDevice:
    def __init__(self, node: Node, index: int, mig: int) -> None:
        self.node, self.index, self.mig = node, index, mig
        self.model = node.cards[index].model
        self.slices = node.cards[index].mig_profiles
        self._state: physics.State | None = None

    @property
    def state(self) -> physics.State:
        """This object lasts for one call."""
        self._state = self._state or self.node.state(self.index)
        return self._state

    def loads(self) -> list[physics.Load]:
        """A load that names no MIG device is on the first."""
        running = self.node.running(self.index)
        return [load for load in running if (load.mig or 1) == self.mig] if self.mig else running

    def shown(self) -> dict[str, float]:
        state = self.state
        shown = physics.readings(self.model, state, self.loads(), time.monotonic())
        if state.pinned and "processes" in state.pinned:
            shown["mem_used_mib"] = sum(self._pinned("processes").values())
        for name, text in (state.pinned or {}).items():
            if name in shown:
                shown[name] = int(text, 16) if name == "event_reasons" else float(text)
        shown["event_reasons"] = int(shown["event_reasons"]) | (state.ills or {}).get("slowdown", 0)
        return shown

    def ill(self, name: str) -> int:
        return ills.value_of(self.model, self.state.ills, name)

    def _pinned(self, column: str) -> dict[int, int]:
        pairs = (pair.split(":") for pair in (self.state.pinned or {}).get(column, "").split())
        return {int(pid): int(number) for pid, number in pairs}

    def _process_utils(self, since_us: int) -> dict[int, float]:
        """A load that began after the others has had only a part of the window."""
        if "process_sm" in (self.state.pinned or ()):
            return dict(self._pinned("process_sm"))
        loads, now, utils = self.loads(), time.monotonic(), dict[int, float]()
        window_s = min(time.time() - since_us / 1e6, max((now - x.start for x in loads), default=0))
        for load in loads:
            pid, part = (
                load.mps_server or load.pid,
                min(1, (now - load.start) / max(1e-6, window_s)),
            )
            utils[pid] = utils.get(pid, 0) + physics.WORK[load.work].util * part
        return utils

    def _whole_gpu_only(self) -> None:
        if self.slices:
            raise Refused(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def _energy(self) -> int:
        pinned = (self.state.pinned or {}).get("energy_mj")
        return int(pinned) if pinned else self.node.energy_mj(self.index)

    def _power_mw(self, *, mean: bool, module: bool = False) -> float:
        pinned = self.state.pinned or {}
        if module and "module_power_mw" in pinned:
            return float(pinned["module_power_mw"])
        board = (
            self.node.mean_power_mw(self.index) if mean and not pinned else self.shown()["power_mw"]
        )
        return board + module * self.model.cpu_w * 1000

    def _field(self, number: int, scope: int) -> float | None:
        if number == pynvml.NVML_FI_DEV_MEMORY_TEMP:
            return self.shown()["temp_c"] + 3
        if number == _LINK_STATE:
            return self._is_link_up(scope) if scope < self.model.nvlinks else None
        if number in ills.FIELDS:
            return ills.field(self.model, self.state.ills, number, is_sliced=bool(self.slices))
        mean = number == pynvml.NVML_FI_DEV_POWER_AVERAGE
        is_power = self.model.power_is_mean if mean else number == pynvml.NVML_FI_DEV_POWER_INSTANT
        is_on_module = self.model.cpu_w or "module_power_mw" in (self.state.pinned or {})
        if is_power and scope in ((0, 1) if is_on_module else (0,)):
            return self._power_mw(mean=mean, module=scope == 1)
        return None

    def _video_engine(self) -> tuple[int, int]:
        self._whole_gpu_only()
        return int((self.state.pinned or {}).get("video_util", 0)), 100_000

    GetIndex = _getter(lambda d: d.index)
    GetMinorNumber = _getter(lambda d: d.node.minors[d.index])
    GetPersistenceMode = _getter(lambda d: d.state.persistence)
    GetComputeMode = _getter(lambda d: d.state.compute_mode)
    GetMigMode = _getter(lambda d: (bool(d.slices),) * 2)
    GetMaxMigDeviceCount = _getter(lambda d: 7 if d.slices else 0)
    GetGpuInstanceId = _getter(lambda d: d.mig)
    GetComputeInstanceId = _getter(lambda d: 0)
    GetFanSpeed = _getter(lambda d: 30)
    GetPowerUsage = _getter(lambda d: d._power_mw(mean=d.model.power_is_mean))
    GetTotalEnergyConsumption = _getter(_energy)
    GetPowerManagementLimit = _getter(lambda d: d.state.power_limit_mw)
    GetEnforcedPowerLimit = _getter(lambda d: d.state.limit_mw)
    GetPowerManagementDefaultLimit = _getter(lambda d: d.model.power_limits_w[1] * 1000)
    GetPowerManagementLimitConstraints = _getter(
        lambda d: tuple(watts * 1000 for watts in d.model.power_limits_w)
    )
    GetEncoderUtilization = GetDecoderUtilization = _getter(_video_engine)
    GetJpgUtilization = GetOfaUtilization = _getter(_video_engine)
    GetCurrentClocksEventReasons = _getter(lambda d: d.shown()["event_reasons"])
    GetCurrentClocksThrottleReasons = GetCurrentClocksEventReasons

    def GetName(self, text: Any, size: Any) -> None:
        suffix = f" MIG {self.slices[self.mig - 1]}" if self.mig else ""
        text.value = (self.model.name + suffix).encode()

    def GetVbiosVersion(self, text: Any, size: Any) -> None:
        text.value = b"00.00.00.00.00"

    def GetUUID(self, text: Any, size: Any) -> None:
        mig_uuid = self.node.uuid("MIG", self.index, self.mig)
        text.value = (mig_uuid if self.mig else self.node.uuids[self.index]).encode()

    def GetPciInfo_v3(self, reference: Any) -> None:
        pci = reference._obj
        pci.bus, pci.device = self.index, 6
        pci.busId = f"00000000:{self.index:02X}:06.0"
        pci.busIdLegacy = pci.busId[4:]
        pci.pciDeviceId, pci.pciSubSystemId = self.model.device_id, self.model.subsystem_id

    def GetMigDeviceHandleByIndex(self, slot: Any, handle: Any) -> None:
        if slot.value >= len(self.slices):
            raise Refused(pynvml.NVML_ERROR_NOT_FOUND)
        put_handle(handle, 2 + 8 * self.index + slot.value)

    def GetMemoryInfo(self, reference: Any) -> None:
        memory, total_mib = reference._obj, self.model.memory_mib
        if self.mig:
            total_mib = int(re.findall(r"(\d+)gb", self.slices[self.mig - 1])[0]) * 1024
        memory.total = total_mib * MIB
        memory.used = (int(self.shown()["mem_used_mib"]) + self.model.reserved_mib) * MIB
        memory.free = memory.total - memory.used

    def GetMemoryInfo_v2(self, reference: Any) -> None:
        self.GetMemoryInfo(reference)
        reference._obj.reserved = self.model.reserved_mib * MIB
        reference._obj.used -= reference._obj.reserved

    def GetUtilizationRates(self, reference: Any) -> None:
        self._whole_gpu_only()
        shown = self.shown()
        reference._obj.gpu, reference._obj.memory = int(shown["gpu_util"]), int(shown["mem_util"])

    def GetTemperature(self, sensor: Any, celsius: Any) -> None:
        celsius._obj.value = round(self.shown()["temp_c"])

    def GetFieldValues(self, count: Any, reference: Any) -> None:
        for field in reference._obj:
            field.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED
            if (value := self._field(field.fieldId, field.scopeId)) is not None:
                field.nvmlReturn, field.valueType = 0, pynvml.NVML_VALUE_TYPE_UNSIGNED_INT
                field.value.uiVal = round(value)

    def GetClockInfo(self, kind: Any, mhz: Any) -> None:
        mhz._obj.value = int(self.shown()["mem_mhz" if kind.value == 2 else "sm_mhz"])

    def GetMaxClockInfo(self, kind: Any, mhz: Any) -> None:
        mhz._obj.value = self.model.mem_clocks[0] if kind.value == 2 else self.model.sm_clocks[-1]

    GetDefaultApplicationsClock = GetMaxClockInfo

    def GetApplicationsClock(self, kind: Any, mhz: Any) -> None:
        mhz._obj.value = self.state.application_clocks[0 if kind.value == 2 else 1]

    def GetSupportedMemoryClocks(self, count: Any, array: Any) -> None:
        _fill(count, array, self.model.mem_clocks)

    def GetSupportedGraphicsClocks(self, mem_mhz: Any, count: Any, array: Any) -> None:
        if mem_mhz.value not in self.model.mem_clocks:
            raise Refused(pynvml.NVML_ERROR_NOT_FOUND)
        _fill(count, array, self.model.sm_clocks[::-1])

    def _list(self, count: Any, array: Any, used: dict[int, int]) -> None:
        _fill(count, array, [(p, mib * MIB, _NO_INSTANCE, _NO_INSTANCE) for p, mib in used.items()])

    def GetComputeRunningProcesses_v3(self, count: Any, array: Any) -> None:
        used = {load.pid: load.memory_mib for load in self.loads()}
        is_pinned = "processes" in (self.state.pinned or ())
        self._list(count, array, self._pinned("processes") if is_pinned else used)

    GetComputeRunningProcesses_v2 = GetComputeRunningProcesses_v3

    def GetGraphicsRunningProcesses_v3(self, count: Any, array: Any) -> None:
        _fill(count, array, [])

    def GetMPSComputeRunningProcesses_v3(self, count: Any, array: Any) -> None:
        self._list(count, array, {x.pid: x.memory_mib for x in self.loads() if x.mps_server})

    def GetTotalEccErrors(self, kind: Any, counter: Any, count: Any) -> None:
        count._obj.value = self.state.ecc_errors if kind.value == 1 else self.ill("ecc_corrected")
        if kind.value == counter.value == 1:
            count._obj.value += self.ill("ecc_aggregate")

    def _remapped_rows(self) -> tuple[int, ...]:
        self._whole_gpu_only()
        return 0, *map(self.ill, ("remapped_rows", "remap_pending", "remap_failed"))

    GetRemappedRows = _getter(_remapped_rows)
    GetPcieReplayCounter = _getter(lambda d: d.ill("pcie_replays"))
    GetCurrPcieLinkWidth = _getter(lambda d: d.ill("pcie_width"))
    GetMaxPcieLinkWidth = _getter(lambda d: 16)
    GetCurrPcieLinkGeneration = _getter(lambda d: 4 if d.loads() else 1)
    GetMaxPcieLinkGeneration = _getter(lambda d: 4)

    def GetNvLinkState(self, link: int, is_up: Any) -> None:
        _valid(link < self.model.nvlinks)
        is_up._obj.value = self._is_link_up(link)

    def _is_link_up(self, link: int) -> bool:
        return not self.slices and link >= self.ill("nvlinks_down")

    def GetGpuFabricInfoV(self, reference: Any) -> None:
        info = reference._obj
        info.state, info.status = self.ill("fabric_state"), self.ill("fabric_status")
        info.healthMask = self.ill("fabric_mask")

    def GetSramEccErrorStatus(self, reference: Any) -> None:
        reference._obj.bThresholdExceeded = self.ill("sram_threshold")

    def GetRepairStatus(self, reference: Any) -> None:
        reference._obj.bChannelRepairPending = self.ill("repair_pending")

    def GetUnrepairableMemoryFlag_v1(self, reference: Any) -> None:
        reference._obj.unrepairableMemory = self.ill("unrepairable_memory")

    def GetProcessUtilization(self, array: Any, count: Any, since_us: Any) -> None:
        self._whole_gpu_only()
        utils = self._process_utils(since_us.value)
        busy = {pid: util for pid, util in utils.items() if util}
        if not busy:
            raise Refused(pynvml.NVML_ERROR_NOT_FOUND)
        now_us, slices = time.time_ns() // 1000, max(1, sum(busy.values()) / 100)
        _fill(count, array, [(p, now_us, round(u / slices), 0, 0, 0) for p, u in busy.items()])

    def _set(self, **values: object) -> None:
        with self.node.changing(self.index) as state:
            vars(state).update(values)

    def _lock(self, name: str, supported: Sequence[int], low: int, high: int) -> None:
        _valid(low <= high)
        # Like the driver, take the nearest clock and say nothing.
        self._set(**{name: [min(supported, key=lambda c: abs(c - mhz)) for mhz in (low, high)]})

    def SetGpuLockedClocks(self, low: Any, high: Any) -> None:
        self._lock("gpu_lock", self.model.sm_clocks, low.value, high.value)

    def ResetGpuLockedClocks(self) -> None:
        self._set(gpu_lock=None)

    def SetMemoryLockedClocks(self, low: Any, high: Any) -> None:
        self._lock("memory_lock", self.model.mem_clocks, low.value, high.value)

    def ResetMemoryLockedClocks(self) -> None:
        self._set(memory_lock=None)

    def SetApplicationsClocks(self, mem_mhz: Any, sm_mhz: Any) -> None:
        _valid(mem_mhz.value in self.model.mem_clocks and sm_mhz.value in self.model.sm_clocks)
        self._set(application_clocks=[mem_mhz.value, sm_mhz.value])

    def ResetApplicationsClocks(self) -> None:
        self._set(application_clocks=[self.model.mem_clocks[0], self.model.sm_clocks[-1]])

    def SetPowerManagementLimit(self, milliwatts: Any) -> None:
        low, high = self.model.power_limits_w
        _valid(low * 1000 <= milliwatts.value <= high * 1000)
        self._set(power_limit_mw=milliwatts.value)

    def SetComputeMode(self, mode: Any) -> None:
        _valid(mode.value in (0, 2, 3))
        self._set(compute_mode=mode.value)

    def SetPersistenceMode(self, mode: Any) -> None:
        self._set(persistence=mode.value)
