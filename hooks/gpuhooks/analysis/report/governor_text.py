"""The receipt of `gpu-clock=auto` in words, for the terminal and the HTML page alike."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhooks.analysis.report.formatting import count, joules
from gpuhooks.analysis.report.governor_model import GovernorReport, NodeGovernor
from gpuhooks.analysis.report.model import GpuReport, JobReport
from gpuhooks.analysis.report.nodes import fold
from gpuhooks.analysis.report.use_model import Suggestion
from gpuhooks.records.governor import HOLDING, REASONS
from gpuhooks.system.text import duration, printable

NEXT_TIME = "For the same work, a fixed clock would do in place of auto:"
_NO_RECEIPT = "what it saved and cost is unknown, as the sampler has left no receipt"
_NAMED_CLOCKS, _NOTABLE_PART = 2, 0.1


def facts(report: JobReport, its: GovernorReport) -> list[tuple[str, str]]:
    """Each has a label and its text."""
    if not its.nodes:
        return [("Auto clock", _NO_RECEIPT)]
    head = f"for a slowdown of at most {its.bound_pct:g} %"
    if report.age_s is not None:
        head += f"; so far, as of {duration(round(report.age_s))} ago"
    rows = [("Auto clock", head)]
    if its.partial:
        lacking = fold(its.partial_nodes) or "some nodes"
        rows.append(("Partial", f"these figures lack all or some of the time of {lacking}"))
    if why := _why(its):
        rows.append(("Why", why))
    if _has_acted(its):
        worst = f"on {its.nodes[0].node}, the worst of {len(its.nodes)} nodes, "
        rows.append(("Saving", f"{_saving(its)} (an estimate)"))
        rows.append(("Slowdown", f"{worst * bool(its.nodes[1:])}{_slowdown(its)} (an estimate)"))
        if its.host_cost_j is not None:
            cost = f"~{joules(its.host_cost_j)} for the added time, not taken off the saving"
            rows.append(("Host's cost", cost))
        rows.append(("Clocks", _clocks(its)))
    if its.fixed_withheld:
        rows.append(("Fixed clock", f"none for next time: {its.fixed_withheld}"))
    return [(label, printable(text)) for label, text in rows]


def brief_line(its: GovernorReport, is_whole_job: bool) -> str:
    """One node's fixed clock could slow the job's others."""
    if not its.nodes:
        said = _NO_RECEIPT
    elif _has_acted(its):
        said = f"estimated saving {_saving(its)}, slowdown {_slowdown(its)}"
        said += f"; a fixed {its.fixed_mhz} MHz would do" if its.fixed_mhz and is_whole_job else ""
    else:
        said = _why(its) or ""
    return f"gpu-clock=auto{', in a part of the job' * bool(its.nodes and its.partial)}: {said}"


def suggestion(report: JobReport, its: GovernorReport) -> Suggestion | None:
    if not its.fixed_line:
        return None
    reason = f"it keeps the bound for the work {'so far' if report.running else 'that was seen'}"
    reason += "; keep the comment's other words" * ("--comment" in its.fixed_line)
    return Suggestion("clock", its.fixed_line, reason)


def shown_gpu(report: JobReport, node: NodeGovernor) -> GpuReport | None:
    """A node's GPUs get one clock, so one of them stands for all."""
    return next((gpu for gpu in report.gpus if gpu.node == node.node and gpu.is_governed), None)


def where(its: GovernorReport) -> str:
    """The clocks and the curve that are shown are those of the worst node."""
    return printable(f" on {its.nodes[0].node}") if its.nodes[1:] else ""


def curve_rows(its: GovernorReport) -> list[Sequence[object]]:
    if not (its.nodes and (node := its.nodes[0]).curve):
        return []
    rows: list[Sequence[object]] = [
        (f"MHz{where(its)}", "~Slowdown %", "Watts", "~Energy %", "Measured for")
    ]
    if node.reference_mhz and node.reference_w:
        rows.append(
            (f"{node.reference_mhz:,.0f} (reference)", "", f"{node.reference_w:,.0f}", "", "")
        )
    rows += [
        (
            f"{point.clock_mhz:,}{' (best)' * (point.clock_mhz == node.best_mhz)}",
            _within(point.slowdown_pct, point.slowdown_error_pct),
            f"{point.power_w:,.0f}",
            f"{point.energy_change_pct:+.1f}",
            duration(point.seconds),
        )
        for point in node.curve
    ]
    return rows


def _has_acted(its: GovernorReport) -> bool:
    return any(node.clocks for node in its.nodes)


def _why(its: GovernorReport) -> str | None:
    """There is nothing to explain if it mostly held a lower clock."""
    if (state := its.main_state) == HOLDING and _has_acted(its):
        return None
    all_s = sum(sum(node.state_s.values()) for node in its.nodes)
    if state is None or all_s <= 0:
        return "it has had no time to measure anything"
    pct = 100 * sum(node.state_s.get(state, 0) for node in its.nodes) / all_s
    why = f"for {pct:.0f} % of the time, {REASONS.get(state, state)}"
    return why if _has_acted(its) else f"it left the clock alone: {why}"


def _within(value: float, error: float | None) -> str:
    return f"{round(value, 1) + 0.0:.1f} +/- {error or 0:.1f}"  # The sum turns -0.0 into 0.0.


def _saving(its: GovernorReport) -> str:
    saved_j, error_j = its.saved_j or 0, its.saved_error_j or 0
    text = f"~{joules(saved_j, error_j)} +/- {joules(error_j, saved_j)}"
    if its.saved_pct is not None:
        text += f", {_within(its.saved_pct, its.saved_error_pct)} % of the GPUs' energy without it"
    return text


def _slowdown(its: GovernorReport) -> str:
    if its.slowdown_pct is None:
        return "unknown"
    return f"~{_within(its.slowdown_pct, its.slowdown_error_pct)} %"


def _clocks(its: GovernorReport) -> str:
    node = its.nodes[0]
    locked_s = sum(clock.seconds for clock in node.clocks)
    all_s = max(sum(node.state_s.values()), locked_s) or 1
    named = [c for c in node.clocks[:_NAMED_CLOCKS] if c.seconds >= _NOTABLE_PART * all_s]
    parts = [(f"{clock.clock_mhz:,} MHz", clock.seconds) for clock in named]
    if rest := node.clocks[len(named) :]:
        name = count(len(rest), "other clock" if named else "lower clock")
        parts.append((name, sum(clock.seconds for clock in rest)))
    parts.append(("left alone", all_s - locked_s))
    shares = ", ".join(f"{name} {100 * seconds / all_s:.0f} %" for name, seconds in parts)
    return f"{shares} of the time{where(its)}"
