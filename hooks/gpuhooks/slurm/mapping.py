"""From Slurm's numbers for a job's GPUs to the driver's UUIDs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from gpuhooks.hardware.device import Gpu, Inventory, MigDevice
from gpuhooks.hardware.device_files import gpu_minor, is_foreign, is_mig_cap, mig_files
from gpuhooks.slurm import gpu_list
from gpuhooks.slurm.conf import SlurmConf, read_slurm_conf
from gpuhooks.slurm.gres import MAX_DEVICES, Device, NodeGres, read_gres
from gpuhooks.slurm.job import Job
from gpuhooks.system.data import dataclass, field, replace
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_NUMBER = r"[0-9]{1,6}"


@dataclass(frozen=True)
class Slot:
    """One position in slurmd's list."""

    position: int
    gpu: Gpu | None = None  # the parent of a MIG slice; None if another vendor's, or in doubt
    uuid: str | None = None  # the slice's, if it is one
    file: str | None = None  # a task that can open this has the device
    mig: MigDevice | None = None
    shareable: bool = True  # also when unknown: a claim on any other GPU evicts the one before
    doubt: str | None = None  # why gpu is None, unless the device is another vendor's


@dataclass(frozen=True)
class Allocation:
    slots: list[Slot]  # the job's GPUs that are identified for certain
    numbering: list[Slot]  # the list that the job's numbers index, as far as it is known
    doubts: list[str]
    positions: list[int] = field(default_factory=list)  # the job's in that list, identified or not
    unidentified: list[int] = field(default_factory=list)  # those of them that are in doubt
    seen: list[Gpu] = field(default_factory=list)  # all the node's GPUs that have answered


@dataclass(frozen=True)
class _Given:
    """One of the job's devices, as the hook's variables name it."""

    position: int | None
    uuid: str | None


def node_slots(
    slurm_conf_path: str, node: str, inventory: Inventory, env: Mapping[str, str] | None = None
) -> list[Slot]:
    """slurmd's gpu list for the node. `env` is as for `JobMapping`."""
    gres = read_gres(read_slurm_conf(slurm_conf_path), node)
    return _agreed(_possible_slots(gres, inventory, env))


def resolve(job: Job, inventory: Inventory, env: Mapping[str, str] | None = None) -> Allocation:
    return JobMapping(job, env, inventory.vendor).resolve(inventory)


