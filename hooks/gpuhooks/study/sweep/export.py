"""Which runs `gpuhooks export SWEEP-DIR` takes, and which file each table goes to."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuhooks.analysis.convert import exporting, record_rows
from gpuhooks.analysis.convert.destination import Destination
from gpuhooks.analysis.convert.exporting import Warn
from gpuhooks.analysis.convert.record_rows import Record
from gpuhooks.analysis.convert.table import Table
from gpuhooks.analysis.report.run import attempts_of
from gpuhooks.analysis.report.search import Search
from gpuhooks.records import sweep as sweep_file
from gpuhooks.records.sweep import DONE, Trial
from gpuhooks.study.sweep import compare, export_tables, measure
from gpuhooks.study.sweep.export_tables import SUMMARIES, SweepRun
from gpuhooks.study.sweep.result import Question
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable

# sweep.json keeps no time for a job that was replaced, and its id may have been used long before.
_RETRIED_WITHIN_S = 90 * 86400


def runs_of(folder: str, search: Search, warn: Warn) -> list[SweepRun]:
    """Those that have ended, and then the jobs that `sweep submit` has since replaced."""
    trials = sweep_file.load(folder).trials
    pairs = list(zip(trials, measure.measure_sweep(folder, search, None)))
    for trial in trials:
        for earlier in _replaced(trial):
            found = measure.measure(earlier, search)
            found.spoiled.append(f"replaced by job {trial.job_id}" if trial.job_id else "replaced")
            pairs.append((earlier, found))
    ended = [(trial, found) for trial, found in pairs if not found.waiting]
    name = name_of(folder)
    if waiting := len(pairs) - len(ended):
        warn(printable(f"{name}: runs that are still to end, and are left out: {waiting}"))
    runs = []
    for study in compare.studies([found for _, found in ended], Question()):
        for (trial, found), verdict in zip(ended, study.each_run):
            last = measure.find(trial, search)
            known = search.runs_of(last.job_id) if last else []
            same = [run for run in known if last and run.folders == last.folders]
            attempts = attempts_of(known, same[0]) if same else []
            runs.append(SweepRun(name, trial, found, verdict, attempts))
    if not any(run.attempts for run in runs):
        raise Failure(printable(f"no run of {folder} has ended and left a record here"))
    if unrecorded := sum(not run.attempts for run in runs):
        warn(printable(f"{name}: runs with no record, and so with no samples: {unrecorded}"))
    return runs


def name_of(folder: str) -> str:
    return os.path.basename(os.path.abspath(folder))


def _replaced(trial: Trial) -> Iterator[Trial]:
    since = trial.submitted_at and trial.submitted_at - _RETRIED_WITHIN_S
    for job_id in trial.earlier_job_ids:
        yield replace(trial, job_id=job_id, submitted_at=since, outcome=DONE, earlier_job_ids=[])


def tables_for(destination: Destination, chosen: str | None) -> list[str]:
    """A database takes the whole study, and so do files that are named after their tables."""
    letters = {letter for letter in "tjNr" if _has(destination.path, letter)}
    is_whole = destination.format == "sqlite" or "t" in letters
    names = ["samples", *SUMMARIES] if is_whole and not chosen else [chosen or "samples"]
    if "N" in letters and not SUMMARIES.keys().isdisjoint(names):
        raise InputError("a run has several nodes, so %N is only for --samples and --processes")
    return names


def _has(pattern: str, letter: str) -> bool:
    return f"%{letter}" in pattern.replace("%%", "")


def write(
    runs: Sequence[SweepRun], names: Sequence[str], destination: Destination, warn: Warn
) -> None:
    """In the path, %t is the table, %r the run, %j its job and %N the node."""

    def path_of(table: str, run: SweepRun, node: str = "") -> str:
        job = run.trial.job_id or "none"
        return exporting.filled(destination.path, t=table, r=run.trial.label, j=job, N=node)

    by_path: dict[str, list[Table]] = {}
    for name in names:
        if name in SUMMARIES:
            groups: dict[str, list[SweepRun]] = {}
            for run in runs:
                groups.setdefault(path_of(name, run), []).append(run)
            for path, its in groups.items():
                by_path.setdefault(path, []).append(export_tables.summary(name, its))
            continue
        records: dict[str, list[tuple[SweepRun, Record]]] = {}
        for run in runs:
            for record in record_rows.records_of(run.attempts):
                records.setdefault(path_of(name, run, record[1].node), []).append((run, record))
        for path, pairs in records.items():
            numbers = exporting.gpu_numbers([record for _, record in pairs], destination, warn)
            table = export_tables.series(f"{name}.csv", pairs, numbers, warn)
            by_path.setdefault(path, []).append(table)
    if destination.format == "dmon" and "samples" in names and not _has(destination.path, "r"):
        warn("dmon's text names no setting: for a file a run, put %r in -o FILE")
    for path, tables in by_path.items():
        if destination.format == "sqlite":
            replace(destination, path=path).write_database(tables, warn)
        else:
            replace(destination, path=path).write(tables[0], warn)
