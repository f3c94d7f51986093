"""Carries out a sweep's runs as Slurm jobs, and follows them."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Sequence

from gpuhooks.analysis.report.job import report_without_marks
from gpuhooks.analysis.report.search import Search
from gpuhooks.policy.request import parse_request
from gpuhooks.policy.values import AUTO
from gpuhooks.records.sweep import DONE, FAILED, Point, Trial
from gpuhooks.slurm import sbatch
from gpuhooks.study.sweep import spoilers
from gpuhooks.study.sweep.runner import Runner, Warn, progress
from gpuhooks.study.sweep.script import Script
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure, InputError

_WAIT_FOR_RECORDS_S = 60
_SILENT_CONTROLLER_S = 600


class SlurmRunner(Runner):
    where = "slurm"

    def __init__(
        self,
        script: Script,
        folder: str,
        options: list[str],
        search: Search,
        warn: Warn,
        *,
        same_nodes: bool,
        wait: bool,
        on_submit: Callable[[Trial], None],
    ) -> None:
        super().__init__(script, folder, options, search, warn)
        self._sbatch = sbatch.Sbatch(script.command, script.text, options)
        self._same_nodes, self._wait, self._on_submit = same_nodes, wait, on_submit
        self._own_words = [*sbatch.directives(script.text), *options]

    def check(self, points: list[Point]) -> None:
        """Only a locked clock overrides the job's own request on a node of any version."""
        comment = sbatch.option(self._own_words, "--comment", "--com") or ""
        option = sbatch.option(self._own_words, "--gpu-clock", "--gpu-cl")
        own = parse_request(comment, {"gpu-clock": option} if option else {}).settings.get("clock")
        if own and points[-1].unlocked:
            raise InputError("for --gpu-clock default, take the job's own gpu-clock request out")
        if own and own.value == AUTO and points[-1].clock_mhz is None:
            raise InputError(
                "the job asks for gpu-clock=auto, and runs whose clock changes can't be compared: "
                "take that request out"
            )

    def argv(self, trial: Trial) -> list[str]:
        more = []
        if self._same_nodes and self.sweep.nodes:
            more.append(f"--nodelist={self.sweep.nodes}")
        if self._same_nodes and self.live:
            more.append(f"--dependency=afterany:{max(self.live, key=int)}")
        elif (first := self.sweep.trials[0]).is_warm_up and first.job_id in self.live:
            # This replaces the job's own dependency. The warm-up run has waited for that.
            own = sbatch.option(self._own_words, "--dependency", "--dep", "-d") or ""
            more.append(
                f"--dependency=afterany:{first.job_id}{',singleton' * ('singleton' in own)}"
            )
        output = f"{self._absolute_folder.replace('%', '%%')}/{trial.label}.%j.out"
        return self._sbatch.argv(self._requests(trial), output, more)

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
                self.sweep.nodes = self.sweep.nodes or run.any_node(lambda node: node.nodelist)
                trial.outcome = FAILED if spoilers.failure(report_without_marks(run)) else DONE
            elif self.search.archive in self.search.roots:  # It was cancelled before it began.
                trial.outcome = FAILED

    def run(self, todo: list[Trial], cooldown_s: float | None) -> None:
        if cooldown_s is not None:
            # Slurm has no dependency on some time after a job's end.
            self._until(lambda: not self.live)
            self._one_by_one(todo, cooldown_s, self._run_one)
        else:
            self._submit_all(todo)
            if not self._wait:
                return
            with progress(total := len(self.live), self.warn) as show:
                self._until(lambda: not self.live, lambda: show(total - len(self.live)))
        if self.search.archive:
            done = [trial for trial in self.sweep.trials if trial in todo and trial.outcome == DONE]
            Deadline(_WAIT_FOR_RECORDS_S).poll(lambda: self._have_come(done), every=1)

    def _have_come(self, trials: Sequence[Trial]) -> bool:
        """These jobs have completed, so a record that says otherwise is an earlier attempt's."""
        return all(
            run
            and not (run.running or run.missing_count or run.is_completing)
            and (not run.slurm or run.slurm.state in (None, "COMPLETED"))
            for run in map(self.record, trials)
        )

    def _run_one(self, trial: Trial) -> None:
        self._submit(trial)
        self._until(lambda: not self.live)

    def _submit_all(self, todo: list[Trial]) -> None:
        for number, trial in enumerate(todo):
            if self._same_nodes and self.live and not self.sweep.nodes:
                self.warn("waiting for the first run to start, to learn its nodes")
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
            self._on_submit(trial)

    def _submit(self, trial: Trial) -> None:
        self.script.check_unchanged(self._absolute_folder)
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
