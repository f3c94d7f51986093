"""Writes the files of a simulated host's meter, which the real readers then read."""

from __future__ import annotations

import os

from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.meters import acpi, cray, rapl
from gpuhooks.hardware.meters.meter import WITH_GPUS
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.system import files
from gpuhooks.system.deadline import boot_time

# The host's draw is steady. It has two sockets, unless its CPUs are in its GPUs' modules.
_SOCKETS, _PACKAGE_W, _DRAM_W, _REST_W = range(2), 100, 20, 160
_CPUS_W = len(_SOCKETS) * (_PACKAGE_W + _DRAM_W)
_RANGE_UJ = 65_532_610_987


def write(root: str, source: str, simulation: Simulation, vouched: str | None) -> None:
    if source == "rapl":
        texts = _rapl()
    elif source == "grace":
        texts = {}
        for n in _SOCKETS:
            texts |= _power_meter(n, f"Grace Power Socket {n}", _PACKAGE_W + _DRAM_W)
    else:
        node = Node(simulation)
        texts = _cray(node) if source == "cray" else _server(node, vouched == WITH_GPUS)
    for name, text in texts.items():
        files.make_folder(os.path.dirname(path := f"{root}/{name}"))
        files.write(path, f"{text}\n", mode=0o400 if name.endswith("/energy_uj") else 0o444)


def _rapl() -> dict[str, object]:
    texts: dict[str, object] = {}
    for n in _SOCKETS:
        for zone, name, watts in ((n, f"package-{n}", _PACKAGE_W), (f"{n}:0", "dram", _DRAM_W)):
            folder = f"{rapl.FOLDER}/intel-rapl:{zone}"
            texts[f"{folder}/name"], texts[f"{folder}/max_energy_range_uj"] = name, _RANGE_UJ
            texts[f"{folder}/energy_uj"] = round(1e6 * watts * boot_time()) % _RANGE_UJ
    return texts


def _power_meter(number: int, label: str, watts: float) -> dict[str, object]:
    texts = {"name": "power_meter", "power1_oem_info": label, "power1_average": round(1e6 * watts)}
    return {f"{acpi.FOLDER}/hwmon{number}/{name}": text for name, text in texts.items()}


def _host_w(node: Node) -> float:
    return _REST_W + (0 if any(card.model.cpu_w for card in node.cards) else _CPUS_W)


def _server(node: Node, has_gpus: bool) -> dict[str, object]:
    gpus_w = (node.mean_power_mw(at) / 1000 + c.model.cpu_w for at, c in enumerate(node.cards))
    return _power_meter(0, "Simulated BMC", _host_w(node) + (sum(gpus_w) if has_gpus else 0))


def _cray(node: Node) -> dict[str, object]:
    joules = {f"accel{at}_energy": node.energy_mj(at) / 1000 for at in range(len(node.cards))}
    now = boot_time()
    joules["energy"] = sum(joules.values()) + _host_w(node) * now
    texts = {name: f"{each:.0f} J {1e6 * now:.0f} us" for name, each in joules.items()}
    texts |= {"freshness": f"{10 * now:.0f}", "startup": "1"}
    return {f"{cray.FOLDER}/{name}": text for name, text in texts.items()}
