"""gpuhooks sweep submit"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from gpuhooks.cli import common
from gpuhooks.policy import values
from gpuhooks.records.sweep import Trial
from gpuhooks.study.sweep import plan, script
from gpuhooks.study.sweep.local_runner import LocalRunner
from gpuhooks.study.sweep.runner import Runner
from gpuhooks.study.sweep.slurm_runner import SlurmRunner
from gpuhooks.study.sweep.submit import Order, dry_run, submit
from gpuhooks.system.errors import InputError

HELP = "run a job at each setting, in a shuffled order; run it again to resume"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--gpu-clock",
        metavar="MHZ",
        help="FROM:TO:STEP with both ends, or a list: 705,1005,default (unlocked: the reference)",
    )
    add("--gpu-mem-clock", metavar="MHZ", help="a range or a list of memory clocks")
    add("--gpu-power", metavar="WATTS", help="the same, or in %%; every combination is run")
    add("--repeat", type=int, default=1, metavar="N", help="runs of each setting (default: 1)")
    add("--warm-up", action="store_true", help="begin with a run that is not counted")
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
    if args.gpu_clock is None and args.gpu_mem_clock is None and args.gpu_power is None:
        raise InputError(
            "give --gpu-clock, --gpu-mem-clock or --gpu-power before the script's name"
        )
    if not command:
        raise InputError("name the job script, as in: sweep submit --gpu-clock 705,1410 job.sh")
    if args.repeat < 1:
        raise InputError("--repeat must be 1 or more")
    order = Order(
        points=plan.points(args.gpu_clock, args.gpu_mem_clock, args.gpu_power),
        repeats=args.repeat,
        seed=args.seed,
        retry=args.retry,
        cooldown_s=values.parse_duration(args.cooldown) if args.cooldown else None,
        warm_up=args.warm_up,
    )
    runner = _runner(args, command)
    if args.dry_run:
        common.print_lines(map(shlex.join, dry_run(runner, order)))
        return 0
    submission = submit(runner, order)
    if args.json:
        common.print_json(submission.to_dict())
    submission.raise_if_failed()
    when = "" if submission.done else "when they have ended, "
    common.warn(f"{when}see the results with: gpuhooks sweep report {shlex.quote(runner.folder)}")
    return 0


def _runner(args: argparse.Namespace, command: list[str]) -> Runner:
    def announce(trial: Trial) -> None:
        if not args.json:
            which = "warm-up" if trial.is_warm_up else f"repeat {trial.repeat}"
            print(f"Submitted job {trial.job_id}: {trial.point}, {which}")

    local = bool(args.local or args.simulate)
    job, folder = script.load(command, local), args.dir or f"sweep-{Path(command[0]).stem}"
    options = _run_options(args) if local else _sbatch_options(args)
    search = common.search(args)
    if local:
        site = _options({"root": args.root, "node": args.node, "config": args.config})
        return LocalRunner(job, folder, options, search, common.warn, site_options=site)
    return SlurmRunner(
        job, folder, options, search, common.warn,
        same_nodes=args.same_nodes, wait=args.wait, on_submit=announce,
    )  # fmt: skip


def _options(given: dict[str, str | None]) -> list[str]:
    return [f"--{name}={value}" for name, value in given.items() if value]


def _run_options(args: argparse.Namespace) -> list[str]:
    if args.sbatch:
        raise InputError("--sbatch is for Slurm, and can't go with --local or --simulate")
    if args.simulate:
        from gpuhooks.hardware.vendors import count_simulated

        count_simulated(args.simulate)
    if args.gpu_sample:
        values.parse_sample(args.gpu_sample)
    return _options({"simulate": args.simulate, "gpus": args.gpus, "gpu-sample": args.gpu_sample})


def _sbatch_options(args: argparse.Namespace) -> list[str]:
    if args.gpus or args.gpu_sample:
        raise InputError("--gpus and --gpu-sample need --local; for Slurm, put them in the script")
    try:
        return [word for text in args.sbatch for word in shlex.split(text)]
    except ValueError as error:
        raise InputError(f"--sbatch: {str(error).lower()}") from None
