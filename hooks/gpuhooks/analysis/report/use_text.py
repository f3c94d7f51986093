"""The words for what a job used, which the terminal and the HTML page share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gpuhooks.analysis.report.evidence import mib
from gpuhooks.analysis.report.formatting import count, known
from gpuhooks.analysis.report.model import ArrayReport, GpuReport, JobReport
from gpuhooks.analysis.report.next_time import ALL
from gpuhooks.analysis.report.speed import speed as speed_of
from gpuhooks.analysis.report.use_model import NextTime
from gpuhooks.system.text import duration, printable

NEXT_TIME = "Next time, for the same work, in place of the job's own lines:"
_NAMES = {"gpus": "GPUs", "cpus": "CPUs", "memory": "memory", "time": "time"}
_APART_PCT = 10  # Then a mean hides something, and the ends are given too.


@dataclass(frozen=True)
class Bar:
    label: str
    pct: float | None  # It can pass 100, where a site does not enforce a limit.
    detail: str
    lacks_limit: bool = False  # The use is known, but not what to set it against.

    @property
    def figure(self) -> str:
        if self.pct is None:
            return "-" if self.lacks_limit else "unknown"
        return f"{self.pct:,.0f} %"


def bars(report: JobReport) -> list[Bar]:
    """The four, and the time against its limit."""
    its = report.efficiency
    return [
        Bar("GPU use", its.gpu_util_pct, _gpu_use(report)),
        Bar("GPU memory", its.gpu_memory_pct, _gpu_memory(report)),
        Bar("CPU use", its.cpu_pct, _cpu_use(report), its.cpu_s is not None),
        Bar("Host memory", its.memory_pct, _host_memory(report), its.memory_peak_mib is not None),
        Bar("Time", its.time_pct, _time(report)),
    ]


def _range(pcts: list[float]) -> str:
    if not pcts or max(pcts) - min(pcts) < _APART_PCT:
        return ""
    return f", {min(pcts):.0f} to {max(pcts):.0f} %"


def _only(measured: int, total: int, noun: str) -> str:
    return f", on {measured} of {total} {noun}s" if 0 < measured < total else ""


def _gpu_use(report: JobReport) -> str:
    gpus = [gpu for gpu in report.gpus if not gpu.withheld]
    if not (pcts := known(gpu.use_pct for gpu in gpus)):
        return ""
    what = "shared GPU" if any(gpu.share < 1 and not gpu.mig_uuids for gpu in gpus) else "GPU"
    if len(pcts) < len(gpus):
        return f"mean of only {len(pcts)} of {count(len(gpus), what)}"
    return f"mean of {count(len(gpus), what)}{_range(pcts)}"


def _gpu_memory(report: JobReport) -> str:
    usable = [gpu for gpu in report.gpus if not gpu.withheld]
    if not (gpus := [gpu for gpu in usable if gpu.memory_pct is not None]):
        return ""
    fullest = max(gpus, key=lambda gpu: gpu.memory_pct or 0)
    text = f"peak {mib(fullest.memory_peak_mib or 0)} of {mib(fullest.memory_total_mib or 0)}"
    if len(gpus) < len(usable):
        return text + _only(len(gpus), len(usable), "GPU")
    return text + " on the fullest" * bool(_range(known(gpu.memory_pct for gpu in gpus)))


def _nodes_note(report: JobReport, pcts: list[float]) -> str:
    total = len(report.nodes) + len(report.missing_nodes)
    apart = _range(pcts)
    return _only(len(pcts), total, "node") or (apart and f"{apart} by node")


def _cpu_use(report: JobReport) -> str:
    its = report.efficiency
    if its.cpu_pct is not None and its.cpus:
        note = _nodes_note(report, known(host.cpu_pct for host in report.hosts))
        return f"{its.cpu_pct * its.cpus / 100:,.1f} of {count(its.cpus, 'CPU')}{note}"
    if its.cpu_s is not None:
        return f"{duration(its.cpu_s)} of CPU time"
    return f"of {count(its.cpus, 'CPU')}" if its.cpus else ""


def _host_memory(report: JobReport) -> str:
    peak_mib, limit_mib = report.efficiency.memory_peak_mib, report.efficiency.memory_limit_mib
    words = [f"peak {mib(peak_mib)}"] if peak_mib is not None else []
    words += [f"of {mib(limit_mib)}"] if limit_mib else []
    if peak_mib is not None and not limit_mib:
        words = [f"{words[0]}, with no known limit"]
    if report.ended_by == "OUT_OF_MEMORY" or any(host.oom_kills for host in report.hosts):
        # The peak that killed it seldom lasts until a reading.
        return f"{' '.join(words).replace('peak', 'seen')}; it ran out".removeprefix("; ")
    text = " ".join(words) + _nodes_note(report, known(host.memory_pct for host in report.hosts))
    bounds = known(host.memory_upper_mib for host in report.hosts)
    if len(bounds) == len(report.hosts) and any(host.has_a_higher_bound for host in report.hosts):
        text += f"; at most {mib(sum(bounds))}"
    return text


def _time(report: JobReport) -> str:
    elapsed_s, limit_s = report.efficiency.elapsed_s, report.efficiency.time_limit_s
    words = [duration(elapsed_s)] if elapsed_s is not None else []
    if limit_s:
        days, rest_s = divmod(limit_s, 86400)
        words.append(f"of {days} days" if days > 2 and not rest_s else f"of {duration(limit_s)}")
    return " ".join(words)


def next_time_notes(advice: NextTime) -> list[str]:
    """Why there is no line for some resources, or for any."""
    if why := advice.withheld.get(ALL):
        return [printable(f"No advice for next time: {why}.")]
    resources: dict[str, list[str]] = {}
    for resource, why in advice.withheld.items():
        resources.setdefault(why, []).append(_NAMES[resource])
    return [f"No line for {' or '.join(names)}: {why}." for why, names in resources.items()]


def time_parts(report: JobReport) -> list[tuple[str, float, float]]:
    """Each has a name, its seconds and its percentage."""
    if not (split := report.time_split) or not split.total_s:
        return []
    parts = [("start-up", split.start_up_s), ("work", split.work_s), ("pauses", split.pauses_s)]
    parts.append(("quiet until now" if report.running else "tail", split.tail_s))
    if split.unused_s:
        parts = [*(parts if split.work_s else []), ("on unused GPUs", split.unused_s)]
    return [(name, seconds, 100 * seconds / split.total_s) for name, seconds in parts]


def speed_figures(report: JobReport) -> list[tuple[str, str]]:
    """Each has a label and its text. A job whose GPUs never worked has none."""
    speed = report.speed
    if not report.time_split or not report.time_split.work_s:
        return []
    activity = {
        "SM": speed.sm_active_pct,
        "tensor": speed.tensor_active_pct,
        "memory": speed.dram_active_pct,
    }
    shown = [f"{name} {pct:.0f} %" for name, pct in activity.items() if pct is not None]
    models: dict[str, list[GpuReport]] = {}
    for gpu in report.gpus:
        if gpu.time_split and gpu.time_split.work_s and not gpu.withheld:
            models.setdefault(gpu.name, []).append(gpu)
    figures = [("Activity", ", ".join(shown) or "unknown")]
    each = {name: _clock_and_limit(gpus) for name, gpus in models.items()}
    for at, label in enumerate(("Clock", "Power limit")):
        texts = (f"{printable(name)}: " * (len(each) > 1) + its[at] for name, its in each.items())
        figures.append((label, "; ".join(texts) or "unknown"))
    return figures


def _clock_and_limit(gpus: Sequence[GpuReport]) -> tuple[str, str]:
    """Of one model, since a mean of two models' clocks is that of no GPU."""
    speed = speed_of(gpus)
    clock = f"{speed.clock_mhz:,.0f} MHz" if speed.clock_mhz else "unknown"
    if speed.clock_max_mhz:
        clock += f", of a top {speed.clock_max_mhz:,.0f} MHz"
    limit = f"{speed.power_limit_w:g} W" if speed.power_limit_w else "unknown"
    if speed.power_limit_w and gpus[0].power_limit_gpus > 1:
        limit += f" for {gpus[0].power_limit_gpus} GPUs together"
    if speed.power_default_w and speed.power_limit_w != speed.power_default_w:
        limit += f", of a usual {speed.power_default_w:g} W"
    if speed.power_capped_pct:
        limit += f", reached in {speed.power_capped_pct:.0f} % of the work"
    return clock, limit


def cost_line(report: JobReport | ArrayReport) -> str | None:
    if not (cost := report.cost):
        return None
    of_gpus = _charge(cost.amount, cost.currency, cost.co2_kg, report.energy_partial)
    of_host = _charge(cost.host_amount, cost.currency, cost.host_co2_kg, report.host_energy_partial)
    both = f"{of_gpus or 'unknown'} for the GPUs; {of_host} for the host"
    return printable(f"Cost of that energy: {both if of_host else of_gpus}")


def _charge(amount: float | None, currency: str | None, kg: float | None, is_partial: bool) -> str:
    figures = []
    if amount is not None:
        shown = f"{amount:,.2f}" if amount >= 0.01 or not amount else "under 0.01"
        figures.append(f"{shown} {currency or ''}".rstrip())
    if kg is not None:
        figures.append(f"{kg:,.1f} kg of CO2" if kg >= 1 else f"{1000 * kg:.3g} g of CO2")
    return "at least " * (is_partial and bool(figures)) + " and ".join(figures)
