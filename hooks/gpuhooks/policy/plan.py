"""What policy decides for one job on one node."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional

from gpuhooks.gpu.device import Settings


@dataclass(frozen=True)
class Asked:
    text: str  # as it was typed, made printable
    source: str  # option | comment | profile | default
    required: bool  # the job stops if the driver will not apply it


@dataclass(frozen=True)
class GpuPlan:
    uuid: str
    rule: int | None  # position in the config's rules, from 1
    mode: str  # enforce | observe | off
    asked: dict[str, Asked]  # by Settings field; also what will not be applied
    settings: Settings  # empty unless enforcing, and on a refusal
    baseline: Settings  # empty unless enforcing
    shown: bool = True
    captured: bool = True


@dataclass(frozen=True)
class Policing:
    """What the site does about a job's waste. Only enforce mode does anything."""

    kill_leftovers: bool = False
    idle_warn_s: Optional[float] = None
    idle_cancel_s: Optional[float] = None


@dataclass(frozen=True)
class Plan:
    gpus: list[GpuPlan]
    interval_s: float
    mps: Asked | None = None  # set if a private MPS daemon is to be started
    notices: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    policing: Policing = field(default_factory=Policing)
