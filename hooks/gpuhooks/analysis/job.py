"""One run of a job, over all its nodes, as `gpuhooks report --json` gives it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from gpuhooks.analysis.findings import findings
from gpuhooks.analysis.parts import Report as Report
from gpuhooks.analysis.parts import gpu_part, process_part
from gpuhooks.records.summary import COMPLETE, RUNNING, Summary

_COPIED = (
    "cluster", "job_id", "attempt", "name", "array_job_id", "array_task_id", "user", "partition",
    "account", "simulated", "exit_code", "exit_signal", "ended_by", "interval_s",
    "config_path", "config_sha256",
)  # fmt: skip


@dataclass
class Run:
    nodes: list[Summary]
    folders: dict[str, str] = field(default_factory=dict)  # each node's record

    @property
    def started_at(self) -> float:
        return min(node.started_at for node in self.nodes)

    @property
    def duration_s(self) -> float:
        return max(node.duration_s or 0 for node in self.nodes)

    @property
    def array_ids(self) -> tuple[str | None, str | None]:
        return self.any_node("array_job_id"), self.any_node("array_task_id")

    def any_node(self, name: str) -> Any:
        """The value from the first node that knows it. A failure beats a success."""
        values = [getattr(node, name) for node in self.nodes]
        return next((v for v in values if v), next((v for v in values if v is not None), None))


def build_report(run: Run) -> Report:
    nodes = sorted(run.nodes, key=lambda node: (len(node.node), node.node))
    gpus = [gpu_part(node, gpu) for node in nodes for gpu in node.gpus]
    processes = [
        process_part(node, process)
        for node in nodes
        for process in (node.totals.processes.values() if node.totals else ())
    ]
    processes.sort(key=lambda p: (-(p["gpu_memory_peak_mib"] or 0), not p["gpus"], -p["cpu_s"]))
    joules = [gpu["energy_j"] for gpu in gpus if gpu["energy_j"] is not None]
    all_there = len(nodes) >= max(node.node_count for node in nodes)
    ended = all(node.state == COMPLETE for node in nodes)
    report = {"format": 1, **{name: run.any_node(name) for name in _COPIED}}
    if report["exit_code"]:  # Slurm's word beats that of the job's own tasks
        report["ended_by"] = None
    return report | {
        "exit_code": None if report["exit_signal"] or report["ended_by"] else report["exit_code"],
        "complete": ended and all_there,
        "running": any(node.state == RUNNING for node in nodes),
        "started_at": round(run.started_at, 3),
        "duration_s": run.duration_s,
        "nodes": [node.node for node in nodes],
        "energy_j": round(sum(joules), 3) if joules else None,
        "energy_partial": len(joules) < len(gpus) or not all_there,
        "notices": list(dict.fromkeys(text for node in nodes for text in node.notices)),
        "refusals": list(dict.fromkeys(text for node in nodes for text in node.refusals)),
        "gpus": gpus,
        "processes": processes,
        "findings": findings(nodes) + _missing_nodes(nodes),
    }


def _missing_nodes(nodes: list[Summary]) -> list[Report]:
    if (expected := max(node.node_count for node in nodes)) <= len(nodes):
        return []
    message = f"records of only {len(nodes)} of the job's {expected} nodes are here"
    return [{"kind": "gap", "message": message}]