class JobMapping:
    """One job's numbers, with Slurm's files, which are read once.

    `env` is the Prolog's or Epilog's environment, which shows what kind of slurmd this is. Without
    it, the positions that moved in Slurm 23.02 (autodetected, beside MIG slices) may be in doubt.
    """

    def __init__(
        self, job: Job, env: Mapping[str, str] | None = None, vendor: str = "nvidia"
    ) -> None:
        self._job, self._env, self._vendor = job, env, vendor
        self.conf: SlurmConf | None = None
        self._gres: NodeGres | None = None
        self._unread: str | None = None  # why there is no _gres
        try:
            self.conf = read_slurm_conf(job.slurm_conf)
            self._gres = read_gres(self.conf, job.node)
        except Failure as error:
            self._unread = str(error)

    def wanted(self) -> list[tuple[int, int | str]] | None:
        """The position of each of the job's GPUs, and its minor or the UUID that Slurm gave.

        `resolve` then needs no other GPU. None: it needs them all.
        """
        try:
            given = _given(self._job)
            named = [(_place(at, one), one.uuid) for at, one in enumerate(given) if one.uuid]
            if len(named) == len(given):
                return [*named]
            # An AMD GPU may depend on a neighbour's control, and to ask one wakes nothing.
            if self._gres is None or self._gres.autodetect or self._vendor == "amd":
                return None
            (devices,) = gpu_list.possible_lists(self._gres, Inventory([]), self._env)
        except Failure:  # `resolve` says why
            return None
        wanted: list[tuple[int, int | str]] = [*named]
        for position in (one.position or 0 for one in given if not one.uuid):
            if position >= len(devices):
                return None
            if ours := [file for file in devices[position].files if not is_foreign(file)]:
                minors = {minor for file in ours if (minor := gpu_minor(file)) is not None}
                if len(minors) != 1:
                    return None
                wanted.append((position, minors.pop()))
        return wanted

    def resolve(self, inventory: Inventory) -> Allocation:
        """The job's GPUs. What can't be identified is left out, and named in the doubts."""
        try:
            given = _given(self._job)
        except Failure as error:
            numbers = [word for word in self._job.gpus.split(",") if re.fullmatch(_NUMBER, word)]
            doubt = f"The job's GPUs can't be identified: {error}."
            return Allocation([], [], [doubt], unidentified=sorted(set(map(int, numbers))))
        if not given:
            return Allocation([], [], [])

        numbering, cause = [], self._unread
        try:
            numbering = self._numbering(given, inventory)
        except Failure as error:
            cause = str(error)

        own: dict[int, Slot] = {}
        for at, one in enumerate(given):
            if one.uuid:
                slot = _by_uuid(one.uuid, inventory, self._gres)
                listed = next((s for s in numbering if s.uuid and s.uuid == slot.uuid), None)
                own[_place(at, one)] = listed or replace(slot, position=_place(at, one))
            elif one.position is not None and one.position < len(numbering):
                own[one.position] = numbering[one.position]
        positions = sorted(one.position for one in given if one.position is not None)
        doubted = [slot for slot in own.values() if slot.doubt]
        doubts = [f"Slurm's GPU {s.position} can't be identified: {s.doubt}." for s in doubted]
        if unlisted := [position for position in positions if position not in own]:
            which = f"GPU{'s' * (len(unlisted) > 1)} {','.join(map(str, unlisted))}"
            doubts.append(f"Slurm's {which} can't be identified: {cause}.")
        if positions and positions[-1] >= MAX_DEVICES:
            positions = []
        return Allocation(
            slots=list({slot.uuid: slot for slot in own.values() if slot.gpu}.values()),
            numbering=_with_own(numbering, positions, own),
            doubts=[printable(doubt) for doubt in doubts],
            positions=positions,
            unidentified=sorted([*unlisted, *(slot.position for slot in doubted)]),
            seen=inventory.gpus,
        )

    def _numbering(self, given: list[_Given], inventory: Inventory) -> list[Slot]:
        # slurmd pads the mps and shard lists with the GPUs that are not shared, so one list
        # serves for all three.
        if self._gres is None:
            return []
        if self._gres.autodetect and inventory.unreadable and all(one.uuid for one in given):
            return []  # there are many ways to place the others, and the job's UUIDs need none
        possible = _possible_slots(self._gres, inventory, self._env)
        return _agreed(_that_fit(possible, given, inventory))


def _place(at: int, given: _Given) -> int:
    return at if given.position is None else given.position


def _with_own(numbering: list[Slot], positions: list[int], own: dict[int, Slot]) -> list[Slot]:
    """Slurm's pairs of position and UUID hold, also where the files say nothing of the others."""
    whole = numbering + [Slot(n) for n in range(len(numbering), max(positions, default=-1) + 1)]
    for position in own.keys() & positions:
        slot = own[position]
        is_there = slot.file and os.path.exists(slot.file)  # else it tells a task nothing
        whole[position] = replace(slot, position=position, file=slot.file if is_there else None)
    return whole


def _given(job: Job) -> list[_Given]:
    numbers = job.gpus.split(",") if job.gpus else []
    if not all(re.fullmatch(_NUMBER, number) for number in numbers):
        raise Failure(f"SLURM_JOB_GPUS is '{printable(job.gpus, 80)}', not a list of numbers")
    # A number in CUDA_VISIBLE_DEVICES adds nothing, and inside a cgroup it means something else.
    names = job.cuda_visible_devices.split(",")
    uuids = [name if name.upper().startswith(("GPU-", "MIG-")) else None for name in names]
    if any(uuids) and len(uuids) == len(numbers):
        return list(dict.fromkeys(map(_Given, map(int, numbers), uuids)))
    if all(uuids) and not numbers:
        return [_Given(None, uuid) for uuid in dict.fromkeys(uuids)]
    if any(uuids) or (not numbers and any(name.isdecimal() for name in names)):
        raise Failure(
            f"CUDA_VISIBLE_DEVICES ('{printable(job.cuda_visible_devices, 200)}') does not line "
            f"up with SLURM_JOB_GPUS ('{printable(job.gpus, 80)}')"
        )
    return [_Given(position, None) for position in dict.fromkeys(map(int, numbers))]


def _possible_slots(
    gres: NodeGres, inventory: Inventory, env: Mapping[str, str] | None
) -> list[list[Slot]]:
    lists = gpu_list.possible_lists(gres, inventory, env)
    slots = {d: _by_files(d, inventory, gres) for d in {d for devices in lists for d in devices}}
    return [
        [replace(slots[device], position=position) for position, device in enumerate(devices)]
        for devices in dict.fromkeys(map(tuple, lists))
    ]


