"""A report as text."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhooks.analysis.report import listing, phase_page, use_page
from gpuhooks.analysis.report.formatting import (
    about,
    by_number,
    joules,
    known,
    paragraphs,
    sparkline,
    whole,
    wrapped,
)
from gpuhooks.analysis.report.heading import heading, remarks, setup
from gpuhooks.analysis.report.host_energy import host_lines
from gpuhooks.analysis.report.model import ACCOUNTING, GpuReport, JobReport, SettingReport
from gpuhooks.analysis.report.nodes import natural
from gpuhooks.analysis.report.use_text import cost_line
from gpuhooks.system.text import paint, printable, table

_BARS = "▁▂▃▄▅▆▇█"
_PLAIN_BARS = "_.-:=+*#"
_TOP_GROUPS = 8
_MAX_GPU_ROWS = 32


def page(report: JobReport, *, unicode: bool = True, everything: bool = False) -> list[str]:
    title, *rest, energy = heading(report)
    settings = setting_rows(report)
    totals = [energy, *host_lines(report), *filter(None, [cost_line(report)]), *remarks(report)]
    bars = _BARS if unicode else _PLAIN_BARS
    blocks = [
        [*(paint(line, "bold") for line in wrapped([title])), *wrapped(rest)],
        [paint(line, "red") for line in wrapped(f"Refused: {t}" for t in report.refusals)],
        [] if report.refusals else use_page.bar_lines(report, unicode),
        [] if report.refusals else use_page.next_time_lines(report.next_time),
        use_page.time_lines(report) + use_page.speed_lines(report),
        wrapped(totals + setup(report)),
        *use_page.governor_blocks(report, bars),
        table(settings, right=[5]) if settings[1:] else [],
        _gpus(report, bars, None if everything else _MAX_GPU_ROWS),
        phase_page.lines(report),
        _processes(report, everything),
        wrapped(f"Notice: {text}" for text in report.notices) + _finding_lines(report),
        listing.attempt_lines(report),
    ]
    return paragraphs(blocks)


def setting_rows(report: JobReport) -> list[Sequence[object]]:
    groups: dict[tuple[str, str, str, str | None], list[GpuReport]] = {}
    for gpu in report.gpus:
        for name, setting in gpu.settings.items():
            asked = setting.requested + (" (default)" if setting.source == "default" else "")
            applied = _applied(setting)
            if name == "power" and setting.applied and gpu.power_held_w:
                applied += f", held to {gpu.power_held_w:g} W"
            elif name == "power" and setting.applied and gpu.ceiling_w:
                applied += f", ceiling {gpu.ceiling_w:g} W{' for a time' * gpu.limit_varied}"
            if name == "power" and setting.applied and gpu.power_limit_gpus > 1:
                applied += f" for {gpu.power_limit_gpus} GPUs"
            groups.setdefault((name, asked, applied, setting.restore), []).append(gpu)
    rows: list[Sequence[object]] = [("Setting", "Asked", "Applied", "Observed", "Restored", "GPUs")]
    rows += [
        (name.replace("_", "-"), asked, applied, _observed(name, its), restore, _which(its, report))
        for (name, asked, applied, restore), its in groups.items()
    ]
    return rows


def _which(some: Sequence[GpuReport], report: JobReport) -> int | str:
    """With their model, where that tells them from the job's others."""
    names = {gpu.name for gpu in some}
    is_telling = len(names) == 1 and any(gpu.name not in names for gpu in report.gpus)
    return f"{len(some)} {printable(some[0].name)}" if is_telling else len(some)


def _applied(setting: SettingReport) -> str:
    if (applied := setting.applied) is None:
        return "no"
    if applied.max_mhz is not None:
        ends = "-".join(dict.fromkeys(map(str, (applied.min_mhz, applied.max_mhz))))
        if applied.mode:
            return f"{applied.mode}, within {ends} MHz"
        method = " (application clocks)" if setting.method == "application_clocks" else ""
        return f"{ends} MHz{method}"
    if applied.watts is not None:
        return f"{applied.watts:g} W"
    return applied.mode or "no"


