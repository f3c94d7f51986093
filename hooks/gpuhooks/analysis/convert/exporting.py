"""Which records `gpuhooks export` takes, and which file the rows of each go to."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpuhooks.analysis.convert import record_rows
from gpuhooks.analysis.convert.destination import Destination
from gpuhooks.analysis.convert.record_rows import Record
from gpuhooks.analysis.report import nodes
from gpuhooks.analysis.report.run import Run
from gpuhooks.analysis.report.search import Search
from gpuhooks.records import rows
from gpuhooks.slurm import hostlist
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable

Warn = Callable[[str], None]


def select(
    search: Search, jobs: Sequence[str], attempt: int | None, nodelist: str | None, warn: Warn
) -> list[Record]:
    """The jobs' records, each once. `attempt` and `nodelist` narrow them down."""

    def is_wanted(node: str) -> bool:
        return not nodelist or hostlist.contains(nodelist, node)

    found = (run for job in jobs for run in _runs(search, job, attempt, warn))
    runs = list({tuple(sorted(run.folders.values())): run for run in found}.values())
    records = [(run, node) for run, node in record_rows.records_of(runs) if is_wanted(node.node)]
    if not records:
        there = nodes.fold(node.node for run in runs for node in run.nodes)
        raise InputError(printable(f"no record is of {nodelist}, only of {there}"))
    for run in runs:
        if missing := list(filter(is_wanted, nodes.missing(run.nodes))):
            warn(printable(f"job {run.job_id} has no record of {nodes.fold(missing)} here"))
    return records


def _runs(search: Search, job: str, attempt: int | None, warn: Warn) -> list[Run]:
    if not (found := search.submissions(job)):
        raise search.no_record(job)
    if found[1:]:
        warn(f"the id {job} has come round again; only its last job is exported")
    last = found[-1]
    runs = [run for its in last.elements().values() for run in its] if last.is_array else last.runs
    if not (runs := [run for run in runs if attempt in (None, run.attempt)]):
        raise Failure(f"no record of attempt {attempt} of job {job}")
    return runs


def write(records: Sequence[Record], destination: Destination, processes: bool, warn: Warn) -> None:
    """In the destination's path, %j stands for the job and %N for the node."""
    by_path: dict[str, list[Record]] = {}
    for run, node in records:
        path = filled(destination.path, j=node.job_id, N=node.node)
        by_path.setdefault(path, []).append((run, node))
    name = rows.PROCESSES if processes else rows.SAMPLES
    for path, its in by_path.items():
        numbers = {} if processes else gpu_numbers(its, destination, warn)
        replace(destination, path=path).write(record_rows.table_of(its, name, warn, numbers), warn)


def gpu_numbers(records: Sequence[Record], destination: Destination, warn: Warn) -> dict[str, int]:
    """What each node's GPUs are numbered from, if the format has no column for the node."""
    numbers = record_rows.first_numbers(records) if destination.format == "dmon" else {}
    if len(numbers) > 1:
        warn(
            f"dmon's text names no node, so each next node's GPUs are numbered "
            f"{[*numbers.values()][1]} higher; for a file a node, put %N in -o FILE"
        )
    return numbers


def filled(pattern: str, **by_letter: str) -> str:
    """A file's name, with each letter that follows a % replaced."""
    # A record in the archive is its user's to edit, and must not choose where we write.
    safe = {letter: re.sub(r"[^\w.-]|^\.", "_", text) for letter, text in by_letter.items()}
    return re.sub(f"%([{''.join(safe)}%])", lambda match: safe.get(match[1], "%"), pattern)
