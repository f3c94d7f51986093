"""What policy decides for one job on one node."""

from __future__ import annotations

from gpuhooks.hardware.device import Settings
from gpuhooks.system.data import dataclass, field, replace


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
    withheld: bool = False  # not shown by the site's choice, rather than by the job's filter
    profiles: dict[str, str] = field(default_factory=dict)  # as in GpuRecord


@dataclass(frozen=True)
class Policing:
    """What the site does about a job's waste. Only enforce mode does anything."""

    kill_leftovers: bool = False
    idle_warn_s: float | None = None
    idle_cancel_s: float | None = None
    # Patterns that the job's QOS is still to be held against, since Slurm did not pass it.
    idle_exempt_qos: list[str] = field(default_factory=list)
    idle_unused_s: float | None = None

    @property
    def watches_idle(self) -> bool:
        return bool(self.idle_warn_s or self.idle_unused_s)


@dataclass(frozen=True)
class Governing:
    """The terms of `gpu-clock=auto`, for all of a job's GPUs on one node."""

    gpus: list[str]
    clocks_mhz: list[int]  # those that the rule allows, ascending
    top_mhz: int
    slowdown: float  # 0.05 for 5 %
    window_s: float
    has_other_nodes: bool


@dataclass(frozen=True)
class Plan:
    gpus: list[GpuPlan]
    interval_s: float
    mps: Asked | None = None  # set if a private MPS daemon is to be started
    notices: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    policing: Policing = field(default_factory=Policing)
    gres_mps: Asked | None = None  # set if the job is to join its GPUs' shared daemons
    mps_exclusive: bool = False  # whether either kind puts its GPUs in exclusive mode
    slices: dict[str, list[str]] = field(default_factory=dict)  # its MIG UUIDs, by their GPU's
    governing: Governing | None = None

    def refused(self, refusals: list[str]) -> Plan:
        gpus = [replace(gpu, settings=Settings()) for gpu in self.gpus]
        return replace(self, gpus=gpus, mps=None, gres_mps=None, governing=None, refusals=refusals)

    def with_mps(self, gpu: GpuPlan) -> GpuPlan:
        """Under MPS only the server should get a context, unless the job says otherwise."""
        daemon = self.mps or self.gres_mps
        if not (daemon and self.mps_exclusive and gpu.shown) or gpu.settings.compute_mode:
            return gpu
        # It is the site's choice, and MPS works without it: no reason to stop a job.
        asked = {**gpu.asked, "compute_mode": Asked("exclusive", "default", required=False)}
        return replace(gpu, asked=asked, settings=replace(gpu.settings, compute_mode="exclusive"))
