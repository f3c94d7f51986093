"""A report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import os
from collections.abc import Sequence

from gpuhooks import __version__
from gpuhooks.analysis.extra import needed_for
from gpuhooks.analysis.report import heading, listing, page, words
from gpuhooks.analysis.report.html import charts, heat
from gpuhooks.analysis.report.html.timeline import timeline
from gpuhooks.analysis.report.job import Report, Run, label
from gpuhooks.system.text import duration, printable

# These keep the page's size in bounds. Each table says what it leaves out.
_MAX_PROCESSES, _MAX_ROWS, _MAX_FINDINGS = 500, 4096, 200
_OPEN_ROWS = 16

Rows = list[Sequence[object]]


def job_html(run: Run, report: Report, attempts: Sequence[Report]) -> str:
    gpus, line = words.by_number(report["gpus"]), timeline(run)
    stragglers = _stragglers(report)
    maps = heat.heat_maps(gpus, stragglers)
    return _render(
        "job.html",
        title=f"Job {label(report)}" + (f" ({report['name']})" if report["name"] else ""),
        report=report,
        heading=heading.heading(report),
        remarks=heading.remarks(report),
        setup=heading.setup(report),
        figures=_figures(report),
        findings=report["findings"],
        drawn=charts.Charts(line, report, stragglers),
        step=f"{line.step_s:.3g} s" if line.step_s < 120 else f"{line.step_s / 60:,.0f} min",
        maps=maps,
        first_map=max(maps, key=lambda found: found.contrast, default=None),
        stragglers=stragglers,
        phases=_phase_rows(report),
        metrics=_metric_rows(report),
        settings=page.setting_rows(report),
        gpus=_gpu_rows(gpus),
        processes=page.process_rows(report, _MAX_PROCESSES),
        attempts=listing.rows(attempts, without=("Name", "User")) if attempts[1:] else [],
    )


def array_html(report: Report) -> str:
    elements = report["elements"]
    findings = [
        {**finding, "message": f"{label(element)}: {finding['message']}"}
        for element in elements
        for finding in element["findings"]
    ]
    return _render(
        "array.html",
        title=f"Array {report['array_job_id']}",
        report=report,
        heading=listing.array_heading(report),
        findings=findings,
        elements=listing.rows(elements, without=("Name", "User")),
    )


def _render(template: str, **values: object) -> str:
    with needed_for("--html"):
        import jinja2

    def shown(value: object) -> object:
        return "-" if value is None else value

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.dirname(__file__)),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=shown,
    )
    environment.filters["text"] = lambda value: printable(str(shown(value)), 600)
    environment.globals.update(
        version=__version__,
        WIDTH=charts.WIDTH,
        HEIGHT=charts.HEIGHT,
        MAX_PHASES=charts.MAX_PHASES,
        MAX_ROWS=_MAX_ROWS,
        MAX_FINDINGS=_MAX_FINDINGS,
        OPEN_ROWS=_OPEN_ROWS,
    )
    return environment.get_template(template).render(values)


def _stragglers(report: Report) -> list[str]:
    found = [finding for finding in report["findings"] if finding["kind"] == "straggler"]
    return [name for finding in found for name in finding["gpus"]]


def _figures(report: Report) -> list[tuple[str, str]]:
    gpus, energy = report["gpus"], report["energy_j"]
    about = "~" * any(map(words.estimated, gpus))
    util, watts, mhz = (
        words.mean_of(gpus, key) for key in ("util_mean_pct", "power_mean_w", "sm_clock_mean_mhz")
    )
    peak = max(words.known_values(gpus, "memory_peak_mib"), default=None)
    figures = {
        "time": duration(report["duration_s"]),
        "energy": None if energy is None else about + words.watt_hours(energy),
        "mean power of a GPU": None if watts is None else f"{about}{watts:,.0f} W",
        "mean utilisation": None if util is None else f"{util:.0f} %",
        "mean SM clock": None if mhz is None else f"{mhz:,.0f} MHz",
        "peak memory of a GPU": None if peak is None else f"{peak / 1024:,.1f} GiB",
    }
    return [(name, text or "unknown") for name, text in figures.items()]


def _phase_rows(report: Report) -> Rows:
    rows: Rows = [("Phase", "Times", "Time", "Energy", "Mean W, all GPUs", "SM MHz")]
    for phase in report.get("phases", []):
        about, watts = "~" * phase["energy_estimate"], words.whole(phase["power_mean_w"])
        rows.append((
            phase["name"], len(phase["spans"]), duration(phase["duration_s"]),
            about + words.joules(phase["energy_j"]), watts and about + watts,
            words.whole(phase["sm_clock_mean_mhz"]),
        ))  # fmt: skip
    return rows


def _metric_rows(report: Report) -> Rows:
    rows: Rows = [("Metric", "Of", "Value", "Per joule", "If a rate, per watt")]
    owners = [(phase["name"], phase["metrics"]) for phase in report.get("phases", [])]
    for owner, metrics in [*owners, ("whole job", report.get("metrics", {}))]:
        for name, metric in metrics.items():
            ratios = (metric[key] and f"{metric[key]:.4g}" for key in ("per_joule", "per_watt"))
            rows.append((name, owner, f"{metric['value']:.10g}", *ratios))
    return rows


def _gpu_rows(gpus: Sequence[Report]) -> Rows:
    columns = {
        "Mean W": "power_mean_w", "Peak W": "power_peak_w", "Util %": "util_mean_pct",
        "SM active %": "sm_active_mean_pct", "SM MHz": "sm_clock_mean_mhz",
        "Peak MiB": "memory_peak_mib", "Peak °C": "temperature_peak_c",
    }  # fmt: skip
    rows: Rows = [("GPU", "UUID", "Energy", *columns)]
    for gpu in gpus:
        energy = "~" * words.estimated(gpu) + words.joules(gpu["energy_j"])
        figures = (words.whole(gpu[key]) for key in columns.values())
        rows.append((words.place(gpu), gpu["uuid"], energy, *figures))
    return rows
