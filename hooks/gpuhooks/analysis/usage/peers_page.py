"""The comparison of `gpuhooks node` as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from gpuhooks.analysis.usage.peers import ComparedGpu, NodeReport
from gpuhooks.system.text import paint, printable, table

_HEADING = (
    "GPU", "Jobs", "Loaded h", "Clock MHz", "Temp C", "Throttled %", "Capped %", "Faults",
    "Failed restores",
)  # fmt: skip
_Labels = dict[tuple[str, str], str]  # By node and UUID.


def page(report: NodeReport, limit: int) -> Iterator[str]:
    """The limit is for many nodes. 0 shows all their GPUs."""
    simulated = " (simulated)" if any(gpu.simulated for gpu in report.gpus) else ""
    count = len(report.nodes)
    nodes = f"Node {report.node}" if report.node else f"{count:,} node{'s' * (count > 1)}"
    yield f"{nodes}, jobs that ended {report.period}{simulated}"
    labels = _labels(report)
    shown = report.gpus if report.node else report.gpus[: limit or None]
    yield from _by_model(shown, labels) if report.node else _ranking(shown, labels)
    found = [f"{_name(g, labels, report)}: {each.message}" for g in shown for each in g.findings]
    yield from [paint(printable(line), "yellow") for line in found] or ["No findings"]
    if rest := report.gpus[len(shown) :]:
        more = sum(bool(gpu.findings) for gpu in rest)
        yield f"Of the other {len(rest):,} GPUs, {more:,} have findings; -n 0 shows them all."
    if report.scope_note:
        yield report.scope_note


def _by_model(gpus: Sequence[ComparedGpu], labels: _Labels) -> Iterator[str]:
    alike: dict[tuple[str | None, int], list[ComparedGpu]] = {}
    for gpu in gpus:
        alike.setdefault((gpu.name, gpu.peers.gpus), []).append(gpu)
    for (name, count), its in alike.items():
        others = f"in brackets, the median of its peers ({count})" if count else "it has no peers"
        yield printable(f"{name}: {others}")
        rows = [_HEADING, *(_row(gpu, labels) for gpu in its)]
        yield from table(rows, right=range(1, len(_HEADING)))


def _ranking(gpus: Sequence[ComparedGpu], labels: _Labels) -> Iterator[str]:
    yield "The worst GPUs first; in brackets, the median of each one's peers"
    rows: list[Sequence[object]] = [("Node", *_HEADING, "Score", "Model")]
    rows += [(gpu.node, *_row(gpu, labels), f"{gpu.score:.1f}", gpu.name) for gpu in gpus]
    yield from table(rows, right=range(2, len(_HEADING) + 2))


def _labels(report: NodeReport) -> _Labels:
    """A GPU that was replaced has the same index as its successor."""
    counts = Counter((gpu.node, gpu.nvml_index) for gpu in report.gpus)
    return {
        (gpu.node, gpu.uuid): f"{gpu.nvml_index} {gpu.uuid[:12]}"
        if counts[gpu.node, gpu.nvml_index] > 1
        else str(gpu.nvml_index)
        for gpu in report.gpus
    }


def _name(gpu: ComparedGpu, labels: _Labels, report: NodeReport) -> str:
    return f"{'' if report.node else f'{gpu.node} '}GPU {labels[gpu.node, gpu.uuid]}"


def _row(gpu: ComparedGpu, labels: _Labels) -> Sequence[object]:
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
    return (labels[gpu.node, gpu.uuid], gpu.jobs, f"{gpu.loaded_hours:.1f}", *compared)


def _whole(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}"
