"""gpuhooks sweep submit"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import hashlib
import os
import random
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from gpuhooks.analysis.report.words import count
from gpuhooks.cli import common, sweep_plan
from gpuhooks.cli.sweep_runners import Local, Runner, Slurm, read_script
from gpuhooks.policy import values
from gpuhooks.records import sweep as sweep_file
from gpuhooks.records.sweep import DONE, FAILED, Sweep, Trial
from gpuhooks.study.sweep import runs
from gpuhooks.system import files
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.output import same_file
from gpuhooks.system.text import printable

HELP = "run a job at each setting, in a shuffled order; run it again to resume"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpu-clock", metavar="MHZ", help="FROM:TO:STEP with both ends, or a list: 705,1005,1410")
    add("--gpu-power", metavar="WATTS", help="the same, or in %%; with clocks, every pair is run")
    add("--repeat", type=int, default=1, metavar="N", help="runs of each setting (default: 1)")
    add("--dir", metavar="DIR", help="the sweep's folder (default: sweep-NAME, after the script)")
    add("--seed", type=int, metavar="N", help="of the shuffle (default: a random one)")
    add("--same-nodes", action="store_true", help="one run at a time, on the first run's nodes")
    add("--cooldown", metavar="TIME", help="one run at a time, with this pause; implies --wait")
    add("--wait", action="store_true", help="stay until the runs have ended")
    add("--retry", action="store_true", help="also repeat spoiled runs, and those with no record")
    add("--dry-run", action="store_true", help="print the commands, and run none")
    add("--json", action="store_true", help="print the runs and their job ids")
    add(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTIONS",
        help="more for sbatch, as in --sbatch='-p gpu -N 2'",
    )
    local = parser.add_argument_group("without Slurm")
    local.add_argument("--local", action="store_true", help="run here, through `gpuhooks run`")
    local.add_argument(
        "--simulate", metavar="GPUS", help="the same on simulated GPUs, as in 2xa100"
    )
    local.add_argument("--gpus", metavar="LIST", help="as for `gpuhooks run`")
    local.add_argument("--gpu-sample", metavar="TIME", help="as for `gpuhooks run`")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG...]", help="the job")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if args.gpu_clock is None and args.gpu_power is None:
        raise InputError("give --gpu-clock, --gpu-power or both, before the script's name")
    if not command:
        raise InputError("name the job script, as in: sweep submit --gpu-clock 705,1410 job.sh")
    if args.repeat < 1:
        raise InputError("--repeat must be 1 or more")
    points = sweep_plan.points(args.gpu_clock, args.gpu_power)
    cooldown_s = values.parse_duration(args.cooldown) if args.cooldown else None
    local = bool(args.local or args.simulate)
    script = _script(command[0], local)
    new = Sweep(
        format=sweep_file.FORMAT,
        command=[os.path.normpath(command[0]), *command[1:]],
        script_sha256=hashlib.sha256(script).hexdigest() if script else None,
        where="local" if local else "slurm",
        options=_run_options(args) if local else _sbatch_options(args),
        seed=random.randrange(10**6) if args.seed is None else args.seed,
    )
    folder = args.dir or f"sweep-{Path(command[0]).stem}"
    job = (args, folder, command, os.fsdecode(script))
    runner = Local(*job) if local else Slurm(*job, new.options)
    sweep_plan.add_trials(new, points, args.repeat)
    with contextlib.nullcontext() if args.dry_run else _only_submitter(folder):
        runner.sweep = new
        if os.path.exists(f"{folder}/{sweep_file.FILE}"):
            runner.sweep = sweep_file.load(folder)
            runner.catch_up()
            runner.sweep = sweep_plan.resumed(runner.sweep, new, points[0], folder)
        trials = sweep_plan.add_trials(runner.sweep, points, args.repeat)
        todo = [trial for trial in trials if _is_due(trial, runner, args.retry)]
        settings = count(len(points), "setting")
        ends = f"{points[0]} to {points[-1]}" if points[1:] else points[0]
        common.warn(f"{settings} ({ends}), {count(len(trials), 'run')}, {len(todo)} to start")
        if args.dry_run:
            common.print_lines(shlex.join(runner.argv(trial)) for trial in todo)
            return 0
        if script:
            _keep_script(script, command[0], folder)
        runner.save()
        try:
            runner.run(todo, cooldown_s)
        except KeyboardInterrupt:
            common.warn("stopped; the same command resumes the sweep")
            raise
    return _conclude(folder, trials, args.json)


def _script(name: str, local: bool) -> bytes:
    """Empty for a program, which only a local sweep can run."""
    if not os.path.isfile(name):
        if local and shutil.which(name):
            return b""
        raise InputError(f"{printable(name)}: no such script")
    text = read_script(name)
    if not local and not text.startswith(b"#!"):
        raise InputError(f"{printable(name)} is no job script: its first line must begin with #!")
    return b"" if b"\0" in text else text


def _keep_script(script: bytes, original: str, folder: str) -> None:
    """It may hold secrets, so the copy is for its owner alone."""
    if not same_file(original, copy := f"{folder}/job-script"):
        with files.replacing(copy, mode=0o600) as fd, open(fd, "wb", closefd=False) as file:
            file.write(script)


def _run_options(args: argparse.Namespace) -> list[str]:
    if args.sbatch:
        raise InputError("--sbatch is for Slurm, and can't go with --local or --simulate")
    if args.simulate:
        from gpuhooks.hardware.simulator.models import parse_spec

        parse_spec(args.simulate)
    if args.gpu_sample:
        values.parse_sample(args.gpu_sample)
    given = {"simulate": args.simulate, "gpus": args.gpus, "gpu-sample": args.gpu_sample}
    return [f"--{name}={value}" for name, value in given.items() if value]


def _sbatch_options(args: argparse.Namespace) -> list[str]:
    if args.gpus or args.gpu_sample:
        raise InputError("--gpus and --gpu-sample need --local; for Slurm, put them in the script")
    try:
        return [word for text in args.sbatch for word in shlex.split(text)]
    except ValueError as error:
        raise InputError(f"--sbatch: {str(error).lower()}") from None


@contextlib.contextmanager
def _only_submitter(folder: str) -> Iterator[None]:
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/.lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Failure(f"another `sweep submit` is at work on {folder}") from None
        except OSError:
            pass  # Lustre is often mounted without locks
        yield


def _is_due(trial: Trial, runner: Runner, retry: bool) -> bool:
    if trial.job_id is None or trial.outcome == FAILED:
        return True
    if trial.job_id in runner.live:
        return False
    if retry:
        return bool(runs.measure(trial, runner.search).spoiled) or not runner.record(trial)
    if trial.outcome is None:
        common.warn(f"nothing tells how job {trial.job_id} ended; --retry would run it again")
    return False


def _conclude(folder: str, trials: list[Trial], as_json: bool) -> int:
    if as_json:
        rows = [
            {**t.point.swept(), "repeat": t.repeat, "job_id": t.job_id, "outcome": t.outcome}
            for t in trials
        ]
        common.print_json({"format": 1, "dir": folder, "runs": rows})
    if failed := [trial for trial in trials if trial.outcome == FAILED]:
        first = f"job {failed[0].job_id}" if failed[0].job_id else failed[0].label
        raise Failure(
            f"{len(failed)} of {count(len(trials), 'run')} failed, first {first}: "
            "see its output; the same command runs them again"
        )
    when = "" if all(trial.outcome == DONE for trial in trials) else "when they have ended, "
    common.warn(f"{when}see the results with: gpuhooks sweep report {shlex.quote(folder)}")
    return 0
