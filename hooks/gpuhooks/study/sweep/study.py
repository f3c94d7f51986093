"""Time and energy for each setting, and the best settings, as `sweep report --json` gives them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import fmean

from gpuhooks.analysis.report.parts import Report
from gpuhooks.records.sweep import Point
from gpuhooks.study.sweep.intervals import CONFIDENCE, mean_and_margin
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.system.data import dataclass

OPTIMA = ("least_energy", "best_edp", "best_within_slowdown")
_FIGURES = (
    "observed_clock_mhz", "time_s", "time_ci_s", "energy_j", "energy_ci_j", "power_mean_w",
    "edp_js", "time_change_pct", "energy_change_pct",
)  # fmt: skip
_AXES = {"clock_mhz": "clock", "power_limit_w": "power limit", "power_limit_pct": "power limit"}


@dataclass(frozen=True)
class Question:
    phase: str | None = None
    max_slowdown_pct: float = 5.0
    node_watts: float = 0.0
    keep_spoiled: bool = False


def study(runs: Sequence[Measurement], question: Question) -> Report:
    by_point: dict[Point, list[Measurement]] = {}
    for run in sorted(runs, key=lambda run: tuple(run.point.swept().values())):
        by_point.setdefault(run.point, []).append(run)
    used = {point: [r for r in of if _counts(r, question)] for point, of in by_point.items()}
    settings = [_setting(point, used[point], of, question) for point, of in by_point.items()]
    measured = [setting for setting in settings if setting["runs"]]
    counted = [run for of in used.values() for run in of]
    axes = list(runs[0].point.swept())
    report = {
        "format": 1,
        **vars(question),
        "confidence": CONFIDENCE,
        "group": runs[0].group,
        "swept": axes,
        "simulated": any(run.simulated for run in runs),
        "estimate": any(run.estimate for run in counted),
        "runs": len(counted),
        "waiting": sum(run.waiting for run in runs),
        "settings": settings,
        **_best(measured, axes, question),
        "spoiled": [
            {"setting": str(r.point), "source": r.source, "job_id": r.job_id, "reasons": r.spoiled}
            for r in runs
            if r.spoiled
        ],
    }
    return report | {"warnings": list(_warnings(report, measured, counted))}


def _counts(run: Measurement, question: Question) -> bool:
    return bool(run.time_s and run.energy_j) and (question.keep_spoiled or not run.spoiled)


def _setting(
    point: Point, used: list[Measurement], runs: list[Measurement], question: Question
) -> Report:
    found: Report = {"setting": str(point), **point.swept(), "runs": len(used)}
    found |= {"spoiled_runs": sum(bool(run.spoiled) for run in runs), **dict.fromkeys(_FIGURES)}
    found |= {"metrics": {}, "job_ids": [run.job_id for run in used if run.job_id]}
    if not used:
        return found
    times = [run.time_s or 0 for run in used]
    joules = [
        (run.energy_j or 0) + question.node_watts * run.node_count * time
        for run, time in zip(used, times)
    ]
    clocks = [run.observed_clock_mhz for run in used if run.observed_clock_mhz]
    found["observed_clock_mhz"] = round(fmean(clocks), 1) if clocks else None
    found["time_s"], found["time_ci_s"] = mean_and_margin(times)
    found["energy_j"], found["energy_ci_j"] = mean_and_margin(joules)
    found["power_mean_w"] = found["energy_j"] / found["time_s"]
    found["edp_js"] = found["energy_j"] * found["time_s"]
    for name in used[0].metrics:
        if all(name in run.metrics for run in used):
            value = fmean(run.metrics[name] for run in used)
            added_up = any(name in run.added_up for run in used)
            found["metrics"][name] = {
                "value": value,
                "per_joule": value / found["energy_j"],
                "per_watt": None if added_up else value / found["power_mean_w"],
            }
    return found


def _best(measured: list[Report], axes: list[str], question: Question) -> Report:
    if not measured:
        return dict.fromkeys(("reference", *OPTIMA))
    reference = measured[-1]  # the highest setting
    for setting in measured:
        for name, key in (("time", "time_s"), ("energy", "energy_j")):
            setting[f"{name}_change_pct"] = round(100 * (setting[key] / reference[key] - 1), 6)
    quick = [s for s in measured if s["time_change_pct"] <= question.max_slowdown_pct]

    def least(key: str, among: list[Report]) -> Report:
        best = min(among, key=lambda setting: (setting[key], setting["time_s"]))
        return best | {"on_edge": bool(_edges(best, measured, axes))}

    return {
        "reference": reference,
        "least_energy": least("energy_j", measured),
        "best_edp": least("edp_js", measured),
        "best_within_slowdown": least("energy_j", quick),
    }


def _edges(setting: Report, measured: list[Report], axes: list[str]) -> list[str]:
    edges = []
    for axis in axes:
        values = [other[axis] for other in measured]
        ends = {min(values): "lowest", max(values): "highest"}
        if len(ends) > 1 and setting[axis] in ends:
            edges.append(f"the {ends[setting[axis]]} {_AXES[axis]}")
    return edges


def _warnings(report: Report, measured: list[Report], counted: list[Measurement]) -> Iterator[str]:
    if len(measured) == 1:
        yield "only one setting is measured, so there is nothing to compare it with"
    if measured and measured[-1] is not report["settings"][-1]:
        yield f"{report['settings'][-1]['setting']} has no usable run, so is not the reference"
    for key, what in (("least_energy", "least energy"), ("best_edp", "best energy-delay product")):
        if report[key] and (edges := _edges(report[key], measured, report["swept"])):
            yield (
                f"the {what} is on the edge of the range, at {' and '.join(edges)}: "
                "a better setting may lie beyond it"
            )
    if (best := report["least_energy"]) and best["energy_ci_j"] is not None:
        top = best["energy_j"] + best["energy_ci_j"]
        others = (s for s in measured if s["setting"] != best["setting"])
        if near := [s["setting"] for s in others if s["energy_j"] - (s["energy_ci_j"] or 0) <= top]:
            names = "; ".join(near[:4]) + (f" and {len(near) - 4} more" if near[4:] else "")
            yield f"the least energy's interval overlaps that of {names}: repeat more often"
    if len(places := {tuple(run.nodes) for run in counted}) > 1:
        yield f"the runs had {len(places)} sets of nodes, and GPUs differ: see --same-nodes"
