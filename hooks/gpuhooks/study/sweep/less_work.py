"""Spoils the runs that left out some of the work, though Slurm says that they completed.

An srun that Slurm refuses leaves no failed step, and nor does a program that fails outside srun.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median, median_low

from gpuhooks.records.sweep import Point
from gpuhooks.study.sweep.measurement import Measurement

_ENOUGH_SAMPLES = 10
_PEERS, _MOST_PEERS = 3, 15
# How far a run may fall short: at least, as a multiple of the sweep's scatter, and with no repeats.
_SHORT, _TIMES_USUAL, _SHORT_ALONE = 0.1, 8, 0.25


def spoil(runs: Sequence[Measurement]) -> None:
    sound = [run for run in runs if run.time_s and not run.spoiled and not run.is_warm_up]
    if not (worked := [run for run in sound if run.saw_work]):
        return
    shortest_s = min(run.time_s or 0 for run in worked)
    for run in sound:
        # A few samples can miss all the work of a run that is as short as the others.
        is_sure = run.samples >= _ENOUGH_SAMPLES or (run.time_s or 0) < shortest_s / 2
        if is_sure and not run.saw_work:
            run.spoiled.append("its GPUs did no work, though those of other runs did")
    by_point: dict[Point, list[Measurement]] = {}
    for run in worked:
        by_point.setdefault(run.point, []).append(run)
    groups = [by_point[point] for point in sorted(by_point, key=Point.rank)]
    least = 1 - _allowance(groups)
    for at, group in enumerate(groups):
        beside = [run for its in groups[max(at - 2, 0) : at + 3] if its is not group for run in its]
        for run in group:
            peers = [other for other in group[: _MOST_PEERS + 1] if other is not run]
            if len(peers) < _PEERS - 1:
                peers += sorted(beside, key=lambda other: -_clock_ratio(other, run))
                del peers[_PEERS:]
            _judge(run, [peer for peer in peers if peer.gpu_models == run.gpu_models], least)


def _allowance(groups: list[list[Measurement]]) -> float:
    """A job whose length varies by chance must not lose its short runs."""
    parts: list[float] = []
    for times in ([run.time_s or 0 for run in group] for group in groups):
        middle = median(times)
        # Of an odd number, one is the median itself. Two are equally far from it.
        parts += sorted(abs(time / middle - 1) for time in times)[len(times) % 2 :]
    return max(_SHORT, _TIMES_USUAL * median_low(parts)) if parts[2:] else _SHORT_ALONE


def _clock_ratio(peer: Measurement, run: Measurement) -> float:
    """The least part of a peer's time that the same work takes at this run's clocks."""
    if peer.point == run.point:
        return 1
    if not (peer.observed_clock_mhz and run.observed_clock_mhz):
        return 0
    memory = (peer.point.mem_clock_mhz or 1) / (run.point.mem_clock_mhz or 1)
    return min(1, peer.observed_clock_mhz / run.observed_clock_mhz, memory)


def _judge(run: Measurement, peers: list[Measurement], least: float) -> None:
    """Its time alone would not do: a run is also short if its files were in the cache."""
    if not peers:
        return
    time_s = median_low((peer.time_s or 0) * _clock_ratio(peer, run) for peer in peers)
    busy_s = median_low(peer.busy_s * _clock_ratio(peer, run) for peer in peers)
    if (run.time_s or 0) < least * time_s and run.busy_s + run.sample_s < least * busy_s:
        run.spoiled.append(
            f"it left out some of the work: its GPUs were busy for {run.busy_s:,.1f} s, "
            f"where the other runs show that {busy_s:,.1f} s or more are needed"
        )
