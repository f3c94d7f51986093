"""`gpuhooks explain`: what the Prolog would decide for a job, with nothing changed."""

from __future__ import annotations

import argparse
import contextlib
import grp
import json
import os
import pwd
import re
import sys
from collections.abc import Iterator, Sequence

from gpuhooks.cli import common
from gpuhooks.hardware.device import Gpu
from gpuhooks.policy.config import Config
from gpuhooks.policy.document import file_label, read_file
from gpuhooks.policy.plan import GpuPlan, Plan
from gpuhooks.policy.planner import make_plan
from gpuhooks.policy.purpose import Purpose
from gpuhooks.policy.request import parse_request
from gpuhooks.policy.values import quoted
from gpuhooks.slurm.job import Job
from gpuhooks.system import schema
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import paint, printable

HELP = "dry run: the rule and the plan, or the refusal, that a job would get"
EXAMPLE = """\
gpuhooks explain --partition gpu --gpu-clock 1320
gpuhooks explain --config new.yaml --simulate 4xh100 --comment gpu-power=70%"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job = parser.add_argument_group("the job")
    job.add_argument("-u", "--user", help="a name or uid (default: you)")
    job.add_argument("-p", "--partition", help="as for sbatch")
    job.add_argument("-A", "--account", help="as for sbatch")
    job.add_argument("-q", "--qos", help="as for sbatch")
    job.add_argument("--reservation", help="as for sbatch")
    job.add_argument("--group", action="append", help="may be repeated (default: the user's)")
    job.add_argument("--comment", default="", help="as for sbatch")
    job.add_argument("--gpus", metavar="LIST", help="NVML indices or UUIDs (default: all)")
    job.add_argument("--shared", action="store_true", help="it shares them, as with gres/mps")
    common.add_request_options(parser)
    parser.add_argument(
        "--devices", metavar="FILE", help="saved `gpuhooks devices --json`, or - for standard input"
    )
    common.add_simulate_option(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> int:
    config = common.config(args, Purpose.DECIDING)
    gpus = _choose(_node_gpus(args), args.gpus)
    job = _job(args)
    plan = make_plan(
        config,
        job,
        parse_request(job.comment, job.options),
        gpus,
        groups=_groups(args.group, job) if config.matches_groups else (),
        # Slurm gives out the slices of a MIG GPU, never the whole.
        shared=[gpu.uuid for gpu in gpus if args.shared or gpu.mig_enabled],
    )
    if args.json:
        simulated = any(gpu.simulated for gpu in gpus)
        sys.stdout.write(schema.dumps({**vars(plan), "simulated": simulated}))
    else:
        for line in map(printable, _describe(config, job, gpus, plan)):
            print(paint(line, "red") if line.startswith("Refusal:") else line)
    return 1 if plan.refusals else 0


def _node_gpus(args: argparse.Namespace) -> list[Gpu]:
    if args.devices is None:
        inventory = common.read_inventory(args)
        for index, why in inventory.unreadable.items():
            common.warn(f"GPU {index} can't be read, and is left out: {why}")
        return inventory.gpus
    if args.simulate:
        raise InputError("give --devices or --simulate, not both")
    try:
        rows = json.loads(read_file(args.devices))
        if not isinstance(rows, list):
            raise ValueError("expected a list of GPUs")
        gpus = [schema.decode(Gpu, row) for row in rows]
        for gpu in gpus:
            for packed in (gpu.device_id, gpu.subsystem_id):
                if packed is not None and not re.fullmatch("0[xX][0-9A-Fa-f]{1,8}", packed):
                    raise ValueError(f"{quoted(packed)} is not an id such as 0x233010DE")
    except (ValueError, RecursionError) as error:
        label = file_label(args.devices)
        raise InputError(f"{label} is not from `gpuhooks devices --json`: {error}") from None
    return gpus


def _choose(gpus: Sequence[Gpu], wanted: str | None) -> list[Gpu]:
    if wanted is None:
        return list(gpus)
    known = {name: gpu for gpu in gpus for name in (str(gpu.nvml_index), gpu.uuid.lower())}
    chosen = {}
    for name in wanted.split(","):
        gpu = known.get(name.strip().lower())
        if gpu is None:
            indices = ", ".join(str(each.nvml_index) for each in gpus) or "none"
            raise InputError(f"--gpus: there is no GPU {quoted(name)}; the indices are {indices}")
        chosen[gpu.uuid] = gpu
    return list(chosen.values())


def _job(args: argparse.Namespace) -> Job:
    user = args.user or str(os.getuid())
    uid, gid = int(user) if re.fullmatch("[0-9]{1,9}", user) else -1, -1
    with contextlib.suppress(KeyError):  # the user may exist only on the cluster
        entry = pwd.getpwnam(user) if uid < 0 else pwd.getpwuid(uid)
        user, uid, gid = entry.pw_name, entry.pw_uid, entry.pw_gid
    return Job(
        id="0",
        node=args.node,
        uid=uid,
        gid=-1 if args.group else gid,
        user=user,
        partition=args.partition,
        account=args.account,
        qos=args.qos or "",  # None would say that this Slurm does not pass it
        reservation=args.reservation,
        comment=args.comment,
        options=common.request_options(args),
    )


def _groups(given: Sequence[str] | None, job: Job) -> list[str]:
    if given:
        return [name for names in given for name in names.split(",")]
    if job.gid < 0:
        common.warn(f"{quoted(job.user)} is unknown here, so is in no group: add --group NAME")
        return []
    names = []
    for gid in os.getgrouplist(job.user, job.gid):
        with contextlib.suppress(KeyError):
            names.append(grp.getgrgid(gid).gr_name)
    return names


def _describe(config: Config, job: Job, gpus: Sequence[Gpu], plan: Plan) -> Iterator[str]:
    keys = ("user", "partition", "account", "qos", "reservation", "node")
    yield f"Config: {config.path or 'none, so nothing is changed'}"
    yield "Job: " + ", ".join(f"{key} {getattr(job, key)}" for key in keys if getattr(job, key))
    alike: dict[tuple[str, ...], list[str]] = {}
    for gpu, gpu_plan in zip(gpus, plan.gpus):
        model = gpu.name + (" (simulated)" if gpu.simulated else "")
        alike.setdefault((model, *_describe_gpu(config, gpu_plan)), []).append(str(gpu.nvml_index))
    for (model, *lines), indices in alike.items():
        yield from ("", f"GPU {', '.join(indices)}: {model}")
        yield from (f"  {line}" for line in lines)
    yield ""
    yield from (f"Notice: {notice}" for notice in plan.notices)
    yield from (f"Refusal: {refusal}" for refusal in plan.refusals)
    if plan.refusals:
        yield "The job would stop at its start."
        return
    mps = ", with a private MPS daemon" if plan.mps else ""
    captured = any(gpu_plan.captured for gpu_plan in plan.gpus)
    sampled = f"sampled every {plan.interval_s:g} s" if captured else "not sampled"
    yield f"The job would run, {sampled}{mps}."


def _describe_gpu(config: Config, plan: GpuPlan) -> Iterator[str]:
    if plan.rule is None:
        yield f"no rule matches, mode {plan.mode}"
    else:
        yield f"rule {plan.rule} (line {config.rules[plan.rule - 1].line}), mode {plan.mode}"
    if plan.asked:
        asked = (f"{name} {ask.text} ({ask.source})" for name, ask in plan.asked.items())
        yield f"asked     {', '.join(asked)}"
    yield f"set       {plan.settings or 'nothing'}"
    if plan.baseline:
        yield f"baseline  {plan.baseline}"
    if not plan.shown:
        yield "hidden from tasks"
    if not plan.captured:
        yield "not sampled"
