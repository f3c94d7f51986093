"""The Prolog's first half, which changes nothing: find the job's GPUs and plan for them."""

from __future__ import annotations

import contextlib
import grp
import os

from gpuhooks.hardware.device import Gpu
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.node.lifecycle.search import Search
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.policy.config import Config
from gpuhooks.policy.plan import Plan
from gpuhooks.policy.planner import make_plan
from gpuhooks.policy.request import parse_request
from gpuhooks.slurm import hostlist
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.slurm.job import Job
from gpuhooks.slurm.mapping import Allocation, Slot
from gpuhooks.system.data import dataclass, replace
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable

_GROUPS_S = 10.0  # then the directory service is taken to be down


@dataclass(frozen=True)
class Assessment:
    allocation: Allocation
    plan: Plan
    common_notices: list[str]  # those that the job's first node has too, given the same GPUs
    in_job: bool = False
    is_late: bool = False  # whatever is in doubt has only not answered yet


class Planner:
    """What it must ask of the driver, Slurm and the directory service, it asks side by side."""

    def __init__(self, hook: Hook, worker: Worker, config: Config, nothing_to_do: bool) -> None:
        self.hook, self.worker, self.config, job = hook, worker, config, hook.job
        if nothing_to_do:  # a ceiling holds in every mode
            nothing_to_do = not self._tell_the_reconcile([])
        self._nothing_to_do = nothing_to_do
        self._qos = Call(lambda: _qos(job, worker.deadline)) if config.needs_qos_of(job) else None
        self._groups = Call(lambda: _groups(job)) if config.matches_groups else None
        self.search = None if nothing_to_do or job.runner_pid else Search(hook, worker)

    def _tell_the_reconcile(self, gpus: list[Gpu]) -> bool:
        """Of the config, and of a cap from before a reboot. Return whether there is a ceiling."""
        worker, config = self.worker, self.config
        with contextlib.suppress(FileNotFoundError):
            if not (os.stat(worker.layout.orders).st_size or config.all_off or config.ceiling):
                return False
        from gpuhooks.node.lifecycle import following

        is_the_nodes = not self.hook.job.runner_pid or worker.site.config_path
        with worker.trying("look for a ceiling"):
            return following.take_config(
                worker, config if is_the_nodes else None, gpus
            ).has_ceilings
        return False

    def _allocation(self) -> tuple[Allocation, bool]:
        """With whether the hooks run inside the job."""
        if self._nothing_to_do:
            return Allocation([], [], ["gpuhooks is in off mode"]), False
        if self.search is None:
            return _visible_gpus(self.hook, self.worker), False
        allocation = self.search.allocation()
        if conf := self.search.conf:
            with contextlib.suppress(Failure):  # the mapping's doubts name what is wrong with it
                in_job = "runinjob" in conf.prolog_flags
                return _whole_unless_mps(allocation, self.hook.job, conf), in_job
        return allocation, False

    def assess(self, deadline: Deadline, observe_because: str | None = None) -> Assessment:
        """For the GPUs that the search has found by now."""
        (allocation, in_job), job = self._allocation(), self.hook.job
        own = [slot.gpu for slot in allocation.slots if slot.gpu]
        others = {uuid for gpu in own for uuid in gpu.power_group}
        self._tell_the_reconcile(own + [gpu for gpu in allocation.seen if gpu.uuid in others])
        doubts, groups = list(allocation.doubts), list[str]()
        if self._qos and allocation.slots:
            try:
                job = replace(job, qos=self._qos.result(deadline, "the controller"))
            except Failure as error:
                doubts.append(f"the rules can't be matched without the job's QOS: {error}")
        if self._groups and allocation.slots:
            try:
                groups = self._groups.result(deadline.within(_GROUPS_S), "the group list")
            except Failure as error:
                doubts.append(f"the rules can't be matched: {error}")
        observe_because = "PrologFlags has RunInJob" if in_job else observe_because
        plan, common = self._plan(job, allocation, groups, doubts, observe_because)
        is_late = bool(self.search and self.search.is_only_late())
        return Assessment(allocation, plan, common, in_job, is_late)

    def _plan(
        self,
        job: Job,
        allocation: Allocation,
        groups: list[str],
        doubts: list[str],
        observe_because: str | None,
    ) -> tuple[Plan, list[str]]:
        config, worker = self.config, self.worker
        gpus = {slot.gpu.uuid: slot.gpu for slot in allocation.slots if slot.gpu}
        shared = {
            slot.gpu.uuid for slot in allocation.slots if slot.gpu and _shares(job, slot, worker)
        }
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
                observe_because=observe_because,
            )

        plan = plan_on(job.node)
        for slot in allocation.slots:
            if slot.gpu and slot.mig:
                plan.slices.setdefault(slot.gpu.uuid, []).append(slot.mig.uuid)
        if doubts and not self._nothing_to_do:  # they are this node's own
            common = request.notices
        else:
            first = _first_node(job)
            common = (plan if first == job.node else plan_on(first)).notices
        return plan, [notice for notice in plan.notices if notice in common]


def _qos(job: Job, deadline: Deadline) -> str:
    from gpuhooks.slurm import controller

    return controller.qos_of(job, deadline)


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


def _visible_gpus(hook: Hook, worker: Worker) -> Allocation:
    """For `gpuhooks run`: the GPUs that --gpus names, else those that a program would see."""
    from gpuhooks.hardware.visible_devices import VISIBLE, rocm_uuids, visible_uuids

    job = hook.job
    inventory = worker.backend.inventory(worker.deadline)
    slots = [Slot(gpu.nvml_index, gpu, gpu.uuid) for gpu in inventory.gpus]
    if not slots:
        none = f"the {worker.backend.vendor_name} driver shows no GPU"
        raise Failure("; ".join([none, *inventory.unreadable.values()]))
    names = job.cuda_visible_devices.split(",") if job.cuda_visible_devices else None
    if inventory.vendor == "amd":
        names = rocm_uuids(hook.env, inventory) or names
    elif VISIBLE in hook.env:
        names = visible_uuids(hook.env, inventory, worker.site.simulation, worker.deadline)
    if names is None:
        return Allocation(slots, slots, [], seen=inventory.gpus)
    slices = [
        Slot(gpu.nvml_index, gpu, mig.uuid, mig=mig)
        for gpu in inventory.gpus
        for mig in gpu.mig_devices
    ]
    chosen = []
    for name in dict.fromkeys(name.strip() for name in names):
        named = [s for s in slots if name == str(s.position)]
        named += [s for s in slots + slices if s.uuid and name[3:] and s.uuid.startswith(name)]
        if len(named) != 1:
            have = ", ".join(str(slot.position) for slot in slots)
            raise InputError(f"'{printable(name, 80)}' names no single GPU; this node has {have}")
        chosen += named
    return Allocation(chosen, slots, [], seen=inventory.gpus)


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
