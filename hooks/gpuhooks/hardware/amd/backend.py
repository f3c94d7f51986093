"""Finds AMD's GPUs, real or simulated. There is no connection, so it holds none of them open."""

from __future__ import annotations

from gpuhooks.hardware.amd.device import AmdDevice
from gpuhooks.hardware.amd.sysfs import Sysfs
from gpuhooks.hardware.amd.topology import Topology, read_topology
from gpuhooks.hardware.backend import ATTACH_S, inventory_of
from gpuhooks.hardware.device import Gpu, Inventory, Simulation, amd_key
from gpuhooks.hardware.errors import DriverError, NotFound
from gpuhooks.system.deadline import Deadline


class AmdBackend:
    vendor_name = "AMD"
    kernel_word = b"amdgpu: "

    def __init__(self, simulation: Simulation | None, sysfs: Sysfs) -> None:
        self.simulation, self._sysfs = simulation, sysfs
        self._topology: Topology | None = None
        self._devices: dict[str, AmdDevice] = {}

    def _listed(self) -> Topology:
        listed = self._topology = self._topology or read_topology(self._sysfs)
        return listed

    def close(self) -> None:
        self._topology, self._devices = None, {}

    def inventory(self, deadline: Deadline, lag_s: float = ATTACH_S) -> Inventory:
        return inventory_of(self, deadline, lag_s)

    def count(self) -> int:
        self._topology = None
        return len(self._listed().nodes)

    def _at(self, index: int) -> AmdDevice:
        listed = self._listed()
        if not 0 <= index < len(listed.nodes):
            raise NotFound(f"the AMD driver has no GPU {index}")
        return AmdDevice(self._sysfs, listed.nodes[index], listed)

    def describe(self, index: int) -> Gpu:
        device = self._at(index)
        gpu = device.describe(index, simulated=self.simulation is not None)
        self._devices[gpu.uuid] = device
        return gpu

    def device_at(self, index: int) -> tuple[str, AmdDevice]:
        device = self._at(index)
        return device.uuid(), device

    def expect(self, uuid: str, index: int | None) -> None:
        """The key has the address."""

    def device(self, uuid: str) -> AmdDevice:
        if device := self._devices.get(uuid):
            return device
        listed = self._listed()
        for node in listed.nodes:
            if uuid.split("-")[2:] == amd_key(0, node.address, node.partition).split("-")[2:]:
                device = AmdDevice(self._sysfs, node, listed)
                if device.uuid() == uuid:  # else another GPU has taken its place
                    return self._devices.setdefault(uuid, device)
        raise NotFound(f"the AMD driver does not list {uuid}")

    def forget(self, uuid: str) -> None:
        self._topology = None
        self._devices.pop(uuid, None)

    def kernel_event(self, message: str) -> None:
        """Its faults are read from RAS, and not from the kernel log."""

    def runtime_minors(self) -> list[int]:
        nodes = sorted(self._listed().nodes, key=lambda node: node.runtime_index)
        return [node.properties.get("drm_render_minor", 0) for node in nodes]

    def hides_gpus(self) -> bool:
        try:
            return bool(self._listed().hidden)
        except DriverError:  # the next question meets it too
            return False
