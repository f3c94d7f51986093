"""One node's GPUs against the others of their model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from gpuhooks.analysis.json_form import JsonObject, fields_of
from gpuhooks.analysis.report.formatting import known
from gpuhooks.analysis.usage.ledgers import Ledgers, Records
from gpuhooks.analysis.usage.period import Period
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_COLUMNS = {
    "gpus": 'STRUCT(uuid VARCHAR, "index" INTEGER, model VARCHAR, limits VARCHAR, '
    "sampled_s DOUBLE, loaded_s DOUBLE, clock_mhz DOUBLE, temp_c DOUBLE, slowed_s DOUBLE, "
    "capped_s DOUBLE, faults VARCHAR[], restore_failed BOOLEAN)[]"
}
# The columns are in the order of the fields of _Stint.
_STINTS = """
    SELECT node, uuid, model, simulated, limits, arg_max("index", started_at) AS "index",
        max(started_at) AS last_at, count(*) AS jobs,
        coalesce(sum(sampled_s), 0) AS sampled_s, coalesce(sum(loaded_s), 0) AS loaded_s,
        sum(clock_mhz * loaded_s) / nullif(sum(loaded_s) FILTER (clock_mhz IS NOT NULL), 0)
            AS clock_mhz,
        sum(temp_c * loaded_s) / nullif(sum(loaded_s) FILTER (temp_c IS NOT NULL), 0) AS temp_c,
        coalesce(sum(slowed_s), 0) AS slowed_s, coalesce(sum(capped_s), 0) AS capped_s,
        count(*) FILTER (len(faults) > 0) AS faults,
        count(*) FILTER (restore_failed) AS failed_restores,
        arg_max('job ' || job_id || ': ' || faults[1], started_at) AS last_fault,
        max(started_at) FILTER (len(faults) > 0) AS last_fault_at
    FROM (
        SELECT node, job_id, started_at, coalesce(simulated, false) AS simulated,
            unnest(gpus, recursive := true)
        FROM records
    )
    WHERE uuid IS NOT NULL
    GROUP BY node, uuid, model, simulated, limits