def _observed(setting: str, gpus: Sequence[GpuReport]) -> str | None:
    if setting == "power":
        peaks = known(gpu.power_peak_w for gpu in gpus)
        each = " of one" * (gpus[0].power_limit_gpus > 1)
        return f"{max(peaks):.0f} W peak{each}" if peaks else None
    if setting == "clock":
        return _clock_range(known(gpu.sm_clock_mean_mhz for gpu in gpus))
    if setting == "mem_clock":
        return _clock_range(known(gpu.mem_clock_mean_mhz for gpu in gpus))
    return None


def _clock_range(means: Sequence[float]) -> str | None:
    if not means:
        return None
    ends = dict.fromkeys(f"{mhz:.0f}" for mhz in (min(means), max(means)))
    return f"{'-'.join(ends)} MHz mean"


def _gpus(report: JobReport, bars: str, limit: int | None) -> list[str]:
    gpus = by_number(report.gpus)
    named = {name for finding in report.findings for name in finding.gpus}
    shown = {*map(id, sorted(gpus, key=lambda gpu: gpu.place not in named)[:limit])}
    top_w = max(
        known(w for gpu in gpus for w in (gpu.power_peak_w, gpu.power_default_w)), default=0
    )
    rows: list[Sequence[object]] = [
        ("GPU", "Energy", "Mean W", "Power", "Util %", "Utilisation", "Peak MiB")
    ]
    rows += [
        (
            gpu.place,
            about(gpu.energy_estimated) + joules(gpu.energy_j),
            whole(gpu.power_mean_w),
            sparkline(gpu.series.get("power_w", []), top_w, bars),
            whole(gpu.util_mean_pct),
            sparkline(gpu.series.get("util_pct", []), 100, bars),
            whole(gpu.memory_peak_mib),
        )
        for gpu in gpus
        if id(gpu) in shown
    ]
    if report.source == ACCOUNTING:
        rows = [(row[0], row[4], row[6]) for row in rows]
        return table(rows, right=[1, 2]) + _more(gpus, limit) if gpus else []
    return table(rows, right=[1, 2, 4, 6]) + _more(gpus, limit) if gpus else []


def _processes(report: JobReport, everything: bool) -> list[str]:
    if not (groups := report.process_groups):
        return []
    lines = table(process_rows(report, None if everything else _TOP_GROUPS), right=range(1, 7))
    if everything:
        return [*lines, "", *table(_each_process(report), right=[2, 4, 5, 6, 7])]
    return lines + _more(groups, _TOP_GROUPS)


def process_rows(report: JobReport, limit: int | None) -> list[Sequence[object]]:
    """By name. The two figures for memory are those of the largest process."""
    rows: list[Sequence[object]] = [
        ("Process", "Count", "GPUs", "Max GPU MiB", "~GPU %", "CPU s", "Max RSS MiB")
    ]
    rows += [
        (
            group.name,
            whole(group.count),
            len(group.gpus) or None,
            whole(group.gpu_memory_peak_mib),
            whole(group.gpu_util_mean_pct),
            f"{group.cpu_s:,.1f}",
            whole(group.rss_peak_mib),
        )
        for group in report.process_groups[:limit]
    ]
    return rows


def _each_process(report: JobReport) -> list[Sequence[object]]:
    index = {gpu.uuid: str(gpu.nvml_index) for gpu in report.gpus}
    rows: list[Sequence[object]] = [
        ("Process", "Node", "PID", "GPUs", "GPU MiB", "~GPU %", "CPU s", "RSS MiB")
    ]
    rows += [
        (
            process.name,
            process.node,
            process.pid,
            ",".join(sorted((index.get(u, "?") for u in process.gpus), key=natural)) or None,
            whole(process.gpu_memory_peak_mib),
            whole(process.gpu_util_mean_pct),
            f"{process.cpu_s:,.1f}",
            whole(process.rss_peak_mib),
        )
        for process in report.processes
    ]
    return rows


def _more(rows: Sequence[object], limit: int | None) -> list[str]:
    return [f"and {len(rows) - limit} more (--all)"] if limit and len(rows) > limit else []


def _finding_lines(report: JobReport) -> list[str]:
    lines = []
    for found in report.findings:
        said = wrapped([f"{found.kind}: {found.message}"])
        lines += [line if found.severity == "note" else paint(line, "yellow") for line in said]
        lines += wrapped([found.advice], "  ")
    return lines
