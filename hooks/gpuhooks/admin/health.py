"""The work of `gpuhooks health`. Its classes' fields are the keys of the JSON."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuhooks.hardware.vendors import open_backend
from gpuhooks.hardware.vitals import pci_address
from gpuhooks.node.filing.request import Request
from gpuhooks.node.health import register, rounds, seen
from gpuhooks.node.health.checkup import Checkup
from gpuhooks.node.health.drain import is_drained_by_us
from gpuhooks.node.health.register import HEALTHY, UNKNOWN, Ailment, Chart
from gpuhooks.node.logs.queued import EventQueue
from gpuhooks.node.site import Site, site_for
from gpuhooks.policy import loader
from gpuhooks.policy.health import DEGRADED, SICK
from gpuhooks.system import schema, watchdog
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.layout import Layout

# NHC gives all its checks 30 s.
_CONFIG_S, _IN_ALL_S, _SPARE_S = 3.0, 20.0, 0.2
_WORST_FIRST = (SICK, UNKNOWN, DEGRADED, HEALTHY)


@dataclass
class Reason:
    check: str
    level: str
    cause: str
    cure: str
    since: float
    job_id: str | None


@dataclass
class GpuHealth:
    name: str
    index: int | None
    uuid: str | None
    pci: str | None
    state: str
    reasons: list[Reason] = field(default_factory=list)
    cleared: list[Reason] = field(default_factory=list)
    problem: str | None = None  # why it could not be examined now


@dataclass
class NodeHealth:
    node: str
    state: str
    simulated: bool
    gpus: list[GpuHealth]
    problems: list[str]


def check(
    layout: Layout, slurm_conf: str, config_path: str | None, to_clear: Sequence[str]
) -> NodeHealth:
    """Examine the node, then clear these GPUs. If the driver is silent, the register stands."""
    layout.create()
    started = time.monotonic()
    loaded = loader.load(layout, slurm_conf, config_path, Deadline(_CONFIG_S))
    site = site_for(loaded.config, layout)
    site.slurm_conf, before = slurm_conf, register.load(layout)
    found, problems = _examine(layout, site, slurm_conf, started)
    remarks = []
    if to_clear:
        charts = [chart for name in to_clear for chart in _named(layout, name)]
        events = EventQueue(layout, site.log, "health")
        rounds.clear(
            Checkup(layout, site.health, open_backend(site.simulation), events.log), charts
        )
        events.flush()
        if any(chart.get("missing") for chart in charts):  # Slurm may still count on it
            found, problems = _examine(layout, site, slurm_conf, time.monotonic())
        remarks = _of_clearing(layout, charts)
    if site.textfile and register.load(layout) != before:
        Request(site).start(layout)
    gpus = _rows(layout, found)
    states = {gpu.state for gpu in gpus} | {UNKNOWN if found.problem else HEALTHY}
    problems = list(filter(None, (loaded.problem, found.problem, *problems, *remarks)))
    state = min(states, key=_WORST_FIRST.index)
    return NodeHealth(layout.node, state, site.simulation is not None, gpus, problems)


def _of_clearing(layout: Layout, named: Sequence[Chart]) -> list[str]:
    sick = register.load(layout).sick
    if not any(chart.ailments for chart in named):
        return ["there was nothing to clear"]
    # A missing GPU loses its name in the clearing, and is then only one too few.
    if any(chart.is_gone for chart in sick) and (gone := [c.name for c in named if c.is_gone]):
        return [f"{name} can't be cleared, since the driver does not show it" for name in gone]
    if not sick and is_drained_by_us(layout):
        return ["the node stays drained until `gpuhooks recover` has run"]
    return []


def _examine(
    layout: Layout, site: Site, slurm_conf: str, started: float
) -> tuple[rounds.Round, list[str]]:
    """In a child: a process that is stuck in the driver can't even exit."""

    def work(link: watchdog.Link) -> None:
        events = EventQueue(layout, site.log, "health")
        checkup = Checkup(layout, site.health, open_backend(site.simulation), events.log)
        try:
            patience = Deadline(link.deadline.left() - _SPARE_S)
            found = rounds.examine_node(checkup, slurm_conf, patience)
            link.say(schema.dumps(found))
            if checkup.log_problem:
                link.say(f"Xids between jobs are not seen: {checkup.log_problem}")
        finally:
            link.shorten(1.0)  # the log's disk may hang
            events.flush()

    said = watchdog.supervise(work, min(_IN_ALL_S, site.deadline_s), started).said
    if said and said[0].startswith("{"):
        return schema.loads(rounds.Round, said[0]), said[1:]
    return rounds.Round(problem=f"the GPUs could not be examined: {'; '.join(said)}"), []


def _charts(layout: Layout) -> list[Chart]:
    book = register.load(layout)
    for its in seen.everyone(layout):
        book.chart(its.uuid, its.index, its.pci)
    return book.gpus


def _named(layout: Layout, name: str) -> list[Chart]:
    charts = _charts(layout)
    if name.lower() == "all":
        return charts
    address = pci_address(name) if ":" in name else None
    its = [
        chart
        for chart in charts
        if name.lower()
        in (chart.index is not None and str(chart.index), (chart.uuid or "?").lower())
        or (address and chart.pci == address)
    ]
    if its:
        return its
    if not charts:
        raise Failure(f"--clear {name[:80]}: none of this node's GPUs has been seen yet")
    known = ", ".join(sorted({str(chart.index) for chart in charts if chart.index is not None}))
    raise InputError(f"--clear: this node has no GPU '{name[:80]}': give {known}, a UUID or all")


def _rows(layout: Layout, found: rounds.Round) -> list[GpuHealth]:
    charts, answered = _charts(layout), {gpu.uuid for gpu in found.answered}
    indices = {chart.index for chart in charts if chart.uuid not in answered}
    charts += [Chart(index=index) for index in found.silent if index not in indices]
    rows = []
    for chart in charts:
        problem = None
        if chart.uuid not in answered and not chart.is_gone:
            problem = found.silent.get(-1 if chart.index is None else chart.index, found.problem)
            problem = problem or "the driver does not show it"
        state = UNKNOWN if problem and not chart.sick else chart.state
        reasons, cleared = (_reasons(ailments) for ailments in (chart.ailments, chart.cleared))
        names = chart.name, chart.index, chart.uuid, chart.pci
        rows.append(GpuHealth(*names, state, reasons, cleared, problem))
    return sorted(rows, key=lambda row: (row.index is None, row.index or 0, row.name))


def _reasons(ailments: list[Ailment]) -> list[Reason]:
    ordered = sorted(ailments, key=lambda ailment: ailment.level != SICK)
    return [Reason(a.check, a.level, a.cause, a.cure, round(a.since, 3), a.job_id) for a in ordered]
