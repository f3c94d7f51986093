"""A job's summary as its AdminComment: `JS1:`, and then JSON, gzipped and in base64.

The keys `gpus`, `total_time` and `nodes` are Jobstats' form, which reportseff reads too. They can't
say that a figure is unknown, so they are derived from our own key, `gpuhooks`, which can.
"""

from __future__ import annotations

import base64
import gzip
import json
import math
import zlib
from typing import Any

from gpuhooks.system import schema
from gpuhooks.system.data import dataclass, field, replace
from gpuhooks.system.errors import Failure

PREFIX = "JS1:"
# The database cuts a value at 65,535 bytes without a word, and its log of changes adds a few.
MAX_BYTES = 65_000
_MAX_JSON_BYTES = 4 * 2**20
_MAX_GPUS, _MAX_FIGURE = 256, 1e18
_OURS, _MIB = "gpuhooks", 2**20


class Undecodable(Failure):
    pass


@dataclass
class GpuFigures:
    """None means unknown."""

    minor: int | None = None
    index: int | None = None
    name: str | None = None
    util_pct: float | None = None
    sm_active_pct: float | None = None  # only where it stands in for that, as in MIG mode
    memory_peak_mib: float | None = None
    memory_total_mib: int | None = None
    energy_j: float | None = None
    energy_method: str | None = None
    energy_scope: str | None = None
    energy_missing_s: float | None = None
    energy_idle_j: float | None = None  # this and the next are of a shared GPU
    energy_unattributed_j: float | None = None
    energy_covers: str | None = None
    share: float = 1.0
    withheld: bool | None = None  # the site hid it from the job, so it counts in no mean

    @property
    def use_pct(self) -> float | None:
        return self.sm_active_pct if self.util_pct is None else self.util_pct


@dataclass
class NodeFigures:
    gpus: list[GpuFigures] = field(default_factory=list)
    duration_s: float | None = None
    complete: bool = True  # else no Epilog closed its record
    simulated: bool = False
    cpus: int | None = None
    cpu_s: float | None = None
    given_cpu_s: float | None = None
    memory_limit_mib: int | None = None
    memory_peak_mib: int | None = None
    memory_installed_mib: int | None = None  # only for a job that had no limit
    host_energy_j: float | None = None
    host_energy_source: str | None = None
    host_energy_covers: str | None = None
    host_energy_missing_s: float | None = None


@dataclass
class Unlisted:
    """The nodes of a very wide job whose own figures had no room. They count in the totals."""

    nodes: list[str] = field(default_factory=list)
    gpus: int = 0
    energy_j: float | None = None
    energy_partial: bool = False


