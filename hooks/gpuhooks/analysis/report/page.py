"""A report as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from gpuhooks.analysis.report import phases
from gpuhooks.analysis.report.heading import heading, remarks, setup
from gpuhooks.analysis.report.job import Report
from gpuhooks.analysis.report.nodes import natural
from gpuhooks.analysis.report.words import by_number, estimated, joules, known_values, place, whole
from gpuhooks.system.text import paint, printable, table, terminal_width

_BARS = "▁▂▃▄▅▆▇█"
_PLAIN_BARS = "_.-:=+*#"
_SPARK_WIDTH = 14
_TOP_PROCESSES = 8
_MAX_GPU_ROWS = 32
_OBSERVED = {
    "clock": "sm_clock_mean_mhz",
    "mem_clock": "mem_clock_mean_mhz",
    "power": "power_peak_w",
}


def page(report: Report, *, unicode: bool = True, everything: bool = False) -> list[str]:
    title, *rest = heading(report)
    settings = setting_rows(report)
    parts = [
        [paint(title, "bold"), *rest, *_wrapped(remarks(report) + setup(report))],
        [paint(line, "red") for line in _wrapped(f"Refused: {t}" for t in report["refusals"])],
        table(settings, right=[5]) if settings[1:] else [],
        _gpus(report, _BARS if unicode else _PLAIN_BARS, None if everything else _MAX_GPU_ROWS),
        phases.lines(report) if "phases" in report else [],
        _processes(report, None if everything else _TOP_PROCESSES),
        _wrapped(f"Notice: {text}" for text in report["notices"]) + _finding_lines(report),
    ]
    return [line for part in parts if part for line in ["", *part]][1:]


def _wrapped(texts: Iterable[str], indent: str = "") -> list[str]:
    width = terminal_width() or 10**6
    wrapper = textwrap.TextWrapper(
        width, indent, "  ", break_long_words=False, break_on_hyphens=False
    )
    return [line for text in texts for line in wrapper.wrap(printable(text))]


def setting_rows(report: Report) -> list[Sequence[object]]:
    groups: dict[tuple[str, str, str, str | None], list[Report]] = {}
    for gpu in report["gpus"]:
        for name, setting in gpu["settings"].items():
            asked = setting["requested"] + " (default)" * (setting["source"] == "default")
            groups.setdefault((name, asked, _applied(setting), setting["restore"]), []).append(gpu)
    rows: list[Sequence[object]] = [("Setting", "Asked", "Applied", "Observed", "Restored", "GPUs")]
    for (name, asked, applied, restore), gpus in groups.items():
        observed = None
        if values := known_values(gpus, _OBSERVED[name]) if name in _OBSERVED else []:
            ends = "-".join(dict.fromkeys(f"{mhz:.0f}" for mhz in (min(values), max(values))))
            observed = f"{max(values):.0f} W peak" if name == "power" else f"{ends} MHz mean"
        rows.append((name.replace("_", "-"), asked, applied, observed, restore, len(gpus)))
    return rows


def _applied(setting: Report) -> str:
    applied = setting["applied"] or {}
    by_application = bool(setting["method"] == "application_clocks")
    if "max_mhz" in applied:
        ends = "-".join(dict.fromkeys(str(applied.get(end)) for end in ("min_mhz", "max_mhz")))
        return f"{ends} MHz" + " (application clocks)" * by_application
    return f"{applied['watts']:g} W" if "watts" in applied else str(applied.get("mode", "no"))


def _gpus(report: Report, bars: str, limit: int | None) -> list[str]:
    gpus = by_number(report["gpus"])
    named = {name for finding in report["findings"] for name in finding["gpus"]}
    shown = {*sorted(map(place, gpus), key=lambda name: name not in named)[:limit]}
    top_w = max(
        known_values(gpus, "power_peak_w") + known_values(gpus, "power_default_w"), default=0
    )
    rows: list[Sequence[object]] = [
        ("GPU", "Energy", "Mean W", "Power", "Util %", "Utilisation", "Peak MiB")
    ]
    rows += [
        (
            place(gpu),
            "~" * estimated(gpu) + joules(gpu["energy_j"]),
            whole(gpu["power_mean_w"]),
            _sparkline(gpu["series"].get("power_w", []), top_w, bars),
            whole(gpu["util_mean_pct"]),
            _sparkline(gpu["series"].get("util_pct", []), 100, bars),
            whole(gpu["memory_peak_mib"]),
        )
        for gpu in gpus
        if place(gpu) in shown
    ]
    return table(rows, right=[1, 2, 4, 6]) + _more(gpus, limit) if gpus else []


def _sparkline(values: Sequence[float | None], top: float, bars: str) -> str:
    """From zero to `top`. A blank is a stretch with no samples."""
    width, line = min(len(values), _SPARK_WIDTH), ""
    for at in range(width):
        part = values[at * len(values) // width : (at + 1) * len(values) // width]
        known = [value for value in part if value is not None]
        height = sum(known) / len(known) / top if known and top > 0 else 0
        line += bars[round(min(1, max(0, height)) * (len(bars) - 1))] if known else " "
    return line


def _processes(report: Report, limit: int | None) -> list[str]:
    processes, rows = report["processes"], process_rows(report, limit)
    return table(rows, right=[2, 4, 5, 6, 7]) + _more(processes, limit) if processes else []


def process_rows(report: Report, limit: int | None) -> list[Sequence[object]]:
    index = {gpu["uuid"]: str(gpu["nvml_index"]) for gpu in report["gpus"]}
    processes = report["processes"]
    rows: list[Sequence[object]] = [
        ("Process", "Node", "PID", "GPUs", "GPU MiB", "~GPU %", "CPU s", "RSS MiB")
    ]
    rows += [
        (
            process["name"],
            process["node"],
            process["pid"],
            ",".join(sorted((index.get(u, "?") for u in process["gpus"]), key=natural)) or None,
            whole(process["gpu_memory_peak_mib"]),
            whole(process["gpu_util_mean_pct"]),
            f"{process['cpu_s']:,.1f}",
            whole(process["rss_peak_mib"]),
        )
        for process in processes[:limit]
    ]
    return rows


def _more(rows: Sequence[Report], limit: int | None) -> list[str]:
    return [f"and {len(rows) - limit} more (--all)"] if limit and len(rows) > limit else []


def _finding_lines(report: Report) -> list[str]:
    lines = []
    for found in report["findings"]:
        said = _wrapped([f"{found['kind']}: {found['message']}"])
        lines += [line if found["severity"] == "note" else paint(line, "yellow") for line in said]
        lines += _wrapped([found["advice"]], "  ")
    return lines
