"""The text of `gpuhooks devices`."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhooks.hardware.device import Gpu
from gpuhooks.policy.together import members
from gpuhooks.system.text import table


def gpu_table(gpus: Sequence[Gpu]) -> list[str]:
    index = "INDEX" if any(gpu.vendor == "amd" for gpu in gpus) else "NVML"
    rows = [[index, "MINOR", "PCI", "DEVICE:SUBSYSTEM", "MEMORY", "MIG", "UUID", "NAME"]]
    for gpu in gpus:
        rows.append(
            [
                str(gpu.nvml_index),
                "-" if gpu.minor is None else str(gpu.minor),
                gpu.pci_bus_id or "-",
                (gpu.device_id or "-") + (f":{gpu.subsystem_id}" if gpu.subsystem_id else ""),
                _mib(gpu.memory_mib),
                {None: "-", False: "off", True: "on"}[gpu.mig_enabled],
                gpu.uuid,
                gpu.name + (" (simulated)" if gpu.simulated else ""),
            ]
        )
        for mig in gpu.mig_devices:
            instance = f"GPU instance {mig.gpu_instance_id}, compute {mig.compute_instance_id}"
            rows.append(["", "", "", "", _mib(mig.memory_mib), mig.profile, mig.uuid, instance])
    return table(rows)


def _mib(size: int | None) -> str:
    return "-" if size is None else f"{size} MiB"


def valid_settings(gpus: Sequence[Gpu]) -> list[str]:
    alike: dict[tuple[str, ...], list[str]] = {}
    for gpu in gpus:
        facts = (
            gpu.name,
            f"  clock      {_steps(gpu.sm_clocks_mhz)}{_terms(gpu, 'clock')}",
            f"  mem_clock  {_steps(gpu.mem_clocks_mhz)}{_terms(gpu, 'mem_clock')}",
            f"  power      {_power(gpu)}{_terms(gpu, 'power')}",
            f"  GPM        {'yes' if gpu.gpm else 'no, so gpu-clock=auto is refused'}",
        )
        alike.setdefault(facts, []).append(str(gpu.nvml_index))
    lines = []
    for (name, *settings), indices in alike.items():
        lines += ["", f"GPU {', '.join(indices)}: {name}", *settings]
    return lines


def _terms(gpu: Gpu, setting: str) -> str:
    terms = ", which can't be set" if setting in gpu.lacks else ""
    terms += ", as a ceiling or a range" if f"{setting}_lock" in gpu.lacks else ""
    return f"{terms}, for {members(gpu, setting)} together" if gpu.group(setting) else terms


def _steps(clocks: Sequence[int]) -> str:
    steps = {high - low for low, high in zip(clocks, clocks[1:])}
    if len(clocks) > 3 and len(steps) == 1:
        return f"{clocks[0]}-{clocks[-1]} MHz in steps of {steps.pop()}"
    return f"{', '.join(map(str, clocks))} MHz" if clocks else "unknown"


def _power(gpu: Gpu) -> str:
    if gpu.power_min_w is None or gpu.power_max_w is None:
        return "unknown"
    default = "" if gpu.power_default_w is None else f", default {gpu.power_default_w:g} W"
    return f"{gpu.power_min_w:g}-{gpu.power_max_w:g} W{default}"
