"""Puts the nodes' receipts of `gpu-clock=auto` together into the job's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from gpuhooks.analysis.report.formatting import percent
from gpuhooks.analysis.report.governor_model import (
    ClockTime,
    GovernorReport,
    NodeGovernor,
    TriedClock,
)
from gpuhooks.analysis.report.nodes import fold, missing, natural
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import receipts
from gpuhooks.records.counter import MODULE
from gpuhooks.records.governor import NO_GAIN, Receipt
from gpuhooks.records.summary import GpuRecord, Summary


def governor_report(run: Run, suspended_s: float) -> GovernorReport | None:
    """None for a job that had no governor on any node whose record is here."""
    if not (governed := [gpu for n in run.nodes for gpu in n.gpus if receipts.is_governed(gpu)]):
        return None
    found = [(node, its) for node in run.nodes if (its := receipts.receipt_of(node))]
    short = [node.node for node in run.nodes if receipts.is_partial(node)]
    lacking, is_partial = sorted(short + missing(run.nodes), key=natural), bool(short)
    is_partial |= run.missing_count > 0
    if not found:
        return GovernorReport(True, lacking, fixed_withheld="nothing was measured")
    nodes = [_of_node(node, receipt, suspended_s) for node, receipt in found]
    nodes.sort(key=lambda node: (-(node.slowdown_pct or 0), natural(node.node)))
    # The errors come from the method, and are alike on all nodes, so they don't average out.
    saved_j, error_j = sum(n.saved_j for n in nodes), sum(n.saved_error_j for n in nodes)
    drawn_j = _all_of([joules for node, _ in found for joules in _drawn_j(node)])
    would_j = max(0, drawn_j + saved_j) if drawn_j else None
    states = Counter[str]()
    for node in nodes:
        states.update(node.state_s)
    why_not = "some of the job was not measured" if is_partial else _why_no_clock(run, nodes)
    fixed_mhz = None if why_not else max(node.fixed_mhz or 0 for node in nodes)
    return GovernorReport(
        partial=is_partial,
        partial_nodes=lacking,
        bound_pct=round(max(receipt.bound_pct for _, receipt in found), 3),
        saved_j=round(saved_j, 1),
        saved_error_j=round(error_j, 1),
        saved_pct=percent(saved_j, would_j),
        saved_error_pct=percent(error_j, would_j),
        slowdown_pct=nodes[0].slowdown_pct,
        slowdown_error_pct=nodes[0].slowdown_error_pct,
        # A node that never lowered its clock has no figure, and cost its host nothing.
        host_cost_j=_all_of([node.host_cost_j for node in nodes if node.clocks]),
        main_state=max(states, key=states.__getitem__, default=None),
        fixed_mhz=fixed_mhz,
        fixed_line=_line(run, governed[0], fixed_mhz) if fixed_mhz else None,
        fixed_withheld=why_not,
        nodes=nodes,
    )


def _of_node(node: Summary, receipt: Receipt, suspended_s: float) -> NodeGovernor:
    ran_s = min(receipt.until_s, (node.duration_s or receipt.until_s) - suspended_s)
    would_s = max(0, ran_s - receipt.lost_s)
    # The receipt also counts a clock that was asked for and could not be set.
    locked = receipt.clock_s if any(map(receipts.was_locked, node.gpus)) else {}
    longest = sorted(locked.items(), key=lambda item: -item[1])
    return NodeGovernor(
        node=node.node,
        state=receipt.state,
        clock_mhz=receipt.clock_mhz,
        until_s=receipt.until_s,
        state_s={state: round(seconds, 1) for state, seconds in receipt.state_s.items()},
        clocks=[ClockTime(mhz, round(seconds, 1)) for mhz, seconds in longest],
        saved_j=round(receipt.saved_j, 1),
        saved_error_j=round(receipt.saved_error_j, 1),
        slowdown_pct=percent(receipt.lost_s, would_s),
        slowdown_error_pct=percent(receipt.lost_error_s, would_s),
        host_cost_j=receipt.host_cost_j and round(receipt.host_cost_j, 1),
        reference_mhz=receipt.reference_mhz,
        reference_w=receipt.reference_w,
        curve=[TriedClock(**vars(point)) for point in receipt.curve],
        best_mhz=receipt.best_mhz,
        fixed_mhz=receipt.fixed_mhz,
    )


def _drawn_j(node: Summary) -> list[float | None]:
    """By each governed GPU, without a module's CPU, in the time that the receipt covers."""
    if receipts.is_partial(node):
        return [None]
    drawn = (gpu.energy for gpu in node.gpus if receipts.is_governed(gpu))
    return [
        (its.integrated_j if its.covers == MODULE else its.joules)
        if its and not its.missing_s
        else None
        for its in drawn
    ]


def _all_of(parts: Sequence[float | None]) -> float | None:
    """The sum, if every part is known."""
    return round(sum(filter(None, parts)), 1) if parts and None not in parts else None


def _why_no_clock(run: Run, nodes: Sequence[NodeGovernor]) -> str | None:
    if bare := {node.node for node in run.nodes if node.gpus} - {node.node for node in nodes}:
        return f"{fold(bare)} had no governor"
    if not (without := [node for node in nodes if not node.fixed_mhz]):
        return None
    first = without[0]
    where = f"on {first.node}, " * (len(nodes) > 1)
    if not first.curve:
        return f"{where}no lower clock was measured"
    if first.best_mhz:
        return f"{where}too much of the work needed full speed, or could not be measured"
    if NO_GAIN in first.state_s:
        return f"{where}for most of the work, no lower clock saved energy within the bound"
    return f"{where}it had not settled on a clock"


def _line(run: Run, gpu: GpuRecord, mhz: int) -> str:
    """Only a site with the plugin has the option, and a job that has used it shows that."""
    if run.job_id.startswith("run-"):
        return f"--gpu-clock={mhz}"
    is_option = gpu.settings["clock"].source == "option"
    return f"#SBATCH --gpu-clock={mhz}" if is_option else f'#SBATCH --comment="gpu-clock={mhz}"'
