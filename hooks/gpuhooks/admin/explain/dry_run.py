"""Makes the plan for a job that exists only as a description."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuhooks.hardware.device import Gpu, Inventory
from gpuhooks.policy.config import Config
from gpuhooks.policy.plan import Plan
from gpuhooks.policy.planner import make_plan
from gpuhooks.policy.request import parse_request
from gpuhooks.policy.values import quoted
from gpuhooks.slurm.job import Job
from gpuhooks.system.errors import InputError

_UNKNOWN = -1  # as a uid or a gid


@dataclass(frozen=True)
class Submission:
    """The job, as it would be given to sbatch."""

    node: str
    user: str | None  # a name or a uid; None: the caller
    groups: list[str]  # none: the user's own
    partition: str | None
    account: str | None
    qos: str | None
    reservation: str | None
    comment: str
    options: dict[str, str]
    gpus: str | None  # indices or UUIDs, between commas; None: all
    shares_gpus: bool


@dataclass(frozen=True)
class DryRun:
    job: Job
    gpus: list[Gpu]
    plan: Plan

    def to_dict(self) -> dict[str, object]:
        return {**vars(self.plan), "simulated": any(gpu.simulated for gpu in self.gpus)}


def dry_run(
    config: Config, inventory: Inventory, submission: Submission, warn: Callable[[str], None]
) -> DryRun:
    for index, why in inventory.unreadable.items():
        warn(f"GPU {index} can't be read, and is left out: {why}")
    gpus, job = _choose(inventory.gpus, submission.gpus), _job(submission)
    groups: list[str] = []
    if config.matches_groups:
        groups = submission.groups or _groups_of(job, warn)
    # Slurm gives out the slices of a MIG GPU, never the whole.
    shared = [gpu.uuid for gpu in gpus if submission.shares_gpus or gpu.mig_enabled]
    request = parse_request(job.comment, job.options)
    return DryRun(job, gpus, make_plan(config, job, request, gpus, groups=groups, shared=shared))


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


def _job(submission: Submission) -> Job:
    user, uid, gid = _account(submission.user or str(os.getuid()))
    return Job(
        id="0",
        node=submission.node,
        nodelist=submission.node,
        uid=uid,
        gid=_UNKNOWN if submission.groups else gid,
        user=user,
        partition=submission.partition,
        account=submission.account,
        qos=submission.qos or "",  # None would say that this Slurm does not pass it
        reservation=submission.reservation,
        comment=submission.comment,
        options=submission.options,
    )


def _account(user: str) -> tuple[str, int, int]:
    """The name, the uid and the gid."""
    uid = int(user) if re.fullmatch("[0-9]{1,9}", user) else _UNKNOWN
    try:
        entry = pwd.getpwnam(user) if uid == _UNKNOWN else pwd.getpwuid(uid)
    except KeyError:  # the user may exist only on the cluster
        return user, uid, _UNKNOWN
    return entry.pw_name, entry.pw_uid, entry.pw_gid


def _groups_of(job: Job, warn: Callable[[str], None]) -> list[str]:
    if job.gid == _UNKNOWN:
        warn(f"{quoted(job.user)} is unknown here, so is in no group: add --group NAME")
        return []
    names = []
    for gid in os.getgrouplist(job.user, job.gid):
        with contextlib.suppress(KeyError):  # a group with no name
            names.append(grp.getgrgid(gid).gr_name)
    return names
