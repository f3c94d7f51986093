"""slurmd's list of a node's GPUs, which the numbers in SLURM_JOB_GPUS index."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from gpuhooks.hardware.device import Inventory
from gpuhooks.hardware.device_files import is_foreign
from gpuhooks.slurm.gres import Device, NodeGres, select
from gpuhooks.system.errors import Failure, InputError

# Stands for a GPU that another vendor's AutoDetect found.
FOREIGN = Device(type="another vendor's")
AUTODETECT = {"nvidia": ("nvml", "nvidia", "full"), "amd": ("rsmi", "full")}


def possible_lists(
    gres: NodeGres, inventory: Inventory, env: Mapping[str, str] | None
) -> list[list[Device]]:
    """Every list that slurmd may have built: usually one, never none."""
    repeats = Counter(device.file for device in gres.devices if device.file).most_common(1)
    if repeats and repeats[0][1] > 1:
        raise InputError(f"{gres.path} lists {repeats[0][0]} more than once")
    offers = _dynamic_offers(gres, inventory) if gres.counts is None else [gres.counts]
    selections = [select(gres.devices, counts) for counts in offers]
    if not any(selections) and gres.counts is not None:
        return [[]]

    if gres.autodetect is None:
        lists = [[device for device in wanted if device.file] for wanted in selections]
        if not any(lists):
            raise Failure(
                f"{gres.path} gives this node neither AutoDetect nor a File for its type of GPU, "
                "so Slurm counts the GPUs but does not tell them apart"
            )
        return lists

    from gpuhooks.slurm import autodetect

    vendor = inventory.vendor
    if gres.autodetect not in AUTODETECT[vendor]:
        if vendor == "amd" and all(device.file for wanted in selections for device in wanted):
            # As in a mixed fleet. It finds nothing here, and then slurmd may yet sort the files.
            return selections + [autodetect.in_order(wanted) for wanted in selections]
        if vendor == "amd":
            raise Failure(
                f"{gres.path} gives this node AutoDetect={gres.autodetect}, which can't find "
                "AMD's GPUs: it needs AutoDetect=rsmi, or a File for each"
            )
        if not all(is_foreign(file) for device in gres.devices for file in device.files):
            raise Failure(
                f"{gres.path} lists NVIDIA's devices under AutoDetect={gres.autodetect}, "
                "whose order only that vendor's library knows"
            )
        return [[FOREIGN] * len(wanted) for wanted in selections]

    since_23_02 = None if env is None else "SLURM_JOB_START_TIME" in env
    lists = [
        devices
        for wanted in selections
        for devices in (
            autodetect.possible_rsmi_lists(wanted, inventory)
            if vendor == "amd"
            else autodetect.possible_lists(gres.autodetect, wanted, inventory, since_23_02)
        )
    ]
    # A slurmd built without the library ignores AutoDetect and keeps the File lines' order. It
    # gives itself away by setting the other vendors' variables, as it does for any undetected GPU.
    if env is not None and "GPU_DEVICE_ORDINAL" in env:
        lists += [wanted for wanted in selections if all(device.file for device in wanted)]
    if not lists:
        models = Counter(gpu.name for gpu in inventory.gpus)
        found = ", ".join(f"{count} x {name}" for name, count in models.items()) or "none"
        raise Failure(
            f"the driver's GPUs ({found}) are not all that slurm.conf and {gres.path} expect of "
            f"AutoDetect={gres.autodetect}, so slurmd's numbers may have shifted"
        )
    return lists


def _dynamic_offers(gres: NodeGres, inventory: Inventory) -> list[dict[str | None, int]]:
    """Each Gres= that a node missing from slurm.conf may have been started with."""
    types = {device.type for device in gres.devices}
    mixed = len({(gpu_type or "").lower() for gpu_type in types}) > 1
    most = len(gres.devices)
    if gres.autodetect:
        models = {gpu.name for gpu in inventory.gpus}
        mixed |= len(models) > 1 or any(gpu.mig_devices for gpu in inventory.gpus)
        most = max(most, len(inventory.gpus) + len(inventory.unreadable))
    if mixed:
        raise Failure(
            "slurm.conf does not list this node, and with several types of GPU "
            "the order depends on the Gres= that slurmd was started with"
        )
    if not gres.autodetect:
        return [{None: most}]  # a smaller count only cuts the list short
    return [{gpu_type: count} for gpu_type in {None, *types} for count in range(1, most + 1)]
