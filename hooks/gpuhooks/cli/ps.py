"""gpuhooks ps"""

from __future__ import annotations

import argparse
import itertools
import sys
import time

from gpuhooks.admin.ps import forms
from gpuhooks.admin.ps.job_id import job_id_of
from gpuhooks.admin.ps.view import Query, View, Viewer
from gpuhooks.cli import common
from gpuhooks.policy.purpose import Purpose
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import terminal_width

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
    job_id = None if args.job is None else job_id_of(args.job, lambda: common.search(args))
    query = Query(job_id, args.job, ask_driver=not args.no_gpu, timeout_s=timeout_s)
    viewer = Viewer(common.layout(args), query, lambda: common.config(args, Purpose.CARRYING_ON))
    said: set[str] = set()

    for look in itertools.count():
        view = viewer.look()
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


def _print(args: argparse.Namespace, view: View) -> None:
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
