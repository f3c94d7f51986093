"""What may have decided a comparison besides the settings, though every run in it counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from statistics import median, median_low

from gpuhooks.analysis.report.evidence import some_of
from gpuhooks.analysis.report.formatting import count
from gpuhooks.records.sweep import Point
from gpuhooks.study.sweep.measurement import Measurement

_OUTLIER_PART, _OUTLIER_TIMES = 0.03, 8
_OVERLAP_PART = 0.05  # One run's Epilog may outlast the next one's Prolog.
_Gpus = tuple[tuple[str, str], ...]  # The place and the UUID of each.


def of_hardware(used: Sequence[Measurement], reference: Point) -> Iterator[str]:
    """Two GPUs of one model differ by as much as neighbouring settings do."""
    had: dict[Point, Counter[_Gpus]] = {}
    for run in sorted(used, key=lambda run: run.point.rank()):
        had.setdefault(run.point, Counter())[tuple(sorted(zip(run.gpus, run.gpu_uuids)))] += 1
    advice = "use --same-nodes, and ask for all of a node's GPUs or add --sbatch=--exclusive"
    mixes = {frozenset((g, n / sum(its.values())) for g, n in its.items()) for its in had.values()}
    if apart := [point for point, its in had.items() if its.keys().isdisjoint(had[reference])]:
        yield (
            f"settings and GPUs are confounded: {apart[0]} ran only on {_places(had[apart[0]])}, "
            f"and {reference} only on {_places(had[reference])}"
            + (f" (likewise {count(len(apart) - 1, 'more setting')})" if apart[1:] else "")
            + f", so a difference may be that of the GPUs: {advice}"
        )
    elif len(mixes) > 1:
        sets = len({gpus for its in had.values() for gpus in its})
        yield (
            f"settings and GPUs are partly confounded: the runs had {sets} sets of GPUs, "
            f"and not equally often at each setting: {advice}"
        )
    if len(models := {" and ".join(run.gpu_models) for run in used}) > 1:
        yield f"the runs had different models of GPU: {'; '.join(sorted(models))}"
    for what in ("power limit", "clock", "memory clock"):
        if len(values := {run.unswept[what] for run in used if what in run.unswept}) > 1:
            yield f"the {what} is not swept, but differed: {'; '.join(sorted(values))}"


def _places(sets: Counter[_Gpus]) -> str:
    return some_of(sorted({place for gpus in sets for place, _ in gpus}))


def of_rounding(used: Sequence[Measurement]) -> Iterator[str]:
    """A request becomes the nearest clock that the GPU supports."""
    asked: dict[tuple[float | None, ...], set[Point]] = {}
    for run in used:
        key = (*run.applied, run.point.power_limit_w, run.point.power_limit_pct)
        if run.applied and not run.point.unlocked:
            asked.setdefault(key, set()).add(run.point)
    if same := next((points for points in asked.values() if len(points) > 1), None):
        names = " and ".join(map(str, sorted(same, key=Point.rank)[:2]))
        yield f"{names} became the same clock, so they differ only by chance"


def of_work(used: Sequence[Measurement]) -> Iterator[str]:
    """A job that runs for a fixed time always takes the least energy at the lowest setting."""
    amounts: dict[str, list[float]] = {}
    for run in used:
        for name in run.metrics.keys() - run.rate_watts.keys():
            amounts.setdefault(name, []).append(run.metrics[name])
    if unequal := sorted(n for n, its in amounts.items() if max(its) > 1.01 * min(its) >= 0):
        name, its = unequal[0], amounts[unequal[0]]
        yield (
            f"the runs' {name} goes from {min(its):g} to {max(its):g}: if that counts their work, "
            f"compare {name}/J, and not their energies"
        )


def of_neighbours(runs: Sequence[Measurement], used: Sequence[Measurement]) -> Iterator[str]:
    """A run that does not count still warms the node. Other jobs' records are private."""
    by_node: dict[str, list[tuple[float, float, str]]] = {}
    for run in runs:
        for node, (start, end) in run.windows.items():
            slack_s = _OVERLAP_PART * (end - start) / 2
            by_node.setdefault(node, []).append((start + slack_s, end - slack_s, run.source))
    counted, crowded = {run.source for run in used}, set()
    for node, windows in by_node.items():
        starts, ends, sources = zip(*sorted(windows))
        busy_until, next_starts = accumulate(ends, max, initial=0), [*starts[1:], max(ends)]
        for start, end, source, before, after in zip(
            starts, ends, sources, busy_until, next_starts
        ):
            if source in counted and (start < before or after < end):
                crowded.add((source, node))
    if crowded:
        yield (
            f"{count(len({source for source, _ in crowded}), 'run')} shared a node with another "
            f"run, and so its CPUs and its cooling ({some_of(sorted({n for _, n in crowded}))}): "
            "use --same-nodes, or add --sbatch=--exclusive"
        )


def outliers(used: Sequence[Measurement]) -> dict[str, str]:
    """How each is far from its setting's other runs, by its source.

    Three runs say little of their own scatter, so that of the whole sweep is the yardstick.
    """
    by_point: dict[Point, list[Measurement]] = {}
    for run in used:
        by_point.setdefault(run.point, []).append(run)
    found: dict[str, list[str]] = {}
    for what, field in (("energy", "energy_j"), ("time", "time_s")):
        parts: list[tuple[Measurement, float]] = []
        for runs in by_point.values():
            if len(runs) >= 3:
                middle = median(getattr(run, field) for run in runs)
                its = [(run, getattr(run, field) / middle - 1) for run in runs]
                # Of an odd number, one is the median itself.
                parts += sorted(its, key=lambda pair: abs(pair[1]))[len(runs) % 2 :]
        usual = median_low([abs(part) for _, part in parts] or [0])
        for run, part in parts:
            if abs(part) > max(_OUTLIER_PART, _OUTLIER_TIMES * usual):
                how = f"{100 * abs(part):.0f} % {'more' if part > 0 else 'less'} {what}"
                found.setdefault(run.source, []).append(how)
    return {source: " and ".join(hows) for source, hows in found.items()}
