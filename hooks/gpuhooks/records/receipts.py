"""Whether a record's job had `gpu-clock=auto`, and how much of it the receipt tells."""

from __future__ import annotations

from gpuhooks.records.governor import Receipt
from gpuhooks.records.summary import GOVERNOR, RUNNING, GpuRecord, Summary

AUTO = "auto"
_LATE_S, _LATE_PART = 15, 0.01  # by which a receipt may end before its record does


def is_governed(gpu: GpuRecord) -> bool:
    setting = gpu.settings.get("clock")
    return bool(setting and setting.applied and setting.method == GOVERNOR)


def was_locked(gpu: GpuRecord) -> bool:
    """By the governor, if only for a probe."""
    return any(entry.sources.get("clock") == GOVERNOR for entry in gpu.timeline)


def receipt_of(summary: Summary) -> Receipt | None:
    return summary.totals.governor if summary.totals else None


def is_partial(summary: Summary) -> bool:
    """It had a governor, and the receipt is missing or ends early, as when the sampler died."""
    if (receipt := receipt_of(summary)) is None:
        return any(map(is_governed, summary.gpus))
    lasted_s = summary.duration_s or 0
    is_short = lasted_s - receipt.until_s > max(_LATE_S, _LATE_PART * lasted_s)
    return is_short and summary.state != RUNNING
