"""Energy for each phase that a job marked, over all its nodes, and work for each joule."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from gpuhooks.analysis.report import power
from gpuhooks.analysis.report.power import Curve, Span
from gpuhooks.records import marks
from gpuhooks.records.marks import Mark
from gpuhooks.records.summary import Summary
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import table

if TYPE_CHECKING:
    from gpuhooks.analysis.report.job import Run

Report = dict[str, Any]

MAX_ROWS = 100_000  # under a second of reading
_MAX_PHASES, _MAX_SHOWN = 200, 20
_MAX_MARKS = 20_000


@dataclass
class _Phase:
    name: str
    spans: list[Span] = field(default_factory=list)  # in Unix time
    metrics: list[dict[str, float]] = field(default_factory=list)
    starts: int = 0  # that no stop has answered: every rank may mark the same phase
    since: float = 0.0
    energy_j: float | None = None
    estimate: bool = False
    clocks: list[float] = field(default_factory=list)  # each GPU's mean
    loaded_clocks: list[float] = field(default_factory=list)


def phases(run: Run, exact: bool = False) -> Report:
    """The keys that marks add to a report. With `exact`, all rows are read, however many."""
    found, problems = _read_marks(run)
    if not found:
        return {"phases": [], "metrics": {}, "provenance": [], "mark_problems": []}
    zeros = {node.node: _zero_time(node, run.folders.get(node.node)) for node in run.nodes}
    timeline = [(zeros[node] + mark.elapsed_s, mark) for node, mark in found]
    timeline.sort(key=lambda pair: pair[0])
    end = max(zeros[node.node] + (node.duration_s or 0) for node in run.nodes)
    paired = _pair(timeline, end, problems)
    if not run.running:
        problems += [f"{p.name} was not stopped, and counts to the end" for p in paired if p.starts]
    partial = _measure(run, paired, zeros, exact)
    joules = [gpu.energy.joules for node in run.nodes for gpu in node.gpus if gpu.energy]
    whole_j = sum(joules) if joules and not _lacks_energy(run) else None
    return {
        "phases": [_phase_part(phase, partial) for phase in paired],
        "metrics": _metrics((mark.metrics for _, mark in timeline), whole_j, run.duration_s),
        "provenance": [*dict.fromkeys(m.name for _, m in timeline if m.kind == marks.PROVENANCE)],
        "mark_problems": list(dict.fromkeys(problems)),
    }


def _read_marks(run: Run) -> tuple[list[tuple[str, Mark]], list[str]]:
    found: list[tuple[str, Mark]] = []
    problems = []
    for node, folder in run.folders.items():
        if len(found) > _MAX_MARKS:
            problems.append("there are too many marks, so those of some nodes are left out")
            break
        found += [(node, mark) for mark in marks.read(folder)]
        if found and found[-1][1].kind == marks.FULL:
            problems.append("there were too many marks, and the later ones were not kept")
    return found, problems


def _zero_time(node: Summary, folder: str | None) -> float:
    with contextlib.suppress(Failure, OSError):
        return power.zero_time(node, folder)
    return node.started_at


def _pair(timeline: Sequence[tuple[float, Mark]], end: float, problems: list[str]) -> list[_Phase]:
    found: dict[str, _Phase] = {}
    for time, mark in timeline:
        if mark.name is None or mark.kind not in (marks.START, marks.STOP):
            continue
        phase = found.setdefault(mark.name, _Phase(mark.name))
        phase.metrics.append(mark.metrics)
        if mark.kind == marks.START:
            phase.since = phase.since if phase.starts else time
            phase.starts += 1
        elif not phase.starts:
            problems.append(f"{mark.name} was stopped without a start")
        else:
            phase.starts -= 1
            phase.spans += [] if phase.starts else [(phase.since, time)]
    for phase in found.values():
        phase.spans += [(phase.since, max(phase.since, end))] if phase.starts else []
    paired = [phase for phase in found.values() if phase.spans]
    if paired[_MAX_PHASES:]:
        problems.append(f"only the first {_MAX_PHASES} of {len(paired)} phases are given")
    return paired[:_MAX_PHASES]


def _lacks_energy(run: Run) -> bool:
    return bool(run.missing_count) or any(not gpu.energy for node in run.nodes for gpu in node.gpus)


def _measure(run: Run, paired: list[_Phase], zeros: dict[str, float], exact: bool) -> bool:
    """Add each GPU's part to the phases. Return whether some GPU's is unknown."""
    if not paired:
        return False
    seen = [gpu for node in run.nodes if node.totals for gpu in node.totals.gpus.values()]
    if exact or sum(gpu.samples for gpu in seen) <= MAX_ROWS:
        curves = (
            (zeros[node.node], curve)
            for node in run.nodes
            for curve in _curves(node, run.folders.get(node.node))
        )
    else:
        # One curve for the whole job, or thousands of spans would be looked up for every GPU.
        parts = [(zeros[node.node], curve) for node in run.nodes for curve in _curves(node, None)]
        curves = (pair for pair in [(0.0, power.total(parts))] if parts)
    for zero, curve in curves:
        for phase in paired:
            spans = [(start - zero, end - zero) for start, end in phase.spans]
            phase.energy_j = (phase.energy_j or 0) + curve.energy_j(spans)
            clocks = curve.clocks_in(spans)
            loaded = [mhz for _, mhz, under_load in clocks if under_load]
            phase.clocks += [fmean(mhz for _, mhz, _ in clocks)] if clocks else []
            phase.loaded_clocks += [fmean(loaded)] if loaded else []
            phase.estimate |= curve.estimate or curve.samples_in(spans) < 2 * len(spans)
    return _lacks_energy(run)


def _curves(node: Summary, folder: str | None) -> Iterator[Curve]:
    sampled: dict[str, Curve] = {}
    with contextlib.suppress(Failure, OSError):
        sampled = power.from_rows(node, folder) if folder else {}
    for gpu in node.gpus:
        if curve := sampled.get(gpu.uuid) or power.from_totals(node, gpu):
            yield curve


def _phase_part(phase: _Phase, partial: bool) -> Report:
    seconds, joules = sum(end - start for start, end in phase.spans), phase.energy_j
    clocks = phase.loaded_clocks or phase.clocks
    return {
        "name": phase.name,
        "started_at": round(phase.spans[0][0], 3),
        "duration_s": round(seconds, 3),
        "spans": [[round(start, 3), round(end, 3)] for start, end in phase.spans],
        "stopped": not phase.starts,
        "energy_j": None if joules is None else round(joules, 3),
        "energy_estimate": phase.estimate,
        "energy_partial": partial,
        "power_mean_w": round(joules / seconds, 1) if joules is not None and seconds else None,
        "sm_clock_mean_mhz": round(fmean(clocks), 1) if clocks else None,
        "metrics": _metrics(phase.metrics, None if partial else joules, seconds),
    }


def _metrics(given: Iterable[dict[str, float]], joules: float | None, seconds: float) -> Report:
    """A metric may be an amount or a rate. Only the job knows which, so both ratios are given."""
    sums: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for metrics in given:
        counts.update(metrics.keys())
        sums.update({name: sums.get(name, 0) + value for name, value in metrics.items()})
    return {
        name: {
            "value": value,
            "marks": counts[name],
            "per_joule": value / joules if joules else None,
            # Rates that were given one after another don't add up.
            "per_watt": value * seconds / joules if joules and counts[name] == 1 else None,
        }
        for name, value in sums.items()
    }


def lines(report: Report) -> list[str]:
    """The part of a report's page. Empty for a job with no marks."""
    found = report["phases"]
    blocks = [_phase_lines(found), _metric_lines(found, report["metrics"])]
    notes = [f"Marks: {problem}" for problem in report["mark_problems"][:_MAX_SHOWN]]
    blocks.append(notes + [f"Provenance: {folder}" for folder in report["provenance"][:_MAX_SHOWN]])
    return [line for block in blocks if block for line in ("", *block)][1:]