"""
_LEAST_LOADED_S = 60
_SLOW_PART, _HOT_C, _THROTTLED_POINTS = 0.05, 8, 5


@dataclass
class _Stint:
    """All that one GPU did under one set of limits."""

    node: str
    uuid: str
    model: str | None
    simulated: bool
    limits: str | None
    index: int | None
    last_at: float
    jobs: int
    sampled_s: float
    loaded_s: float
    clock_mhz: float | None
    temp_c: float | None
    slowed_s: float
    capped_s: float
    faults: int
    failed_restores: int
    last_fault: str | None
    last_fault_at: float | None


_History = list[_Stint]  # The stints of one GPU.


@dataclass(frozen=True)
class Peers:
    """How many other GPUs of the model there are, and their medians."""

    gpus: int
    loaded_clock_mhz: float | None
    loaded_temperature_c: float | None
    throttled_pct: float | None
    power_capped_pct: float | None
    faults: float | None
    failed_restores: float | None


@dataclass(frozen=True)
class GpuFinding:
    kind: str
    message: str


@dataclass
class ComparedGpu:
    nvml_index: int | None
    uuid: str
    name: str | None
    simulated: bool
    jobs: int
    last_job_at: float
    loaded_hours: float
    loaded_clock_mhz: float | None
    loaded_temperature_c: float | None
    throttled_pct: float | None
    power_capped_pct: float | None
    faults: int
    failed_restores: int
    last_fault: str | None
    peers: Peers
    findings: list[GpuFinding] = field(default_factory=list)


@dataclass(frozen=True)
class NodeReport:
    node: str
    period: Period
    damaged_lines: int
    gpus: list[ComparedGpu]
    scope_note: str | None

    def to_dict(self) -> JsonObject:
        return {
            "format": 1,
            "node": self.node,
            **fields_of(self.period),
            "damaged_lines": self.damaged_lines,
            "gpus": [fields_of(gpu) for gpu in self.gpus],
        }


def node_report(
    ledgers: Ledgers, node: str, period: Period, warn: Callable[[str], None]
) -> NodeReport:
    records = Records("node", ledgers, period)
    if node not in (name for name, _ in ledgers.node_folders):
        hint = ledgers.scope_note or "`gpuhooks usage --by node` lists those that it has."
        raise Failure(f"the ledger has no node {printable(node, 80)}. {hint}")
    records.load(_COLUMNS, warn)
    if not (gpus := _compare([_Stint(*row) for row in records.query(_STINTS)], node)):
        raise Failure(f"no GPU job ended on {node} {period}; try an earlier --since")
    return NodeReport(node, period, records.damaged_lines, gpus, ledgers.scope_note)


def _compare(stints: Iterable[_Stint], node: str) -> list[ComparedGpu]:
    gpus: dict[tuple[str, str], _History] = {}
    for stint in stints:
        gpus.setdefault((stint.node, stint.uuid), []).append(stint)
    compared = []
    for own in (history for (name, _), history in gpus.items() if name == node):
        alike = [gpu for gpu in gpus.values() if gpu is not own and _kind(gpu) == _kind(own)]
        # A node's GPUs share its cooling and its power, so they are the last resort.
        compared.append(_compared(own, [gpu for gpu in alike if gpu[0].node != node] or alike))
    return sorted(compared, key=lambda gpu: (gpu.nvml_index or 0, gpu.last_job_at))


def _kind(gpu: _History) -> tuple[str | None, bool]:
    return gpu[0].model, gpu[0].simulated


def _compared(own: _History, peers: Sequence[_History]) -> ComparedGpu:
    last = max(own, key=lambda stint: stint.last_at)
    clock, peers_clock = _under_load(own, peers, lambda stint: stint.clock_mhz)
    temperature, peers_temperature = _under_load(own, peers, lambda stint: stint.temp_c)
    gpu = ComparedGpu(
        nvml_index=last.index,
        uuid=last.uuid,
        name=last.model,
        simulated=last.simulated,
        jobs=sum(stint.jobs for stint in own),
        last_job_at=last.last_at,
        loaded_hours=sum(stint.loaded_s for stint in own) / 3600,
        loaded_clock_mhz=clock,
        loaded_temperature_c=temperature,
        throttled_pct=_throttled_pct(own),
        power_capped_pct=_capped_pct(own),
        faults=sum(stint.faults for stint in own),
        failed_restores=sum(stint.failed_restores for stint in own),
        last_fault=max(own, key=lambda stint: stint.last_fault_at or 0).last_fault,
        peers=Peers(
            gpus=len(peers),
            loaded_clock_mhz=peers_clock,
            loaded_temperature_c=peers_temperature,
            throttled_pct=_median(map(_throttled_pct, peers)),
            power_capped_pct=_median(map(_capped_pct, peers)),
            faults=_median(sum(stint.faults for stint in peer) for peer in peers),
            failed_restores=_median(sum(s.failed_restores for s in peer) for peer in peers),
        ),
    )
    gpu.findings += _findings(gpu)
    return gpu


def _median(values: Iterable[float | None]) -> float | None:
    return median(found) if (found := known(values)) else None


def _throttled_pct(gpu: _History) -> float | None:
    return _pct_of_sampled(sum(stint.slowed_s for stint in gpu), gpu)


def _capped_pct(gpu: _History) -> float | None:
    return _pct_of_sampled(sum(stint.capped_s for stint in gpu), gpu)


def _pct_of_sampled(seconds: float, gpu: _History) -> float | None:
    sampled_s = sum(stint.sampled_s for stint in gpu)
    return 100 * seconds / sampled_s if sampled_s else None


def _under_load(
    own: _History, peers: Sequence[_History], value_of: Callable[[_Stint], float | None]
) -> tuple[float | None, float | None]:
    """The GPU's mean, and the peers' median under the same limits for the same times.

    A job that locked its clocks low must not make its GPU look slow.
    """
    ours = [(stint, value) for stint in own if (value := value_of(stint)) is not None]
    matched, theirs = [], []
    for stint, value in ours:
        same_limits = (other for peer in peers for other in peer if other.limits == stint.limits)
        if (usual := _median(map(value_of, same_limits))) is not None:
            matched.append((stint, value))
            theirs.append((stint, usual))
    return _mean_by_time(matched or ours), _mean_by_time(theirs)


def _mean_by_time(values: Sequence[tuple[_Stint, float]]) -> float | None:
    loaded_s = sum(stint.loaded_s for stint, _ in values)
    return sum(value * stint.loaded_s for stint, value in values) / loaded_s if loaded_s else None


def _findings(gpu: ComparedGpu) -> Iterator[GpuFinding]:
    def excess(ours: float | None, theirs: float | None) -> float:
        if ours is None or theirs is None or gpu.loaded_hours * 3600 < _LEAST_LOADED_S:
            return 0
        return ours - theirs

    peers = gpu.peers
    slower = -excess(gpu.loaded_clock_mhz, peers.loaded_clock_mhz) / (peers.loaded_clock_mhz or 1)
    if slower > _SLOW_PART:
        yield GpuFinding("slow", f"its clock under load is {100 * slower:.0f} % below its peers'")
    if (hotter := excess(gpu.loaded_temperature_c, peers.loaded_temperature_c)) > _HOT_C:
        yield GpuFinding("hot", f"under load it is {hotter:.0f} C hotter than its peers")
    if excess(gpu.throttled_pct, peers.throttled_pct) > _THROTTLED_POINTS:
        text = f"heat or hardware slowed it {gpu.throttled_pct:.0f} % of the time"
        yield GpuFinding("throttled", text)
    if gpu.faults:
        jobs = f"{gpu.faults} of {gpu.jobs} jobs"
        yield GpuFinding("fault", f"faults in {jobs}, last in {gpu.last_fault}")
    if gpu.failed_restores:
        jobs = f"{gpu.failed_restores} of {gpu.jobs} jobs"
        yield GpuFinding("restore", f"its settings could not be put back after {jobs}")
