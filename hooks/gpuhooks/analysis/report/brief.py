"""The few lines at the end of a batch job's output."""

from __future__ import annotations

from gpuhooks.analysis.report.job import label
from gpuhooks.analysis.report.parts import Report, power_cap_line
from gpuhooks.analysis.report.words import count, joules, known_values, mean_of
from gpuhooks.system.text import duration, printable

_MAX_FINDINGS = 3


def warnings(report: Report) -> list[Report]:
    return [found for found in report["findings"] if found["severity"] == "warning"]


def brief(report: Report, other_nodes: int = 0) -> list[str]:
    gpus, figures = report["gpus"], []
    if (util := mean_of(gpus, "util_mean_pct")) is not None:
        figures.append(f"{util:.0f} % utilisation")
    elif (active := mean_of(gpus, "sm_active_mean_pct")) is not None:
        figures.append(f"{active:.0f} % SM activity")
    if peaks := known_values(gpus, "memory_peak_mib"):
        figures.append(f"peak memory {max(peaks):,.0f} MiB")
    if report["energy_j"] is not None:
        is_share = any(gpu["energy_scope"] == "share" for gpu in gpus)
        figures.append(f"{'a share of ' * is_share}about {joules(report['energy_j'])}")
    where = f"{count(len(gpus), 'simulated GPU' if report['simulated'] else 'GPU')}"
    where += f" on {report['nodes'][0]}" + f" (1 of {other_nodes + 1} nodes)" * bool(other_nodes)
    lines = [f"{where} for {duration(report['duration_s'])}: {', '.join(figures) or 'no readings'}"]
    lines += filter(None, [power_cap_line(gpus)])
    found = warnings(report)
    for finding in found[:_MAX_FINDINGS]:
        lines += [f"{finding['kind']}: {finding['message']}", f"  {finding['advice']}"]
    more = f"{count(len(found) - _MAX_FINDINGS, 'more finding')}, and " * (
        len(found) > _MAX_FINDINGS
    )
    lines.append(f"for {more}the whole job: gpuhooks report {label(report)}")
    return [f"gpuhooks: {printable(line)}" for line in lines]
