"""A report as text."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence

from gpuhooks.analysis.job import Report
from gpuhooks.text import printable, table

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
    parts = [
        _heading(report),
        [f"Refused: {printable(text)}" for text in report["refusals"]],
        _settings(report),
        _gpus(report, _BARS if unicode else _PLAIN_BARS, None if everything else _MAX_GPU_ROWS),
        _processes(report, None if everything else _TOP_PROCESSES),
        [f"Notice: {printable(text)}" for text in report["notices"]] + _findings(report),
    ]
    return [line for part in parts if part for line in ["", *part]][1:]


def brief(report: Report) -> list[str]:
    """For the end of a job's output."""
    gpus = report["gpus"]
    figures = [f"{joules(report['energy_j'])} in {duration(report['duration_s'])}"]
    if (util := mean_of(gpus, "util_mean_pct")) is not None:
        figures.append(f"{util:.0f} % utilisation")
    if peaks := _known(gpus, "memory_peak_mib"):
        figures.append(f"peak memory {max(peaks):,.0f} MiB")
    kind = "simulated GPU" if report["simulated"] else "GPU"
    lines = [
        f"{_count(len(gpus), kind)} on {report['nodes'][0]}: about {', '.join(figures)}",
        *_findings(report)[:3],
        f"for the whole job: gpuhooks report {report['job_id']}",
    ]
    return [f"gpuhooks: {line}" for line in lines]


def joules(value: float | None) -> str:
    if value is None:
        return "unknown"
    for unit, size in (("GJ", 1e9), ("MJ", 1e6), ("kJ", 1e3)):
        if value >= 10 * size:
            return f"{value / size:,.1f} {unit}"
    return f"{value:,.0f} J"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def local_time(unix_time: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))
    except (OverflowError, OSError, ValueError):
        return "an unknown time"


def outcome(report: Report) -> str:
    if report["refusals"]:
        return "refused"
    if report["running"]:
        return "running"
    if report["ended_by"]:
        return printable(report["ended_by"], 20)
    if number := report["exit_signal"]:
        return next((s.name for s in signal.Signals if s == number), f"signal {number}")
    return "end not seen" if report["exit_code"] is None else f"exit {report['exit_code']}"


def mean_of(rows: Sequence[Report], key: str) -> float | None:
    values = _known(rows, key)
    return sum(values) / len(values) if values else None


def _known(rows: Sequence[Report], key: str) -> list[float]:
    return [row[key] for row in rows if row[key] is not None]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _whole(value: float | None) -> str | None:
    return None if value is None else f"{value:,.0f}"


def _estimated(gpu: Report) -> bool:
    return bool(gpu["energy_method"] == "integrated" or gpu["energy_scope"] == "share")


def _heading(report: Report) -> list[str]:
    title = f"Job {report['job_id']}" + (f" ({report['name']})" if report["name"] else "")
    if report["array_job_id"]:
        title += f", array element {report['array_job_id']}_{report['array_task_id']}"
    title += f", attempt {report['attempt']}" if report["attempt"] else ""
    title += f" of {report['user']}: {outcome(report)}"
    title += "" if report["complete"] or report["running"] else ", record incomplete"
    title += "  [SIMULATED GPUs]" if report["simulated"] else ""
    gpus, energy = report["gpus"], report["energy_j"]
    models = ", ".join(dict.fromkeys(gpu["name"] for gpu in gpus))
    where = f"{_count(len(gpus), 'GPU')}{f' ({models})' if models else ''}"
    where += f" on {_count(len(report['nodes']), 'node')}"
    when = f"{duration(report['duration_s'])} from {local_time(report['started_at'])}"
    total = f"Energy: {joules(energy)}"
    if energy is not None:
        total += (
            f" ({energy / 3600:,.3g} Wh)" if energy < 3.6e6 else f" ({energy / 3.6e6:,.1f} kWh)"
        )
        total += " so far" * report["running"] + ", of only some GPUs" * report["energy_partial"]
        total += ", partly estimated (~)" * any(map(_estimated, gpus))
    return [printable(line) for line in (title, f"{where}, {when}", total)]


def _settings(report: Report) -> list[str]:
    groups: dict[tuple[str, str, str, str | None], list[Report]] = {}
    for gpu in report["gpus"]:
        for name, setting in gpu["settings"].items():
            asked = setting["requested"] + " (default)" * (setting["source"] == "default")
            groups.setdefault((name, asked, _applied(setting), setting["restore"]), []).append(gpu)
    rows: list[Sequence[object]] = [("Setting", "Asked", "Applied", "Observed", "Restored", "GPUs")]
    for (name, asked, applied, restore), gpus in groups.items():
        observed = None
        if values := _known(gpus, _OBSERVED[name]) if name in _OBSERVED else []:
            ends = "-".join(dict.fromkeys(f"{mhz:.0f}" for mhz in (min(values), max(values))))
            observed = f"{max(values):.0f} W peak" if name == "power" else f"{ends} MHz mean"
        rows.append((name.replace("_", "-"), asked, applied, observed, restore, len(gpus)))
    return table(rows, right=[5]) if groups else []


def _applied(setting: Report) -> str:
    applied = setting["applied"] or {}
    by_application = bool(setting["method"] == "application_clocks")
    if "max_mhz" in applied:
        ends = "-".join(dict.fromkeys(str(applied.get(end)) for end in ("min_mhz", "max_mhz")))
        return f"{ends} MHz" + " (application clocks)" * by_application
    return f"{applied['watts']:g} W" if "watts" in applied else str(applied.get("mode", "no"))


def _gpus(report: Report, bars: str, limit: int | None) -> list[str]:
    gpus = report["gpus"]
    top_w = max(_known(gpus, "power_peak_w") + _known(gpus, "power_default_w"), default=0)
    rows: list[Sequence[object]] = [
        ("GPU", "Energy", "Mean W", "Power", "Util %", "Utilisation", "Peak MiB")
    ]
    rows += [
        (
            f"{gpu['node']}:{gpu['nvml_index']}",
            "~" * _estimated(gpu) + joules(gpu["energy_j"]),
            _whole(gpu["power_mean_w"]),
            _sparkline(gpu["series"].get("power_w", []), top_w, bars),
            _whole(gpu["util_mean_pct"]),
            _sparkline(gpu["series"].get("util_pct", []), 100, bars),
            _whole(gpu["memory_peak_mib"]),
        )
        for gpu in gpus[:limit]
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
            ",".join(index.get(uuid, "?") for uuid in process["gpus"]) or None,
            _whole(process["gpu_memory_peak_mib"]),
            _whole(process["gpu_util_mean_pct"]),
            f"{process['cpu_s']:,.1f}",
            _whole(process["rss_peak_mib"]),
        )
        for process in processes[:limit]
    ]
    return table(rows, right=[2, 4, 5, 6, 7]) + _more(processes, limit) if processes else []


def _more(rows: Sequence[Report], limit: int | None) -> list[str]:
    return [f"and {len(rows) - limit} more (--all)"] if limit and len(rows) > limit else []


def _findings(report: Report) -> list[str]:
    return [printable(f"{found['kind']}: {found['message']}") for found in report["findings"]]
