"""gpuhooks ps"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import os
import re
import sys
import time
from collections.abc import Callable

from gpuhooks.admin.ps import forms, live
from gpuhooks.cli import common
from gpuhooks.hardware.survey import Survey, Surveyor
from gpuhooks.node.control import public
from gpuhooks.policy.purpose import Purpose
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.layout import Layout
from gpuhooks.system.text import printable, terminal_width

HELP = "a running job's processes on this node, with their CPU, memory and GPUs"
EXAMPLE = """\
gpuhooks ps 4242
gpuhooks ps --watch        # every job and stray GPU process that you may see
gpuhooks ps 4242 --pipe    # PID|%CPU|RSS MB|GPUs|command, then Total||MB||"""

_CLEAR = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job", metavar="JOB", nargs="?", help="default: all jobs, and GPU processes of no job"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--pipe", action="store_true", help="fixed columns between |, for scripts")
    form.add_argument("--json", action="store_true", help="a list, with an object for each process")
    parser.add_argument("--no-gpu", action="store_true", help="don't ask the driver")
    parser.add_argument(
        "--watch", action="store_true", help="look again and again, until Ctrl-C or the job's end"
    )
    parser.add_argument(
        "--interval", metavar="TIME", help="between looks; implies --watch (default: 2s)"
    )
    parser.add_argument(
        "--timeout", metavar="TIME", help="how long to wait for the driver (default: 5s)"
    )


def run(args: argparse.Namespace) -> int:
    args.watch |= args.interval is not None
    interval_s = _seconds("--interval", args.interval, 2)
    timeout_s = _seconds("--timeout", args.timeout, 5)
    job_id = _job_id(args)
    layouts = [common.layout(args), *_own_runs(args.node)]
    # Where no hook has run under this name, it may not be the one that slurmd has.
    named = os.path.isdir(layouts[0].run) or args.node == os.environ.get("SLURMD_NODENAME")
    watcher = live.Watcher(args.node if named else None)
    surveyor = functools.cache(lambda simulator: Surveyor(simulator, timeout_s))
    is_admin = functools.cache(lambda: _is_admin(args))
    said: set[str] = set()

    for look in itertools.count():
        view = _look(args, job_id, layouts, watcher, surveyor, is_admin)
        redraws = args.watch and not (args.json or args.pipe) and terminal_width()
        if redraws and (view.processes or not job_id):
            print(_CLEAR, end="")
            said.clear()
        elif look and not (args.json or args.pipe):
            print()
        _print(args, view)
        sys.stdout.flush()
        for remark in view.remarks():
            if remark not in said:
                said.add(remark)
                common.warn(remark)
        if not args.watch or (job_id and not view.processes):
            break
        time.sleep(interval_s)
    return 0


def _look(
    args: argparse.Namespace,
    job_id: str | None,
    layouts: list[Layout],
    watcher: live.Watcher,
    surveyor: Callable[[str | None], Surveyor],
    is_admin: Callable[[], bool],
) -> forms.View:
    by_layout = [(layout, public.read(layout)) for layout in layouts]
    claims = {name: claim for _, found in by_layout for name, claim in found.items()}
    simulators = set() if args.no_gpu else _simulators(args, job_id, by_layout)
    for simulator in simulators:
        surveyor(simulator).start()
    processes = watcher.in_jobs(claims, job_id)
    surveys: list[Survey] = [surveyor(simulator).finish() for simulator in simulators]

    uses = [use for survey in surveys for use in survey.uses]
    # Inside a job's cgroup the driver shows only that job's GPUs, and numbers them from 0.
    indices = {uuid: at for claim in claims.values() for uuid, at in claim.nvml_indices.items()}
    for use in uses:
        use.nvml_index = indices.get(use.uuid, use.nvml_index)
    watcher.add_gpus(processes, uses, strays=job_id is None)

    def may_see(process: live.Process) -> bool:
        claim = claims.get(process.job_id or "")
        return os.geteuid() in (0, process.uid, claim and claim.uid) or is_admin()

    shown = [process for process in processes if may_see(process)]
    if job_id and processes and not shown:
        raise Failure(f"job {args.job} is another user's: only they and the admins see its rows")
    jobs = {process.job_id for process in shown if process.job_id}
    return forms.View(
        processes=sorted(shown, key=_order),
        memory_bytes=live.job_memory_bytes(shown),
        problems=_problems(surveys, [claims[job] for job in jobs if job in claims]),
        asked_driver=not args.no_gpu,
        simulated=any(simulators),
    )


