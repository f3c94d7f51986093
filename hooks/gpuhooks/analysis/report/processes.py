"""A report's entries for the job's processes: each one, and grouped by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuhooks.analysis.report.formatting import known, mean, rounded
from gpuhooks.analysis.report.model import GpuReport, ProcessReport
from gpuhooks.analysis.report.nodes import natural
from gpuhooks.analysis.report.use_model import ProcessGroup
from gpuhooks.records.summary import Summary
from gpuhooks.records.totals import FoldedProcesses, ProcessTotals

_OTHER_NAMES = "(others)"


@dataclass
class _Group:
    listed: list[ProcessReport] = field(default_factory=list)
    folded: list[FoldedProcesses] = field(default_factory=list)
    nodes: set[str] = field(default_factory=set)


def process_reports(nodes: Sequence[Summary]) -> list[ProcessReport]:
    found = [
        _process(node, process)
        for node in nodes
        if node.totals
        for process in node.totals.processes.values()
    ]
    return sorted(found, key=_rank)


def process_groups(
    nodes: Sequence[Summary], processes: Sequence[ProcessReport], gpus: Sequence[GpuReport]
) -> list[ProcessGroup]:
    """A trainer and the loaders that it forks have one name, so those on a GPU are kept apart."""
    groups: dict[tuple[str, bool], _Group] = {}
    for process in processes:
        group = groups.setdefault((process.name, bool(process.gpus)), _Group())
        group.listed.append(process)
        group.nodes.add(process.node)
    for node in nodes:
        for name, folded in node.totals.folded.items() if node.totals else ():
            group = groups.setdefault((name or _OTHER_NAMES, False), _Group())
            group.folded.append(folded)
            group.nodes.add(node.node)
    places = {(gpu.node, gpu.uuid): gpu.place for gpu in gpus}
    return sorted((_group(name, its, places) for (name, _), its in groups.items()), key=_rank)


def _rank(entry: ProcessReport | ProcessGroup) -> tuple[float, bool, float]:
    """Those that held the most GPU memory come first."""
    return -(entry.gpu_memory_peak_mib or 0), not entry.gpus, -entry.cpu_s


def _group(name: str, group: _Group, places: dict[tuple[str, str], str]) -> ProcessGroup:
    listed = group.listed
    every: list[ProcessReport | FoldedProcesses] = [*listed, *group.folded]
    on = {places.get((p.node, uuid), f"{p.node}:?") for p in listed for uuid in p.gpus}
    held = known(process.gpu_memory_peak_mib for process in listed)
    return ProcessGroup(
        name=name,
        count=len(listed) + sum(folded.count for folded in group.folded),
        nodes=sorted(group.nodes, key=natural),
        gpus=sorted(on, key=natural),
        gpu_memory_peak_mib=round(max(held)) if held else None,
        gpu_util_mean_pct=rounded(mean(process.gpu_util_mean_pct for process in listed)),
        cpu_s=round(sum(each.cpu_s for each in every), 2),
        rss_peak_mib=max(each.rss_peak_mib for each in every),
    )


def _process(node: Summary, process: ProcessTotals) -> ProcessReport:
    util_pct = process.gpu_util.mean
    return ProcessReport(
        node=node.node,
        pid=process.pid,
        user=process.user,
        name=process.name,
        gpus=process.gpus,
        gpu_memory_peak_mib=process.gpu_memory_peak_mib,
        gpu_util_mean_pct=None if process.gpu_util_missed and not util_pct else rounded(util_pct),
        cpu_s=process.cpu_s,
        rss_peak_mib=process.rss_peak_mib,
        first_seen_s=process.first_s,
        last_seen_s=process.last_s,
        command_line=process.command_line,
    )
