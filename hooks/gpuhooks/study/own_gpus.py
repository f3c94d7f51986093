"""Which of this node's GPUs a program may count as its own."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple

from gpuhooks.node.control import public
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure, InputError

if TYPE_CHECKING:
    from gpuhooks.hardware.backend import Backend
    from gpuhooks.study.this_job import ThisJob

_SLICED = "it is a MIG slice, and only the whole GPU has a counter"
_SHARED = "the job has only a share of it, which `gpuhooks report` works out"
_LISTING_S = 30


class OwnGpus(NamedTuple):
    whole: list[str]  # UUIDs
    parts: dict[str, str]  # The counters of these have others' energy too. The value says why.
    unidentified: int = 0


def own_gpus(job: ThisJob | None, backend: Backend) -> OwnGpus:
    """Those that the Prolog found for the job. Without its word, those that it would see."""
    verdicts = job.verdicts() if job else []
    uuids = [uuid for verdict in verdicts for uuid in verdict["allocated"]]
    unidentified, sliced = 0, set[str]()
    if job and uuids:
        unidentified = max(0, sum(len(v.get("positions", ())) for v in verdicts) - len(uuids))
        if claim := public.read(job.layout).get(job.id):
            for uuid, index in claim.nvml_indices.items():
                backend.expect(uuid, index)
    else:
        uuids, sliced = _visible(backend, in_job=bool(job))
    by_mps = any("GPUHOOKS_MPS" in verdict["exports"] for verdict in verdicts)
    # With gres/mps, Slurm sets the percentage. A user may too, for a daemon of the job's own.
    by_mps |= bool(job) and not verdicts and "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in os.environ
    is_shared = by_mps or os.environ.get("SLURM_SHARDS_ON_NODE", "0") != "0"
    parts = dict.fromkeys(uuids if is_shared else [], _SHARED)
    parts |= {uuid: _SLICED for uuid in uuids if uuid.startswith("MIG-") or uuid in sliced}
    return OwnGpus([uuid for uuid in uuids if uuid not in parts], parts, unidentified)


def _visible(backend: Backend, *, in_job: bool) -> tuple[list[str], set[str]]:
    """With the GPUs that are in MIG mode."""
    from dataclasses import replace

    from gpuhooks.hardware.device import Inventory
    from gpuhooks.hardware.visible_devices import ORDER, VISIBLE, rocm_uuids, visible_uuids

    named, is_confined = os.environ.get(VISIBLE), backend.hides_gpus()
    if backend.vendor_name == "AMD":
        try:
            if uuids := rocm_uuids(os.environ, backend.inventory(Deadline(_LISTING_S))):
                return uuids, set()
        except InputError:  # ROCm shows no GPU either.
            return [], set()
    if named == "" or (named is None and in_job and not is_confined):
        return [], set()
    inventory = backend.inventory(Deadline(_LISTING_S))
    if is_confined:  # CUDA numbers from 0 the GPUs that a cgroup lets it open.
        inventory = Inventory([replace(g, nvml_index=n) for n, g in enumerate(inventory.gpus)])
    sliced = {gpu.uuid for gpu in inventory.gpus if gpu.mig_enabled}
    if named is None:
        if inventory.unreadable:
            raise Failure(f"GPU {min(inventory.unreadable)} can't be read")
        return [gpu.uuid for gpu in inventory.gpus], sliced
    try:
        # Any other order would have to be asked of CUDA, in a process of its own.
        uuids = visible_uuids({VISIBLE: named, ORDER: "PCI_BUS_ID"}, inventory, None, Deadline(0))
    except InputError:  # CUDA shows no GPU either.
        return [], set()
    is_mixed = len({gpu.name for gpu in inventory.gpus}) > 1 and len(uuids) < len(inventory.gpus)
    by_number = not all(name.strip().startswith(("GPU-", "MIG-")) for name in named.split(","))
    if is_mixed and by_number and os.environ.get(ORDER) != "PCI_BUS_ID":
        raise Failure(f"the GPUs are of several models: set {ORDER}=PCI_BUS_ID, or name UUIDs")
    return uuids, sliced


def claimed_by_others(job: ThisJob | None) -> set[str]:
    """A step that was given no GRES is not told of its job's shards, so the claims decide."""
    claims = public.read(job.layout) if job else {}
    if not job or job.id not in claims:
        return set()
    # The components of a heterogeneous job have claims under ids of their own.
    own = {job.id, *(v["drop"].rpartition("/")[2].rpartition(".")[0] for v in job.verdicts())}
    return {uuid for its, claim in claims.items() if its not in own for uuid in claim.claimed}


def is_a_stranger(pid: int) -> bool:
    """Whether it is another user's. From inside a container, the driver's PIDs can't be judged."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            status = dict(line.partition(b":")[::2] for line in file)
    except OSError:  # It has ended, or hidepid hides it. Only in the second case is this refused:
        try:
            os.kill(pid, 0)
        except (OSError, OverflowError) as error:
            return isinstance(error, PermissionError)
        return False
    is_ours = int(status[b"Uid"].split()[0]) == os.getuid()
    return not is_ours and b"nvidia-cuda-mps" not in status[b"Name"]
