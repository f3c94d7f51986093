"""Makes a job of one command: the Prolog, the TaskProlog's part, the command, the Epilog."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from gpuhooks.analysis.report.job import build_report
from gpuhooks.analysis.report.model import JobReport
from gpuhooks.analysis.report.run import Run
from gpuhooks.entry import task_prolog
from gpuhooks.hardware.visible_devices import HIP, ORDER, ROCR, VISIBLE
from gpuhooks.node.lifecycle import epilog, prolog
from gpuhooks.node.lifecycle.hook import NO_DRIVER, Hook
from gpuhooks.node.site import Site
from gpuhooks.policy.config import Config
from gpuhooks.records import store
from gpuhooks.slurm.job import Job, split_wait_status
from gpuhooks.slurm.membership import RUN_EPILOG_NAME
from gpuhooks.study import this_job
from gpuhooks.study.run.command import Command
from gpuhooks.study.run.state import state_for
from gpuhooks.system import files
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import read_stat
from gpuhooks.system.text import printable


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    options: dict[str, str]  # the requests, as for sbatch
    gpus: str | None  # None: those that CUDA's or ROCm's variables leave
    simulate: str | None  # such as 4xh100
    keep_stdout: bool  # else the command's output goes to standard error


@dataclass(frozen=True)
class Ended:
    status: int  # as a shell gives it
    report: JobReport | None  # None: no record was written


def run_as_job(launch: Launch, node: Layout, config: Config, warn: Callable[[str], None]) -> Ended:
    command = Command(launch.argv, keep_stdout=launch.keep_stdout)
    with command, state_for(node, config, launch.simulate) as (layout, site):
        cuda = _cuda_variables(launch)
        job = _job(launch, node.node, launch.gpus or cuda.get(VISIBLE, ""))
        hook = Hook(layout, job, read_stat(os.getpid()).start_ticks, cuda, given=(config, site))
        code = number = None
        try:
            env = _start(hook, launch.argv, warn)
            code, number = split_wait_status(command.execute(env))
        finally:
            # Only the forks' rows in the record depend on the name, so the Epilog goes on without.
            with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
                name.write(RUN_EPILOG_NAME)
            hook.print(epilog.run(hook, code, number))
    return Ended(code if code is not None else 128 + (number or 0), _report(site, job, warn))


def _cuda_variables(launch: Launch) -> dict[str, str]:
    """Those that choose the GPUs. They are about the machine's own, and not those of --simulate."""
    if launch.gpus or launch.simulate:
        return {}
    if os.environ.get(VISIBLE) == "":
        raise InputError(f"{VISIBLE} is empty, so there is no GPU to watch")
    return {name: os.environ[name] for name in (VISIBLE, ORDER, ROCR, HIP) if name in os.environ}


def _job(launch: Launch, node: str, gpus: str) -> Job:
    return Job(
        id=f"run-{time.strftime('%y%m%d-%H%M%S')}-{os.getpid()}",
        node=node,
        uid=os.getuid(),
        gid=os.getgid(),
        user=psutil.Process().username(),
        cuda_visible_devices=gpus,
        options=launch.options,
        name=printable(os.path.basename(launch.argv[0]), 200),
        runner_pid=os.getpid(),
    )


def _start(hook: Hook, argv: list[str], warn: Callable[[str], None]) -> dict[str, str]:
    """Run the Prolog and do the TaskProlog's part. Return the command's environment."""
    result = prolog.run(hook)
    if result.status == NO_DRIVER:
        raise Failure(f"{result.said[-1]}; to try without one, add --simulate 4xh100")
    if result.status:
        raise (InputError if result.status == InputError.exit_code else Failure)(result.said[-1])
    hook.print(result)
    verdicts = task_prolog.read_verdicts(hook.layout, hook.job.id)
    if not verdicts:
        raise Failure("the Prolog left no verdict")
    (verdict,) = verdicts
    if refusals := task_prolog.refusals_in(verdict):
        raise Failure("; ".join(refusals))
    for notice in verdict["notices"] + verdict["node_notices"]:
        warn(notice)
    shown = [uuid for uuid in verdict["allocated"] if uuid not in verdict["hidden"]]
    env = {**os.environ, **verdict["exports"], "GPUHOOKS_GPUS": ",".join(shown)}
    script = _script_in(argv)
    env[this_job.RUN] = json.dumps([hook.layout.root, hook.layout.node, hook.job.id, script])
    is_chosen = hook.job.cuda_visible_devices or verdict["hidden"]
    if verdict["runtime"]:
        if is_chosen or ROCR in env or HIP in env:
            env |= task_prolog.rocm_variables(verdicts, shown, env)
    elif is_chosen or "CUDA_MPS_PIPE_DIRECTORY" in env:
        # CUDA may number the GPUs otherwise than NVML. By UUID it uses the ones that are watched.
        env[VISIBLE] = ",".join(shown)
    return env


def _script_in(argv: list[str]) -> str | None:
    """The file that stands for a job script: the command, or what its interpreter is given."""
    for path in (shutil.which(argv[0]), *argv[1:3]):
        with contextlib.suppress(OSError):  # one that is huge, or can't be read, is no script
            real = os.path.realpath(path or "/")
            if os.path.isfile(real) and b"\0" not in files.read(real, 2**22):
                return real
    return None


def _report(site: Site, job: Job, warn: Callable[[str], None]) -> JobReport | None:
    folders = [
        f for path in store.job_folders(site.spool, job.id, job.uid) for f in store.records_in(path)
    ]
    if not folders:
        warn(f"no record was written under {site.spool}")
        return None
    return build_report(Run([store.load(folders[0])], {job.node: folders[0]}))
