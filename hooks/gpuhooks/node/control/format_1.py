"""Reads the claim of a job that began under version 0.1, which had its summary inside it."""

from __future__ import annotations

from typing import Any

from gpuhooks.records.summary import Applied, InForce, Summary
from gpuhooks.system import schema


def claim_in(data: Any) -> Any:
    """A claim's JSON with today's keys. That of any other format is returned as it is."""
    if not _is_format_1(data) or type(gpus := data.get("holds")) is not list:
        return data
    draft = draft_in(data)
    recorded = [gpu.uuid for gpu in draft.gpus] if draft else []
    for gpu in gpus:
        if type(gpu) is dict:
            gpu["recorded"] = gpu.get("uuid") in recorded
    return data | {"gpus": gpus}


def draft_in(data: Any) -> Summary | None:
    """The settings that its Prolog applied stand for the timeline, which it lacks."""
    if not _is_format_1(data) or data.get("summary") is None:
        return None
    draft = schema.decode(Summary, data["summary"])
    for gpu in draft.gpus:
        applied = {name: found.applied for name, found in gpu.settings.items() if found.applied}
        clock, memory, power, mode = (
            applied.get(name, Applied()) for name in ("clock", "mem_clock", "power", "compute_mode")
        )
        if applied:
            values = clock.max_mhz, clock.min_mhz, memory.max_mhz, memory.min_mhz, power.watts
            gpu.timeline = [InForce(0, "job", *values, mode.mode, dict.fromkeys(applied, "job"))]
    return draft


def _is_format_1(data: Any) -> bool:
    return type(data) is dict and data.get("format") == 1
