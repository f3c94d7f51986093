"""Checks that the driver answers for every GPU, and keeps them loaded between jobs."""

from __future__ import annotations

import os
import tempfile
from dataclasses import replace

from gpuhooks.admin.doctor.result import FAIL, OK, WARN, Result
from gpuhooks.hardware.backend import Backend
from gpuhooks.hardware.device import Inventory
from gpuhooks.hardware.vendors import open_backend
from gpuhooks.node.site import Site
from gpuhooks.system.deadline import Deadline, TimedOut, calls_for
from gpuhooks.system.errors import EXPECTED, Crashed

_PERSISTENCED = "run `systemctl enable --now nvidia-persistenced`"
_IF_SLOW = f"{_PERSISTENCED}, and raise deadline if it stays slow; if it hangs, see dmesg"
_IF_BROKEN = "look for an Xid in dmesg; drain the node, and reset the GPU or reboot"
_IF_ABSENT = "install or reload the NVIDIA driver, until nvidia-smi works"
_IF_AMD_ABSENT = "load the amdgpu driver, until rocminfo lists the GPUs"
_IF_AMD_BROKEN = "look for amdgpu in dmesg; drain the node, and reset the GPU or reboot"
_READ_S = 5.0  # of GPUs that have just answered


def check_driver(site: Site, results: list[Result], is_amd: bool) -> Inventory | None:
    simulation = site.simulation
    is_amd = simulation.vendor == "amd" if simulation else is_amd
    fixes = (_IF_ABSENT, _IF_BROKEN, _IF_SLOW), (_IF_AMD_ABSENT, _IF_AMD_BROKEN, _IF_AMD_BROKEN)
    if_absent, if_broken, if_slow = fixes[is_amd]
    with tempfile.TemporaryDirectory(prefix="gpuhooks-") as spare:
        # Looking would create the node's simulator, and a check must leave nothing behind.
        if simulation and not os.path.exists(simulation.folder):
            simulation = replace(simulation, folder=spare)
        backend, deadline = open_backend(simulation), Deadline(site.deadline_s)
        try:
            inventory = backend.inventory(deadline)
        except Crashed:  # the fault is ours, and not the driver's
            raise
        except EXPECTED as error:
            fix = if_slow if isinstance(error, TimedOut) else if_absent
            results.append(Result(FAIL, "driver", str(error), fix))
            return None
        fix = if_broken if deadline.left() else if_slow
        unloading = _without_persistence(backend, inventory)
    for index, why in inventory.unreadable.items():
        results.append(Result(FAIL, "driver", f"GPU {index} can't be read: {why}", fix))
    if unloading:
        which = f"GPU{'s' * (len(unloading) > 1)} {', '.join(map(str, unloading))}"
        message = f"persistence mode is off on {which}, so each job waits for the driver to load"
        results.append(Result(WARN, "driver", message, _PERSISTENCED))
    if site.simulation:
        message = f"{len(inventory.gpus)} SIMULATED GPUs"
        results.append(Result(WARN, "driver", message, "for real ones, remove `simulate`"))
    else:
        results.append(Result(OK, "driver", f"{len(inventory.gpus)} GPUs"))
    return inventory


def _without_persistence(backend: Backend, inventory: Inventory) -> list[int]:
    def is_off(uuid: str) -> bool:
        controls = backend.device(uuid).controls().values()
        return any(c.read and c.read() == [0] for c in controls if "persistence" in c.serves)

    calls, patience = calls_for(is_off, [gpu.uuid for gpu in inventory.gpus]), Deadline(_READ_S)
    answered = {uuid: c for uuid, c in calls.items() if c.done(patience) and c.succeeded()}
    off = {uuid for uuid, call in answered.items() if call.result(patience)}
    return [gpu.nvml_index for gpu in inventory.gpus if gpu.uuid in off]
