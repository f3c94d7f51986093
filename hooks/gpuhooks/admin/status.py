"""The node's state, as its files tell it. This never calls the driver."""

from __future__ import annotations

from dataclasses import dataclass, field

from gpuhooks.admin.ceilings import Ceilings, ceilings_of
from gpuhooks.node.capture import service
from gpuhooks.node.control import wake
from gpuhooks.node.control.claims import Claims, split_id
from gpuhooks.node.filing import ledger
from gpuhooks.node.filing.sink import ARCHIVE, SACCT, queued
from gpuhooks.node.health import register
from gpuhooks.node.logs import crashes
from gpuhooks.policy.config import Config
from gpuhooks.policy.health import SICK
from gpuhooks.system.layout import Layout


@dataclass
class ClaimStatus:
    job_id: str
    user: str | None
    state: str  # starting | running | unreadable
    gpus: list[str]
    problem: str | None  # why its file is refused
    auto_slowdown_pct: float | None = None  # the bound, if it has gpu-clock=auto


@dataclass
class GpuStatus:
    uuid: str
    simulated: bool
    in_force: str | None
    job_id: str | None
    changed: list[str] | None
    dirty: bool
    stuck: dict[str, str]
    problem: str | None  # why its journal is refused
    sources: dict[str, str] = field(default_factory=dict)  # of each setting in force


@dataclass
class SamplerStatus:
    running: bool
    needed: bool
    pid: int | None


@dataclass
class AilmentStatus:
    gpu: str  # as in GPU 2
    uuid: str | None
    level: str  # sick | degraded
    cause: str
    cure: str


@dataclass
class Status:
    """Its fields are the keys of `status --json`."""

    node: str
    mode: str
    claims: list[ClaimStatus]
    gpus: list[GpuStatus]
    sampler: SamplerStatus
    unclosed_jobs: list[str]
    unarchived_records: int
    ledger_waiting: bool
    sacct_waiting: int  # records
    crashes: list[crashes.Crash]
    ceiling: Ceilings
    ailments: list[AilmentStatus]

    @property
    def needs_repair(self) -> bool:
        sampler_is_missing = self.sampler.needed and not self.sampler.running
        is_dirty = any(gpu.dirty for gpu in self.gpus)
        return sampler_is_missing or is_dirty or not self.ceiling.is_well

    @property
    def is_well(self) -> bool:
        is_sick = any(ailment.level == SICK for ailment in self.ailments)
        has_torn_claim = any(claim.problem for claim in self.claims)
        return not (self.needs_repair or self.crashes or has_torn_claim or is_sick)


def status_of(layout: Layout, config: Config) -> Status:
    claims = Claims(layout)
    sampler = _sampler(claims)  # first, since it may wait
    uuids = sorted({*claims.journals.journalled(), *claims.journals.dirty()})
    return Status(
        node=layout.node,
        mode=config.mode,
        claims=[_claim(claims, name) for name in claims.live_ids()],
        gpus=[_gpu(claims, uuid) for uuid in uuids],
        sampler=sampler,
        unclosed_jobs=[split_id(name)[0] for name in claims.ended_ids()],
        unarchived_records=len(queued(layout, ARCHIVE)),
        ledger_waiting=ledger.waiting(layout, config.paths.archive, config.paths.ledger),
        sacct_waiting=len(queued(layout, SACCT)),
        crashes=crashes.load(layout).recent(),
        ceiling=ceilings_of(claims, config),
        ailments=[
            AilmentStatus(chart.name, chart.uuid, ailment.level, ailment.cause, ailment.cure)
            for chart in register.load(layout).gpus
            for ailment in chart.ailments
        ],
    )


def _sampler(claims: Claims) -> SamplerStatus:
    def is_needed() -> bool:
        return any(claim.sampled for claim in claims.live())

    layout, needed = claims.layout, is_needed()
    running = service.comes_up(layout) if needed else wake.poke(layout)
    pid = service.announced_pid(layout) if running else None
    return SamplerStatus(running, needed and is_needed(), pid)


def _claim(claims: Claims, name: str) -> ClaimStatus:
    job_id = split_id(name)[0]
    if (claim := claims.load(name)) is None:
        return ClaimStatus(job_id, None, "unreadable", [], claims.problem(name))
    state = "running" if claim.started else "starting"
    bound = round(100 * claim.governing.slowdown, 6) if claim.governing else None
    return ClaimStatus(job_id, claim.job.user, state, [gpu.uuid for gpu in claim.gpus], None, bound)


def _gpu(claims: Claims, uuid: str) -> GpuStatus:
    journal, stuck = claims.journals.load(uuid), claims.journals.stuck(uuid)
    if journal is None:
        problem = claims.journals.problem(uuid)
        return GpuStatus(uuid, False, None, None, None, True, stuck or {}, problem)
    return GpuStatus(
        uuid=uuid,
        simulated=journal.simulation is not None,
        in_force=str(journal.in_force),
        job_id=split_id(journal.holder)[0] if journal.holder else None,
        changed=sorted(journal.before),
        dirty=stuck is not None,
        stuck=stuck or {},
        problem=None,
        sources=journal.timeline_entry(at_s=0).sources,
    )