def _problems(surveys: list[Survey], claims: list[public.PublicClaim]) -> list[str]:
    if not surveys or any(survey.problems for survey in surveys):
        return [problem for survey in surveys for problem in survey.problems]
    seen = {uuid for survey in surveys for uuid in survey.uuids}
    unseen = {at for claim in claims for uuid, at in claim.nvml_indices.items() if uuid not in seen}
    return [f"GPU {at} can't be seen from here, as from another job" for at in sorted(unseen)]


def _order(process: live.Process) -> tuple[bool, int, str, int]:
    job = process.job_id or ""
    return not job, len(job), job, process.pid


def _print(args: argparse.Namespace, view: forms.View) -> None:
    if args.job:
        nothing = f"Job {args.job} has no process on {args.node}."
    else:
        nothing = f"There is no job or GPU process that you may see on {args.node}."
    if args.json:
        print(forms.as_json(view, one_line=args.watch))
        if not view.processes:
            common.warn(nothing)
    elif not view.processes:
        print(nothing)
    else:
        form = forms.piped if args.pipe else forms.tabled
        common.print_lines(form(view, one_job=bool(args.job)))


def _seconds(option: str, text: str | None, default: float) -> float:
    if text is None:
        return default
    from gpuhooks.policy.values import parse_duration

    if not 0.1 <= (seconds := parse_duration(text)) <= 3600:
        raise InputError(f"{option} must be from 0.1s to 1h")
    return seconds


def _job_id(args: argparse.Namespace) -> str | None:
    job: str | None = args.job
    if job is None or re.fullmatch(r"run-[0-9-]+|s[0-9A-Z]{13}", job):
        return job
    if re.fullmatch(r"[0-9]{1,10}", job):
        return str(int(job))
    if not re.fullmatch(r"[0-9]+_[0-9]+", job):
        raise InputError(f"'{printable(job, 80)}' is not a job id such as 4242 or 4242_7")
    # An array's task has an id of its own, and only its record links the two.
    if runs := common.search(args).runs_of(job):
        return runs[-1].nodes[0].job_id
    raise Failure(f"no record names task {job}: give its own id, from `squeue -j {job} -o %A`")


def _own_runs(node: str) -> list[Layout]:
    """Each `gpuhooks run` that has no share in the node's state keeps its own, in such a folder."""
    parent, found = os.environ.get("TMPDIR") or "/tmp", []
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith("gpuhooks-"):
                layout = Layout(f"{parent}/{name}", node)
                if os.path.isdir(layout.verdicts) and _is_only_ours(layout.root):
                    found.append(layout)
    return found


def _is_only_ours(folder: str) -> bool:
    status = os.lstat(folder)
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _simulators(
    args: argparse.Namespace,
    job_id: str | None,
    by_layout: list[tuple[Layout, dict[str, public.PublicClaim]]],
) -> set[str | None]:
    """The folders of the simulated drivers to ask. None stands for the real one."""
    (node, on_node), *runs = by_layout
    found = set()
    for layout, claims in [(node, on_node), *runs]:
        for name, claim in claims.items():
            simulator = layout.simulator if claim.simulated else None
            if name == job_id:
                return {simulator}
            if job_id is None or layout is node:
                found.add(simulator)
    if not on_node:  # only now is the config worth its cost
        was_simulated = os.path.exists(f"{node.simulator}/node.json")
        simulated = was_simulated and common.config(args, Purpose.CARRYING_ON).simulate
        found.add(node.simulator if simulated else None)
    return found


def _is_admin(args: argparse.Namespace) -> bool:
    from gpuhooks.node.site import admin_gid

    config = common.config(args, Purpose.CARRYING_ON)
    if not (config.path and os.path.exists(config.path) and os.stat(config.path).st_uid == 0):
        return False  # only the site's config counts
    return admin_gid(config) in (os.getegid(), *os.getgroups())
