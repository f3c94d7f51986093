"""Connects to NVIDIA's driver, real or simulated, and finds its GPUs."""

from __future__ import annotations

import contextlib
import os
import threading

from gpuhooks.hardware.backend import ATTACH_S, inventory_of
from gpuhooks.hardware.device import Gpu, Inventory, Simulation
from gpuhooks.hardware.errors import (
    Disconnected,
    DriverError,
    Impossible,
    NoDriver,
    NotFound,
    NotInstalled,
    NotPermitted,
    Rejected,
)
from gpuhooks.hardware.nvidia import nvml
from gpuhooks.hardware.nvidia.device import NvidiaDevice
from gpuhooks.hardware.vitals import KernelEvent
from gpuhooks.system.deadline import Deadline

# A plain init attaches every GPU of the node, so it waits for those that are cold or hang.
_NO_ATTACH = 2
_MAX_GPUS = 64
# This backend is also the one for a node that shows no sign of any vendor.
_NO_VENDOR = "no usable GPU driver (found neither NVIDIA's library nor an AMD Instinct GPU)"


class NvidiaBackend:
    """NVML counts its inits, so this has at most one open."""

    vendor_name = "NVIDIA"
    kernel_word = b"NVRM: "

    def __init__(self, simulation: Simulation | None) -> None:
        self.simulation = simulation
        self._connecting = threading.Lock()
        self._session: nvml.Session | None = None
        self._devices: dict[str, NvidiaDevice] = {}
        self._flags = _NO_ATTACH
        self._unproven: nvml.Session | None = None  # it has that flag, and has shown no GPU yet
        self._indices: dict[str, int | None] = {}

    def _connect(self) -> nvml.Session:
        with self._connecting:
            if self._session is None:
                if self.simulation:
                    from gpuhooks.hardware.simulator import library

                    library.install(self.simulation)
                try:
                    self._init()
                except NotInstalled:
                    raise NotInstalled(_NO_VENDOR) from None
                except DriverError as error:
                    raise NoDriver(f"no usable NVIDIA driver ({error})") from None
                self._session = nvml.Session()
                self._unproven = self._session if self._flags else None
            return self._session

    def _init(self) -> None:
        try:
            nvml.call("nvmlInitWithFlags", self._flags)
        except Rejected:
            if not self._flags:
                raise
            self._flags = 0
            self._init()

    def _disconnect(self, session: nvml.Session | None) -> None:
        """Each thread that finds the driver gone comes here, and only the first has work to do."""
        with self._connecting:
            if session and session.is_open:
                session.is_open, self._session, self._devices = False, None, {}
                with contextlib.suppress(Disconnected):
                    nvml.call("nvmlShutdown")

    def close(self) -> None:
        self._disconnect(self._session)

    def inventory(self, deadline: Deadline, lag_s: float = ATTACH_S) -> Inventory:
        return inventory_of(self, deadline, lag_s)

    def count(self) -> int:
        session = self._connect()
        try:
            count = int(nvml.call("nvmlDeviceGetCount"))
        except (Rejected, NotFound, Disconnected):
            if not self._attach_all(session):
                raise
            return self.count()
        if not count and self._attach_all(session):
            return self.count()
        if count > _MAX_GPUS:
            raise Impossible(f"nvmlDeviceGetCount: no node has {count} GPUs")
        return count

    def _attach_all(self, session: nvml.Session) -> bool:
        """For a driver that shows no GPU until its init has attached it. False: that was tried."""
        if session is not self._unproven:
            return not session.is_open
        self._flags = 0
        self._disconnect(session)
        return True

    def _handle(self, by: str, key: int | str) -> NvidiaDevice:
        session = self._connect()
        try:
            handle = nvml.call(f"nvmlDeviceGetHandleBy{by}", key)
        except (Rejected, NotFound, Disconnected) as error:
            if isinstance(error, NotPermitted) or not self._attach_all(session):
                raise
            return self._handle(by, key)
        self._unproven = None
        return NvidiaDevice(handle, session)

    def describe(self, index: int) -> Gpu:
        device = self._handle("Index", index)
        gpu = device.describe(index, simulated=self.simulation is not None)
        self._devices[gpu.uuid] = device
        return gpu

    def device_at(self, index: int) -> tuple[str, NvidiaDevice]:
        device = self._handle("Index", index)
        return device.uuid(), device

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
        if (expected := self._indices.get(uuid)) is not None:
            with contextlib.suppress(Rejected, NotFound):  # the GPUs have been numbered anew
                found, device = self.device_at(expected)
                if found == uuid:
                    return device
        try:
            # This attaches, and so waits for, every GPU that it passes on its way.
            return self._handle("UUID", uuid)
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

    def kernel_event(self, message: str) -> KernelEvent | None:
        from gpuhooks.hardware.nvidia.kernel_lines import event_in  # few hooks meet a message

        return event_in(message)

    def runtime_minors(self) -> list[int]:
        return []

    def hides_gpus(self) -> bool:
        paths = (f"/dev/nvidia{minor}" for minor in range(0 if self.simulation else _MAX_GPUS))
        return any(os.path.exists(path) and not os.access(path, os.R_OK) for path in paths)
