"""The GPUs that KFD, the driver's compute side, lists, and the processes that it has on them."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Collection

from gpuhooks.hardware.amd.sysfs import KFD, MIB, Sysfs, whole_number
from gpuhooks.hardware.device import AMDGPU_DEVICES, MAX_MEMORY_MIB
from gpuhooks.hardware.errors import DriverError, NoDriver
from gpuhooks.system.data import dataclass

_NODES = f"{KFD}/topology/nodes"


@dataclass(frozen=True)
class KfdNode:
    """One GPU as the runtime sees it: a card, a die or a partition."""

    folder: str
    address: str  # of its PCI device
    partition: int
    runtime_index: int
    properties: dict[str, int]


@dataclass(frozen=True)
class Topology:
    nodes: list[KfdNode]  # in PCI order
    hidden: int  # how many more this process may not open

    def on(self, address: str) -> list[KfdNode]:
        return [node for node in self.nodes if node.address == address]


def read_topology(sysfs: Sysfs) -> Topology:
    numbers = sorted(int(name) for name in sysfs.names(_NODES) if name.isdecimal())
    if not numbers:
        raise NoDriver(f"no usable AMD driver ({_NODES} lists nothing)")
    devices, nodes, hidden = sysfs.names(AMDGPU_DEVICES), list[KfdNode](), 0
    for folder in (f"{_NODES}/{number}" for number in numbers):
        try:
            found = properties(sysfs, folder)
        except OSError as error:
            if error.errno != errno.EPERM:  # which is the device cgroup's answer
                # To pass over it would give every later GPU the wrong index.
                raise DriverError(f"{folder} can't be read: {error.strerror}") from None
            hidden += 1
            continue
        if not found.get("simd_count"):  # a CPU
            continue
        bus, slot = divmod(found.get("location_id", 0), 256)
        stem, function = f"{found.get('domain', 0):04x}:{bus:02x}:{slot // 8:02x}", slot % 8
        # A partition's number stands where the function would, in an address that does not exist.
        partition = 0 if f"{stem}.{function}" in devices else function
        address = f"{stem}.{function - partition}"
        nodes.append(KfdNode(folder, address, partition, len(nodes), found))
    return Topology(sorted(nodes, key=lambda node: (node.address, node.partition)), hidden)


def properties(sysfs: Sysfs, folder: str) -> dict[str, int]:
    lines = sysfs.read(f"{folder}/properties").decode("ascii", "replace").splitlines()
    pairs = (line.partition(" ") for line in lines)
    return {key: number for key, _, text in pairs if (number := whole_number(text)) is not None}


def number_in(sysfs: Sysfs, path: str) -> int | None:
    with contextlib.suppress(OSError):  # a process may end at any moment
        return whole_number(sysfs.read(path).decode("ascii", "replace"))
    return None


def processes(sysfs: Sysfs, gpu_ids: Collection[int]) -> dict[int, dict[int, int | None]]:
    """For each of these GPUs, the MiB of each PID that uses it."""
    found: dict[int, dict[int, int | None]] = {gpu_id: {} for gpu_id in gpu_ids}
    for pid in filter(str.isdecimal, sysfs.names(f"{KFD}/proc")):
        folder = f"{KFD}/proc/{pid}"
        # A process has the file for every GPU that it could use.
        used = {gpu_id: number_in(sysfs, f"{folder}/vram_{gpu_id}") for gpu_id in gpu_ids}
        queues = sysfs.names(f"{folder}/queues") if 0 in used.values() else []
        queued = {number_in(sysfs, f"{folder}/queues/{queue}/gpuid") for queue in queues}
        for gpu_id, size in used.items():
            if size or gpu_id in queued:
                is_known = size is not None and size <= MAX_MEMORY_MIB * MIB
                found[gpu_id][int(pid)] = (size or 0) // MIB if is_known else None
    return found
