"""One run of a job, over all its nodes, as `gpuhooks report --json` gives it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gpuhooks.analysis.findings import findings
from gpuhooks.records.summary import COMPLETE, RUNNING, GpuRecord, Setting, Summary
from gpuhooks.records.totals import GpuTotals, ProcessTotals, Stat

Report = dict[str, Any]
_COPIED = (
    "cluster", "job_id", "attempt", "name", "array_job_id", "array_task_id", "user", "partition",
    "account", "simulated", "exit_code", "exit_signal", "ended_by", "interval_s",
)  # fmt: skip


@dataclass
class Run:
    nodes: list[Summary]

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
    gpus = [_gpu(node, gpu) for node in nodes for gpu in node.gpus]
    processes = [
        _process(node, process)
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
        "findings": [{"kind": kind, "message": message} for kind, message in findings(nodes)],
    }


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 1)


def _gpu(node: Summary, gpu: GpuRecord) -> Report:
    seen = (node.totals.gpus.get(gpu.uuid) if node.totals else None) or GpuTotals()
    energy = gpu.energy

    def stat(column: str) -> Stat:
        return seen.stats.get(column, Stat())

    watts = stat("power_w").mean
    if energy and node.duration_s and not seen.failing:
        watts = energy.joules / node.duration_s
    return {
        "node": node.node,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "nvml_index": gpu.nvml_index,
        "minor": gpu.minor,
        "mig_uuids": gpu.mig_uuids,
        "samples": seen.samples,
        "energy_j": energy and energy.joules,
        "energy_method": energy and energy.method,
        "energy_scope": energy and energy.scope,
        "energy_integrated_j": energy and energy.integrated_j,
        "power_mean_w": _rounded(watts),
        "power_peak_w": _rounded(stat("power_w").peak),
        "power_default_w": gpu.power_default_w,
        "util_mean_pct": _rounded(stat("util_pct").mean),
        "sm_active_mean_pct": _rounded(stat("sm_active_pct").mean),
        "tensor_active_mean_pct": _rounded(stat("tensor_active_pct").mean),
        "dram_active_mean_pct": _rounded(stat("dram_active_pct").mean),
        "memory_peak_mib": stat("memory_used_mib").peak,
        "memory_total_mib": gpu.memory_total_mib,
        "sm_clock_mean_mhz": _rounded(stat("sm_clock_mhz").mean),
        "mem_clock_mean_mhz": _rounded(stat("mem_clock_mhz").mean),
        "temperature_peak_c": stat("gpu_temp_c").peak,
        "settings": {name: _setting(setting) for name, setting in gpu.settings.items()},
        "series": {name: [*map(_rounded, s.means())] for name, s in seen.series.items()},
    }


def _setting(setting: Setting) -> Report:
    applied = setting.applied and {k: v for k, v in vars(setting.applied).items() if v is not None}
    return {**vars(setting), "applied": applied}


def _process(node: Summary, process: ProcessTotals) -> Report:
    found = {
        "node": node.node,
        "pid": process.pid,
        "user": process.user,
        "name": process.name,
        "gpus": process.gpus,
        "gpu_memory_peak_mib": process.gpu_memory_peak_mib,
        "gpu_util_mean_pct": _rounded(process.gpu_util.mean),
        "cpu_s": process.cpu_s,
        "rss_peak_mib": process.rss_peak_mib,
        "first_seen_s": process.first_s,
        "last_seen_s": process.last_s,
    }
    return found | ({"command_line": process.command_line} if process.command_line else {})
