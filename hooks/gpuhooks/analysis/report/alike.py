"""Estimates the phases of a wide job's other GPUs from those whose rows were read."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from gpuhooks.analysis.report.gpus import totals_of
from gpuhooks.records.summary import GpuRecord, Summary

_ALIKE = 0.1  # Two GPUs did the same work if their power differs by less, all through the job.
_UNSEEN = 0.05  # for what the totals can't show of their difference
_MOST_MODELS = 32

Figures = Sequence[tuple[float, float]]  # for each phase, the joules and their error


class Models:
    """GPUs that were measured, each with its power over the job and its phases' parts of it."""

    def __init__(self) -> None:
        self._models: list[tuple[list[float], Figures]] = []

    def add(self, node: Summary, gpu: GpuRecord, figures: Figures) -> None:
        if (means := _means(node, gpu)) and gpu.energy and len(self._models) < _MOST_MODELS:
            job_j = gpu.energy.joules
            self._models.append((means, [(j / job_j, error / job_j) for j, error in figures]))

    def estimate(self, node: Summary, gpu: GpuRecord) -> Figures | None:
        """None unless some of them worked as this one did."""
        means = _means(node, gpu)
        alike = [parts for its, parts in self._models if means and _are_alike(means, its)]
        if not alike or not gpu.energy:
            return None
        job_j, found = gpu.energy.joules, []
        for phase in zip(*alike):
            usual = fmean(part for part, _ in phase)
            error = max(abs(part - usual) + its_error for part, its_error in phase)
            found.append((usual * job_j, (error + _UNSEEN * usual) * job_j))
        return found


def _means(node: Summary, gpu: GpuRecord) -> list[float]:
    series, energy = totals_of(node, gpu).series.get("power_w"), gpu.energy
    if not (series and energy and energy.joules) or energy.scope == "share" or energy.missing_s:
        return []
    return [mean or 0 for mean in series.means()]


def _are_alike(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    # The last mean may be of a few samples only.
    close = (abs(a - b) <= _ALIKE * max(a, b) for a, b in zip(ours[:-1], theirs[:-1]))
    return abs(len(ours) - len(theirs)) <= 1 and all(close)
