"""Energy for each phase that a job marked, over all its nodes, and work for each joule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from gpuhooks.analysis.report import power
from gpuhooks.analysis.report.model import JobReport, Metric, Phase
from gpuhooks.analysis.report.power import Curve, Span
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import marks
from gpuhooks.records.marks import Mark
from gpuhooks.records.summary import Summary
from gpuhooks.system.errors import Failure

MAX_ROWS = 100_000  # These take under a second to read.
_MAX_PHASES = 200
_MAX_MARKS = 20_000


@dataclass
class _Tally:
    """What has been gathered so far of one phase."""

    name: str
    spans: list[Span] = field(default_factory=list)  # in Unix time
    metrics: list[dict[str, float]] = field(default_factory=list)
    starts: int = 0  # No stop has answered these yet. Every rank may mark the same phase.
    since: float = 0.0
    energy_j: float | None = None
    estimate: bool = False
    clocks: list[float] = field(default_factory=list)  # each GPU's mean
    loaded_clocks: list[float] = field(default_factory=list)


def with_marks(report: JobReport, run: Run, exact: bool) -> JobReport:
    """Add what the job marked to its report. With `exact`, all rows are read, however many."""
    found, problems = _read_marks(run)
    if not found:
        return replace(report, marks_read=True)
    zeros = {node.node: _zero_time(node, run.folders.get(node.node)) for node in run.nodes}
    timeline = [(zeros[node] + mark.elapsed_s, mark) for node, mark in found]
    timeline.sort(key=lambda pair: pair[0])
    end = max(zeros[node.node] + (node.duration_s or 0) for node in run.nodes)
    paired = _pair(timeline, end, problems)
    if not run.running:
        problems += [f"{p.name} was not stopped, and counts to the end" for p in paired if p.starts]
    if paired:
        _measure(run, paired, zeros, exact)
    joules = [gpu.energy.joules for node in run.nodes for gpu in node.gpus if gpu.energy]
    whole_j = sum(joules) if joules and not report.energy_partial else None
    folders = (mark.name for _, mark in timeline if mark.kind == marks.PROVENANCE and mark.name)
    return replace(
        report,
        phases=[_phase(tally, report.energy_partial) for tally in paired],
        metrics=_metrics((mark.metrics for _, mark in timeline), whole_j, run.duration_s),
        provenance=list(dict.fromkeys(folders)),
        mark_problems=list(dict.fromkeys(problems)),
        marks_read=True,
    )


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
    try:
        return power.zero_time(node, folder)
    except (Failure, OSError):  # The samples are damaged, or can't be read.
        return node.started_at


def _pair(timeline: Sequence[tuple[float, Mark]], end: float, problems: list[str]) -> list[_Tally]:
    found: dict[str, _Tally] = {}
    for time, mark in timeline:
        if mark.name is None or mark.kind not in (marks.START, marks.STOP):
            continue
        phase = found.setdefault(mark.name, _Tally(mark.name))
        phase.metrics.append(mark.metrics)
        if mark.kind == marks.START:
            if not phase.starts:
                phase.since = time
            phase.starts += 1
        elif not phase.starts:
            problems.append(f"{mark.name} was stopped without a start")
        else:
            phase.starts -= 1
            if not phase.starts:
                phase.spans.append((phase.since, time))
    for phase in found.values():
        if phase.starts:
            phase.spans.append((phase.since, max(phase.since, end)))
    paired = [phase for phase in found.values() if phase.spans]
    if paired[_MAX_PHASES:]:
        problems.append(f"only the first {_MAX_PHASES} of {len(paired)} phases are given")
    return paired[:_MAX_PHASES]


def _measure(run: Run, paired: list[_Tally], zeros: dict[str, float], exact: bool) -> None:
    """Add each GPU's energy and clocks to the phases."""
    curves: Iterable[tuple[float, Curve]]
    seen = [gpu for node in run.nodes if node.totals for gpu in node.totals.gpus.values()]
    if exact or sum(gpu.samples for gpu in seen) <= MAX_ROWS:
        curves = (
            (zeros[node.node], curve)
            for node in run.nodes
            for curve in _curves(node, run.folders.get(node.node))
        )
    else:
        # One curve for the whole job, or thousands of spans would be looked up for every GPU.
        each = [(zeros[node.node], curve) for node in run.nodes for curve in _curves(node, None)]
        curves = [(0.0, power.total(each))] if each else []
    for zero, curve in curves:
        for phase in paired:
            spans = [(start - zero, end - zero) for start, end in phase.spans]
            phase.energy_j = (phase.energy_j or 0) + curve.energy_j(spans)
            clocks = curve.clocks_in(spans)
            loaded = [mhz for _, mhz, under_load in clocks if under_load]
            if clocks:
                phase.clocks.append(fmean(mhz for _, mhz, _ in clocks))
            if loaded:
                phase.loaded_clocks.append(fmean(loaded))
            phase.estimate |= curve.estimate or curve.samples_in(spans) < 2 * len(spans)


def _curves(node: Summary, folder: str | None) -> Iterator[Curve]:
    try:
        sampled = power.from_rows(node, folder) if folder else {}
    except (Failure, OSError):  # Without samples, the totals still give an estimate.
        sampled = {}
    for gpu in node.gpus:
        if curve := sampled.get(gpu.uuid) or power.from_totals(node, gpu):
            yield curve


def _phase(tally: _Tally, partial: bool) -> Phase:
    seconds, joules = sum(end - start for start, end in tally.spans), tally.energy_j
    clocks = tally.loaded_clocks or tally.clocks
    return Phase(
        name=tally.name,
        started_at=round(tally.spans[0][0], 3),
        duration_s=round(seconds, 3),
        spans=[(round(start, 3), round(end, 3)) for start, end in tally.spans],
        stopped=not tally.starts,
        energy_j=None if joules is None else round(joules, 3),
        energy_estimate=tally.estimate,
        energy_partial=partial,
        power_mean_w=round(joules / seconds, 1) if joules is not None and seconds else None,
        sm_clock_mean_mhz=round(fmean(clocks), 1) if clocks else None,
        metrics=_metrics(tally.metrics, None if partial else joules, seconds),
    )


def _metrics(
    given: Iterable[dict[str, float]], joules: float | None, seconds: float
) -> dict[str, Metric]:
    sums: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for metrics in given:
        counts.update(metrics.keys())
        sums.update({name: sums.get(name, 0) + value for name, value in metrics.items()})
    return {
        name: Metric(
            value=value,
            marks=counts[name],
            per_joule=value / joules if joules else None,
            # Rates that were given one after another don't add up.
            per_watt=value * seconds / joules if joules and counts[name] == 1 else None,
        )
        for name, value in sums.items()
    }
