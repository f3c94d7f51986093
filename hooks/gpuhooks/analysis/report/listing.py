"""Several runs side by side: a user's jobs, an array's elements, a requeued job's attempts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gpuhooks.analysis.report import words
from gpuhooks.analysis.report.heading import energy_line
from gpuhooks.analysis.report.job import Report, Run, build_report, label
from gpuhooks.system.text import duration, paint, printable, table

NUMBERS = ("Time", "GPUs", "Energy", "Util %")


def rows(reports: Sequence[Report], without: Sequence[str] = ()) -> list[Sequence[object]]:
    heading = ("Job", "Name", "User", "Started", *NUMBERS, "End", "Findings")
    found: list[Sequence[object]] = [heading]
    for report in reports:
        attempt = f" (attempt {report['attempt']})" if report["attempt"] else ""
        about = "~" * any(map(words.estimated, report["gpus"]))
        found.append((
            label(report) + attempt, report["name"], report["user"],
            words.local_time(report["started_at"]), duration(report["duration_s"]),
            len(report["gpus"]), about + words.joules(report["energy_j"]),
            words.whole(words.mean_of(report["gpus"], "util_mean_pct")),
            words.outcome(report) + ", simulated" * report["simulated"],
            ",".join(dict.fromkeys(finding["kind"] for finding in report["findings"])),
        ))  # fmt: skip
    return [[cell for cell, name in zip(row, heading) if name not in without] for row in found]


def lines(reports: Sequence[Report], without: Sequence[str] = ()) -> list[str]:
    found = rows(reports, without)
    return table(found, right=[at for at, name in enumerate(found[0]) if name in NUMBERS])


def plain_report(run: Run) -> Report:
    """Without phases, which may need every sample read."""
    return build_report(Run(run.nodes))


def attempts_of(runs: Sequence[Run], chosen: Run) -> list[Run]:
    """Those of `runs` that are one job with `chosen`: its id may have come round again."""
    groups: list[list[Run]] = []
    for run in runs:
        first, before = run.nodes[0], groups[-1][-1].nodes[0] if groups else None
        same = before and (before.uid, before.cluster) == (first.uid, first.cluster)
        if not (before and same and before.attempt < first.attempt):
            groups.append([])
        groups[-1].append(run)
    return next(group for group in groups if any(run is chosen for run in group))


def attempt_part(report: Report) -> Report:
    keys = ("attempt", "started_at", "duration_s", "energy_j", "exit_code", "exit_signal")
    return {key: report[key] for key in (*keys, "ended_by", "running", "nodes")}


def attempt_lines(reports: Sequence[Report]) -> list[str]:
    total = words.joules(_energy(reports))
    title = f"{len(reports)} attempts, {total} in all (--attempt N shows one):"
    return [title, *lines(reports, without=("Name", "User"))]


def unrecorded(elements: Mapping[int, Sequence[Run]]) -> int:
    """How many of an array's elements have no record, as far as the others tell."""
    told = (runs[-1].any_node("array_task_count") or "" for runs in elements.values())
    return max([0, *(int(count) - len(elements) for count in told if count.isdecimal())])


def array_report(array: str, elements: Mapping[int, Sequence[Run]]) -> Report:
    """An element that has not started has no record, so `complete` is of those that have one."""
    runs = [run for its in elements.values() for run in attempts_of(its, its[-1])]
    reports = [plain_report(run) for run in runs]
    return {
        "format": 1,
        "array_job_id": array,
        **{key: reports[0][key] for key in ("cluster", "name", "user")},
        "simulated": any(report["simulated"] for report in reports),
        "running": any(report["running"] for report in reports),
        "complete": all(report["complete"] for report in reports),
        "energy_j": _energy(reports),
        "energy_partial": any(r["energy_partial"] or r["energy_j"] is None for r in reports),
        "unrecorded_elements": unrecorded(elements),
        "elements": reports,
    }


def array_heading(report: Report) -> list[str]:
    elements = report["elements"]
    last = {element["array_task_id"]: words.outcome(element) for element in elements}
    ends = list(last.values())
    title = f"Array {report['array_job_id']}" + (f" ({report['name']})" if report["name"] else "")
    title += f" of {report['user']}" + "  [SIMULATED GPUs]" * report["simulated"]
    counts = ", ".join(f"{end} ({ends.count(end)})" for end in dict.fromkeys(ends))
    gpus = [gpu for element in elements for gpu in element["gpus"]]
    recorded = f"{words.count(len(last), 'element')} recorded: {counts}"
    recorded += f"; {more:,} more with no record" if (more := report["unrecorded_elements"]) else ""
    return [printable(line) for line in (title, recorded, energy_line(report, gpus))]


def array_page(report: Report) -> list[str]:
    title, *rest = array_heading(report)
    listed = lines(report["elements"], without=("Name", "User"))
    more = f"For one element: gpuhooks report {label(report['elements'][0])}"
    return [paint(title, "bold"), *rest, "", *listed, "", more]


def _energy(reports: Sequence[Report]) -> float | None:
    known = [report["energy_j"] for report in reports if report["energy_j"] is not None]
    return round(sum(known), 3) if known else None
