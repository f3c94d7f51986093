"""Which charts a job's page has, with their limits and the shade of idle time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from gpuhooks.analysis.report.formatting import by_number, count, known, mean
from gpuhooks.analysis.report.gpus import cores
from gpuhooks.analysis.report.html.charts import HEIGHT, Chart, Steps, x_of
from gpuhooks.analysis.report.html.timeline import Timeline, Values, host_timeline, timeline
from gpuhooks.analysis.report.model import GpuReport, JobReport
from gpuhooks.analysis.report.run import Run
from gpuhooks.records.gpu_totals import QUIET

_TIME_STEPS_S = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200)
_TIME_STEPS_H = (3, 6, 12, 24, 48, 120, 240, 720)
_DEPTHS = 8  # of the shade


class OverTime:
    def __init__(self, run: Run, report: JobReport, stragglers: Sequence[str]) -> None:
        self._report, self._stragglers = report, stragglers
        self._span_s = max(report.duration_s, 0.001)
        self._of_gpus, self._of_hosts = timeline(run), host_timeline(run)
        self._gpus = gpus = [gpu for gpu in by_number(report.gpus) if not gpu.unidentified]
        self.step = _step_text(self._of_gpus.step_s)
        capacities = _steady((gpu.memory_total_mib for gpu in gpus), 1024)
        top_clocks = _steady(gpu.sm_clock_max_mhz for gpu in gpus)
        cpus = _steady(host.cpus for host in report.hosts)
        limits = _steady((host.memory_limit_mib for host in report.hosts), 1024)
        self.charts = [
            self._gpu_chart("GPU use (%)", "util_pct", "", set(), "%"),
            self._activity(),
            self._gpu_chart("Power (W)", "power_w", *self._power_caps(), "W"),
            self._gpu_chart(f"{cores(gpus)} clock (MHz)", "sm_clock_mhz", "top", top_clocks, "MHz"),
            self._gpu_chart("GPU memory (GiB)", "memory_used_mib", "capacity", capacities, "GiB"),
            self._host_chart("CPUs busy", "cpus_busy", "given", cpus, ""),
            self._host_chart("Host memory (GiB)", "memory_mib", "limit", limits, "GiB"),
        ]
        self.shades = self._shades()

    @property
    def times(self) -> list[tuple[float, str]]:
        """Each label has its place as a percentage."""
        steps = (*_TIME_STEPS_S, *(hours * 3600 for hours in _TIME_STEPS_H))
        step = next((s for s in steps if self._span_s / s <= 10), self._span_s / 10)
        unit, size = ("h", 3600) if step >= 3600 else ("min", 60) if step >= 60 else ("s", 1)
        ticks = (n * step for n in range(int(self._span_s / step) + 1))
        return [(round(100 * s / self._span_s, 1), f"{s / size:g} {unit}") for s in ticks]

    def _chart(
        self, line: Timeline, title: str, column: str, limit: str, limits: set[Steps], unit: str
    ) -> Chart:
        values = line.values.get(column, {})
        if unit == "GiB":
            values = {p: [mib and mib / 1024 for mib in its] for p, its in values.items()}
        reach = max((v for steps in limits for _, v in steps), default=100 if unit == "%" else 1)
        chart = Chart(title, values, line.step_s, self._span_s, reach)
        chart.draw_limits(limit, limits, unit)
        return chart

    def _gpu_chart(
        self, title: str, column: str, limit: str, limits: set[Steps], unit: str
    ) -> Chart:
        chart = self._chart(self._of_gpus, title, column, limit, limits, unit)
        chart.draw_places([gpu.place for gpu in self._gpus], "GPU", self._stragglers)
        return chart

    def _host_chart(
        self, title: str, column: str, limit: str, limits: set[Steps], unit: str
    ) -> Chart:
        chart = self._chart(self._of_hosts, title, column, limit, limits, unit)
        chart.draw_places([host.node for host in self._report.hosts], "node", ())
        if chart.scale and (step := _step_text(self._of_hosts.step_s)) != self.step:
            chart.note = ", ".join(filter(None, [chart.note, f"means over {step}"]))
        return chart

    def _usable(self, column: str) -> list[Values]:
        """Those of the GPUs that the job could use, and that have the column."""
        by_place = self._of_gpus.values.get(column, {})
        every = (by_place.get(gpu.place, []) for gpu in self._gpus if not gpu.withheld)
        return [values for values in every if any(value is not None for value in values)]

    def _activity(self) -> Chart:
        columns = {
            "SM": "sm_active_pct",
            "tensor": "tensor_active_pct",
            "memory": "dram_active_pct",
        }
        found = {name: self._usable(column) for name, column in columns.items()}
        if not found["memory"]:  # Without GPM, there is only the part of the time that it was used.
            found["memory in use (% of the time)"] = self._usable("mem_util_pct")
        means = {name: _mean_of(its) for name, its in found.items()}
        chart = Chart("Activity (%)", means, self._of_gpus.step_s, self._span_s, 100)
        chart.draw_each()
        if chart.scale and len(self._gpus) > 1:
            chart.note = f"mean of {count(max(map(len, found.values())), 'GPU')}"
        return chart

    def _power_caps(self) -> tuple[str, set[Steps]]:
        start = self._report.started_at
        offsets = {window.node: window.started_at - start for window in self._report.node_windows}
        caps = {steps for gpu in self._gpus if (steps := _cap(gpu, offsets.get(gpu.node, 0)))}
        if caps:
            return "cap", caps
        # An old record does not say which cap was in force.
        return "usual cap", _steady(gpu.power_default_w for gpu in self._gpus)

    def _shades(self) -> list[tuple[float, str]]:
        """Each depth, from 0 to 1, has the path of all its stretches."""
        depths = [round((pct or 0) / 100 * _DEPTHS) for pct in _mean_of(self._usable(QUIET))]
        paths: dict[float, str] = {}
        at, step_s = 0, self._of_gpus.step_s
        for depth, group in itertools.groupby(depths):
            left = x_of(at * step_s, self._span_s)
            at += len(list(group))
            if depth:
                box = f"M{left:g},0H{x_of(at * step_s, self._span_s):g}V{HEIGHT}H{left:g}Z"
                paths[depth / _DEPTHS] = paths.get(depth / _DEPTHS, "") + box
        return list(paths.items())


def _cap(gpu: GpuReport, offset_s: float) -> Steps:
    if gpu.power_limit_gpus > 1:  # The line is one GPU's part, and the limit is for them all.
        return ()
    if not gpu.power_limits:
        return ((0, gpu.power_limit_w),) if gpu.power_limit_w else ()
    first, *later = gpu.power_limits
    return ((0, first.power_w), *((offset_s + its.at_s, its.power_w) for its in later))


def _steady(limits: Iterable[float | None], unit: float = 1) -> set[Steps]:
    return {((0, limit / unit),) for limit in known(limits) if limit}


def _mean_of(lines: Sequence[Values]) -> Values:
    return [mean(moment) for moment in zip(*lines)]


def _step_text(step_s: float) -> str:
    return f"{step_s:.3g} s" if step_s < 120 else f"{step_s / 60:,.0f} min"
