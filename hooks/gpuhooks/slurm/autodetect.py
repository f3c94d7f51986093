"""The gpu list that slurmd builds under AutoDetect, worked out again from the driver's GPUs.

slurmd built its list when it started, and may have known things that we don't: a GPU that has since
been lost, or its own version. So the answer is every list that it could have built.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator

from gpuhooks.hardware.device import Gpu, Inventory
from gpuhooks.hardware.device_files import gpu_minor, is_mig_cap, mig_files
from gpuhooks.slurm.gres import Device
from gpuhooks.system.data import replace
from gpuhooks.system.errors import Failure

_MAX_POSSIBILITIES = 2000
_MIG_TYPE = r"(?i)[0-9]g\.[0-9]+gb"  # few nodes have types, so it is compiled only then


def possible_lists(
    method: str, wanted: list[Device], inventory: Inventory, since_23_02: bool | None
) -> list[list[Device]]:
    """Each list in which slurmd found all that it wanted. With fewer, it drains the node."""
    readable = [gpu for gpu in inventory.gpus if gpu.minor is not None]
    lists = []
    for plugin in ("nvml", "nvidia") if method == "full" else (method,):
        known = [device for gpu in readable for device in _detect(gpu, plugin)]
        for lost in _lost_devices(inventory, readable, wanted, plugin):
            detected = known + lost
            if (matched := _match(wanted, detected)) is None:
                continue
            if since_23_02 is not True and method == "nvml" and any(map(_is_slice, matched)):
                lists.append(in_order(matched))
                if since_23_02 is False:
                    continue
            # Slices have had no Links since 23.02, which puts them after the whole GPUs.
            detected = [replace(d, link=None) if _is_slice(d) else d for d in detected]
            lists.append(in_order(_match(wanted, detected) or []))
    return lists


def possible_rsmi_lists(wanted: list[Device], inventory: Inventory) -> list[list[Device]]:
    """ROCm SMI lists the GPUs in PCI order, under names that differ from release to release."""
    if len({(device.type or "").lower() for device in wanted}) > 1:
        raise Failure(
            "with several types of GPU, the order under AutoDetect=rsmi depends on the names that "
            "ROCm SMI gives them: list each File in gres.conf, with AutoDetect=off"
        )
    files = {gpu.nvml_index: gpu.device_file for gpu in inventory.gpus}
    files |= dict.fromkeys(inventory.unreadable)
    has_files = any(device.file for device in wanted)
    if None in files.values() and (has_files or len(wanted) != len(files)):
        raise Failure("which GPUs slurmd took depends on the render node of one that can't be read")
    if not has_files and len(wanted) != len(files) and len({g.name for g in inventory.gpus}) > 1:
        raise Failure("which GPUs slurmd took depends on the names that ROCm SMI gives the models")
    gpu_type = next((device.type for device in wanted), None)
    detected = [
        Device(gpu_type, file or f"renderD of GPU {index}", index) for index, file in files.items()
    ]
    matched = _match(wanted, detected, "amd")
    # If the type is not in its name, slurmd matches none, and keeps those that have a File.
    unmatched = [wanted] if gpu_type and all(device.file for device in wanted) else []
    return [] if matched is None else [*map(in_order, [matched, *unmatched])]


def _detect(gpu: Gpu, plugin: str) -> list[Device]:
    name = _type_name(gpu)
    if plugin == "nvidia":  # reads /proc, which shows neither links nor MIG
        return [Device(name, f"/dev/nvidia{gpu.minor}")]
    slices = [
        Device(
            f"{name.partition('-')[0]}_{mig.profile}",
            ",".join(mig_files(gpu.minor or 0, mig)),
            index,
        )
        for index, mig in enumerate(gpu.mig_devices)
    ]
    return slices or [Device(name, f"/dev/nvidia{gpu.minor}", gpu.nvml_index)]


def _lost_devices(
    inventory: Inventory, readable: list[Gpu], wanted: list[Device], plugin: str
) -> Iterator[list[Device]]:
    """Each way in which slurmd may have seen the GPUs that the driver no longer describes."""
    indices = [*inventory.unreadable, *(g.nvml_index for g in inventory.gpus if g.minor is None)]
    used = {gpu.minor or 0 for gpu in readable}
    # The driver gives out minors from 0.
    free = set(range(max(len(readable) + len(indices), max(used, default=0)))) - used
    ways = (
        list(itertools.chain.from_iterable(choice))
        for minors in itertools.permutations(sorted(free), len(indices))
        for choice in itertools.product(
            *(
                _guises(minor, index if plugin == "nvml" else None, readable, wanted)
                for index, minor in zip(indices, minors)
            )
        )
    )
    listed = list(itertools.islice(ways, _MAX_POSSIBILITIES + 1))
    if len(listed) > _MAX_POSSIBILITIES:
        raise Failure(f"{len(indices)} GPUs can't be read, too many to work out the others' places")
    return iter(listed)


def _guises(
    minor: int, link: int | None, readable: list[Gpu], wanted: list[Device]
) -> list[list[Device]]:
    """What one unreadable GPU may have been: any model, or the slices that are configured."""
    file = f"/dev/nvidia{minor}"
    names = {_type_name(gpu) for gpu in readable}
    types = {d.type.lower() for d in wanted if d.type and not re.search(_MIG_TYPE, d.type)}
    named = next((d.type for d in wanted if d.type and _names(d.file) == _names(file)), None)
    if named:
        names = {name for name in names if named.lower() in name} or {named.lower(), ""}
    else:
        names = names | types | {""} if types else {""}
    guises = [[Device(name, file, link)] for name in sorted(names)]
    slices = [d for d in wanted if d.type and re.search(_MIG_TYPE, d.type)]
    if slices and link is not None and not named:
        guises.append(
            [
                Device(d.type, f"{file},/dev/nvidia-caps/nvidia-cap-{i}", i)
                for i, d in enumerate(slices)
            ]
        )
    return guises


def _match(
    wanted: list[Device], detected: list[Device], vendor: str = "nvidia"
) -> list[Device] | None:
    """Pair each configured device with a detected one. None if some device is not there."""
    wanted = sorted(wanted, key=_by_type)
    unused = sorted(_with_configured_types(detected, wanted), key=_by_file)
    present = {gpu_minor(_names(device.file)[0], vendor) for device in detected}
    matched = []
    for want in sorted(wanted, key=_by_file):
        for device in unused:
            if want.type in (None, device.type) and (
                want.file is None or _names(want.file) == _names(device.file)
            ):
                unused.remove(device)
                matched.append(replace(device, file=want.file or device.file))
                break
        else:
            minors = {gpu_minor(file, vendor) for file in want.files} - {None}
            if want.file is None or not minors <= present:
                return None
            matched.append(want)  # slurmd keeps it, with only the Links that gres.conf gives
    return matched


def _with_configured_types(detected: list[Device], wanted: list[Device]) -> Iterator[Device]:
    # slurmd hands out the types with no regard to File. So with Type=a100 File=/dev/nvidia[2-3]
    # on a node of four, it is 0 and 1 that become a100, and 2 and 3 then match nothing.
    types = [device.type for device in wanted if device.type]
    for device in sorted(detected, key=_by_type):
        found = next((t for t in types if t.lower() in (device.type or "").lower()), None)
        if found:
            types.remove(found)
        yield replace(device, type=found) if found else device


def in_order(devices: list[Device]) -> list[Device]:
    return sorted(devices, key=lambda d: (d.link is None, d.link or 0, _by_file(d)))


def _by_type(device: Device) -> tuple[object, ...]:
    return -len(device.type or ""), device.type or "", _by_file(device)


def _by_file(device: Device) -> tuple[bool, list[tuple[str, int]]]:
    """Natural order, nvidia2 before nvidia10, and devices without a file last."""
    tokens = re.findall(r"([0-9]{1,18})|(.)", device.file or "")
    return device.file is None, [(char or "0", int(digits or 0)) for digits, char in tokens]


def _names(file: str | None) -> list[str]:
    return [os.path.basename(path) for path in (file or "").split(",")]


def _is_slice(device: Device) -> bool:
    return any(map(is_mig_cap, _names(device.file)))


def _type_name(gpu: Gpu) -> str:
    return gpu.name.lower().replace(" ", "_")
