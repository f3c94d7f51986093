"""Each GPU's or host's readings as means over the same equal stretches of the run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Optional

from gpuhooks.analysis.report.formatting import mean
from gpuhooks.analysis.report.gpus import totals_of
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import quiet, rows
from gpuhooks.records.gpu_totals import QUIET, GpuTotals, Series, gap_limit_s
from gpuhooks.records.rows import number
from gpuhooks.records.summary import Summary
from gpuhooks.system.errors import Failure

_COLUMNS = (
    "power_w", "util_pct", "sm_clock_mhz", "memory_used_mib", "sm_active_pct", "tensor_active_pct",
    "dram_active_pct", "mem_util_pct",
)  # fmt: skip
_HOST_GAP_S = 30  # A host is read less often than its GPUs, if reading it is slow.
_MAX_ROWS = 400_000  # a few seconds of reading
_MAX_POINTS = 400
_ROUNDING_PCT = 25  # The stretches of a chart and of the totals do not end together.

Values = list[Optional[float]]


@dataclass
class Timeline:
    step_s: float
    points: int
    values: dict[str, dict[str, Values]] = field(default_factory=dict)  # by column, then by place


class _Means:
    def __init__(self, line: Timeline) -> None:
        self._step_s, self._last = line.step_s, line.points - 1
        self._sums, self._counts = [0.0] * line.points, [0] * line.points

    def add(self, at_s: float, value: float) -> None:
        at = max(0, int(min(self._last, at_s / self._step_s)))
        self._sums[at] += value
        self._counts[at] += 1

    def add_series(self, series: Series, offset_s: float) -> None:
        """This is `add` for each of its means, written out since 512 GPUs have 200,000 of them."""
        sums, counts, last = self._sums, self._counts, self._last
        stride = series.width_s / self._step_s
        first = offset_s / self._step_s + stride / 2
        for index, (total, count) in enumerate(zip(series.sums, series.counts)):
            if count:
                place = first + index * stride
                at = int(place) if 0 <= place < last else last
                sums[at] += total / count
                counts[at] += 1

    def values(self, gap_s: float) -> Values:
        """A stretch may fall between two samples. Only a real gap stays empty."""
        found: Values = [s / n if n else None for s, n in zip(self._sums, self._counts)]
        if all(self._counts):
            return found
        known = [at for at, count in enumerate(self._counts) if count]
        for before, after in zip(known, known[1:]):
            if (after - before) * self._step_s <= gap_s:
                found[before + 1 : after] = [found[before]] * (after - before - 1)
        return found


def timeline(run: Run) -> Timeline:
    """From the samples, or for a job with too many or none here, from the records' own means."""
    totals = [node.totals for node in run.nodes if node.totals]
    count = sum(gpu.samples for its in totals for gpu in its.gpus.values())
    if not count or count > _MAX_ROWS or any(its.thinned for its in totals):
        return _from_totals(run)
    try:
        return _from_rows(run)
    except (Failure, OSError):  # Some node's samples are damaged, missing or unreadable.
        return _from_totals(run)


def _empty(run: Run, step_s: float) -> Timeline:
    step_s = max(step_s, run.duration_s / _MAX_POINTS, 0.001)
    return Timeline(step_s, max(1, math.ceil(run.duration_s / step_s)))


def _from_rows(run: Run) -> Timeline:
    line = _empty(run, max(node.interval_s for node in run.nodes))
    for node in run.nodes:
        offset_s = node.started_at - run.started_at
        means = _node_means(line, node, run.folders[node.node], offset_s)
        for gpu in node.gpus:
            found = {
                c: its.values(gap_limit_s(node.interval_s)) for c, its in means[gpu.uuid].items()
            }
            found[QUIET] = _as_counted(found[QUIET], totals_of(node, gpu), line.step_s, offset_s)
            for column, values in found.items():
                line.values.setdefault(column, {})[f"{node.node}:{gpu.nvml_index}"] = values
    return line


def _node_means(
    line: Timeline, node: Summary, folder: str, offset_s: float
) -> dict[str, dict[str, _Means]]:
    """By GPU, then by column. Raise Failure if the node's samples are of no use."""
    means = {gpu.uuid: {c: _Means(line) for c in (*_COLUMNS, QUIET)} for gpu in node.gpus}
    has_rows = False
    for row in rows.read(folder, rows.SAMPLES):
        if (of_gpu := means.get(row.get("gpu", ""))) is None:
            raise Failure("a sample is of a GPU that the job did not have")
        at_s, has_rows = offset_s + _number(row.get("elapsed_s", "")), True
        for column in _COLUMNS:
            if cell := row.get(column):
                of_gpu[column].add(at_s, _number(cell))
        use = [_number(cell) for cell in (row.get("util_pct"), row.get("sm_active_pct")) if cell]
        if use:
            of_gpu[QUIET].add(at_s, 0 if any(use) else 100)
    if not has_rows and node.totals and any(gpu.samples for gpu in node.totals.gpus.values()):
        raise Failure("the archive has only the totals of a running job")
    return means


def _number(cell: str) -> float:
    try:
        return number(cell)
    except ValueError:
        raise Failure("a sample is damaged") from None


def _as_counted(unused: Values, seen: GpuTotals, step_s: float, offset_s: float) -> Values:
    """Samples tell when a GPU showed no use, but only the totals tell how much of that was quiet.

    A burst can fall between two samples, and video work shows no utilisation.
    """
    if not quiet.quiet_s(seen):
        return [None if pct is None or not seen.measured_s else 0 for pct in unused]
    if not (series := seen.series.get(QUIET)):  # A record before 0.4 has only the sum.
        return unused
    counted, width_s = dict(enumerate(series.means())), series.width_s
    found: Values = []
    for at, points in itertools.groupby(
        enumerate(unused), lambda point: int(((point[0] + 0.5) * step_s - offset_s) // width_s)
    ):
        pcts = [pct for _, pct in points]
        shown_pct, quiet_pct = mean(pcts), counted.get(at)
        if quiet_pct is None or shown_pct is None or quiet_pct > shown_pct + _ROUNDING_PCT:
            found += [quiet_pct] * len(pcts)  # The samples can't place it, as on a shared GPU.
        else:
            found += [pct and pct * min(1, quiet_pct / shown_pct) for pct in pcts]
    return found


def _from_totals(run: Run) -> Timeline:
    found = []
    for node in run.nodes:
        for gpu in node.gpus:
            seen, place = totals_of(node, gpu), f"{node.node}:{gpu.nvml_index}"
            every = {**seen.series, QUIET: quiet.series(seen)}
            found += [(node, place, column, its) for column, its in every.items() if its]
    return _from_series(run, found, 0)


def host_timeline(run: Run) -> Timeline:
    """A host has no samples, only its record's means."""
    found = [
        (node, node.node, column, series)
        for node in run.nodes
        if node.totals and node.totals.host
        for column, series in node.totals.host.series.items()
    ]
    return _from_series(run, found, _HOST_GAP_S)


def _from_series(
    run: Run, found: Sequence[tuple[Summary, str, str, Series]], least_gap_s: float
) -> Timeline:
    line, start = _empty(run, max((its[3].width_s for its in found), default=1)), run.started_at
    for node, place, column, series in found:
        means = _Means(line)
        means.add_series(series, node.started_at - start)
        gap_s = max(least_gap_s, gap_limit_s(node.interval_s))
        line.values.setdefault(column, {})[place] = means.values(gap_s)
    return line
