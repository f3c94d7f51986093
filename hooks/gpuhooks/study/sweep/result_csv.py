"""A study as CSV: a header, a row for each setting, and nothing else.

What made it is in columns, since comment lines would trip spreadsheets and most CSV readers.
"""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Sequence

import gpuhooks
from gpuhooks.records.rows import safe_cell
from gpuhooks.study.sweep.intervals import CONFIDENCE
from gpuhooks.study.sweep.result import FIGURES, MEASURED, Measured, Setting, Study
from gpuhooks.system.text import printable

# Programs may read by position, so other figures come after the column `estimate`.
_FIRST_FIGURES = (
    "runs", "spoiled_runs", "observed_clock_mhz", "time_s", "time_ci_s", "energy_j", "energy_ci_j",
    "power_mean_w", "edp_js", "time_change_pct", "energy_change_pct",
)  # fmt: skip


def text(studies: Sequence[tuple[str, Study]], command: str) -> str:
    """Each study comes with its source. A figure has the name of its key in the JSON."""
    groups = list(dict.fromkeys(name for _, study in studies for name in study.group))
    axes = list(dict.fromkeys(axis for _, study in studies for axis in study.swept))
    measured = (setting for _, study in studies for setting in study.measured)
    metrics = list(dict.fromkeys(name for setting in measured for name in setting.metrics))
    rows = [
        [
            *((name, study.group.get(name)) for name in groups),
            *_figures(study, setting, axes, metrics),
            *_origin(study, source, command),
            ("host_energy_j", setting.to_dict()["host_energy_j"]),
            ("host_source", study.host_energy_source),
            ("host_covers", study.host_energy_covers),
        ]
        for source, study in studies
        for setting in study.settings
    ]
    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    writer.writerow(_cell(name) for name, _ in rows[0])
    writer.writerows([_cell(value) for _, value in row] for row in rows)
    return file.getvalue()


def _figures(
    study: Study, setting: Setting, axes: list[str], metrics: list[str]
) -> Iterator[tuple[str, object]]:
    figures = setting.to_dict()
    yield from ((key, figures.get(key)) for key in (*axes, *_FIRST_FIGURES))
    its = setting.metrics if isinstance(setting, Measured) else {}
    yield from ((f"{n}_per_joule", its[n].per_joule if n in its else None) for n in metrics)
    yield from ((f"{n}_per_watt", its[n].per_watt if n in its else None) for n in metrics)
    optima = study.optima.by_name() if study.optima else {}
    yield "best", " ".join(n for n, best in optima.items() if best.setting.point == setting.point)
    yield "simulated", int(study.simulated)
    yield "estimate", int(study.estimate)
    yield from ((key, figures[key]) for key in FIGURES if key not in _FIRST_FIGURES)
    yield "setting", str(setting.point)


def _origin(study: Study, source: str, command: str) -> Iterator[tuple[str, object]]:
    question = study.question
    yield from {
        "reference": str(study.optima.reference.point) if study.optima else None,
        "gpu_model": "; ".join(study.gpu_models),
        "covers": " ".join(study.energy_covers),  # "energy" in its name would make it a measurement
        "option_phase": question.phase,
        "option_max_slowdown_pct": question.max_slowdown_pct,
        "option_node_watts": MEASURED if question.host_measured else question.node_watts,
        "option_keep_spoiled": int(question.keep_spoiled),
        "confidence": CONFIDENCE,
        "source": source,
        "command": command,
        "gpuhooks_version": gpuhooks.__version__,
    }.items()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.10g}"
    return safe_cell(printable(value) if isinstance(value, str) else value)
