"""The Prolog's first half, which changes nothing: find the job's GPUs and plan for them."""

from __future__ import annotations

import grp
import os

from gpuhooks.hardware.device import Inventory
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.policy.config import Config
from gpuhooks.policy.plan import Plan
from gpuhooks.policy.planner import make_plan
from gpuhooks.policy.request import parse_request
from gpuhooks.slurm import hostlist, mapping
from gpuhooks.slurm.conf import SlurmConf, read_slurm_conf
from gpuhooks.slurm.job import Job
from gpuhooks.slurm.mapping import Allocation, Slot
from gpuhooks.system.data import dataclass, replace
from gpuhooks.system.deadline import Call
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable


@dataclass(frozen=True)
class Assessment:
    allocation: Allocation
    plan: Plan
    common_notices: list[str]  # those that the job's first node has too, given the same GPUs
    in_job: bool = False


def assess(hook: Hook, worker: Worker, config: Config, nothing_to_do: bool) -> Assessment:
    job = hook.job
    allocation, in_job = Allocation([], [], []), False
    if nothing_to_do:
        allocation = Allocation([], [], ["gpuhooks is in off mode"])
    elif job.runner_pid:
        allocation = _visible_gpus(job, worker)
    else:
        allocation, in_job = _slurms_gpus(hook, worker)
    doubts = list(allocation.doubts)
    if allocation.slots and config.needs_qos_of(job):
        from gpuhooks.slurm import controller

        try:
            job = replace(job, qos=controller.qos_of(job, worker.deadline))
        except Failure as error:
            doubts.append(f"the rules can't be matched without the job's QOS: {error}")
    groups: list[str] = []
    if config.matches_groups and allocation.slots:
        try:
            groups = Call(lambda: _groups(job)).result(worker.deadline.part(0.3), "the group list")
        except Failure as error:
            doubts.append(f"the rules can't be matched: {error}")

    gpus = {slot.gpu.uuid: slot.gpu for slot in allocation.slots if slot.gpu}
    shared = {slot.gpu.uuid for slot in allocation.slots if slot.gpu and _shares(job, slot, worker)}
    request = parse_request(job.comment, job.options)

    def plan_on(node: str) -> Plan:
        return make_plan(
            config,
            replace(job, node=node),
            request,
            list(gpus.values()),
            groups=groups,
            shared=shared,
            doubts=doubts,
            observe_because="PrologFlags has RunInJob" if in_job else None,
        )

    plan = plan_on(job.node)
    for slot in allocation.slots:
        if slot.gpu and slot.mig:
            plan.slices.setdefault(slot.gpu.uuid, []).append(slot.mig.uuid)
    if doubts and not nothing_to_do:  # they are this node's own
        common = request.notices
    else:
        first = _first_node(job)
        common = (plan if first == job.node else plan_on(first)).notices
    return Assessment(allocation, plan, [n for n in plan.notices if n in common], in_job)


def _slurms_gpus(hook: Hook, worker: Worker) -> tuple[Allocation, bool]:
    no_driver = None
    try:
        inventory = worker.backend.inventory(worker.deadline)
    except Failure as error:
        inventory, no_driver = Inventory([]), str(error)
    for index, why in inventory.unreadable.items():
        worker.log.error("gpu_unreadable", nvml_index=index, error=why)

    def resolve() -> tuple[Allocation, bool]:
        allocation = mapping.resolve(hook.job, inventory, hook.env)
        try:
            conf = read_slurm_conf(hook.job.slurm_conf)
            return _whole_unless_mps(allocation, hook.job, conf), "runinjob" in conf.prolog_flags
        except Failure:
            return allocation, False

    try:
        allocation, in_job = Call(resolve).result(worker.deadline.part(0.5), "gres.conf's mount")
    except Failure as error:
        return Allocation([], [], [str(error)]), False
    if no_driver and allocation.doubts:  # no doubt, if the job's GPUs are another vendor's
        allocation = replace(allocation, doubts=[no_driver])
    return allocation, in_job


def _whole_unless_mps(allocation: Allocation, job: Job, conf: SlurmConf) -> Allocation:
    """Where gres/mps is the only way to share, a job without it has its GPUs to itself."""
    if job.gres_mps or "mps" not in (conf.get("GresTypes") or "").lower():
        return allocation
    offer = (conf.node(job.node) or {}).get("gres", "").lower()
    kinds = {item.partition(":")[0] for item in offer.split(",")}
    if "mps" not in kinds or "shard" in kinds:
        return allocation
    slots = [replace(slot, shareable=bool(slot.mig)) for slot in allocation.slots]
    return replace(allocation, slots=slots)


def _visible_gpus(job: Job, worker: Worker) -> Allocation:
    """For `gpuhooks run`: the GPUs named by index or by the start of a UUID, else all."""
    inventory = worker.backend.inventory(worker.deadline)
    slots = [Slot(gpu.nvml_index, gpu, gpu.uuid) for gpu in inventory.gpus]
    if not slots:
        none = f"the {worker.backend.vendor_name} driver shows no GPU"
        raise Failure("; ".join([none, *inventory.unreadable.values()]))
    if not job.cuda_visible_devices:
        return Allocation(slots, slots, [])
    slices = [
        Slot(gpu.nvml_index, gpu, mig.uuid, mig=mig)
        for gpu in inventory.gpus
        for mig in gpu.mig_devices
    ]
    chosen = []
    for name in dict.fromkeys(name.strip() for name in job.cuda_visible_devices.split(",")):
        named = [s for s in slots if name == str(s.position)]
        named += [s for s in slots + slices if s.uuid and name[3:] and s.uuid.startswith(name)]
        if len(named) != 1:
            have = ", ".join(str(slot.position) for slot in slots)
            raise InputError(f"'{printable(name, 80)}' names no single GPU; this node has {have}")
        chosen += named
    return Allocation(chosen, slots, [])


def _shares(job: Job, slot: Slot, worker: Worker) -> bool:
    """A shard looks like a whole GPU, until another job is found on it."""
    if job.gres_mps or slot.mig:
        return True
    others = worker.claims.on(slot.uuid or "") if slot.shareable else []
    return any(
        claim.job.id != job.id
        and (job.runner_pid or not (claim.job.runner_pid or claim.job.gres_mps))
        for claim, _ in others
    )


def _groups(job: Job) -> list[str]:
    names = []
    for gid in os.getgrouplist(job.user, job.gid):
        try:
            names.append(grp.getgrgid(gid).gr_name)
        except KeyError:
            names.append(str(gid))
    return names


def _first_node(job: Job) -> str:
    try:
        return hostlist.first(job.nodelist) if job.nodelist else job.node
    except Failure:
        return job.node
