"""Stands in for the files of amdgpu and KFD under /sys. Each is made when it is read."""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Callable
from typing import Any

from gpuhooks.hardware.amd.sysfs import KFD, MIB, Sysfs
from gpuhooks.hardware.device import AMDGPU_DEVICES, Simulation
from gpuhooks.hardware.simulator import gpu_metrics, ills, instinct, timing
from gpuhooks.hardware.simulator.faults import Fault, Refused
from gpuhooks.hardware.simulator.instinct import refusal
from gpuhooks.hardware.simulator.node import Node

# A folder is a dict, and a file its text. A function stands for what it returns.
Tree = dict[str, Any]
_SETTERS: dict[str, Callable[[Node, int, str], None]] = {
    "power1_cap": instinct.set_cap,
    "power_dpm_force_performance_level": instinct.set_level,
    "pp_od_clk_voltage": instinct.edit_clock,
}
# The PCI core keeps these, so they answer whatever has become of the GPU.
_CACHED = ("vendor", "device", "class", "subsystem_vendor", "subsystem_device")
_CPU_NODES, _FIRST_GPU_ID = 2, 40001


class SimulatedSysfs(Sysfs):
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    @functools.cached_property
    def node(self) -> Node:
        return Node(self._simulation)

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        """The first GPU of each PCI device."""
        return {self.node.address(n): n for n in reversed(range(len(self.node.cards)))}

    def read(self, path: str) -> bytes:
        faults = self._strike("Get", path)
        found = self._find(path)
        for fault in faults:
            if fault.effect == "garbled":
                return b"\xfe\x00\x01\xfa"
            if fault.effect == "wild":
                is_table = isinstance(found, bytes)
                found = found[:4].ljust(len(found), b"\xfe") if is_table else fault.value
        return found if isinstance(found, bytes) else f"{found}\n".encode()

    def write(self, path: str, text: str) -> None:
        node, name = self.node, os.path.basename(path)
        self._find(path)
        if not node.privileged or name not in _SETTERS or (index := self._index(path)) is None:
            raise refusal(errno.EACCES)
        if all(fault.effect != "ignore" for fault in self._strike("Set", path)):
            timing.spend(node, node.timing().setter_s)
            _SETTERS[name](node, index, text.strip())
            node.log("writes", index, f"{name}={text.strip().replace(' ', '_')}")

    def names(self, path: str) -> list[str]:
        try:
            found = self._find(path)
        except OSError:
            return []
        return list(found) if isinstance(found, dict) else []

    def _index(self, path: str) -> int | None:
        return self._indices.get(path.removeprefix(f"{AMDGPU_DEVICES}/").partition("/")[0])

    def _strike(self, verb: str, path: str) -> list[Fault]:
        """A fault's `call` is such as `Get:gpu_metrics`, and its `code` an errno."""
        index, name = self._index(path), os.path.basename(path)
        if index is None or name in _CACHED:
            return []
        told = self.node.faults()
        if index in told.missing:
            raise refusal(errno.ENOENT)
        if index in told.lost:
            raise refusal(errno.ENODEV if told.lost[index] == ills.OFF_THE_BUS else errno.EPERM)
        try:
            faults = self.node.inject(f"{verb}:{name}", index, told)
        except Refused as refused:
            raise refusal(refused.code if refused.code in errno.errorcode else errno.EIO) from None
        if any(fault.effect == "missing" for fault in faults):
            raise refusal(errno.ENOENT)
        return faults

    def _find(self, path: str) -> Any:
        roots: Tree = {
            AMDGPU_DEVICES: self._devices,
            KFD: {"topology": {"nodes": self._nodes}, "proc": self._processes},
            "/sys/module/amdgpu": {"version": "6.12.12"},
        }
        root = next((root for root in roots if f"{path}/".startswith(f"{root}/")), path)
        found: Any = roots
        for name in (root, *filter(None, path[len(root) :].split("/"))):
            if not isinstance(found, dict) or name not in found:
                raise refusal(errno.ENOENT)
            found = found[name]() if callable(found[name]) else found[name]
        return found

    def _present(self) -> list[int]:
        node, missing = self.node, self.node.faults().missing
        return [
            index
            for index in range(len(node.cards))
            if index not in missing and self._indices[node.address(index)] not in missing
        ]

    def _devices(self) -> Tree:
        missing = self.node.faults().missing
        present = ((at, index) for at, index in self._indices.items() if index not in missing)
        return {"bind": "", **{at: functools.partial(self._device, n) for at, n in present}}

    def _device(self, index: int) -> Tree:
        node, card = self.node, self.node.cards[index]
        model, is_mi200 = card.model, card.model.chiplets == 1
        own = [index] if is_mi200 else node.package(index)

        def now(name: str, scale: float = 1) -> Callable[[], int]:
            each = (gpu_metrics.shown(node, member)[name] for member in own)
            return lambda: round(scale * sum(each) / len(own))

        def limits() -> list[int]:
            return node.state(index).gpu_lock or [model.sm_clocks[0], model.sm_clocks[-1]]

        def levels() -> str:
            """An MI200 shows the limits in force, and an idle MI300 that it sleeps."""
            low, high = limits() if is_mi200 else (model.sm_clocks[0], model.sm_clocks[-1])
            mhz = now("sm_mhz")()
            asleep = not (is_mi200 or any(map(node.running, own)))
            steps = enumerate(sorted({low, high, max(low, mhz)}))
            lines = [f"{n}: {at}Mhz {'*' * (at == mhz and not asleep)}" for n, at in steps]
            return "\n".join(["S: 132Mhz *"] * asleep + lines)

        def errors() -> str:
            states = [node.state(member) for member in own]
            corrected = sum((state.ills or {}).get("ecc_corrected", 0) for state in states)
            return f"ue: {sum(state.ecc_errors for state in states)}\nce: {corrected}\nde: 0"

        has_meter, memory_mhz = card.part == 0, model.mem_clocks[0]
        hwmon: Tree = {
            "name": "amdgpu",
            "power1_cap": lambda: has_meter * node.state(index).power_limit_mw * 1000,
            "power1_cap_default": has_meter * model.power_limits_w[1] * 10**6,
            "power1_cap_max": has_meter * model.power_limits_w[1] * 10**6,
            "power1_cap_min": 0,
            "power1_label": "PPT",
            "temp2_input": now("temp_c", 1000),
            "temp3_input": lambda: now("temp_c", 1000)() - 5000,
            "freq1_input": now("sm_mhz", 10**6),
        }
        if has_meter:
            power = "power1_average" if is_mi200 else "power1_input"
            hwmon[power] = lambda: round(gpu_metrics.package_w(node, index)) * 10**6
        in_force = f"OD_SCLK:\n0: {{}}Mhz\n1: {{}}Mhz\nOD_MCLK:\n0: 400Mhz\n1: {memory_mhz}Mhz"
        return {
            "vendor": "0x1002",
            "device": f"{model.device_id >> 16:#06x}",
            "class": "0x038000" if is_mi200 else "0x120000",
            "subsystem_vendor": "0x1002",
            "subsystem_device": f"{model.subsystem_id >> 16:#06x}",
            "product_name": model.name,
            "unique_id": f"{node.unique_id(index):016x}",
            "vbios_version": "113-SIMULATED",
            "gpu_metrics": lambda: gpu_metrics.table(node, index),
            "gpu_busy_percent": now("gpu_util"),
            "mem_busy_percent": now("mem_util"),
            "mem_info_vram_total": model.memory_mib * len(own) * MIB,
            "mem_info_vram_used": lambda: now("mem_used_mib", len(own) * MIB)() + 10 * MIB,
            "power_dpm_force_performance_level": lambda: node.state(index).level or "auto",
            "pp_dpm_sclk": levels,
            "pp_dpm_mclk": f"0: 400Mhz \n1: {memory_mhz}Mhz *",
            "pp_od_clk_voltage": lambda: in_force.format(*limits()),
            "ras": {"umc_err_count": errors, "gfx_err_count": "ue: 0\nce: 0"},
            "hwmon": {f"hwmon{index}": hwmon},
            **({} if is_mi200 else {"current_compute_partition": card.mode.upper()}),
        }

    def _nodes(self) -> Tree:
        """The CPUs come first, and the GPUs in the order of their minors."""
        cpu = {"properties": "cpu_cores_count 64\nsimd_count 0\nlocation_id 0", "gpu_id": 0}
        in_order = sorted(self._present(), key=self.node.minors.__getitem__)
        nodes = [cpu] * _CPU_NODES + [functools.partial(self._node, n) for n in in_order]
        return {str(number): its for number, its in enumerate(nodes)}

    def _node(self, index: int) -> Tree:
        node, card = self.node, self.node.cards[index]
        # Its permissions stand for the device cgroup.
        if not os.access(node.device_file(index), os.R_OK):
            raise refusal(errno.EPERM)
        domain, bus, _ = node.address(index).split(":")
        chiplets = max(1, card.model.chiplets // card.parts)
        properties = {
            "cpu_cores_count": 0,
            "simd_count": 152 * chiplets,
            "simd_per_cu": 4,
            "vendor_id": 0x1002,
            "device_id": card.model.device_id >> 16,
            "location_id": int(bus, 16) << 8 | card.partition,
            "domain": int(domain, 16),
            "drm_render_minor": node.minors[index],
            "max_engine_clk_fcompute": card.model.sm_clocks[-1],
            "unique_id": node.unique_id(index),
            "num_xcc": chiplets,
            "hive_id": 0,
            "simd_arrays_per_engine": 1,
            "array_count": 4 * chiplets,
            "cu_per_simd_array": 10,
        }
        return {
            "properties": "\n".join(f"{key} {value}" for key, value in properties.items()),
            "gpu_id": _FIRST_GPU_ID + index,
            "name": "ip discovery",
            "mem_banks": {"0": {"properties": f"size_in_bytes {card.model.memory_mib * MIB}"}},
        }

    def _processes(self) -> Tree:
        """Each has a file for every GPU, used or not."""
        found: Tree = {}
        unused = {f"vram_{_FIRST_GPU_ID + index}": 0 for index in range(len(self.node.cards))}
        for index in self.node.loaded():
            for load in self.node.running(index):
                its = found.setdefault(str(load.pid), {**unused, "queues": {}})
                its[f"vram_{_FIRST_GPU_ID + index}"] += load.memory_mib * MIB
                its["queues"][str(len(its["queues"]))] = {"gpuid": _FIRST_GPU_ID + index}
        return found
