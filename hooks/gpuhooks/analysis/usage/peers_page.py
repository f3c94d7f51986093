"""The comparison of `gpuhooks node` as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuhooks.analysis.usage.peers import ComparedGpu, NodeReport
from gpuhooks.system.text import paint, printable, table

_HEADING = (
    "GPU", "Jobs", "Loaded h", "Clock MHz", "Temp C", "Throttled %", "Capped %", "Faults",
    "Failed restores",
)  # fmt: skip


def page(report: NodeReport) -> Iterator[str]:
    simulated = " (simulated)" if any(gpu.simulated for gpu in report.gpus) else ""
    yield f"Node {report.node}, jobs that ended {report.period}{simulated}"
    alike: dict[tuple[str | None, int], list[ComparedGpu]] = {}
    for gpu in report.gpus:
        alike.setdefault((gpu.name, gpu.peers.gpus), []).append(gpu)
    for (name, count), gpus in alike.items():
        others = f"in brackets, the median of its peers ({count})" if count else "it has no peers"
        yield printable(f"{name}: {others}")
        rows = [_HEADING, *(_row(gpu, report) for gpu in gpus)]
        yield from table(rows, right=range(1, len(_HEADING)))
    found = [f"GPU {_label(g, report)}: {each.message}" for g in report.gpus for each in g.findings]
    yield from [paint(printable(line), "yellow") for line in found] or ["No findings"]
    if report.scope_note:
        yield report.scope_note


def _label(gpu: ComparedGpu, report: NodeReport) -> str:
    """A GPU that was replaced has the same index as its successor."""
    if sum(other.nvml_index == gpu.nvml_index for other in report.gpus) > 1:
        return f"{gpu.nvml_index} {gpu.uuid[:12]}"
    return str(gpu.nvml_index)


def _row(gpu: ComparedGpu, report: NodeReport) -> Sequence[object]:
    peers = gpu.peers
    pairs = (
        (gpu.loaded_clock_mhz, peers.loaded_clock_mhz),
        (gpu.loaded_temperature_c, peers.loaded_temperature_c),
        (gpu.throttled_pct, peers.throttled_pct),
        (gpu.power_capped_pct, peers.power_capped_pct),
        (gpu.faults, peers.faults),
        (gpu.failed_restores, peers.failed_restores),
    )
    compared = (f"{_whole(ours)} ({_whole(theirs)})" for ours, theirs in pairs)
    return (_label(gpu, report), gpu.jobs, f"{gpu.loaded_hours:.1f}", *compared)


def _whole(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}"
