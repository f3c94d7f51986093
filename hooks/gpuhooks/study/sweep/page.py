"""A study as text, and as CSV."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from gpuhooks.analysis.convert.table import safe_cell
from gpuhooks.analysis.report.parts import Report
from gpuhooks.study.sweep.study import OPTIMA
from gpuhooks.system.text import printable, table

_MAX_SPOILED, _MAX_METRICS = 20, 2
_RATE = re.compile(r"(?i)flops|rate|throughput|bandwidth|[bf]ps$|(/|per.?)s(ec|econd)?$")
_CSV = (
    "runs", "spoiled_runs", "observed_clock_mhz", "time_s", "time_ci_s", "energy_j", "energy_ci_j",
    "power_mean_w", "edp_js", "time_change_pct", "energy_change_pct",
)  # fmt: skip


def titles(study: Report) -> dict[str, str]:
    within = f"Best within {study['max_slowdown_pct']:g} % slowdown"
    return dict(zip(OPTIMA, ("Least energy", "Best energy-delay product", within)))


def scope(study: Report) -> list[str]:
    """What the figures are of."""
    parts = [f"{name}={value}" for name, value in study["group"].items()]
    parts += [f"phase {study['phase']}"] if study["phase"] else []
    if study["node_watts"]:
        parts.append(f"with {study['node_watts']:g} W for the rest of each node")
    parts += ["energy partly estimated"] * study["estimate"]
    return [printable(part) for part in parts + ["SIMULATED GPUs"] * study["simulated"]]


def page(study: Report) -> Iterator[str]:
    settings = study["settings"]
    counts = {"setting": len(settings), "run": study["runs"]}
    yield ", ".join([f"{n} {noun}{'s' * (n != 1)}" for noun, n in counts.items()] + scope(study))
    yield ""
    yield from _table(settings)
    if any(setting["time_ci_s"] is not None for setting in settings):
        yield f"+- is the {100 * study['confidence']:g} % confidence interval of the mean."
    elif study["runs"]:
        yield "With one run a setting there are no confidence intervals."
    if study["reference"]:
        yield ""
        yield from table([
            (f"{title}:", study[key]["setting"], _against(study[key], study["reference"]))
            for key, title in titles(study).items()
        ])  # fmt: skip
    if found := notes([study]):
        yield from ("", *found)


def notes(studies: Sequence[Report]) -> list[str]:
    study, *others = studies
    found = list(_spoiled(studies))
    found += [] if others else [f"Warning: {warning}" for warning in study["warnings"]]
    if others and (alone := [each for each in studies if len(each["settings"]) == 1]):
        names = ", ".join(scope(alone[0]))
        found.append(f"Warning: experiments with only one setting: {len(alone)}, such as {names}")
    if study["waiting"]:
        found.append(
            f"Runs that are still to end, or whose records are to come: {study['waiting']}"
        )
    return [printable(note) for note in found]


def _table(settings: list[Report]) -> list[str]:
    times, joules = (_decimals(settings, key) for key in ("time_s", "energy_j"))
    metrics = list(dict.fromkeys(name for s in settings for name in s["metrics"]))[:_MAX_METRICS]
    heading = ["Setting", "Runs", "Seen MHz", "Seconds", "Joules", "Watts", "Time", "Energy"]
    shown = [(name, "J", "per_joule") for name in metrics]
    shown += [(name, "W", "per_watt") for name in metrics if _RATE.search(name)]
    rows: list[Sequence[object]] = [heading + [f"{name}/{unit}" for name, unit, _ in shown]]
    for s in settings:
        ratios = (s["metrics"].get(name, {}).get(per) for name, _, per in shown)
        rows.append([
            s["setting"], s["runs"], _shown(s["observed_clock_mhz"], ".0f"),
            _spread(s["time_s"], s["time_ci_s"], times),
            _spread(s["energy_j"], s["energy_ci_j"], joules),
            _shown(s["power_mean_w"], ",.0f"),
            _shown(s["time_change_pct"], "+.1f", " %"),
            _shown(s["energy_change_pct"], "+.1f", " %"),
            *(_shown(ratio, ".4g") for ratio in ratios),
        ])  # fmt: skip
    return table(rows, right=range(len(rows[0])))


def _decimals(settings: list[Report], key: str) -> int:
    least = min((setting[key] for setting in settings if setting[key]), default=1)
    return max(0, 3 - math.floor(math.log10(least)))


def _shown(value: float | None, form: str, unit: str = "") -> str | None:
    return None if value is None else format(value, form) + unit


def _spread(mean: float | None, margin: float | None, decimals: int) -> str | None:
    form = f",.{decimals}f"
    return _shown(mean, form, "" if margin is None else f" +-{margin:{form}}")


def _against(setting: Report, reference: Report) -> str:
    if setting["setting"] == reference["setting"]:
        return "the reference itself"
    energy, time = (
        f"{abs(change):.1f} % {'less' if change < 0 else 'more'}"
        for change in (setting["energy_change_pct"], setting["time_change_pct"])
    )
    return f"{energy} energy and {time} time than at {reference['setting']}"


def _spoiled(studies: Sequence[Report]) -> Iterator[str]:
    fate = "kept" if studies[0]["keep_spoiled"] else "left out"
    spoiled = [run for study in studies for run in study["spoiled"]]
    for run in spoiled[:_MAX_SPOILED]:
        yield f"Spoiled and {fate}: {run['source']} ({run['setting']}): {'; '.join(run['reasons'])}"
    if spoiled[_MAX_SPOILED:]:
        yield f"and {len(spoiled) - _MAX_SPOILED} more spoiled runs, which --json lists"


def overview(studies: Sequence[Report]) -> Iterator[str]:
    """A row for each experiment of a table that has several."""
    names, within = list(studies[0]["group"]), f"Within {studies[0]['max_slowdown_pct']:g} %"
    rows: list[Sequence[object]] = [[*names, "Least energy", "Energy", "Time", "Best EDP", within]]
    for study in studies:
        least, edp, quick = (
            study[key] and study[key]["setting"] + " *"[study[key]["on_edge"]] for key in OPTIMA
        )
        best = study["least_energy"] or {}
        changes = [_shown(best.get(f"{k}_change_pct"), "+.1f", " %") for k in ("energy", "time")]
        rows.append([*study["group"].values(), least, *changes, edp, quick])
    yield f"{len(studies)} experiments, each against its highest setting"
    yield ""
    yield from table(rows, right=range(len(names), len(rows[0])))
    yield "* on the edge of the range: a better setting may lie beyond it"
    yield from notes(studies)
    yield "Choose one with --where COLUMN=VALUE; --by '' takes the rows as repeats instead."


def write_csv(studies: Sequence[Report], file: TextIO) -> None:
    first, writer = studies[0], csv.writer(file, lineterminator="\n")
    keys = [*first["swept"], *_CSV]
    names = [n for study in studies for setting in study["settings"] for n in setting["metrics"]]
    metrics = [(name, per) for per in ("per_joule", "per_watt") for name in dict.fromkeys(names)]
    ratios = [f"{name}_{per}" for name, per in metrics]
    writer.writerow(map(_cell, [*first["group"], *keys, *ratios, "best", "simulated", "estimate"]))
    for study in studies:
        for setting in study["settings"]:
            best = [k for k in OPTIMA if study[k] and study[k]["setting"] == setting["setting"]]
            row = [*study["group"].values(), *(setting[key] for key in keys)]
            row += [setting["metrics"].get(name, {}).get(per) for name, per in metrics]
            row += [" ".join(best), int(study["simulated"]), int(study["estimate"])]
            writer.writerow(map(_cell, row))


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.10g}"
    return safe_cell(value)
