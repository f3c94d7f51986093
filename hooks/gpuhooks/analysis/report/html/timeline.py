"""Each GPU's readings as means over the same equal stretches of the run."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Optional

from gpuhooks.analysis.report.run import Run
from gpuhooks.records import rows
from gpuhooks.records.gpu_totals import gap_limit_s
from gpuhooks.records.rows import number
from gpuhooks.records.summary import Summary
from gpuhooks.system.errors import Failure

COLUMNS = ("power_w", "util_pct", "sm_clock_mhz", "memory_used_mib")
_MAX_ROWS = 400_000  # a few seconds of reading
_MAX_POINTS = 400

Values = list[Optional[float]]


@dataclass
class Timeline:
    step_s: float
    points: int
    values: dict[str, dict[str, Values]] = field(default_factory=dict)  # by column, then by GPU


class _Means:
    def __init__(self, line: Timeline) -> None:
        self._step_s, self._last = line.step_s, line.points - 1
        self._sums, self._counts = [0.0] * line.points, [0] * line.points

    def add(self, at_s: float, value: float) -> None:
        at = max(0, int(min(self._last, at_s / self._step_s)))
        self._sums[at] += value
        self._counts[at] += 1

    def values(self, gap_s: float) -> Values:
        """A stretch may fall between two samples. Only a real gap stays empty."""
        found: Values = [s / n if n else None for s, n in zip(self._sums, self._counts)]
        known = [at for at, count in enumerate(self._counts) if count]
        for before, after in zip(known, known[1:]):
            if (after - before) * self._step_s <= gap_s:
                found[before + 1 : after] = [found[before]] * (after - before - 1)
        return found


def timeline(run: Run) -> Timeline:
    """From the samples, or for a job with too many or none here, from the records' own means."""
    totals = [node.totals for node in run.nodes if node.totals]
    count = sum(gpu.samples for its in totals for gpu in its.gpus.values())
    if count > _MAX_ROWS or any(its.thinned for its in totals):
        return _from_totals(run)
    try:
        return _from_rows(run)
    except (Failure, OSError):  # Some node's samples are damaged, missing or unreadable.
        return _from_totals(run)


def _empty(run: Run, step_s: float) -> Timeline:
    step_s = max(step_s, run.duration_s / _MAX_POINTS, 0.001)
    return Timeline(step_s, max(1, math.ceil(run.duration_s / step_s)), {c: {} for c in COLUMNS})


def _from_rows(run: Run) -> Timeline:
    line = _empty(run, max(node.interval_s for node in run.nodes))
    for node in run.nodes:
        means = _node_means(line, node, run.folders[node.node], node.started_at - run.started_at)
        for gpu in node.gpus:
            for column, its in means[gpu.uuid].items():
                place = f"{node.node}:{gpu.nvml_index}"
                line.values[column][place] = its.values(gap_limit_s(node.interval_s))
    return line


def _node_means(
    line: Timeline, node: Summary, folder: str, offset_s: float
) -> dict[str, dict[str, _Means]]:
    """By GPU, then by column. Raise Failure if the node's samples are of no use."""
    means = {gpu.uuid: {column: _Means(line) for column in COLUMNS} for gpu in node.gpus}
    has_rows = False
    for row in rows.read(folder, rows.SAMPLES):
        if (of_gpu := means.get(row.get("gpu", ""))) is None:
            raise Failure("a sample is of a GPU that the job did not have")
        at_s, has_rows = offset_s + _number(row.get("elapsed_s", "")), True
        for column, its in of_gpu.items():
            if cell := row.get(column):
                its.add(at_s, _number(cell))
    if not has_rows and node.totals and any(gpu.samples for gpu in node.totals.gpus.values()):
        raise Failure("the archive has only the totals of a running job")
    return means


def _number(cell: str) -> float:
    try:
        return number(cell)
    except ValueError:
        raise Failure("a sample is damaged") from None


def _from_totals(run: Run) -> Timeline:
    found = [
        (node, f"{node.node}:{gpu.nvml_index}", column, series)
        for node in run.nodes
        for gpu in node.gpus
        if node.totals and (seen := node.totals.gpus.get(gpu.uuid))
        for column, series in seen.series.items()
        if column in COLUMNS
    ]
    line, start = _empty(run, max((its[3].width_s for its in found), default=1)), run.started_at
    for node, place, column, series in found:
        means = _Means(line)
        for at, value in enumerate(series.means()):
            if value is not None:
                means.add(node.started_at - start + (at + 0.5) * series.width_s, value)
        line.values[column][place] = means.values(gap_limit_s(node.interval_s))
    return line
