"""Names the meter that gives jobs their host's energy, and tries it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from gpuhooks.admin.doctor.result import AS_ROOT, OK, WARN, Result
from gpuhooks.analysis.report.host_energy import meter_text
from gpuhooks.hardware.device import Gpu
from gpuhooks.hardware.meters import acpi
from gpuhooks.hardware.meters.choice import Machine, best_meter
from gpuhooks.node.site import Site
from gpuhooks.records.counter import MODULE
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import EXPECTED

_CHECK, _ANSWER_S = "host energy", 5.0
_VOUCH = "name this node in one of host_energy.acpi_with_gpus and acpi_without_gpus"


def check_meter(site: Site, gpus: Sequence[Gpu]) -> list[Result]:
    if not site.host_energy:
        return [Result(OK, _CHECK, "it is not measured, since host_energy.enabled is false")]
    has_modules = any(gpu.energy_covers == MODULE for gpu in gpus)
    machine = Machine(site.simulation, site.simulated_meter, site.acpi_meter, has_modules)
    try:
        return Call(lambda: list(_results(machine))).result(Deadline(_ANSWER_S), "the meter")
    except EXPECTED as error:
        if isinstance(error, PermissionError) and os.geteuid():
            return [Result(WARN, _CHECK, "only root can read this node's meter", AS_ROOT)]
        fix = "jobs get no host energy until it works; host_energy.enabled: false leaves it alone"
        return [Result(WARN, _CHECK, str(error), fix)]


def _results(machine: Machine) -> Iterator[Result]:
    meter, servers = best_meter(machine), acpi.of_server(machine.root)
    if meter:
        meter.read()
        kind = meter.kind
        message = f"that of {meter_text(kind.source, kind.covers, bool(machine.simulation))}"
        message += ", less the counters of all the node's GPUs" * kind.has_gpus
    elif machine.has_modules:
        message = "the GPUs' energy has the CPUs in it, and no meter has the rest of the node"
    else:
        message = "this node has no meter, so jobs have only their GPUs' energy"
    is_unused = not (meter and meter.kind.source in ("cray", "acpi"))
    if is_unused and len(servers) == 1 and not machine.vouched:
        message += f"; to use its ACPI meter, {_VOUCH}"
    yield Result(OK, _CHECK, message)
    if is_unused and machine.vouched:
        why = f"it has {len(servers)} of those, and not one"
        if len(servers) == 1:
            why = "its GPUs' energy has the CPUs in it, which that meter would count again"
        message = f"the config vouches for this node's ACPI meter, but {why}"
        yield Result(WARN, _CHECK, message, "take the node out of that list in host_energy")
