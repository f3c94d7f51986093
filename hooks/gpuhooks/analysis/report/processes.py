"""A report's entries for the job's processes: each one, and grouped by name."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhooks.analysis.report.formatting import known, rounded
from gpuhooks.analysis.report.model import GpuReport, ProcessReport
from gpuhooks.analysis.report.nodes import natural
from gpuhooks.analysis.report.use_model import ProcessGroup
from gpuhooks.records.process_digest import digest_of, rank, util_mean_pct
from gpuhooks.records.summary import Summary
from gpuhooks.records.totals import ProcessSums, ProcessTotals

_OTHER_NAMES = "(others)"
_OnNode = tuple[str, ProcessSums]


def process_reports(nodes: Sequence[Summary]) -> list[ProcessReport]:
    found = [
        _process(node, process)
        for node in nodes
        if node.totals
        for process in node.totals.processes.values()
    ]
    return sorted(found, key=_rank)


def process_groups(nodes: Sequence[Summary], gpus: Sequence[GpuReport]) -> list[ProcessGroup]:
    parts = [(node.node, sums) for node in nodes for sums in digest_of(node.totals).groups]
    # Groups of one rank stay in the order of their first processes.
    parts.sort(key=lambda at: rank(at[1].gpu_memory_peak_mib, at[1].gpus, at[1].first_cpu_s))
    parts += [
        (node.node, ProcessSums(name or _OTHER_NAMES, its.count, its.cpu_s, its.rss_peak_mib))
        for node in nodes
        if node.totals
        for name, its in node.totals.folded.items()
    ]
    groups: dict[tuple[str, bool], list[_OnNode]] = {}
    for node, sums in parts:
        groups.setdefault((sums.name, bool(sums.gpus)), []).append((node, sums))
    places = {(gpu.node, gpu.uuid): gpu.place for gpu in gpus}
    return sorted((_group(name, its, places) for (name, _), its in groups.items()), key=_rank)


def _rank(entry: ProcessReport | ProcessGroup) -> tuple[float, bool, float]:
    return rank(entry.gpu_memory_peak_mib, entry.gpus, entry.cpu_s)


def _group(name: str, parts: list[_OnNode], places: dict[tuple[str, str], str]) -> ProcessGroup:
    every = [sums for _, sums in parts]
    on = {places.get((node, uuid), f"{node}:?") for node, sums in parts for uuid in sums.gpus}
    held = known(sums.gpu_memory_peak_mib for sums in every)
    util_pct, read = sum(s.util_sum_pct for s in every), sum(s.util_count for s in every)
    return ProcessGroup(
        name=name,
        count=sum(sums.count for sums in every),
        nodes=sorted({node for node, _ in parts}, key=natural),
        gpus=sorted(on, key=natural),
        gpu_memory_peak_mib=round(max(held)) if held else None,
        gpu_util_mean_pct=rounded(util_pct / read) if read else None,
        cpu_s=round(sum(sums.cpu_s for sums in every), 2),
        rss_peak_mib=max(sums.rss_peak_mib for sums in every),
    )


def _process(node: Summary, process: ProcessTotals) -> ProcessReport:
    return ProcessReport(
        node=node.node,
        pid=process.pid,
        user=process.user,
        name=process.name,
        gpus=process.gpus,
        gpu_memory_peak_mib=process.gpu_memory_peak_mib,
        gpu_util_mean_pct=util_mean_pct(process),
        cpu_s=process.cpu_s,
        rss_peak_mib=process.rss_peak_mib,
        first_seen_s=process.first_s,
        last_seen_s=process.last_s,
        command_line=process.command_line,
    )
