"""Finds the one best meter of a node. Some contain others, so two are never added."""

from __future__ import annotations

from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.meters import acpi, cray, rapl
from gpuhooks.hardware.meters.meter import Meter
from gpuhooks.system.data import dataclass


@dataclass(frozen=True)
class Machine:
    simulation: Simulation | None = None
    simulated_meter: str | None = None  # without one, the simulator's files are left as they are
    vouched: str | None = None  # for its ACPI meter: WITH_GPUS or WITHOUT_GPUS
    has_modules: bool = False  # its GPUs' own counters have the CPUs in them

    @property
    def root(self) -> str:
        """Simulated GPUs never get the real machine's meter."""
        return f"{self.simulation.folder}/host" if self.simulation else ""

    def refresh(self) -> None:
        """Bring a simulated meter's files up to date, as a kernel does at each read."""
        if self.simulation and self.simulated_meter:
            from gpuhooks.hardware.meters import simulated

            simulated.write(self.root, self.simulated_meter, self.simulation, self.vouched)


def best_meter(machine: Machine) -> Meter | None:
    """Raise PermissionError if that is RAPL, and we are not root."""
    machine.refresh()
    root = machine.root
    found: Meter | None = cray.find(root, machine.has_modules)
    if not found and machine.vouched:
        found = acpi.find_server(root, machine.vouched)
    if machine.has_modules:
        return found if found and not found.kind.has_cpus else None
    return found or acpi.find_grace(root) or rapl.find(root)
