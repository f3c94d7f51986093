"""GPUs against the others of their model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from gpuhooks.analysis.json_form import JsonObject, fields_of
from gpuhooks.analysis.usage.ledgers import Ledgers
from gpuhooks.analysis.usage.medians import Medians
from gpuhooks.analysis.usage.period import Period
from gpuhooks.analysis.usage.records import Records
from gpuhooks.analysis.usage.stints import History, Stint, histories
from gpuhooks.slurm import hostlist
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_LEAST_LOADED_S = 60
_SLOW_PART, _HOT_C, _THROTTLED_POINTS = 0.05, 8, 5
_ALWAYS_SCORE = 9  # on top of 1, for a GPU that had a fault in every job
_NAMED = 5

_Key = tuple[str, str]  # A GPU's node and UUID.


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
    score: float  # 1 is just enough for a finding.


@dataclass
class ComparedGpu:
    node: str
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
    score: float = 0  # The sum of those of its findings.


@dataclass(frozen=True)
class NodeReport:
    node: str | None  # If one was named. Its GPUs are then in order, and else the worst is first.
    period: Period
    damaged_lines: int
    gpus: list[ComparedGpu]
    scope_note: str | None

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(gpu.node for gpu in self.gpus))

    def to_dict(self) -> JsonObject:
        return {
            "format": 1,
            "node": self.node,
            "nodes": self.nodes,
            **fields_of(self.period),
            "damaged_lines": self.damaged_lines,
            "gpus": [fields_of(gpu) for gpu in self.gpus],
        }


def node_report(
    ledgers: Ledgers, nodelist: str | None, period: Period, warn: Callable[[str], None]
) -> NodeReport:
    """With no list, it is of all the nodes."""
    node = hostlist.first(nodelist) if nodelist is not None else None
    names = None if nodelist is None else dict.fromkeys(hostlist.expand(nodelist))
    records = Records("node", ledgers, period)
    where = "any node" if nodelist is None else printable(nodelist, 80)
    if names and not any(name in names for name, _ in ledgers.node_folders):
        hint = ledgers.scope_note or "`gpuhooks usage --by node` lists those that it has."
        raise Failure(f"the ledger has no node {where}. {hint}")
    kinds: dict[tuple[str | None, bool], list[History]] = {}
    for gpu in histories(records, warn):
        kinds.setdefault((gpu[0].model, gpu[0].simulated), []).append(gpu)
    gpus = [
        kind.compared(gpu)
        for kind in map(_Kind, kinds.values())
        for gpu in kind.gpus
        if names is None or gpu[0].node in names
    ]
    if not gpus:
        raise Failure(f"no GPU job ended on {where} {period}; try an earlier --since")
    gpus.sort(key=lambda gpu: (gpu.node, gpu.nvml_index or 0, gpu.last_job_at))
    if names is None or len(names) > 1:
        node = None
        gpus.sort(key=lambda gpu: (-gpu.score, -max(_excesses(gpu))))
    with_jobs = {gpu.node for gpu in gpus}
    if silent := [name for name in names or () if name not in with_jobs]:
        more = f" and {len(silent) - _NAMED:,} more" if silent[_NAMED:] else ""
        warn(printable(f"no GPU job ended on {', '.join(silent[:_NAMED])}{more} in that time"))
    return NodeReport(node, period, records.damaged_lines, gpus, ledgers.scope_note)


def _key(gpu: History) -> _Key:
    return gpu[0].node, gpu[0].uuid


class _Kind:
    """All the GPUs of one model."""

    def __init__(self, gpus: list[History]) -> None:
        self.gpus = gpus
        self._on_node: dict[str, list[_Key]] = {}
        self._under: dict[str | None, list[Stint]] = {}  # By their limits.
        for gpu in gpus:
            self._on_node.setdefault(gpu[0].node, []).append(_key(gpu))
            for stint in gpu:
                self._under.setdefault(stint.limits, []).append(stint)
        self._overall = [Medians((_key(gpu), of(gpu)) for gpu in gpus) for of in _OVERALL]
        self._loaded = functools.cache(self._medians_under)

    def _medians_under(self, limits: str | None, figure: str) -> Medians:
        return Medians((_key([stint]), getattr(stint, figure)) for stint in self._under[limits])

    def compared(self, own: History) -> ComparedGpu:
        last = max(own, key=lambda stint: stint.last_at)
        # A node's GPUs share its cooling and its power, so they are peers only as a last resort.
        apart = self._on_node[last.node] if len(self._on_node) > 1 else [_key(own)]
        clock, peers_clock = self._under_load(own, apart, "clock_mhz")
        temperature, peers_temperature = self._under_load(own, apart, "temp_c")
        overall = (medians.without(apart) for medians in self._overall)
        gpu = ComparedGpu(
            node=last.node,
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
            faults=_faults(own),
            failed_restores=_failed_restores(own),
            last_fault=max(own, key=lambda stint: stint.last_fault_at or 0).last_fault,
            peers=Peers(len(self.gpus) - len(apart), peers_clock, peers_temperature, *overall),
        )
        gpu.findings += _findings(gpu)
        gpu.score = round(sum(finding.score for finding in gpu.findings), 2)
        return gpu

    def _under_load(
        self, own: History, apart: Sequence[_Key], figure: str
    ) -> tuple[float | None, float | None]:
        """The GPU's mean, and the peers' median under the same limits for the same times.

        A job that locked its clocks low must not make its GPU look slow.
        """
        ours = [(stint, value) for stint in own if (value := getattr(stint, figure)) is not None]
        matched, theirs = [], []
        for stint, value in ours:
            if (usual := self._loaded(stint.limits, figure).without(apart)) is not None:
                matched.append((stint, value))
                theirs.append((stint, usual))
        return _mean_by_time(matched or ours), _mean_by_time(theirs)


def _throttled_pct(gpu: History) -> float | None:
    return _pct_of_sampled(sum(stint.slowed_s for stint in gpu), gpu)


def _capped_pct(gpu: History) -> float | None:
    return _pct_of_sampled(sum(stint.capped_s for stint in gpu), gpu)


def _pct_of_sampled(seconds: float, gpu: History) -> float | None:
    sampled_s = sum(stint.sampled_s for stint in gpu)
    return 100 * seconds / sampled_s if sampled_s else None


def _faults(gpu: History) -> int:
    return sum(stint.faults for stint in gpu)


def _failed_restores(gpu: History) -> int:
    return sum(stint.failed_restores for stint in gpu)


_OVERALL = (_throttled_pct, _capped_pct, _faults, _failed_restores)  # In the order of Peers.


def _mean_by_time(values: Sequence[tuple[Stint, float]]) -> float | None:
    loaded_s = sum(stint.loaded_s for stint, _ in values)
    return sum(value * stint.loaded_s for stint, value in values) / loaded_s if loaded_s else None


def _excesses(gpu: ComparedGpu) -> tuple[float, float, float]:
    """How much slower, hotter and more throttled it is, in multiples of what makes a finding."""

    def excess(ours: float | None, theirs: float | None) -> float:
        if ours is None or theirs is None or gpu.loaded_hours * 3600 < _LEAST_LOADED_S:
            return 0
        return ours - theirs

    peers = gpu.peers
    slower = -excess(gpu.loaded_clock_mhz, peers.loaded_clock_mhz) / (peers.loaded_clock_mhz or 1)
    hotter = excess(gpu.loaded_temperature_c, peers.loaded_temperature_c)
    throttled = excess(gpu.throttled_pct, peers.throttled_pct)
    return slower / _SLOW_PART, hotter / _HOT_C, throttled / _THROTTLED_POINTS


def _findings(gpu: ComparedGpu) -> Iterator[GpuFinding]:
    slow, hot, throttled = _excesses(gpu)
    if slow > 1:
        text = f"its clock under load is {100 * slow * _SLOW_PART:.0f} % below its peers'"
        yield GpuFinding("slow", text, round(slow, 2))
    if hot > 1:
        text = f"under load it is {hot * _HOT_C:.0f} C hotter than its peers"
        yield GpuFinding("hot", text, round(hot, 2))
    if throttled > 1:
        text = f"heat or hardware slowed it {gpu.throttled_pct:.0f} % of the time"
        yield GpuFinding("throttled", text, round(throttled, 2))
    if count := gpu.faults:
        text = f"faults in {count} of {gpu.jobs} jobs, last in {gpu.last_fault}"
        yield GpuFinding("fault", text, round(1 + _ALWAYS_SCORE * count / gpu.jobs, 2))
    if count := gpu.failed_restores:
        text = f"its settings could not be put back after {count} of {gpu.jobs} jobs"
        yield GpuFinding("restore", text, round(1 + _ALWAYS_SCORE * count / gpu.jobs, 2))
