"""A study as text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from gpuhooks.analysis.report.formatting import count
from gpuhooks.study.sweep import caption
from gpuhooks.study.sweep.intervals import CONFIDENCE
from gpuhooks.study.sweep.result import Measured, Optimum, Setting, Study
from gpuhooks.system.text import printable, table

_MAX_SPOILED, _MAX_METRICS = 20, 2


def titled_optima(study: Study) -> dict[str, Optimum]:
    if not (optima := study.optima):
        return {}
    return {
        "Least energy": optima.least_energy,
        "Best energy-delay product": optima.best_edp,
        f"Best within {study.question.max_slowdown_pct:g} % slowdown": optima.best_within_slowdown,
    }


def scope(study: Study) -> list[str]:
    """What the figures are of."""
    question = study.question
    phrases = [f"{name}={value}" for name, value in study.group.items()]
    if question.phase:
        phrases.append(f"phase {question.phase}")
    if question.node_watts:
        phrases.append(f"with {question.node_watts:g} W for the rest of each node")
    if question.host_measured:
        phrases.append("with the hosts' measured energy")
    if study.estimate:
        phrases.append("energy partly estimated")
    if study.simulated:
        phrases.append("SIMULATED GPUs")
    return [printable(phrase) for phrase in phrases]


def page(study: Study) -> Iterator[str]:
    yield ", ".join(
        [count(len(study.settings), "setting"), count(study.runs, "run"), *scope(study)]
    )
    yield ""
    yield from _table(study)
    if study.has_intervals:
        yield f"+- is the {100 * CONFIDENCE:g} % confidence interval of the mean."
    elif study.runs:
        yield "With one run a setting there are no confidence intervals."
    if study.optima:
        yield caption.covers(study)
        yield ""
        rows: list[Sequence[object]] = []
        for title, best in titled_optima(study).items():
            setting = best.setting
            rows.append((f"{title}:", setting.point, _against(setting, study.optima.reference)))
            if intervals := _intervals(setting):
                rows.append(("", "", intervals))
        yield from table(rows)
    if found := notes([study]):
        yield from ("", *found)


def notes(studies: Sequence[Study]) -> list[str]:
    first, found = studies[0], list(_spoiled(studies))
    if len(studies) == 1:
        found += [f"Warning: {warning}" for warning in first.warnings]
    elif alone := [study for study in studies if len(study.settings) == 1]:
        names = ", ".join(scope(alone[0]))
        found.append(f"Warning: experiments with only one setting: {len(alone)}, such as {names}")
    if any(run.job_id for run in first.spoiled):
        found.append("To run the spoiled ones again, add --retry to the same `sweep submit`.")
    if first.host_energy_source and not first.question.has_host:
        found.append("The hosts' energy is not counted: to count it, add --node-watts measured.")
    if first.replaced:
        found.append(f"Earlier runs that were replaced, and are left out: {first.replaced}")
    if first.waiting:
        found.append(f"Runs that are still to end, or whose records are to come: {first.waiting}")
    return [printable(note) for note in found]


def _table(study: Study) -> list[str]:
    time_decimals = _decimals(setting.time_s for setting in study.measured)
    energy_decimals = _decimals(setting.energy_j for setting in study.measured)
    kinds = {name: m.kind for setting in study.measured for name, m in setting.metrics.items()}
    amounts, rates = (
        [name for name in [*kinds][:_MAX_METRICS] if kinds[name] == kind]
        for kind in ("amount", "rate")
    )
    heading = ["Setting", "Runs", "Seen MHz", "Seconds", "Joules", "Watts", "Time", "Energy"]
    has_host = any(setting.host_energy_j is not None for setting in study.measured)
    heading += ["Of it, host J" if study.question.host_measured else "Host J"] * has_host
    heading += [f"{name}/J" for name in amounts] + [f"{name}/W" for name in rates]
    rows: list[Sequence[object]] = [heading]
    for setting in study.settings:
        if not isinstance(setting, Measured):
            rows.append([setting.point, 0, *(None for _ in heading[2:])])
            continue
        rows.append([
            setting.point, setting.runs, _shown(setting.observed_clock_mhz, ".0f"),
            _spread(setting.time_s, setting.time_ci_s, time_decimals),
            _spread(setting.energy_j, setting.energy_ci_j, energy_decimals),
            f"{setting.power_mean_w:,.0f}",
            f"{setting.time_change_pct:+.1f} %", f"{setting.energy_change_pct:+.1f} %",
            *[_shown(setting.host_energy_j, f",.{energy_decimals}f")] * has_host,
            *(_shown(ratio, ".4g") for ratio in _ratios(setting, amounts, rates)),
        ])  # fmt: skip
    return table(rows, right=range(len(heading)))


def _ratios(
    setting: Setting, per_joule: Sequence[str], per_watt: Sequence[str]
) -> Iterator[float | None]:
    """The metrics that are named first for each joule, and then the others for each watt."""
    metrics = setting.metrics if isinstance(setting, Measured) else {}
    yield from (metrics[name].per_joule if name in metrics else None for name in per_joule)
    yield from (metrics[name].per_watt if name in metrics else None for name in per_watt)


def _decimals(values: Iterable[float]) -> int:
    """Enough for four digits of the smallest."""
    return max(0, 3 - math.floor(math.log10(min(values, default=1))))


def _shown(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)


def _spread(mean: float, margin: float | None, decimals: int) -> str:
    form = f",.{decimals}f"
    return format(mean, form) + ("" if margin is None else f" +-{margin:{form}}")


def _against(setting: Measured, reference: Measured) -> str:
    if setting.point == reference.point:
        return "the reference itself"
    energy, time = (
        f"{abs(change):.1f} % {'less' if change < 0 else 'more'}"
        for change in (setting.energy_change_pct, setting.time_change_pct)
    )
    return f"{energy} energy and {time} time than at {reference.point}"


def _intervals(setting: Measured) -> str | None:
    if setting.energy_change_low_pct is None:
        return None
    return (
        f"{100 * CONFIDENCE:g} % intervals: "
        f"energy {setting.energy_change_low_pct:+.1f} to {setting.energy_change_high_pct:+.1f} %, "
        f"time {setting.time_change_low_pct:+.1f} to {setting.time_change_high_pct:+.1f} %"
    )


def _spoiled(studies: Sequence[Study]) -> Iterator[str]:
    fate = "kept" if studies[0].question.keep_spoiled else "left out"
    spoiled = [run for study in studies for run in study.spoiled]
    for run in spoiled[:_MAX_SPOILED]:
        yield f"Spoiled and {fate}: {run.source} ({run.setting}): {'; '.join(run.reasons)}"
    if len(spoiled) > _MAX_SPOILED:
        yield f"and {len(spoiled) - _MAX_SPOILED} more spoiled runs, which --json lists"


def overview(studies: Sequence[Study]) -> Iterator[str]:
    """A row for each experiment of a table that has several."""
    names, within = list(studies[0].group), f"Within {studies[0].question.max_slowdown_pct:g} %"
    columns = ("Least energy", "Energy", "Time", "Best EDP", within)
    rows: list[Sequence[object]] = [[*names, *columns]]
    for study in studies:
        if not (optima := study.optima):
            rows.append([*study.group.values(), *(None for _ in columns)])
            continue
        least = optima.least_energy.setting
        rows.append([
            *study.group.values(), _starred(optima.least_energy),
            f"{least.energy_change_pct:+.1f} %", f"{least.time_change_pct:+.1f} %",
            _starred(optima.best_edp), _starred(optima.best_within_slowdown),
        ])  # fmt: skip
    yield f"{len(studies)} experiments, each against its highest setting"
    yield ""
    yield from table(rows, right=range(len(names), len(rows[0])))
    yield "* on the edge of the range: a better setting may lie beyond it"
    yield from notes(studies)
    yield "Choose one with --where COLUMN=VALUE; --by '' takes the rows as repeats instead."


def _starred(optimum: Optimum) -> str:
    return f"{optimum.setting.point}{'*' if optimum.edges else ' '}"
