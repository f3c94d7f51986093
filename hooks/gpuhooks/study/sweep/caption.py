"""The words that must travel with a study's figure: what was run, and what was measured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from gpuhooks.analysis.report.formatting import count
from gpuhooks.analysis.report.host_energy import meter_text
from gpuhooks.records.counter import MODULE
from gpuhooks.records.sweep import WARM_UP
from gpuhooks.study.sweep.intervals import CONFIDENCE
from gpuhooks.study.sweep.result import Measured, Study
from gpuhooks.system.text import printable

# The driver rounds a clock to a step of up to 15 MHz.
_ROUNDING_MHZ = 8
_MAX_CLOCKS, _MAX_MODELS = 4, 3


def reference(study: Study) -> Measured:
    return study.optima.reference if study.optima else study.measured[-1]


def missed_clock(setting: Measured) -> bool:
    asked, seen = setting.point.clock_mhz, setting.observed_clock_mhz
    return asked is not None and seen is not None and abs(seen - asked) > _ROUNDING_MHZ


def covers(study: Study) -> str:
    """One sentence on what the joules are of."""
    simulated = "simulated " if study.simulated else ""
    if not study.energy_covers:
        what = f"as its source gives it{', for simulated GPUs' if simulated else ''}"
    elif study.energy_covers == [MODULE]:
        what = f"that of the whole {simulated}modules: GPU, CPU and memory"
    elif MODULE in study.energy_covers:
        what = f"that of {simulated}GPU boards for some GPUs, and of modules with a CPU for others"
    else:
        what = f"that of the {simulated}GPU boards"
        what += "" if study.question.has_host else ", without CPUs or the rest of the node"
    if watts := study.question.node_watts:
        what += f", plus an assumed {watts:g} W for the rest of each node"
    elif study.question.host_measured:
        what += ", plus the jobs' share of the hosts' measured energy"
        if source := study.host_energy_source:
            what += f" ({meter_text(source, study.host_energy_covers, False)})"
    return f"Energy is {what}{', and is partly estimated' if study.estimate else ''}."


def caption(studies: Mapping[str, Study], relative: bool) -> str:
    """The studies are named by their labels, which a single one does not need."""
    first_label, first = next(iter(studies.items()))
    is_overlay = len(studies) > 1
    of_each = {label: list(_sentences(study, is_overlay)) for label, study in studies.items()}
    own_first = of_each[first_label]
    shared = [text for text in own_first[1:] if all(text in its for its in of_each.values())]
    lines = []
    for label, sentences in of_each.items():
        own = " ".join(text for text in sentences if text not in shared)
        lines.append(f"{label}: {own}" if is_overlay else own)
    parts = shared if is_overlay else [lines.pop(), *shared]
    if any(study.has_intervals for study in studies.values()):
        bars = (
            f"{100 * CONFIDENCE:g} % confidence intervals of the {'change' if relative else 'mean'}"
        )
        parts.append(f"Dots are runs, and bars are {bars}.")
    else:
        parts.append(f"With one {_noun(first)} a setting, there are no error bars.")
    if relative and is_overlay:
        parts.append("Each is set against its own reference.")
    elif is_overlay:
        parts.append(f"Percentages are against the reference of '{first_label}'.")
    else:
        parts.append(f"Percentages are against {_reference(first)}.")
    return "\n".join(printable(line) for line in [*lines, " ".join(parts)])


def _reference(study: Study) -> str:
    return str(reference(study).point).replace("default", "the default clock")


def _sentences(study: Study, is_overlay: bool) -> Iterator[str]:
    used = [run for run in study.each_run if run.used]
    repeats = _span([setting.runs for setting in study.measured])
    of_table = [] if is_overlay else [f"{name}={value}" for name, value in study.group.items()]
    counts = f"{count(len(used), _noun(study))} at {count(len(study.measured), 'setting')}"
    phrases = [*of_table, _hardware(study), f"{counts} ({repeats} each)"]
    yield "; ".join(filter(None, phrases)) + "."
    spoiled = Counter(run.used for run in study.each_run if run.spoiled and run.repeat != WARM_UP)
    left_out = {
        "spoiled run": spoiled[False],
        "warm-up run": sum(run.repeat == WARM_UP for run in study.each_run),
        "replaced run": study.replaced,
        "unfinished run": study.waiting,
    }
    if named := [count(number, noun) for noun, number in left_out.items() if number]:
        yield f"Left out: {', '.join(named)}."
    if spoiled[True]:
        yield f"The means include {count(spoiled[True], 'spoiled run')}."
    missed: dict[float | None, list[int]] = {}
    for setting in filter(missed_clock, study.measured):
        missed.setdefault(setting.point.clock_mhz, []).append(
            round(setting.observed_clock_mhz or 0)
        )
    if seen := [f"{asked:g} MHz ran at {_span(mhz)}" for asked, mhz in missed.items()]:
        more = f", and {len(seen) - _MAX_CLOCKS} more" if seen[_MAX_CLOCKS:] else ""
        yield f"Marked *: {', '.join(seen[:_MAX_CLOCKS])}{more}."
    if is_overlay:
        yield f"The reference is {_reference(study)}."
    if study.question.phase:
        yield f"Only the phase {study.question.phase} is measured."
    elif _noun(study) == "run":
        yield "The whole job is measured."
    yield covers(study)


def _noun(study: Study) -> str:
    """A table's row may be a run, or the mean of many."""
    return "row" if study.each_run[0].repeat is None else "run"


def _hardware(study: Study) -> str:
    simulated = "SIMULATED " if study.simulated else ""
    used = [run for run in study.each_run if run.used and run.gpus]
    models = " or ".join(study.gpu_models[:_MAX_MODELS])
    models += " or others" if study.gpu_models[_MAX_MODELS:] else ""
    if not used:
        return f"{simulated}{models or 'GPUs'}" if simulated or models else ""
    gpus, nodes = _span([len(run.gpus) for run in used]), _span([len(run.nodes) for run in used])
    return f"{gpus} \u00d7 {simulated}{models} on {nodes} node{'s' * (nodes != '1')} a run"


def _span(numbers: list[int]) -> str:
    low, high = min(numbers), max(numbers)
    return str(low) if low == high else f"{low} to {high}"
