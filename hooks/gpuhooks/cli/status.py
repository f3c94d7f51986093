"""gpuhooks status"""

from __future__ import annotations

import argparse
import os
import time

from gpuhooks.admin import ceilings
from gpuhooks.admin.status import GpuStatus, Status, status_of
from gpuhooks.cli import common
from gpuhooks.node.logs import crashes
from gpuhooks.node.site import is_disabled
from gpuhooks.policy import loader
from gpuhooks.policy.health import SICK
from gpuhooks.records.summary import CEILING, GOVERNOR, HAND
from gpuhooks.system import files
from gpuhooks.system.text import paint, printable, table

HELP = "this node's claims, settings, dirty or sick GPUs and sampler; it never calls the driver"
EXAMPLE = """\
gpuhooks status
gpuhooks status --json"""
_HELD = {CEILING: "held by the ceiling", HAND: "set by hand"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--clear-crashes", action="store_true", help="stop showing the crashes that are in the log"
    )


def run(args: argparse.Namespace) -> int:
    layout = common.need_node_owner(args)
    others = files.names_in(os.path.dirname(layout.run))
    if others and layout.node not in others:
        common.warn(
            f"the hooks have run here as {', '.join(others)}, not {layout.node}: see --node"
        )
    loaded = loader.load(layout, common.slurm_conf(), common.named_config(args))
    if loaded.problem:
        common.warn(loaded.problem)
    if is_disabled(layout):
        common.warn("the hooks are disabled on this node: `gpuhooks enable` puts them back")
    if args.clear_crashes:
        crashes.clear(layout)
    status = status_of(layout, loaded.config)
    if args.json:
        common.print_json(status)
    else:
        _print(status, loaded.config.paths.log or layout.default_log)
    return int(not status.is_well)


def _print(status: Status, log_folder: str) -> None:
    sampler = status.sampler
    stopped = paint("NOT RUNNING", "red") if sampler.needed else "not needed"
    print(f"Node {status.node}, mode {status.mode}")
    print(f"Sampler: {f'running, PID {sampler.pid}' if sampler.running else stopped}")
    common.print_lines(map(printable, ceilings.describe(status.ceiling)))
    rows = [(c.job_id, c.user, c.state, " ".join(c.gpus)) for c in status.claims]
    common.print_lines(table([("Job", "User", "Claim", "GPUs"), *rows]) if rows else ["No claims"])
    common.print_lines(paint(printable(c.problem), "red") for c in status.claims if c.problem)
    for claim in status.claims:
        if bound := claim.auto_slowdown_pct:
            print(f"Job {claim.job_id} has gpu-clock=auto, for a slowdown of up to {bound:g} %")
    common.print_lines([_gpu_line(gpu) for gpu in status.gpus] or ["No settings in force"])
    for ailment in status.ailments:
        line = f"{ailment.gpu} is {ailment.level}: {ailment.cause}. The cure: {ailment.cure}"
        print(paint(printable(line), "red" if ailment.level == SICK else "yellow"))
    if status.unclosed_jobs:
        print(f"Records waiting for a restore or for disk space: {' '.join(status.unclosed_jobs)}")
    if status.unarchived_records:
        print(f"Records waiting for the archive: {status.unarchived_records}")
    if status.ledger_waiting:
        print("Lines are waiting for the shared ledger")
    if status.sacct_waiting:
        print(f"Summaries on their way to sacct: {status.sacct_waiting}")
    for crash in status.crashes:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(crash.time))
        where = crash.hook + (f" of job {crash.job_id}" if crash.job_id else "")
        print(paint(printable(f"CRASHED at {when}, in the {where}: {crash.error}"), "red"))
    if status.crashes:
        print(
            printable(
                f"That is a bug in gpuhooks. Its traceback is in {log_folder}/{status.node}.log"
            )
        )
        print("Once you have saved it: gpuhooks status --clear-crashes")
    if status.needs_repair:
        print("To repair: gpuhooks recover")


def _gpu_line(gpu: GpuStatus) -> str:
    whose = f"for job {gpu.job_id}" if gpu.job_id else "as the baseline"
    if gpu.sources.get("clock") == GOVERNOR:
        whose += ", whose governor chose the clock"
    if held := _HELD.get(gpu.sources.get("power", "")):
        whose = f"{whose}, but its power is {held}" if gpu.job_id or len(gpu.sources) > 1 else held
    line = f"{gpu.in_force} {whose}" if gpu.in_force else gpu.problem or "nothing in force"
    if gpu.dirty:
        why = "; ".join(f"{name}: {why}" for name, why in gpu.stuck.items())
        if gpu.problem and not why:
            why = "its journal can't be used"
        line += f"; DIRTY ({why or 'a change is under way, or its driver call is stuck'})"
    line = printable(f"{gpu.uuid}{' (simulated)' if gpu.simulated else ''}: {line}")
    return paint(line, "red") if gpu.dirty else line
