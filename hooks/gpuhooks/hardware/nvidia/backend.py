"""Connects to NVIDIA's driver, real or simulated, and finds its GPUs."""

from __future__ import annotations

import contextlib
import threading

from gpuhooks.hardware.device import Gpu, Inventory, Simulation
from gpuhooks.hardware.errors import (
    Disconnected,
    DriverError,
    NoDriver,
    NotFound,
    NotInstalled,
    Rejected,
)
from gpuhooks.hardware.nvidia import nvml
from gpuhooks.hardware.nvidia.device import NvidiaDevice
from gpuhooks.system.deadline import Call, Deadline, calls_for
from gpuhooks.system.errors import Failure


class NvidiaBackend:
    """NVML counts its inits, so this has at most one open."""

    vendor_name = "NVIDIA"

    def __init__(self, simulation: Simulation | None) -> None:
        self.simulation = simulation
        self._connecting = threading.Lock()
        self._session: nvml.Session | None = None
        self._devices: dict[str, NvidiaDevice] = {}
        self._indices: dict[str, int | None] = {}

    def _connect(self) -> nvml.Session:
        with self._connecting:
            if self._session is None:
                if self.simulation:
                    from gpuhooks.hardware.simulator import library

                    library.install(self.simulation)
                try:
                    nvml.call("nvmlInit")
                except DriverError as error:
                    kind = NotInstalled if isinstance(error, NotInstalled) else NoDriver
                    raise kind(f"no usable NVIDIA driver ({error})") from None
                self._session = nvml.Session()
            return self._session

    def _disconnect(self, session: nvml.Session | None) -> None:
        """Each thread that finds the driver gone comes here, and only the first has work to do."""
        with self._connecting:
            if session and session.is_open:
                session.is_open, self._session, self._devices = False, None, {}
                with contextlib.suppress(Disconnected):
                    nvml.call("nvmlShutdown")

    def close(self) -> None:
        self._disconnect(self._session)

    def inventory(self, deadline: Deadline) -> Inventory:
        count = Call(self.count).result(deadline.part(0.8))
        reads = calls_for(self._describe, range(count))
        patience = deadline.part(0.5)
        inventory = Inventory([])
        for index, read in reads.items():
            try:
                inventory.gpus.append(read.result(patience))
            except Failure as error:
                inventory.unreadable[index] = str(error)
        return inventory

    def count(self) -> int:
        self._connect()
        return int(nvml.call("nvmlDeviceGetCount"))

    def _at(self, index: int) -> NvidiaDevice:
        session = self._connect()
        return NvidiaDevice(nvml.call("nvmlDeviceGetHandleByIndex", index), session)

    def _describe(self, index: int) -> Gpu:
        device = self._at(index)
        gpu = device.describe(index, simulated=self.simulation is not None)
        self._devices[gpu.uuid] = device
        return gpu

    def device_at(self, index: int) -> tuple[str, NvidiaDevice]:
        device = self._at(index)
        return device.call("GetUUID"), device

    def expect(self, uuid: str, index: int | None) -> None:
        self._indices[uuid] = index

    def device(self, uuid: str) -> NvidiaDevice:
        session = self._connect()
        if (device := self._devices.get(uuid)) and device.session.is_open:
            return device
        try:
            device = self._find(uuid)
        except Disconnected:
            # After a reload of the driver, an init reconnects only once the last is shut down.
            self._disconnect(session)
            device = self._find(uuid)
        self._devices[uuid] = device
        return device

    def _find(self, uuid: str) -> NvidiaDevice:
        session = self._connect()
        if (expected := self._indices.get(uuid)) is not None:
            with contextlib.suppress(Rejected, NotFound):  # the GPUs have been numbered anew
                found, device = self.device_at(expected)
                if found == uuid:
                    return device
        try:
            # This attaches, and so waits for, every GPU that it passes on its way.
            return NvidiaDevice(nvml.call("nvmlDeviceGetHandleByUUID", uuid), session)
        except DriverError:
            # That call fails for every GPU once any one has fallen off the bus.
            for index in range(self.count()):
                with contextlib.suppress(DriverError):
                    found, device = self.device_at(index)
                    if found == uuid:
                        return device
            raise

    def forget(self, uuid: str) -> None:
        self._devices.pop(uuid, None)