def _phase_lines(found: list[Report]) -> list[str]:
    if not found:
        return []
    rows: list[Sequence[object]] = [("Phase", "Times", "Seconds", "Joules", "Watts", "SM MHz")]
    for phase in found[:_MAX_SHOWN]:
        about = phase["energy_estimate"]
        joules, watts = (_figure(phase[key], about) for key in ("energy_j", "power_mean_w"))
        seconds, mhz = f"{phase['duration_s']:,.1f}", _figure(phase["sm_clock_mean_mhz"])
        rows.append((phase["name"], len(phase["spans"]), seconds, joules, watts, mhz))
    text = table(rows, right=range(1, 6))
    if found[_MAX_SHOWN:]:
        text.append(f"and {len(found) - _MAX_SHOWN} more phases, which --json lists")
    if any(phase["energy_estimate"] for phase in found):
        text.append("~ an estimate: from few samples, a large job's means, or a shared GPU")
    if found[0]["energy_partial"]:
        text.append("The energy of some GPUs is unknown, and is left out of the phases.")
    return text


def _metric_lines(found: list[Report], of_job: Report) -> list[str]:
    entries = [(name, p["name"], metric) for p in found for name, metric in p["metrics"].items()]
    told = {(name, metric["marks"]) for name, _, metric in entries}
    entries += [(name, "job", m) for name, m in of_job.items() if (name, m["marks"]) not in told]
    rows: list[Sequence[object]] = [("Metric", "Of", "Value", "Per joule", "If a rate, per watt")]
    for name, where, metric in entries[:_MAX_SHOWN]:
        ratios = [metric[key] and f"{metric[key]:.4g}" for key in ("per_joule", "per_watt")]
        rows.append((name, where, f"{metric['value']:.10g}", *ratios))
    more = [f"and {len(entries) - _MAX_SHOWN} more metrics, which --json lists"]
    return table(rows, right=range(2, 5)) + more * (len(entries) > _MAX_SHOWN) if entries else []


def _figure(value: float | None, estimate: bool = False) -> str | None:
    if value is None:
        return None
    return f"~{float(f'{value:.3g}'):,.0f}" if estimate else f"{value:,.0f}"