@dataclass
class JobFigures:
    FORMAT = 1

    format: int = 1
    attempt: int = 0
    submitted_at: int | None = None  # the Submit of its row, which a requeue renews
    started_at: int | None = None
    elapsed_s: int = 0
    nodes: dict[str, NodeFigures] = field(default_factory=dict)
    unlisted: Unlisted | None = None
    missing_nodes: list[str] = field(default_factory=list)
    # These sum up the nodes, for whoever reads the value with a script.
    energy_j: float | None = None
    energy_partial: bool = False
    simulated: bool = False
    rewritten: bool = False  # some node has had to write its part again
    written_by: str = _OURS  # or jobstats

    @property
    def is_ours(self) -> bool:
        return self.written_by == _OURS

    def has(self, node: str) -> bool:
        return node in self.nodes or bool(self.unlisted and node in self.unlisted.nodes)

    def adding(self, parts: dict[str, NodeFigures], expected: list[str]) -> JobFigures:
        """With these nodes too, in a value that fits. `expected` are the job's nodes."""
        rest = self.unlisted or Unlisted()
        counted = set(rest.nodes)
        nodes = {name: part for name, part in (self.nodes | parts).items() if name not in counted}
        missing = dict.fromkeys(self.missing_nodes + expected)
        lacking = [name for name in missing if name not in nodes and name not in counted]
        simulated = self.simulated or any(part.simulated for part in parts.values())
        while True:
            gpus = [gpu for part in nodes.values() for gpu in part.gpus]
            merged = replace(
                self,
                nodes=nodes,
                unlisted=rest if rest.nodes else None,
                missing_nodes=lacking,
                energy_j=_sum([rest.energy_j, *(gpu.energy_j for gpu in gpus)]),
                energy_partial=bool(lacking) or rest.energy_partial or _is_partial(gpus),
                simulated=simulated,
            )
            if (size := len(encode(merged))) <= MAX_BYTES:
                return merged
            if not nodes:
                raise Failure(f"the names of the job's nodes alone pass {MAX_BYTES:,} bytes")
            names = list(nodes)
            out = names[min(len(names) * MAX_BYTES // size, len(names) - 1) :]
            gpus = [gpu for name in out for gpu in nodes.pop(name).gpus]
            rest = Unlisted(
                rest.nodes + out,
                rest.gpus + len(gpus),
                _sum([rest.energy_j, *(gpu.energy_j for gpu in gpus)]),
                rest.energy_partial or _is_partial(gpus),
            )


def _sum(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known), 3) if known else None


def _is_partial(gpus: list[GpuFigures]) -> bool:
    return any(gpu.energy_j is None or gpu.energy_missing_s for gpu in gpus)


def encode(job: JobFigures) -> str:
    measured = {name: node for name, node in job.nodes.items() if _measured(node)}
    shown = measured or job.nodes
    # reportseff 2.8 fails on a node that lacks a key. It takes 0 to mean "use sacct's own figure",
    # but would average a 0 with the other nodes' figures.
    has_cpu = all(node.cpus and node.cpu_s is not None for node in shown.values())
    has_memory = all(node.memory_peak_mib is not None for node in shown.values())
    count = sum(len(node.gpus) for node in job.nodes.values()) + (job.unlisted or Unlisted()).gpus
    data = {
        "gpus": count if measured else 0,
        "total_time": job.elapsed_s,
        "nodes": {name: _as_jobstats(node, has_cpu, has_memory) for name, node in shown.items()},
        _OURS: job,
    }
    text = json.dumps(data, default=_known, allow_nan=False, separators=(",", ":"))
    return PREFIX + base64.b64encode(gzip.compress(text.encode(), mtime=0)).decode()


def _known(figures: object) -> dict[str, object]:
    return {key: value for key, value in vars(figures).items() if value is not None}


def _measured(node: NodeFigures) -> dict[str, GpuFigures]:
    """By minor. reportseff would count a GPU that lacks a figure as 0."""
    has_minors = all(gpu.minor is not None for gpu in node.gpus)
    return {
        str(gpu.minor if has_minors else at): gpu
        for at, gpu in enumerate(node.gpus)
        if None not in (gpu.use_pct, gpu.memory_peak_mib)
        and gpu.memory_total_mib
        and not gpu.withheld
    }


def _as_jobstats(node: NodeFigures, has_cpu: bool, has_memory: bool) -> dict[str, object]:
    data: dict[str, object] = {
        "cpus": node.cpus if has_cpu else 0,
        "total_time": node.cpu_s if has_cpu else 0,
        "total_memory": _bytes(node.memory_limit_mib or node.memory_installed_mib or 1),
        "used_memory": _bytes(node.memory_peak_mib) if has_memory else 0,
    }
    if gpus := _measured(node).items():
        data["gpu_total_memory"] = {key: _bytes(gpu.memory_total_mib) for key, gpu in gpus}
        data["gpu_used_memory"] = {key: _bytes(gpu.memory_peak_mib) for key, gpu in gpus}
        data["gpu_utilization"] = {key: gpu.use_pct for key, gpu in gpus}
    return data


def _bytes(mib: float | None) -> int:
    return round((mib or 0) * _MIB)


def decode(value: str) -> JobFigures | None:
    """None for a value of another kind. Raise Undecodable if it only begins like a summary."""
    if not value.startswith(PREFIX) or value.removeprefix(PREFIX) in ("Short", "None"):
        return None
    try:
        data = json.loads(_unzipped(base64.b64decode(value.removeprefix(PREFIX), validate=True)))
        if not isinstance(data, dict):
            raise ValueError("it is not a JSON object")
        job = schema.decode(JobFigures, data[_OURS]) if _OURS in data else _of_jobstats(data)
        _check(job)
    except (ValueError, OverflowError, RecursionError, zlib.error) as error:
        raise Undecodable(str(error)) from None
    return job


def ours(value: str) -> JobFigures | None:
    """None also for a value that is damaged, or is a later release's: neither is ours to change."""
    try:
        found = decode(value)
    except Undecodable:
        return None
    return found if found and found.is_ours else None


def _unzipped(packed: bytes) -> bytes:
    stream = zlib.decompressobj(16 + zlib.MAX_WBITS)
    text = stream.decompress(packed, _MAX_JSON_BYTES)
    if not stream.eof:
        is_long = len(text) == _MAX_JSON_BYTES
        raise ValueError(
            f"it unpacks to over {_MAX_JSON_BYTES:,} bytes" if is_long else "it is cut"
        )
    return text


def _check(job: JobFigures) -> None:
    if not job.nodes:
        raise ValueError("it has no nodes")
    if any(len(node.gpus) > _MAX_GPUS for node in job.nodes.values()):
        raise ValueError(f"a node has more than the limit of {_MAX_GPUS} GPUs")
    gpus = [gpu for node in job.nodes.values() for gpu in node.gpus]
    for figures in (job, job.unlisted or Unlisted(), *job.nodes.values(), *gpus):
        for key, value in vars(figures).items():
            top = {"util_pct": 100, "sm_active_pct": 100, "share": 1}.get(key, _MAX_FIGURE)
            if type(value) in (int, float) and value and not 1e-9 <= value <= top:
                raise ValueError(f"its {key} is impossible")


def _of_jobstats(data: dict[str, Any]) -> JobFigures:
    elapsed_s = _number(data.get("total_time"))
    nodes = {}
    for name, node in _mapping(data.get("nodes")).items():
        node = _mapping(node)
        total, used, util = (
            _mapping(node.get(f"gpu_{key}"))
            for key in ("total_memory", "used_memory", "utilization")
        )
        cpus, cpu_s = _number(node.get("cpus")), _number(node.get("total_time"))
        nodes[name] = NodeFigures(
            gpus=[
                GpuFigures(
                    minor=int(key) if key.isdecimal() and len(key) < 9 else None,
                    util_pct=_number(util.get(key)),
                    memory_peak_mib=_mib(used.get(key)),
                    memory_total_mib=_mib(total.get(key)),
                )
                for key in total | used | util
            ],
            cpus=round(cpus) if cpus else None,
            cpu_s=cpu_s,
            given_cpu_s=cpus * elapsed_s if cpus and elapsed_s and cpu_s is not None else None,
            memory_limit_mib=_mib(node.get("total_memory")),
            memory_peak_mib=_mib(node.get("used_memory")),
        )
    return JobFigures(elapsed_s=round(elapsed_s or 0), nodes=nodes, written_by="jobstats")


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _number(value: Any) -> float | None:
    """Prometheus gives Jobstats NaN for a mean of no samples."""
    return value if type(value) in (int, float) and math.isfinite(value) else None


def _mib(value: object) -> int | None:
    return None if (size := _number(value)) is None else round(size / _MIB)
