"""The two ways to carry out a sweep's runs: through Slurm, and here through `gpuhooks run`."""

from __future__ import annotations

import abc
import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from gpuhooks.analysis.report.job import Run, build_report
from gpuhooks.cli import common
from gpuhooks.records import sweep as sweep_file
from gpuhooks.records.sweep import DONE, FAILED, Sweep, Trial
from gpuhooks.slurm import sbatch
from gpuhooks.study.sweep import runs
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_FAILURES_IN_A_ROW = 3
_WAIT_FOR_RECORDS_S = 60
_SILENT_CONTROLLER_S = 600
_MAX_SCRIPT_BYTES = 2**22


def read_script(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_MAX_SCRIPT_BYTES)


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes the number of ended runs. A compute node may have no tqdm."""
    try:
        from tqdm import tqdm
    except ModuleNotFoundError:
        told = {0}

        def tell(ended: int) -> None:
            if ended not in told:
                told.add(ended)
                common.warn(f"{ended}/{total} runs have ended")

        yield tell
        return
    with tqdm(total=total, unit="run", smoothing=0, mininterval=0, disable=not total) as bar:
        yield lambda ended: ended > bar.n and bar.update(ended - bar.n)


class Runner(abc.ABC):
    sweep: Sweep

    def __init__(self, args: argparse.Namespace, folder: str, path: str, script: str) -> None:
        self.live: set[str] = set()  # jobs that are queued or running
        self.search = common.search(args)
        self._args, self._folder = args, os.path.abspath(folder)
        self._path, self._script = path, os.fsencode(script)

    @abc.abstractmethod
    def argv(self, trial: Trial) -> list[str]: ...

    @abc.abstractmethod
    def catch_up(self) -> None:
        """Learn what has become of the runs that were started."""

    @abc.abstractmethod
    def run(self, todo: list[Trial], cooldown_s: float | None) -> None: ...

    def save(self) -> None:
        sweep_file.save(self._folder, self.sweep)

    def record(self, trial: Trial) -> Run | None:
        return runs.find(trial, self.search)

    def _check_script(self) -> None:
        """Each run reads the file anew, and a sweep may last for days."""
        if self._script and read_script(self._path) != self._script:
            raise Failure(
                f"{printable(self._path)} has changed, so the sweep stops: to resume, copy "
                f"{printable(self._folder)}/job-script over it"
            )

    def _variables(self, trial: Trial) -> dict[str, str]:
        return {sweep_file.FOLDER_VARIABLE: self._folder, sweep_file.RUN_VARIABLE: trial.label}

    def _note(self, trial: Trial, job_id: str | None, at: float, outcome: str | None) -> None:
        trial.earlier_job_ids += [trial.job_id] if trial.job_id else []
        trial.job_id, trial.submitted_at, trial.outcome = job_id, at, outcome
        self.save()

    def _one_by_one(
        self, todo: list[Trial], cooldown_s: float | None, run_one: Callable[[Trial], None]
    ) -> None:
        failures = 0
        with _progress(len(todo)) as show:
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


class Local(Runner):
    def __init__(
        self, args: argparse.Namespace, folder: str, command: list[str], script: str
    ) -> None:
        super().__init__(args, folder, command[0], script)
        self._command = command
        if os.path.isfile(command[0]):
            self._command = [os.path.abspath(command[0]), *command[1:]]
            if script and not (os.access(command[0], os.X_OK) and script.startswith("#!")):
                # sbatch asks for no permission to execute, so job scripts often have none.
                first = script.partition("\n")[0].strip() if script.startswith("#!") else "#!sh"
                self._command[:0] = first[2:].split(None, 1)

    def argv(self, trial: Trial) -> list[str]:
        requests = [f"--{name}={value}" for name, value in trial.point.requests().items()]
        return ["gpuhooks", "run", *self.sweep.options, *requests, "--", *self._command]

    def catch_up(self) -> None:
        """A local run is noted only once it has ended."""

    def run(self, todo: list[Trial], cooldown_s: float | None) -> None:
        self._one_by_one(todo, cooldown_s, self._run_one)

    def _run_one(self, trial: Trial) -> None:
        self._check_script()
        args, at = self._args, time.time()
        code = f"import sys; sys.path[:] = {sys.path!r}; import gpuhooks.__main__"
        site = [f"--root={args.root}", f"--node={args.node}"]
        site += [f"--config={args.config}"] if args.config else []
        with (
            open(f"{self._folder}/{trial.label}.out", "w+", errors="replace") as output,
            subprocess.Popen(
                [sys.executable, "-c", code, "run", "--json", *site, *self.argv(trial)[2:]],
                env={**os.environ, **self._variables(trial)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=output,
            ) as process,
        ):
            try:
                report = process.communicate()[0]
            except KeyboardInterrupt:
                process.terminate()
                process.communicate()  # it puts the GPUs back
                raise
            job_id = json.loads(report)["job_id"] if report else None
            self._note(trial, job_id, at, FAILED if process.returncode or not job_id else DONE)
            if not job_id:  # `run` itself has refused
                output.seek(0)
                why = output.read().strip().rpartition("\n")[2].removeprefix("gpuhooks: ")
                print(file=sys.stderr)  # leave the progress bar's line
                common.warn(printable(f"{trial.point}: {why}"))


class Slurm(Runner):
    def __init__(
        self,
        args: argparse.Namespace,
        folder: str,
        command: list[str],
        script: str,
        options: list[str],
    ) -> None:
        super().__init__(args, folder, command[0], script)
        self._sbatch = sbatch.Sbatch(command, script, options)

    def argv(self, trial: Trial) -> list[str]:
        more = []
        if self._args.same_nodes:
            more += [f"--nodelist={self.sweep.nodes}"] if self.sweep.nodes else []
            more += [f"--dependency=afterany:{max(self.live, key=int)}"] if self.live else []
        output = f"{self._folder.replace('%', '%%')}/{trial.label}.%j.out"
        return self._sbatch.argv(trial.point.requests(), output, more)

    def catch_up(self) -> None:
        unsettled = {t.job_id: t for t in self.sweep.trials if t.job_id and t.outcome is None}
        queue = sbatch.queue(unsettled)
        self.live = {job for job, (state, _) in queue.items() if state not in sbatch.ENDED}
        for job, trial in unsettled.items():
            if job in queue:
                state, nodes = queue[job]
                self.sweep.nodes = self.sweep.nodes or nodes or None
                if job not in self.live:
                    trial.outcome = DONE if state == "COMPLETED" else FAILED
            elif run := self.record(trial):
                self.sweep.nodes = self.sweep.nodes or run.any_node("nodelist")
                trial.outcome = FAILED if runs.failure(build_report(Run(run.nodes))) else DONE
            elif self.search.archive in self.search.roots:  # it was cancelled before it began
                trial.outcome = FAILED

    def run(self, todo: list[Trial], cooldown_s: float | None) -> None:
        if cooldown_s is not None:
            # Slurm has no dependency on some time after a job's end.
            self._until(lambda: not self.live)
            self._one_by_one(todo, cooldown_s, self._run_one)
        else:
            self._submit_all(todo)
            if not self._args.wait:
                return
            with _progress(total := len(self.live)) as show:
                self._until(lambda: not self.live, lambda: show(total - len(self.live)))
        if self.search.archive:
            done = [trial for trial in self.sweep.trials if trial in todo and trial.outcome == DONE]
            Deadline(_WAIT_FOR_RECORDS_S).poll(lambda: self._have_come(done), every=1)

    def _have_come(self, trials: Sequence[Trial]) -> bool:
        found = map(self.record, trials)
        return all(run and not run.running and not run.missing_count for run in found)

    def _run_one(self, trial: Trial) -> None:
        self._submit(trial)
        self._until(lambda: not self.live)

    def _submit_all(self, todo: list[Trial]) -> None:
        for number, trial in enumerate(todo):
            if self._args.same_nodes and self.live and not self.sweep.nodes:
                common.warn("waiting for the first run to start, to learn its nodes")
                self._until(lambda: bool(self.sweep.nodes) or not self.live)
                if not self.sweep.nodes:
                    raise Failure("the first run never started; the same command tries again")
            try:
                self._submit(trial)
            except Failure as error:
                raise Failure(
                    f"{error}; {number} of {len(todo)} runs were submitted, "
                    "and the same command submits the rest"
                ) from None
            if not self._args.json:
                print(f"Submitted job {trial.job_id}: {trial.point}, repeat {trial.repeat}")

    def _submit(self, trial: Trial) -> None:
        self._check_script()
        argv, at = self.argv(trial), time.time()
        held = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGHUP))
        try:
            job_id = sbatch.submit(argv, self._variables(trial))
            self.live.add(job_id)
            self._note(trial, job_id, at, None)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, held)

    def _until(self, ready: Callable[[], bool], then: Callable[[], object] = tuple) -> None:
        """The longer the wait, the less often the controller is asked."""
        start = answered = time.monotonic()
        while not ready():
            time.sleep(min(30, 0.5 + (time.monotonic() - start) / 30))
            try:
                self.catch_up()
            except Failure:
                if time.monotonic() - answered > _SILENT_CONTROLLER_S:
                    raise
                continue
            answered = time.monotonic()
            self.save()
            then()
