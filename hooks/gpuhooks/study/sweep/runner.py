"""What the two ways to carry out a sweep's runs, here and through Slurm, have in common."""

from __future__ import annotations

import abc
import contextlib
import os
import time
from collections.abc import Callable, Iterator

from gpuhooks.analysis.report.run import Run
from gpuhooks.analysis.report.search import Search
from gpuhooks.records import sweep as sweep_file
from gpuhooks.records.sweep import FAILED, Point, Sweep, Trial
from gpuhooks.study.sweep import measure
from gpuhooks.study.sweep.script import Script
from gpuhooks.system.errors import Failure

Warn = Callable[[str], None]

_FAILURES_IN_A_ROW = 3


@contextlib.contextmanager
def progress(total: int, warn: Warn) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes the number of ended runs. A compute node may have no tqdm."""
    try:
        from tqdm import tqdm
    except ModuleNotFoundError:
        told = {0}

        def tell(ended: int) -> None:
            if ended not in told:
                told.add(ended)
                warn(f"{ended}/{total} runs have ended")

        yield tell
        return
    with tqdm(total=total, unit="run", smoothing=0, mininterval=0, disable=not total) as bar:
        yield lambda ended: ended > bar.n and bar.update(ended - bar.n)


class Runner(abc.ABC):
    where: str  # As sweep.json names it.
    sweep: Sweep  # It is set once the folder has been read.

    def __init__(
        self, script: Script, folder: str, options: list[str], search: Search, warn: Warn
    ) -> None:
        """`options` go to sbatch or to `gpuhooks run`, for every run."""
        self.script, self.folder, self.options = script, folder, options
        self.search, self.warn = search, warn
        self.live: set[str] = set()  # These jobs are queued or running.
        self._absolute_folder = os.path.abspath(folder)

    @abc.abstractmethod
    def check(self, points: list[Point]) -> None:
        """Raise InputError if the job can't be run at these settings."""

    @abc.abstractmethod
    def argv(self, trial: Trial) -> list[str]: ...

    @abc.abstractmethod
    def catch_up(self) -> None:
        """Learn what has become of the runs that were started."""

    @abc.abstractmethod
    def run(self, todo: list[Trial], cooldown_s: float | None) -> None: ...

    def save(self) -> None:
        sweep_file.save(self._absolute_folder, self.sweep)

    def record(self, trial: Trial) -> Run | None:
        return measure.find(trial, self.search)

    def _requests(self, trial: Trial) -> dict[str, str]:
        """A run that locks no clock declines the governor, which may be the site's default.

        A node of version 0.4 would refuse `gpu-clock=default`, but passes over this with a notice.
        """
        requests = trial.point.requests()
        return requests if "gpu-clock" in requests else {**requests, "gpu-slowdown": "0"}

    def _variables(self, trial: Trial) -> dict[str, str]:
        return {
            sweep_file.FOLDER_VARIABLE: self._absolute_folder,
            sweep_file.RUN_VARIABLE: trial.label,
        }

    def _note(self, trial: Trial, job_id: str | None, at: float, outcome: str | None) -> None:
        if trial.job_id:
            trial.earlier_job_ids.append(trial.job_id)
        trial.job_id, trial.submitted_at, trial.outcome = job_id, at, outcome
        self.save()

    def _one_by_one(
        self, todo: list[Trial], cooldown_s: float | None, run_one: Callable[[Trial], None]
    ) -> None:
        failures = 0
        with progress(len(todo), self.warn) as show:
            for ended, trial in enumerate(todo, 1):
                if cooldown_s and any(other.job_id for other in self.sweep.trials):
                    time.sleep(cooldown_s)
                run_one(trial)
                show(ended)
                failures = failures + 1 if trial.outcome == FAILED else 0
                if failures == _FAILURES_IN_A_ROW and todo[ended:]:
                    raise Failure(
                        f"{failures} runs in a row have failed, so the sweep stops: see their "
                        "output; the same command resumes it"
                    )
