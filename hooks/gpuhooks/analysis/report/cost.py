"""What a job's energy cost and emitted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpuhooks.analysis.report.formatting import known
from gpuhooks.analysis.report.model import ArrayReport, Attempt, JobReport
from gpuhooks.analysis.report.use_model import Cost
from gpuhooks.analysis.tariff import Tariff


def with_cost(report: JobReport, tariff: Tariff) -> JobReport:
    attempts = [Attempt(with_cost(attempt.report, tariff)) for attempt in report.attempts]
    return replace(report, cost=_cost([report], tariff), attempts=attempts)


def array_with_cost(report: ArrayReport, tariff: Tariff) -> ArrayReport:
    elements = [with_cost(element, tariff) for element in report.elements]
    return replace(report, cost=_cost(elements, tariff), elements=elements)


def _cost(reports: Sequence[JobReport], tariff: Tariff) -> Cost | None:
    """As in `usage`: each node at its own end, with its portion of a shared GPU's idle draw."""
    charges, of_hosts = [], []
    for report in reports:
        joules: dict[str, float] = {}
        for gpu in report.gpus:
            if gpu.energy_j is not None:
                its = known((gpu.energy_j, gpu.energy_idle_j, gpu.energy_unattributed_j))
                joules[gpu.node] = joules.get(gpu.node, 0) + sum(its)
        ends = {w.node: w.started_at + (w.duration_s or 0) for w in report.node_windows}
        end = report.started_at + report.duration_s
        charges += [tariff.charge(ends.get(node, end), its_j) for node, its_j in joules.items()]
        if not joules and report.energy_j is not None:  # The accounting has only the job's sum.
            charges.append(tariff.charge(end, report.energy_j))
        of_hosts += [
            tariff.charge(ends.get(host.node, end), host.energy_j)
            for host in report.hosts
            if host.energy_j is not None
        ]
    host_amount, host_kg = _total(c.cost for c in of_hosts), _total(c.co2_kg for c in of_hosts)
    amount, co2_kg = _total(c.cost for c in charges), _total(c.co2_kg for c in charges)
    if not known((amount, co2_kg, host_amount, host_kg)):
        return None
    currency = (tariff.currency or None) if known((amount, host_amount)) else None
    return Cost(amount, currency, co2_kg, host_amount, host_kg)


def _total(parts: Iterable[float | None]) -> float | None:
    """A part from before the site's first factor leaves the sum unknown."""
    every = list(parts)
    return round(sum(known(every)), 9) if every and None not in every else None
