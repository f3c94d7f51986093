"""Each GPU's readings as means over the same equal stretches of the run."""

from __future__ import annotations

import contextlib
import math
from typing import Optional

from gpuhooks.analysis.convert.table import number
from gpuhooks.analysis.report.job import Run
from gpuhooks.records import rows
from gpuhooks.records.totals import gap_limit_s
from gpuhooks.system.data import dataclass, field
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
    if count <= _MAX_ROWS and not any(its.thinned for its in totals):
        with contextlib.suppress(Failure, OSError, ValueError, KeyError):
            return _from_rows(run)
    return _from_totals(run)


def _empty(run: Run, step_s: float) -> Timeline:
    step_s = max(step_s, run.duration_s / _MAX_POINTS, 0.001)
    return Timeline(step_s, max(1, math.ceil(run.duration_s / step_s)), {c: {} for c in COLUMNS})


def _from_rows(run: Run) -> Timeline:
    line = _empty(run, max(node.interval_s for node in run.nodes))
    for node in run.nodes:
        offset_s, read = node.started_at - run.started_at, False
        means = {gpu.uuid: {column: _Means(line) for column in COLUMNS} for gpu in node.gpus}
        for row in rows.read(run.folders[node.node], rows.SAMPLES):
            at_s, read = offset_s + number(row["elapsed_s"]), True
            for column, its in means[row["gpu"]].items():
                if cell := row.get(column):
                    its.add(at_s, number(cell))
        if not read and node.totals and any(gpu.samples for gpu in node.totals.gpus.values()):
            raise Failure("the archive has only the totals of a running job")
        for gpu in node.gpus:
            for column, its in means[gpu.uuid].items():
                place = f"{node.node}:{gpu.nvml_index}"
                line.values[column][place] = its.values(gap_limit_s(node.interval_s))
    return line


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
