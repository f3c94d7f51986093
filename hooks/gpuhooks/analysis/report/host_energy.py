"""The host's energy in a report: its sum over the nodes, and what is said of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from gpuhooks.analysis.report.evidence import some_of
from gpuhooks.analysis.report.formatting import joules, known, mean, watt_hours
from gpuhooks.analysis.report.model import ArrayReport, JobReport
from gpuhooks.analysis.report.nodes import fold
from gpuhooks.analysis.report.use_model import HostReport
from gpuhooks.system.text import duration, printable

Report = TypeVar("Report", JobReport, ArrayReport)
MIXED = "mixed"
_COVERS = {
    "node": "the rest of the node",
    "cpus+memory": "CPUs and memory only",
    "cpus": "CPUs only",
    MIXED: "on some nodes not all the rest of the node",
}
_SOURCES = {
    "cray": "Cray's counters",
    "acpi": "the ACPI meter",
    "grace": "Grace's sensors",
    "rapl": "RAPL",
    MIXED: "several kinds of meter",
}


def with_host_energy(report: Report, lacks_nodes: bool) -> Report:
    hosts = _hosts(report)
    if not (measured := [host for host in hosts if host.energy_j is not None]):
        return report
    is_short = len(measured) < len(hosts) or any(host.energy_missing_s for host in measured)
    return replace(
        report,
        host_energy_j=round(sum(known(host.energy_j for host in measured)), 3),
        host_energy_source=one_of(host.energy_source for host in measured),
        host_energy_covers=one_of(host.energy_covers for host in measured),
        host_energy_partial=lacks_nodes or is_short,
    )


def one_of(words: Iterable[str | None]) -> str | None:
    found = set(filter(None, words))
    return MIXED if len(found) > 1 else next(iter(found), None)


def _hosts(report: JobReport | ArrayReport) -> Sequence[HostReport]:
    jobs = report.elements if isinstance(report, ArrayReport) else [report]
    return [host for job in jobs for host in job.hosts]


def covers_text(covers: str | None) -> str:
    return _COVERS.get(covers or "", "the host")


def meter_text(source: str | None, covers: str | None, simulated: bool) -> str:
    """Such as `CPUs and memory only, by RAPL`."""
    meter = _SOURCES.get(source or "", "an unknown meter")
    return f"{covers_text(covers)}, by {meter}{' (simulated)' * simulated}"


def host_lines(report: JobReport | ArrayReport) -> list[str]:
    """There are none where no node has a meter."""
    hosts = _hosts(report)
    if (host_j := report.host_energy_j) is None:
        why = dict.fromkeys(host.energy_problem for host in hosts if host.energy_problem)
        return [printable(f"Host energy: unknown, since {some_of([*why], '; ')}")] if why else []
    line = f"Host energy: {'at least ' * report.host_energy_partial}{joules(host_j)}"
    line += f" ({watt_hours(host_j)}){' so far' * report.running}, of "
    line += meter_text(report.host_energy_source, report.host_energy_covers, report.simulated)
    if (share := mean(host.energy_share for host in hosts)) and share < 1:
        line += f"; an estimate, as the job's {100 * share:.3g} % of the CPUs"
    lines = [line]
    if report.host_energy_partial:
        lines.append(f"The host energy lacks {some_of(_lacking(hosts), '; ')}")
    if report.energy_j is not None:
        both_j, is_short = report.energy_j + host_j, report.energy_partial
        least = "at least " * (is_short or report.host_energy_partial)
        lines.append(f"GPUs and host together: {least}{joules(both_j)} ({watt_hours(both_j)})")
    return [printable(line) for line in lines]


def _lacking(hosts: Sequence[HostReport]) -> list[str]:
    nodes: dict[tuple[str, str], list[str]] = {}
    for host in hosts:
        if host.energy_j is None:
            why = host.energy_problem or ("it is unknown" if host.energy_source else "no meter")
            nodes.setdefault(("", f" ({why})"), []).append(host.node)
        elif host.energy_missing_s:
            nodes.setdefault((f"{duration(host.energy_missing_s)} of ", ""), []).append(host.node)
    named = [f"{before}{fold(names)}{after}" for (before, after), names in nodes.items()]
    return named or ["the nodes whose figures are not here"]
