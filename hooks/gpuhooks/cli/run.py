"""gpuhooks run"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import pwd
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator

from gpuhooks.analysis.report.job import build_report
from gpuhooks.analysis.report.run import Run
from gpuhooks.cli import common
from gpuhooks.entry import task_prolog
from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.vendors import count_simulated
from gpuhooks.node.control import wake
from gpuhooks.node.lifecycle import epilog, prolog
from gpuhooks.node.lifecycle.hook import NO_DRIVER, Hook
from gpuhooks.node.site import Site, site_for
from gpuhooks.policy.config import Config, permissive
from gpuhooks.policy.purpose import Purpose
from gpuhooks.policy.request import parse_request
from gpuhooks.records import store
from gpuhooks.slurm.job import Job, split_wait_status
from gpuhooks.slurm.membership import RUN_EPILOG_NAME
from gpuhooks.study import this_job
from gpuhooks.study.run.command import Command
from gpuhooks.system import files
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.layout import Layout, user_records
from gpuhooks.system.proc import read_stat

HELP = "put the hooks around one command, without Slurm"
EXAMPLE = """\
gpuhooks run --gpu-power 300 -- python train.py
gpuhooks run --simulate 4xh100 --gpu-clock 1320 -- gpuhooks simulate load"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_simulate_option(parser)
    parser.add_argument(
        "--gpus",
        metavar="LIST",
        help="NVML indices or UUIDs (default: $CUDA_VISIBLE_DEVICES, else all)",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="the report as JSON; the command's own output then goes to standard error",
    )
    common.add_request_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- CMD...")


def run(args: argparse.Namespace) -> int:
    argv = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not argv:
        raise InputError("give a command, as in: gpuhooks run -- python train.py")
    options = common.request_options(args)
    if malformed := parse_request("", options).malformed:
        raise InputError(malformed[0])
    config = _config(args)
    command = Command(argv, keep_stdout=not args.json)
    with command, _state(args, config) as (layout, site):
        job = _job(args, options, simulated=site.simulation is not None)
        hook = Hook(layout, job, read_stat(os.getpid()).start_ticks, {}, given=(config, site))
        code = number = None
        try:
            env = _start(hook, argv)
            code, number = split_wait_status(command.execute(env))
        finally:
            with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
                name.write(RUN_EPILOG_NAME)
            hook.print(epilog.run(hook, code, number))
    _report(site, job, args.json)
    return code if code is not None else 128 + (number or 0)


def _config(args: argparse.Namespace) -> Config:
    # A site's rules are about its real GPUs, so only a config named by hand is simulated.
    if args.simulate and not args.config:
        return permissive()
    config = common.config(args, Purpose.DECIDING)
    return config if config.path else permissive()


@contextlib.contextmanager
def _state(args: argparse.Namespace, config: Config) -> Iterator[tuple[Layout, Site]]:
    """Root on real GPUs shares the node's claims. Anyone else gets a private, passing copy."""
    if os.geteuid() == 0 and not args.simulate:
        yield common.layout(args), site_for(config, common.layout(args))
        return
    layout = Layout(tempfile.mkdtemp(prefix="gpuhooks-"), args.node)
    # MPS takes no pipe folder under /tmp, and a socket's path has at most 107 bytes.
    places = (os.environ.get("XDG_RUNTIME_DIR"), "/dev/shm")
    if place := next((path for path in places if path and os.access(path, os.W_OK)), None):
        layout.mps = tempfile.mkdtemp(prefix="gpuhooks-", dir=place)
    try:
        site = site_for(config, layout)
        site = replace(site, spool=user_records(), archive=None, admin_gid=None)
        site = replace(site, ledger=None, textfile=None, dcgm_mapping=None)
        site.log = layout.default_log
        if args.simulate:
            count_simulated(args.simulate)
            site.simulation = Simulation(layout.simulator, args.node, args.simulate)
        yield layout, site
    finally:
        Deadline(2).poll(lambda: not wake.poke(layout))
        for folder in (layout.mps, layout.root):
            shutil.rmtree(folder, ignore_errors=True)


def _job(args: argparse.Namespace, options: dict[str, str], simulated: bool) -> Job:
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = str(os.getuid())
    visible = None if simulated else os.environ.get("CUDA_VISIBLE_DEVICES")
    if args.gpus is None and visible == "":
        raise InputError("CUDA_VISIBLE_DEVICES is empty, so there is no GPU to watch")
    return Job(
        id=f"run-{time.strftime('%y%m%d-%H%M%S')}-{os.getpid()}",
        node=args.node,
        uid=os.getuid(),
        gid=os.getgid(),
        user=user,
        cuda_visible_devices=args.gpus or visible or "",
        options=options,
        runner_pid=os.getpid(),
    )


def _start(hook: Hook, argv: list[str]) -> dict[str, str]:
    """Run the Prolog and do the TaskProlog's part. Return the command's environment."""
    result = prolog.run(hook)
    if result.status:
        hint = "; to try without one, add --simulate 4xh100" * (result.status == NO_DRIVER)
        raise (InputError if result.status == 2 else Failure)(result.said[-1] + hint)
    hook.print(result)
    verdicts = task_prolog.read_verdicts(hook.layout, hook.job.id)
    if not verdicts:
        raise Failure("the Prolog left no verdict")
    (verdict,) = verdicts
    if refusals := task_prolog.refusals_in(verdict):
        raise Failure("; ".join(refusals))
    for notice in verdict["notices"] + verdict["node_notices"]:
        common.warn(notice)
    shown = ",".join(uuid for uuid in verdict["allocated"] if uuid not in verdict["hidden"])
    env = {**os.environ, **verdict["exports"], "GPUHOOKS_GPUS": shown}
    script = _script_in(argv)
    env[this_job.RUN] = json.dumps([hook.layout.root, hook.layout.node, hook.job.id, script])
    # CUDA may number the GPUs otherwise than NVML. By UUID it uses the ones that are watched.
    if hook.job.cuda_visible_devices or verdict["hidden"] or "CUDA_MPS_PIPE_DIRECTORY" in env:
        env["CUDA_VISIBLE_DEVICES"] = shown
    task_prolog.leave_once(
        verdict, "job.json", json.dumps({"name": os.path.basename(argv[0])[:200]})
    )
    return env


def _script_in(argv: list[str]) -> str | None:
    """The file that stands for a job script: the command, or what its interpreter is given."""
    for path in (shutil.which(argv[0]), *argv[1:3]):
        with contextlib.suppress(OSError):
            real = os.path.realpath(path or "/")
            if os.path.isfile(real) and b"\0" not in files.read(real, 2**22):
                return real
    return None


def _report(site: Site, job: Job, as_json: bool) -> None:
    folders = [
        f for path in store.job_folders(site.spool, job.id, job.uid) for f in store.records_in(path)
    ]
    if not folders:
        common.warn(f"no record was written under {site.spool}")
        return
    report = build_report(Run([store.load(folders[0])], {job.node: folders[0]}))
    if as_json:
        common.print_json(report.to_dict())
    else:
        print(file=sys.stderr)
        common.print_page(report, sys.stderr)
