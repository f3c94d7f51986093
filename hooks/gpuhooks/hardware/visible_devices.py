"""Which GPUs CUDA or ROCm shows a program, given CUDA_VISIBLE_DEVICES and its like."""

from __future__ import annotations

import re
from collections.abc import Mapping

from gpuhooks.hardware.device import Gpu, Inventory, Simulation
from gpuhooks.system.child import Child
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable

VISIBLE, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
ROCR, HIP = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
# CUDA reads a number as C's strtoul does, so " +1x" is 1.
_NUMBER = re.compile(r"\s*([-+]?)0*([0-9]{1,9})", re.ASCII)


def visible_uuids(
    env: Mapping[str, str], inventory: Inventory, simulation: Simulation | None, deadline: Deadline
) -> list[str]:
    """In the program's order. The first entry that names no single GPU ends the list."""
    entries = env[VISIBLE].split(",")
    numbered = {gpu.nvml_index: gpu.uuid for gpu in inventory.gpus}
    is_mixed = len({gpu.name for gpu in inventory.gpus}) > 1
    if is_mixed and env.get(ORDER) != "PCI_BUS_ID" and any(map(_NUMBER.match, entries)):
        numbered = dict(enumerate(_fastest_first(simulation, deadline))) or numbered

    chosen: list[str] = []
    for entry in entries:
        if number := _NUMBER.match(entry):
            index = int(number[1] + number[2])
            if why := inventory.unreadable.get(index):
                raise Failure(f"{VISIBLE} names GPU {index}, which can't be read: {why}")
            named = [numbered[index]] if index in numbered else []
        else:
            named = _with_prefix(entry.strip(), inventory)
        if len(named) != 1:
            break
        if named[0] in chosen:
            raise InputError(f"{VISIBLE} names {named[0]} twice, so CUDA shows no GPU at all")
        chosen += named
    if not chosen:
        first = printable(entries[0], 80)
        raise InputError(f"{VISIBLE} begins with '{first}', which names no single GPU here")
    return chosen


def rocm_uuids(env: Mapping[str, str], inventory: Inventory) -> list[str] | None:
    """In the program's order, or None if no variable chooses. HIP's indexes what ROCR's leaves."""
    variables = [ROCR] * (ROCR in env) + [name for name in (HIP, VISIBLE) if env.get(name)][:1]
    if not variables:
        return None
    if inventory.unreadable:  # It may have any of the numbers.
        index, why = min(inventory.unreadable.items())
        raise Failure(f"{variables[0]} can't be followed, since GPU {index} can't be read: {why}")
    gpus = sorted(inventory.gpus, key=lambda gpu: gpu.runtime_index or 0)
    for name in variables:
        if not (gpus := _rocm_choice(env[name], gpus)):
            first = printable(env[name].partition(",")[0], 80)
            raise InputError(f"{name} begins with '{first}', which names no single GPU here")
    return [gpu.uuid for gpu in gpus]


def _rocm_choice(text: str, gpus: list[Gpu]) -> list[Gpu]:
    """The first entry that is bad, repeated or ambiguous ends the list."""
    chosen: list[Gpu] = []
    for entry in (entry.strip().lower() for entry in text.split(",")):
        named = [
            gpu
            for number, gpu in enumerate(gpus)
            if entry == str(number)
            or (entry[4:] and (gpu.runtime_uuid or "").lower().startswith(entry))
        ]
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    return chosen


def _with_prefix(prefix: str, inventory: Inventory) -> list[str]:
    uuids = [gpu.uuid for gpu in inventory.gpus]
    for gpu in inventory.gpus:
        for mig in gpu.mig_devices:
            if prefix == f"MIG-{gpu.uuid}/{mig.gpu_instance_id}/{mig.compute_instance_id}":
                return [mig.uuid]
            uuids.append(mig.uuid)
    return [uuid for uuid in uuids if prefix[3:] and uuid.startswith(prefix)]


def _fastest_first(simulation: Simulation | None, deadline: Deadline) -> list[str]:
    """Only CUDA knows how it ranks different models. Empty if it can't be asked."""

    def ask() -> list[str]:
        from gpuhooks.hardware.nvidia.cuda import Cuda

        cuda = Cuda(simulation.folder if simulation else None, order="FASTEST_FIRST")
        return [uuid for uuid, *_ in cuda.gpus()]

    try:
        return Child(ask).result(deadline)
    except Failure:  # there is no libcuda, or MIG hides the whole GPUs from it
        return []
