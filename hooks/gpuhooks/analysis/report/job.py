"""One run of a job, over all its nodes, as `gpuhooks report --json` gives it."""

from __future__ import annotations

from typing import Any

from gpuhooks.analysis.report.findings import findings
from gpuhooks.analysis.report.nodes import fold, missing, natural, windows
from gpuhooks.analysis.report.parts import Report as Report
from gpuhooks.analysis.report.parts import gpu_part, process_part
from gpuhooks.records.summary import COMPLETE, RUNNING, Summary
from gpuhooks.system.data import dataclass, field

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
        """From the first node's Prolog to the last one's Epilog."""
        start = self.started_at
        return round(
            max(node.started_at - start + (node.duration_s or 0) for node in self.nodes), 3
        )

    @property
    def running(self) -> bool:
        return any(node.state == RUNNING for node in self.nodes)

    @property
    def missing_count(self) -> int:
        """Of nodes with no record here. A record may give their number without their names."""
        unnamed = max(node.node_count for node in self.nodes) - len(self.nodes)
        return max(unnamed, len(missing(self.nodes)))

    @property
    def array_ids(self) -> tuple[str | None, str | None]:
        return self.any_node("array_job_id"), self.any_node("array_task_id")

    def any_node(self, name: str) -> Any:
        """The value from the first node that knows it. A failure beats a success."""
        values = [getattr(node, name) for node in self.nodes]
        return next((v for v in values if v), next((v for v in values if v is not None), None))


def build_report(run: Run, exact: bool = False) -> Report:
    """With `exact`, phases are measured from every sample, however many."""
    nodes = sorted(run.nodes, key=lambda node: natural(node.node))
    gpus = [gpu_part(node, gpu) for node in nodes for gpu in node.gpus]
    processes = [
        process_part(node, process)
        for node in nodes
        for process in (node.totals.processes.values() if node.totals else ())
    ]
    processes.sort(key=lambda p: (-(p["gpu_memory_peak_mib"] or 0), not p["gpus"], -p["cpu_s"]))
    joules = [gpu["energy_j"] for gpu in gpus if gpu["energy_j"] is not None]
    all_there = not run.missing_count
    ended = all(node.state == COMPLETE for node in nodes)
    report = {"format": 1, **{name: run.any_node(name) for name in _COPIED}}
    # A node that a shrink drops has its Epilog at once, with a status that is not the job's.
    node_windows = windows(nodes)
    stayed = Run([node for node, its in zip(nodes, node_windows) if not its["left_early"]])
    report |= {name: stayed.any_node(name) for name in ("exit_code", "exit_signal")}
    if report["exit_code"]:  # Slurm's word beats that of the job's own tasks
        report["ended_by"] = None
    if run.running:
        report["exit_code"] = report["exit_code"] or None
    if run.folders:  # the TaskEpilog gives none, and is spared the import
        from gpuhooks.analysis.report.phases import phases

        report |= phases(run, exact)
    return report | {
        "exit_code": None if report["exit_signal"] or report["ended_by"] else report["exit_code"],
        "complete": ended and all_there,
        "running": run.running,
        "started_at": round(run.started_at, 3),
        "duration_s": run.duration_s,
        "nodes": [node.node for node in nodes],
        "missing_nodes": missing(nodes),
        "node_windows": node_windows,
        "energy_j": round(sum(joules), 3) if joules else None,
        "energy_partial": len(joules) < len(gpus) or not all_there,
        "notices": list(dict.fromkeys(text for node in nodes for text in node.notices)),
        "refusals": list(dict.fromkeys(text for node in nodes for text in node.refusals)),
        "gpus": gpus,
        "processes": processes,
        "findings": findings(nodes) + _missing_nodes(run),
    }


def label(report: Report) -> str:
    """The id as squeue shows it."""
    array = report["array_job_id"], report["array_task_id"]
    return "_".join(array) if all(array) else str(report["job_id"])


def _missing_nodes(run: Run) -> list[Report]:
    if not (count := run.missing_count):
        return []
    names, here = missing(run.nodes), len(run.nodes)
    message = f"records of only {here} of the job's {here + count} nodes are here"
    return [
        {
            "kind": "gap",
            "message": f"{fold(names)}: missing; {message}" if names else message,
            "severity": "warning",
            "nodes": names,
            "gpus": [],
            **dict.fromkeys(("duration_s", "gpu_hours", "energy_j")),
            "advice": "they may be on their way to the archive: try gpuhooks report --wait",
        }
    ]
