"""A sweep as tables: its samples, runs, phases and metrics, each row with its run's setting."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gpuhooks.analysis.convert import record_rows
from gpuhooks.analysis.convert.record_rows import Record
from gpuhooks.analysis.convert.table import INTEGER, REAL, TEXT, Cell, Table
from gpuhooks.analysis.report.job import build_report
from gpuhooks.analysis.report.model import Metric, Phase
from gpuhooks.analysis.report.run import Run
from gpuhooks.records.sweep import UNITS, Trial
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.study.sweep.open_phases import OpenPhases
from gpuhooks.study.sweep.result import StudyRun
from gpuhooks.system.text import printable

# Every sweep has all the settings' columns, so that those of several sweeps fit one table.
_SETTING = {
    "sweep": TEXT, "run": TEXT, "setting": TEXT, **{f"set_{axis}": REAL for axis in UNITS},
    "repeat": INTEGER, "warm_up": INTEGER, "spoiled": INTEGER, "used": INTEGER,
}  # fmt: skip
_JOB = {
    "cluster": TEXT, "job_id": TEXT, "attempt": INTEGER, "started_at": REAL, "simulated": INTEGER,
}  # fmt: skip
# A job id comes round again, and two sweeps may have one name.
_RUN_KEYS = ("cluster", "job_id", "started_at", "run")
_RUNS = {
    "why_spoiled": TEXT, "outlier": INTEGER, "time_s": REAL, "energy_j": REAL, "estimate": INTEGER,
    "energy_covers": TEXT, "observed_clock_mhz": REAL, "node_count": INTEGER, "nodes": TEXT,
    "gpu_count": INTEGER, "gpus": TEXT, "gpu_uuids": TEXT, "gpu_model": TEXT,
    "host_energy_j": REAL, "host_source": TEXT, "host_covers": TEXT,
}  # fmt: skip
_PHASES = {
    "phase": TEXT, "phase_started_at": REAL, "times": INTEGER, "stopped": INTEGER, "time_s": REAL,
    "energy_j": REAL, "energy_error_j": REAL, "estimate": INTEGER, "partial": INTEGER,
    "power_mean_w": REAL, "observed_clock_mhz": REAL, "host_energy_j": REAL,
    "host_energy_error_j": REAL,
}  # fmt: skip
_METRICS = {
    "phase": TEXT, "metric": TEXT, "kind": TEXT, "value": REAL, "per_joule": REAL, "per_watt": REAL,
}  # fmt: skip


@dataclass(frozen=True)
class SweepRun:
    sweep: str
    trial: Trial
    measurement: Measurement
    verdict: StudyRun
    attempts: list[Run]  # The last is the one that was measured. Without a record there is none.

    @functools.cached_property
    def marked(self) -> list[tuple[list[Phase], dict[str, Metric]]]:
        """For each attempt, its phases and the metrics of the whole job."""
        reports = (build_report(attempt, exact=True) for attempt in self.attempts)
        return [(report.phases, report.metrics) for report in reports]

    @functools.cached_property
    def timelines(self) -> list[OpenPhases]:
        return [OpenPhases(run, phases) for run, (phases, _) in zip(self.attempts, self.marked)]

    @property
    def phases(self) -> list[Phase]:
        return self.marked[-1][0] if self.attempts else []

    def setting_cells(self) -> list[Cell]:
        trial, verdict = self.trial, self.verdict
        return [
            printable(self.sweep), trial.label, str(trial.point),
            *map(trial.point.swept().get, UNITS),
            trial.repeat, int(trial.is_warm_up), int(bool(verdict.spoiled)), int(verdict.used),
        ]  # fmt: skip

    def job_cells(self) -> list[Cell]:
        job_id = _text(self.trial.job_id)
        if not self.attempts:
            return [None, job_id, None, None, None]
        last, simulated = self.attempts[-1], int(self.measurement.simulated)
        return [_text(last.cluster), job_id, last.attempt, last.started_at, simulated]


def _text(text: str | None) -> str | None:
    return printable(text, 2**20) if text else None


def _run_rows(run: SweepRun) -> Iterator[list[Cell]]:
    found = run.measurement
    yield [
        _text("; ".join(run.verdict.spoiled)), int(run.verdict.outlier),
        found.time_s, found.energy_j, None if found.energy_j is None else int(found.estimate),
        _text(" ".join(found.energy_covers)), found.observed_clock_mhz,
        found.node_count if found.nodes else None, _text(" ".join(found.nodes)),
        len(found.gpus) or None, _text(" ".join(found.gpus)), _text(" ".join(found.gpu_uuids)),
        _text("; ".join(found.gpu_models)),
        found.host_energy_j, _text(found.host_energy_source), _text(found.host_energy_covers),
    ]  # fmt: skip


def _phase_rows(run: SweepRun) -> Iterator[list[Cell]]:
    has_host = run.measurement.host_energy_j is not None  # else a phase's lacks some node
    for phase in run.phases:
        yield [
            _text(phase.name), phase.started_at, phase.times, int(phase.stopped),
            phase.duration_s, phase.energy_j, phase.energy_error_j, int(phase.energy_estimate),
            int(phase.energy_partial), phase.power_mean_w, phase.sm_clock_mean_mhz,
            *((phase.host_energy_j, phase.host_energy_error_j) if has_host else (None, None)),
        ]  # fmt: skip


def _metric_rows(run: SweepRun) -> Iterator[list[Cell]]:
    of_job = run.marked[-1][1] if run.attempts else {}
    for phase, metrics in [("", of_job), *((each.name, each.metrics) for each in run.phases)]:
        for name, it in metrics.items():
            yield [_text(phase), _text(name), it.kind, it.value, it.per_joule, it.per_watt]


SUMMARIES = {
    "runs": (_RUNS, _run_rows),
    "phases": (_PHASES, _phase_rows),
    "metrics": (_METRICS, _metric_rows),
}


def summary(name: str, runs: Sequence[SweepRun]) -> Table:
    columns, rows_of = SUMMARIES[name]
    rows = ([*run.setting_cells(), *run.job_cells(), *row] for run in runs for row in rows_of(run))
    return Table(name, _SETTING | _JOB | columns, rows, run_keys=_RUN_KEYS)


def series(
    name: str,
    records: Sequence[tuple[SweepRun, Record]],
    numbers: dict[str, int],
    warn: Callable[[str], None],
) -> Table:
    """The rows of a job's export, from the records' file `name`, with more columns at the end."""
    plain = record_rows.table_of([record for _, record in records], name, warn, numbers)
    elapsed_at = list(plain.columns).index("elapsed_s")

    def rows() -> Iterator[list[Cell]]:
        for run, (attempt, node) in records:
            timeline = run.timelines[[each is attempt for each in run.attempts].index(True)]
            setting = run.setting_cells()
            for row in record_rows.table_of([(attempt, node)], name, warn, numbers).rows:
                yield [*row, *setting, *timeline.at(node.node, row[elapsed_at])]

    columns = plain.columns | _SETTING | {"phase": TEXT, "all_phases": TEXT}
    return Table(plain.name, columns, rows(), plain.for_dmon)
