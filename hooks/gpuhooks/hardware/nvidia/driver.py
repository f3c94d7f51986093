"""Opens the real or the simulated driver and lists its GPUs."""

from __future__ import annotations

import contextlib
import threading

from gpuhooks.hardware.device import Gpu, Inventory, Simulation
from gpuhooks.hardware.nvidia import nvml
from gpuhooks.system.deadline import Call, Deadline, calls_for
from gpuhooks.system.errors import Failure


class Driver:
    """Starts NVML at first use. Don't fork after that: NVML is unusable in the child."""

    def __init__(self, simulation: Simulation | None) -> None:
        self.simulation = simulation
        self._starting = threading.Lock()
        self._started = False
        self._devices: dict[str, nvml.Device] = {}

    def _start(self) -> None:
        with self._starting:
            if self._started:
                return
            if self.simulation:
                from gpuhooks.hardware.simulator import library

                library.install(self.simulation)
            try:
                nvml.call("nvmlInit")
            except nvml.DriverError as error:
                raise nvml.DriverError(f"no usable NVIDIA driver ({error})") from None
            self._started = True

    def inventory(self, deadline: Deadline) -> Inventory:
        """List the GPUs. One that fails or hangs is named in `unreadable` and spares the rest."""
        count = Call(self._count).result(deadline.part(0.8))
        reads = calls_for(self._describe, range(count))
        patience = deadline.part(0.5)
        inventory = Inventory([])
        for index, read in reads.items():
            try:
                inventory.gpus.append(read.result(patience))
            except Failure as error:
                inventory.unreadable[index] = str(error)
        return inventory

    def _count(self) -> int:
        self._start()
        return int(nvml.call("nvmlDeviceGetCount"))

    def _describe(self, index: int) -> Gpu:
        device = nvml.Device(nvml.call("nvmlDeviceGetHandleByIndex", index))
        gpu = device.describe(index, simulated=self.simulation is not None)
        self._devices[gpu.uuid] = device
        return gpu

    def device(self, uuid: str) -> nvml.Device:
        self._start()
        if uuid not in self._devices:
            self._devices[uuid] = self._find(uuid)
        return self._devices[uuid]

    def _find(self, uuid: str) -> nvml.Device:
        try:
            return nvml.Device(nvml.call("nvmlDeviceGetHandleByUUID", uuid))
        except nvml.DriverError:
            # That call fails for every GPU once any one has fallen off the bus.
            for index in range(self._count()):
                with contextlib.suppress(nvml.DriverError):
                    device = nvml.Device(nvml.call("nvmlDeviceGetHandleByIndex", index))
                    if device.call("GetUUID") == uuid:
                        return device
            raise

    def close(self) -> None:
        """The next use starts NVML again."""
        if self._started:
            self._started, self._devices = False, {}
            nvml.call("nvmlShutdown")

    def forget(self, uuid: str) -> None:
        """Drop a handle that failed. After a driver reload only a new init gives a good one."""
        self._devices.pop(uuid, None)
        self._started = False