def _that_fit(
    possible: list[list[Slot]], given: list[_Given], inventory: Inventory
) -> list[list[Slot]]:
    """The lists that the job's own variables do not contradict."""
    for position, uuid in ((one.position, one.uuid) for one in given):
        if position is None:
            continue
        longest = max(map(len, possible))
        possible = [slots for slots in possible if position < len(slots)]
        if not possible:
            raise Failure(
                f"slurm.conf and gres.conf give this node {longest} GPUs, and so no number "
                f"{position}: they may have changed since slurmd started"
            )
        if uuid and (known := _by_uuid(uuid, inventory, None).uuid):
            possible = [slots for slots in possible if slots[position].uuid == known]
            if not possible:
                raise Failure(
                    f"slurmd has {known} at position {position}, and slurm.conf and gres.conf "
                    "do not: they may have changed since slurmd started"
                )
    return possible


def _agreed(possible: list[list[Slot]]) -> list[Slot]:
    """Keep each position at which all the lists that reach it have the same device."""
    agreed = []
    for position in range(max(map(len, possible))):
        slot, *others = (slots[position] for slots in possible if position < len(slots))
        if any(other != slot for other in others):
            names = sorted({s.file or "another vendor's GPU" for s in (slot, *others)})
            doubt = (
                f"it may be {' or '.join(names)}, depending on slurmd's version, "
                "on whether its AutoDetect works, and on what it found when it started"
            )
            slot = Slot(position, doubt=doubt)
        agreed.append(slot)
    return agreed


def _by_files(device: Device, inventory: Inventory, gres: NodeGres) -> Slot:
    files, vendor = device.files, inventory.vendor
    ours = [file for file in files if not is_foreign(file, vendor)]
    if not ours:
        return Slot(0, file=files[0] if files else None, shareable=_shared(gres, files, vendor))

    minors = {minor: file for file in ours if (minor := gpu_minor(file, vendor)) is not None}
    caps = {os.path.basename(file): file for file in ours if is_mig_cap(file)}
    gpus = [gpu for gpu in inventory.gpus if gpu.minor in minors]
    if caps:
        slices = [
            Slot(0, gpu, mig.uuid, caps[cap], mig)
            for gpu in (gpus if minors else inventory.gpus)
            for mig in gpu.mig_devices
            if gpu.minor is not None
            and (cap := os.path.basename(mig_files(gpu.minor, mig)[-1])) in caps
        ]
        if len(slices) == 1:
            return slices[0]
        doubt = f"{device.file} is not one of the MIG slices that the driver shows"
    elif len(minors) != 1:
        what = "render node of one AMD" if vendor == "amd" else "device file of one NVIDIA"
        doubt = f"{device.file} is not the {what} GPU"
    elif len(gpus) == 1:
        (file,) = minors.values()
        return Slot(0, gpus[0], gpus[0].uuid, file, shareable=_shared(gres, [file], vendor))
    else:
        doubt = f"the driver shows {len(gpus) or 'no'} GPUs with the minor number of {device.file}"
    return Slot(0, file=ours[-1], doubt=doubt + _unreadable(inventory))


def _by_uuid(uuid: str, inventory: Inventory, gres: NodeGres | None) -> Slot:
    wanted = uuid.lower()
    for gpu in inventory.gpus:
        if gpu.uuid.lower() == wanted:
            if gpu.minor is None:
                return Slot(0, gpu, gpu.uuid)
            file = f"/dev/nvidia{gpu.minor}"
            return Slot(0, gpu, gpu.uuid, file, shareable=gres is None or _shared(gres, [file]))
        for mig in gpu.mig_devices:
            before_r470 = f"MIG-{gpu.uuid}/{mig.gpu_instance_id}/{mig.compute_instance_id}"
            if wanted in (mig.uuid.lower(), before_r470.lower()):
                cap = None if gpu.minor is None else mig_files(gpu.minor, mig)[-1]
                return Slot(0, gpu, mig.uuid, cap, mig)
    return Slot(0, doubt=f"the driver shows no {uuid}{_unreadable(inventory)}")


def _shared(gres: NodeGres, files: list[str], vendor: str = "nvidia") -> bool:
    if gres.shared_files is None:
        return True
    minors = {gpu_minor(file, vendor) for file in files} - {None}
    return any(file in files or gpu_minor(file, vendor) in minors for file in gres.shared_files)


def _unreadable(inventory: Inventory) -> str:
    return "".join(
        f" ({inventory.name_of(index)} can't be read: {why})"
        for index, why in inventory.unreadable.items()
    )
