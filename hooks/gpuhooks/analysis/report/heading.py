"""The lines at the head of a report: whose job, on what, for how long, under which policy."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpuhooks.analysis.report.nodes import fold
from gpuhooks.analysis.report.parts import Report, power_cap_line, share_line
from gpuhooks.analysis.report.words import (
    count,
    estimated,
    joules,
    local_time,
    outcome,
    place,
    watt_hours,
)
from gpuhooks.system.text import duration, printable


def heading(report: Report) -> list[str]:
    title = f"Job {report['job_id']}" + (f" ({report['name']})" if report["name"] else "")
    if report["array_job_id"]:
        title += f", array element {report['array_job_id']}_{report['array_task_id']}"
    title += f", attempt {report['attempt']}" if report["attempt"] else ""
    title += f" of {report['user']}: {outcome(report)}"
    title += "" if report["complete"] or report["running"] else ", record incomplete"
    title += "  [SIMULATED GPUs]" if report["simulated"] else ""
    gpus = report["gpus"]
    models = ", ".join(dict.fromkeys(gpu["name"] for gpu in gpus))
    where = f"{count(len(gpus), 'GPU')}{f' ({models})' if models else ''}"
    where += f" on {count(len(report['nodes']), 'node')}"
    when = f"{duration(report['duration_s'])} from {local_time(report['started_at'])}"
    return [printable(line) for line in (title, f"{where}, {when}", energy_line(report, gpus))]


def energy_line(report: Report, gpus: Sequence[Report]) -> str:
    if (energy := report["energy_j"]) is None:
        return "Energy: unknown"
    line = f"Energy: {joules(energy)} ({watt_hours(energy)})"
    line += " so far" * report["running"] + ", of only some GPUs" * report["energy_partial"]
    return str(line + ", partly estimated (~)" * any(map(estimated, gpus)))


def remarks(report: Report) -> list[str]:
    """What is worth a line, and is no finding."""
    moves: dict[str, list[str]] = {}
    for window in report["node_windows"]:
        start_s = window["started_at"] - report["started_at"]
        end_s = start_s + (window["duration_s"] or 0)
        for what, key, at_s in (("joined", "joined_late", start_s), ("left", "left_early", end_s)):
            if window[key]:
                when = duration(round(at_s))
                moves.setdefault(f"{what} the job after {when}", []).append(window["node"])
    lines = [share_line(report["gpus"]), power_cap_line(report["gpus"])]
    lines += [f"{fold(names)} {move}" for move, names in moves.items()]
    return [printable(line) for line in lines if line]


def setup(report: Report) -> list[str]:
    """The driver, VBIOS and policy in force. Where GPUs differ, it says which had what."""

    def line(title: str, text_of: Callable[[Report], str | None]) -> list[str]:
        groups: dict[str, list[Report]] = {}
        for gpu in report["gpus"]:
            groups.setdefault(text_of(gpu) or "unknown", []).append(gpu)
        texts = [t + f" on {_places(its, report)}" * (len(groups) > 1) for t, its in groups.items()]
        return [f"{title} {'; '.join(texts)}"] if set(groups) - {"unknown"} else []

    def policy(gpu: Report) -> str | None:
        rule = f"rule {gpu['rule']}" if gpu["rule"] else "no rule"
        baseline = f", baseline {gpu['baseline']}" if gpu["baseline"] else ""
        return f"{gpu['mode']}, {rule}{baseline}" if gpu["mode"] else None

    versions = line("Driver", lambda gpu: gpu["driver_version"])
    versions += line("VBIOS", lambda gpu: gpu["vbios_version"])
    config = f" (config {report['config_sha256'][:8]})" if report["config_sha256"] else ""
    found = [", ".join(versions), *(text + config for text in line("Policy:", policy))]
    return [printable(text) for text in found if text]


def _places(gpus: Sequence[Report], report: Report) -> str:
    nodes = {gpu["node"] for gpu in gpus}
    if sum(gpu["node"] in nodes for gpu in report["gpus"]) == len(gpus):
        return fold(nodes)
    return ", ".join(map(place, gpus)) if len(gpus) <= 4 else count(len(gpus), "GPU")
