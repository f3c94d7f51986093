"""Carries out a sweep's runs on this machine, one by one, through `gpuhooks run`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time

from gpuhooks.analysis.report.search import Search
from gpuhooks.records.sweep import DONE, FAILED, Point, Trial
from gpuhooks.study.sweep.runner import Runner, Warn
from gpuhooks.study.sweep.script import Script
from gpuhooks.system.text import printable


class LocalRunner(Runner):
    where = "local"

    def __init__(
        self,
        script: Script,
        folder: str,
        options: list[str],
        search: Search,
        warn: Warn,
        *,
        site_options: list[str],
    ) -> None:
        """`site_options` tell `gpuhooks run` where things are, and are no part of the sweep."""
        super().__init__(script, folder, options, search, warn)
        self._command, self._site_options = _runnable(script), site_options

    def check(self, points: list[Point]) -> None:
        """Here a script has no way to make requests of its own."""

    def argv(self, trial: Trial) -> list[str]:
        requests = [f"--{name}={value}" for name, value in self._requests(trial).items()]
        return ["gpuhooks", "run", *self.sweep.options, *requests, "--", *self._command]

    def catch_up(self) -> None:
        """A local run is noted only once it has ended."""

    def run(self, todo: list[Trial], cooldown_s: float | None) -> None:
        self._one_by_one(todo, cooldown_s, self._run_one)

    def _run_one(self, trial: Trial) -> None:
        self.script.check_unchanged(self._absolute_folder)
        at = time.time()
        code = f"import sys; sys.path[:] = {sys.path!r}; import gpuhooks.__main__"
        arguments = ["run", "--json", *self._site_options, *self.argv(trial)[2:]]
        with (
            open(f"{self._absolute_folder}/{trial.label}.out", "w+", errors="replace") as output,
            subprocess.Popen(
                [sys.executable, "-c", code, *arguments],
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
                process.communicate()  # It puts the GPUs back.
                raise
            job_id = json.loads(report)["job_id"] if report else None
            self._note(trial, job_id, at, FAILED if process.returncode or not job_id else DONE)
            if not job_id:  # `run` itself has refused.
                output.seek(max(0, os.fstat(output.fileno()).st_size - 2**16))
                why = output.read().strip().rpartition("\n")[2].removeprefix("gpuhooks: ")
                print(file=sys.stderr)  # Leave the progress bar's line.
                self.warn(printable(f"{trial.point}: {why}"))


def _runnable(script: Script) -> list[str]:
    """sbatch asks for no permission to execute, so a job script often needs its interpreter."""
    if not os.path.isfile(script.path):
        return script.command
    command, text = [os.path.abspath(script.path), *script.command[1:]], script.text
    if not text or (os.access(script.path, os.X_OK) and text.startswith("#!")):
        return command
    interpreter = text.partition("\n")[0].strip()[2:] if text.startswith("#!") else "sh"
    return [*interpreter.split(None, 1), *command]
