"""Asks an NVIDIA GPU about its health. Any call may be missing from the driver or the binding."""

from __future__ import annotations

import ctypes
from typing import Any

from gpuhooks.hardware import vitals
from gpuhooks.hardware.errors import DriverError, Lost, Rejected
from gpuhooks.hardware.nvidia import nvml
from gpuhooks.hardware.nvidia.nvml import Handle, number, pynvml
from gpuhooks.hardware.vitals import Vitals

# Fields go by number, since an older binding lacks some of the names.
_RECOVERY_ACTION, _LINK_COUNT, _LINK_STATE = 230, 91, 165
_RETIRED, _REMAPPED = (29, 30, 31), (142, 143, 144, 145)
# Replays and recoveries up to Hopper; integrity errors and failed recoveries on Blackwell.
_LINK_ERRORS, _LINK_CRC_ERRORS = (52, 59, 211, 214), (38, 45)
_FIELD_TYPES = {1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "siVal", 6: "usVal"}
_RECOVERY = {
    0: vitals.NOTHING, 1: vitals.RESET, 2: vitals.REBOOT, 3: vitals.PEERS, 4: vitals.RESET,
    5: vitals.NOTHING,  # the IMEX domain is not ready, which is normal on a node by itself
    6: vitals.RESET, 7: vitals.REBOOT,
}  # fmt: skip
# 0x8 is left out: by itself it also shows while a clock changes.
_SLOWDOWNS = {0x40: "heat", 0x80: "the power brake"}
_MAX_LINKS, _MAX_ROWS, _MAX_COUNT = 36, 2**14, 2**30
_LANES = (1, 2, 4, 8, 12, 16)
_CORRECTED, _UNCORRECTED, _VOLATILE = 0, 1, 0
_SRAM_STATUS_V1 = 0x1000068
_ON_A_BASEBOARD = ("SXM", "HBM3", "H200", "B200", "B300")


def read(device: Handle, thorough: bool) -> Vitals:
    found = Vitals()
    try:
        for part in (_state, _memory, _fabric, _pcie, *((_wear, _counters) if thorough else ())):
            part(device, found)
    except Lost as error:
        return vitals.lost_for(error)
    return found


def _flag(value: int | None) -> bool | None:
    return bool(value) if value in (0, 1) else None


def _fields(device: Handle, *numbers: int | tuple[int, int]) -> list[int | None]:
    values: list[int | None] = [None] * len(numbers)
    for at, field in enumerate(device.get("FieldValues", numbers) or ()):
        if field.nvmlReturn in (15, 16):
            raise nvml.error_for("nvmlDeviceGetFieldValues", pynvml.NVMLError(field.nvmlReturn))
        if not field.nvmlReturn:
            values[at] = getattr(field.value, _FIELD_TYPES.get(field.valueType, ""), None)
    return values


def _state(device: Handle, found: Vitals) -> None:
    action, link_count = _fields(device, _RECOVERY_ACTION, _LINK_COUNT)
    found.recovery = None if action is None else _RECOVERY.get(action)
    reasons = device.get("CurrentClocksEventReasons")
    if reasons is None:
        reasons = device.get("CurrentClocksThrottleReasons")
    if number(reasons, 0, 0xFFF) is not None:
        found.slowdown = " and ".join(text for bit, text in _SLOWDOWNS.items() if reasons & bit)
    found.answers = (action, reasons) != (None, None) or device.get("Temperature", 0) is not None
    _links(device, found, number(link_count, 0, _MAX_LINKS))


def _links(device: Handle, found: Vitals, count: int | None) -> None:
    # One call says that all are up. Only if they aren't, or it is unsupported, is each one asked.
    if count and set(_fields(device, *((_LINK_STATE, link) for link in range(count)))) <= {1, 2}:
        found.links = found.links_up = count
        return
    states = []
    for link in range(_MAX_LINKS if count is None else count):
        try:
            states.append(device.call("GetNvLinkState", link))
        except Rejected:  # there is no such link
            if count is None:
                break
        except Lost:
            raise
        except DriverError:
            return
    # 2 is a link that sleeps, and 3 one whose traffic is switched off.
    if not states or max(states) > 3:
        return
    if not all(states):
        mig = device.get("MigMode")
        if mig and mig[0]:  # which takes the links down
            found.links = found.links_up = 0
            return
        name = nvml.text(device.get("Name")) or ""
        found.links_are_optional = "NVL" in name or not any(x in name for x in _ON_A_BASEBOARD)
    found.links, found.links_up = len(states), sum(map(bool, states))


