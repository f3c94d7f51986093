"""Starts a sweep, or resumes the one that its folder holds."""

from __future__ import annotations

import contextlib
import fcntl
import os
import random
from collections.abc import Iterator
from dataclasses import dataclass

from gpuhooks.analysis.json_form import JsonObject
from gpuhooks.analysis.report.formatting import count
from gpuhooks.records import sweep as sweep_file
from gpuhooks.records.sweep import DONE, FAILED, Point, Sweep, Trial
from gpuhooks.study.sweep import measure, plan
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.study.sweep.runner import Runner
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable


@dataclass(frozen=True)
class Order:
    """What one `sweep submit` asks for."""

    points: list[Point]
    repeats: int = 1
    seed: int | None = None
    retry: bool = False  # Also repeat the runs that are spoiled or have no record.
    cooldown_s: float | None = None
    warm_up: bool = False


@dataclass(frozen=True)
class Submission:
    """The ordered runs, as they stand when `submit` returns."""

    folder: str
    trials: list[Trial]
    warm_up: Trial | None

    @property
    def done(self) -> bool:
        return all(trial.outcome == DONE for trial in self.trials)

    def raise_if_failed(self) -> None:
        if failed := [trial for trial in self.trials if trial.outcome == FAILED]:
            first = f"job {failed[0].job_id}" if failed[0].job_id else failed[0].label
            raise Failure(
                f"{len(failed)} of {count(len(self.trials), 'run')} failed, first {first}: "
                "see its output; the same command runs them again"
            )

    def to_dict(self) -> JsonObject:
        runs = [
            {**t.point.columns(), "repeat": t.repeat, "job_id": t.job_id, "outcome": t.outcome}
            for t in self.trials
        ]
        warm_up_job_id = self.warm_up and self.warm_up.job_id
        return {"format": 1, "dir": self.folder, "runs": runs, "warm_up_job_id": warm_up_job_id}


def dry_run(runner: Runner, order: Order) -> list[list[str]]:
    """The commands that `submit` would run."""
    _, due = _prepare(runner, order, _new_sweep(runner, order))
    return [runner.argv(trial) for trial in due]


def submit(runner: Runner, order: Order) -> Submission:
    new = _new_sweep(runner, order)
    with _only_submitter(runner.folder):
        trials, due = _prepare(runner, order, new)
        runner.script.keep_copy(runner.folder)
        runner.save()
        try:
            runner.run(due, order.cooldown_s)
        except KeyboardInterrupt:
            runner.warn("stopped; the same command resumes the sweep")
            raise
    _tell_of_spoiled(runner, trials)
    first = runner.sweep.trials[0]
    return Submission(runner.folder, trials, first if first.is_warm_up else None)


def _tell_of_spoiled(runner: Runner, trials: list[Trial]) -> None:
    """With no archive, a login node has no record to judge by."""
    found = measure.measure_all((t for t in trials if t.outcome == DONE), runner.search)
    if spoiled := [run for run in found if run.spoiled and run.nodes]:
        first = printable(f"{spoiled[0].source} ({spoiled[0].spoiled[0]})")
        runner.warn(
            f"{len(spoiled)} of {count(len(trials), 'run')} ended but can't be counted, "
            f"first {first}: --retry runs them again"
        )


def _new_sweep(runner: Runner, order: Order) -> Sweep:
    runner.check(order.points)
    path, *arguments = runner.script.command
    sweep = Sweep(
        format=sweep_file.FORMAT,
        command=[os.path.normpath(path), *arguments],
        script_sha256=runner.script.sha256,
        where=runner.where,
        options=runner.options,
        seed=random.randrange(10**6) if order.seed is None else order.seed,
    )
    plan.add_trials(sweep, order.points, order.repeats)
    return sweep


def _prepare(runner: Runner, order: Order, new: Sweep) -> tuple[list[Trial], list[Trial]]:
    """Give the runner its sweep. Return the ordered runs, and those of them that are to start."""
    points, runner.sweep = order.points, new
    if os.path.exists(f"{runner.folder}/{sweep_file.FILE}"):
        runner.sweep = sweep_file.load(runner.folder)
        runner.catch_up()
        runner.sweep = plan.resumed(runner.sweep, new, points[0], runner.folder)
    trials = plan.add_trials(runner.sweep, points, order.repeats)
    judged = measure.measure_all(trials, runner.search) if order.retry else [None] * len(trials)
    due = [trial for trial, found in zip(trials, judged) if _is_due(trial, runner, found)]
    settings = count(len(points), "setting")
    ends = f"{points[0]} to {points[-1]}" if len(points) > 1 else points[0]
    news = f"{settings} ({ends}), {count(len(trials), 'run')}, {len(due)} to start"
    if order.warm_up and due and not runner.live:
        due.insert(0, plan.warm_up(runner.sweep, points[-1]))
        news += ", after a warm-up run"
    runner.warn(news)
    return trials, due


def _is_due(trial: Trial, runner: Runner, found: Measurement | None) -> bool:
    """Only --retry measures the runs."""
    if trial.job_id is None or trial.outcome == FAILED:
        return True
    if trial.job_id in runner.live:
        return False
    if found:
        return bool(found.spoiled) or not runner.record(trial)
    if trial.outcome is None:
        runner.warn(f"nothing tells how job {trial.job_id} ended; --retry would run it again")
    return False


@contextlib.contextmanager
def _only_submitter(folder: str) -> Iterator[None]:
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/.lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Failure(f"another `sweep submit` is at work on {folder}") from None
        except OSError:
            pass  # Lustre is often mounted without locks.
        yield
