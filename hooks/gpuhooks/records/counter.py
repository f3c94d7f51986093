"""Where a job's part of the energy counter begins, and whether the counter can be believed.

It is doubted only if it lies outside all that the power samples leave possible. They leave a lot
where a reading is of one instant: a load with the sampler's own period can hide between them.
"""

from __future__ import annotations

from gpuhooks.records.gpu_totals import GpuTotals, Stat
from gpuhooks.records.summary import GpuRecord

MODULE = "module"
WENT_BACKWARDS = "the energy counter went backwards, as it does when the driver reloads"
_LEAPT = "the energy counter rose by more than the GPU can draw"
_TOLERANCE = 0.15
_MEAN_S = 1.0  # what a mean reading covers, and so lags by
_UNTIMED_S = 5.0  # A busy hook reads the counter and the clock up to this far apart.
_OVER_LIMIT, _IDLE_PART = 1.25, 0.07  # of its power limit, the most and the least that a GPU draws
_UNRATED_W, _CPU_W, _LEAST_W = 2000.0, 500.0, 1.0


def start(gpu: GpuRecord, seen: GpuTotals) -> tuple[int | None, float]:
    """The earliest reading, and its time. The sampler has one if the Prolog had none in time."""
    if seen.counter_start_mj is not None:
        first_s = seen.first_s or 0
        if gpu.energy_start_mj is None or first_s < gpu.late_start_s:
            return seen.counter_start_mj, first_s
    return gpu.energy_start_mj, gpu.late_start_s


def covers(gpu: GpuRecord, seen: GpuTotals, joules: float, span_s: float) -> str:
    """By the model, or else by which of the two powers the counter's rise is nearer to."""
    if _has_a_module(seen):
        between_w = ((seen.module_power_w.mean or 0) + (seen.mean_power_w or 0)) / 2
        if joules > between_w * span_s:
            return MODULE
    return seen.energy_covers or gpu.energy_covers


def beside_the_board_w(gpu: GpuRecord, seen: GpuTotals) -> float:
    """What a module's counter takes in, and the samples of the GPU's power do not."""
    if (seen.energy_covers or gpu.energy_covers) != MODULE or not seen.mean_power_w:
        return 0
    return max(0, (seen.module_power_w.mean or 0) - seen.mean_power_w)


def _has_a_module(seen: GpuTotals) -> bool:
    module_w, board_w = seen.module_power_w.mean, seen.mean_power_w
    return bool(module_w and board_w and module_w > (1 + _TOLERANCE) * board_w)


def _may_cover_a_module(gpu: GpuRecord, seen: GpuTotals) -> bool:
    return (seen.energy_covers or gpu.energy_covers) == MODULE or _has_a_module(seen)


def went_backwards(gpu: GpuRecord, seen: GpuTotals, counter_mj: int, at_s: float) -> bool:
    """Since the reading before. A late one of the Prolog's may be newer than the sampler's."""
    if seen.counter_mj is not None:
        return counter_mj < seen.counter_mj
    return at_s >= gpu.late_start_s and counter_mj < (gpu.energy_start_mj or 0)


def leapt(gpu: GpuRecord, seen: GpuTotals, counter_mj: int, at_s: float) -> bool:
    """Since the reading before."""
    before_mj, since_s = seen.counter_mj, seen.counter_s
    if before_mj is None:
        before_mj, since_s = start(gpu, seen)
    most_j = most_w(gpu, seen) * (max(0, at_s - since_s) + _UNTIMED_S)
    return before_mj is not None and (counter_mj - before_mj) / 1000 > most_j


def problem(
    gpu: GpuRecord, seen: GpuTotals, interval_s: float, counter_mj: int, at_s: float
) -> str | None:
    """Why the counter's rise from the job's start to this reading is not the job's energy."""
    start_mj, start_s = start(gpu, seen)
    if (
        seen.counter_resets
        or went_backwards(gpu, seen, counter_mj, at_s)
        or counter_mj < (start_mj or 0)
    ):
        return WENT_BACKWARDS
    if seen.counter_leaps or leapt(gpu, seen, counter_mj, at_s):
        return _LEAPT
    if start_mj is None:
        return None
    joules, span_s = (counter_mj - start_mj) / 1000, max(0, at_s - start_s)
    least_j, most_j = _possible_j(gpu, seen, interval_s, span_s)
    if least_j <= joules <= most_j:
        return None
    if not (expected_j := (seen.mean_power_w or 0) * span_s):
        return "the energy counter hardly moved" if joules < least_j else _LEAPT
    return f"the energy counter and the power samples differ by {abs(joules / expected_j - 1):.0%}"


def _peak_w(seen: GpuTotals) -> float:
    return max(seen.stats.get("power_w", Stat()).peak or 0, seen.last_power_w or 0)


def most_w(gpu: GpuRecord, seen: GpuTotals) -> float:
    limit_w = max([gpu.power_default_w or 0, *[limit.power_w for limit in seen.limits]])
    board_w = _OVER_LIMIT * max(_peak_w(seen), limit_w or _UNRATED_W)
    if not _may_cover_a_module(gpu, seen):
        return board_w
    return max(board_w + _CPU_W, _OVER_LIMIT * (seen.module_power_w.peak or 0))


def _possible_j(
    gpu: GpuRecord, seen: GpuTotals, interval_s: float, span_s: float
) -> tuple[float, float]:
    limit_w, peak_w, mean_w = most_w(gpu, seen), _peak_w(seen), seen.mean_power_w
    most_j = limit_w * (span_s + _UNTIMED_S)
    if mean_w is None:
        return _LEAST_W * max(0, span_s - _UNTIMED_S), most_j
    limit_part = _IDLE_PART / (len(gpu.power_group) or 1)
    idle_w = min((seen.least_power_w or mean_w) / 2, limit_part * (gpu.power_default_w or peak_w))
    least_j = idle_w * max(0, min(span_s, seen.last_s) - _MEAN_S / 2)
    sampled_s = min(seen.integrated_s, span_s)
    if seen.power_is_mean and interval_s <= _MEAN_S and seen.samples >= 0.9 * sampled_s / _MEAN_S:
        # Between them, these samples have seen every moment.
        least_j = max(least_j, (1 - _TOLERANCE) * mean_w * sampled_s - 2 * _MEAN_S * peak_w)
        if _may_cover_a_module(gpu, seen):
            module = seen.module_power_w
            mean_w, peak_w = module.mean or limit_w, module.peak or limit_w
        unseen_j = limit_w * (span_s - sampled_s + _MEAN_S) + peak_w * _UNTIMED_S
        most_j = min(most_j, (1 + _TOLERANCE) * mean_w * sampled_s + unseen_j)
    return least_j, most_j
