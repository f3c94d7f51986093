"""Reads the claim of a job that began under version 0.1, which had its summary inside it."""

from __future__ import annotations

from typing import Any

from gpuhooks.node.control.journal import Journal
from gpuhooks.records.summary import JOB, Summary
from gpuhooks.system import schema
from gpuhooks.system.data import dataclass


@dataclass
class _Gpu:
    uuid: str
    journal: Journal | None = None


@dataclass
class _Claim:
    holds: list[_Gpu]
    summary: Summary


def claim_in(data: Any) -> Any:
    """A claim's JSON with today's keys."""
    if type(gpus := data.get("holds")) is not list:
        return data
    draft = draft_in(data)
    recorded = [gpu.uuid for gpu in draft.gpus] if draft else []
    for gpu in gpus:
        if type(gpu) is dict:
            gpu["recorded"] = gpu.get("uuid") in recorded
    return data | {"gpus": gpus}


def draft_in(data: Any) -> Summary | None:
    """It lacks a timeline, but the claim has each GPU's journal as the Prolog left it."""
    if data.get("summary") is None:
        return None
    claim = schema.decode(_Claim, data)
    journals = {gpu.uuid: gpu.journal for gpu in claim.holds}
    for gpu in claim.summary.gpus:
        if journal := journals.get(gpu.uuid):
            journal.sources = {name: JOB for name, its in gpu.settings.items() if its.applied}
            gpu.timeline = [journal.timeline_entry(at_s=0)]
    return claim.summary