def _memory(device: Handle, found: Vitals) -> None:
    rows = device.get("RemappedRows")
    if rows is None:
        single, double, pending, *rows = _fields(device, *_RETIRED, *_REMAPPED)
        found.retired_single_bit = number(single, 0, _MAX_ROWS)
        found.retired_double_bit = number(double, 0, _MAX_ROWS)
        found.retirement_pending = _flag(pending)
    found.remapped_rows = number(rows[1], 0, _MAX_ROWS)
    found.remap_pending, found.remap_failed = _flag(rows[2]), _flag(rows[3])
    found.ecc_uncorrected = _ecc_errors(device, _UNCORRECTED)


def _ecc_errors(device: Handle, kind: int) -> int | None:
    return number(device.get("TotalEccErrors", kind, _VOLATILE), 0, _MAX_COUNT)


def _filled(device: Handle, call: str, kind: str, version: int | None = None) -> Any:
    """The structure of this name, as the call has filled it in."""
    if not hasattr(pynvml, kind):
        return None
    structure = getattr(pynvml, kind)()
    if version:
        structure.version = version
    return None if device.get(call, ctypes.byref(structure)) is None else structure


def _fabric(device: Handle, found: Vitals) -> None:
    info = (
        _filled(device, "GpuFabricInfoV", "c_nvmlGpuFabricInfo_v3_t")
        or _filled(device, "GpuFabricInfoV", "c_nvmlGpuFabricInfoV_t")
        or _filled(device, "GpuFabricInfo", "c_nvmlGpuFabricInfo_t")
    )
    if info is None:
        return
    mask, summary = getattr(info, "healthMask", 0), getattr(info, "healthSummary", 0)
    if info.state != 3:
        found.fabric = {0: vitals.READY, 1: vitals.NOT_STARTED, 2: vitals.STARTING}.get(info.state)
    elif info.status <= 999 and mask < 2**24:
        # Each flag has two bits, and is raised when they are 1.
        bandwidth, recovering, bad_route, timing_out = (mask >> at & 3 == 1 for at in (0, 2, 4, 6))
        misconfigured = mask >> 8 & 0xF > 1
        if info.status or bad_route or summary == 2:
            found.fabric = vitals.FAILED
        elif bandwidth or recovering or timing_out or misconfigured or summary == 3:
            found.fabric = vitals.LIMITED
        else:
            found.fabric = vitals.READY


def _pcie(device: Handle, found: Vitals) -> None:
    """The generation is not judged, since an idle GPU lowers it."""
    lanes = device.get("CurrPcieLinkWidth")
    most = 16 if lanes == 16 else device.get("MaxPcieLinkWidth")  # no GPU has more
    if lanes in _LANES and most in _LANES:
        found.pcie_lanes, found.pcie_max_lanes = lanes, most


def _wear(device: Handle, found: Vitals) -> None:
    sram = _filled(device, "SramEccErrorStatus", "c_nvmlEccSramErrorStatus_v1_t", _SRAM_STATUS_V1)
    found.sram_worn = sram and _flag(sram.bThresholdExceeded)
    found.unrepairable_memory = _flag(device.get("UnrepairableMemoryFlag_v1"))
    if repairs := device.get("RepairStatus"):  # of a memory channel, and of a TPC
        found.repair_pending = _flag(max(repairs))


def _counters(device: Handle, found: Vitals) -> None:
    def total(numbers: tuple[int, ...]) -> int | None:
        counts = [count for count in _fields(device, *numbers) if count is not None]
        return number(sum(counts), 0, _MAX_COUNT) if counts else None

    found.link_errors, found.link_crc_errors = total(_LINK_ERRORS), total(_LINK_CRC_ERRORS)
    found.ecc_corrected = _ecc_errors(device, _CORRECTED)
    found.pcie_replays = number(device.get("PcieReplayCounter"), 0, _MAX_COUNT)
    found.energy_mj = nvml.counter(device.get("TotalEnergyConsumption"))
    found.power_w = nvml.watts(device.get("PowerUsage"))
