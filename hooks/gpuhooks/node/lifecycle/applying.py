"""Carries out a claim's settings and MPS, and rolls all back if the job is refused."""

from __future__ import annotations

import functools

from gpuhooks.hardware.backend import SettingValue
from gpuhooks.hardware.device import ClockRange
from gpuhooks.hardware.errors import NotPermitted
from gpuhooks.node.control.claims import Claim, ClaimedGpu
from gpuhooks.node.control.journal import Journal
from gpuhooks.node.control.reconcile import NO_ANSWER, Outcome, why_not_restored, with_carriers
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.policy.plan import Asked, Plan
from gpuhooks.policy.planner import GRES_MPS
from gpuhooks.policy.request import request_name
from gpuhooks.records.summary import CEILING, Applied, GpuRecord
from gpuhooks.system.data import dataclass, field, replace
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure

_EVICTED_S = 1.0  # for an evicted job's other GPUs, which this job does not need
_CLEAR_S = 10.0  # for a daemon to quit, or else to be killed


@dataclass
class Application:
    """Leaves in `claim` only what took effect, or a stuck call could apply it later."""

    worker: Worker
    plan: Plan
    claim: Claim
    recorded: dict[str, GpuRecord]  # the draft's GPUs, by UUID
    refusals: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    exports: dict[str, str] = field(default_factory=dict)  # only for a job with an MPS daemon
    to_undo: set[str] = field(default_factory=set)  # GPUs, once the claim is saved
    late: set[str] = field(default_factory=set)  # GPUs whose reconcile is still at work

    def run(self, affected: set[str], deadline: Deadline) -> None:
        self.refusals += self.plan.refusals
        if self.worker.may_have_mps():
            self._clear_mps()
        neighbours = {gpu.uuid: gpu for gpu in self.claim.neighbours}
        calls = self.worker.start_reconcile(affected, neighbours)
        ours = {u: calls.pop(u) for u in list(calls) if self.claim.gpu(u) or u in neighbours}
        outcomes = self.worker.outcomes(ours, deadline)
        self.worker.outcomes(calls, deadline.within(_EVICTED_S))
        self.late = {uuid for uuid, outcome in outcomes.items() if outcome is None}
        for gpu_plan, claimed in zip(self.plan.gpus, self.claim.gpus):
            if claimed.uuid in outcomes:
                outcome = with_carriers(claimed, outcomes)
                self._take_in(claimed, outcome, self.plan.with_mps(gpu_plan).asked)
        if (daemon := self.plan.mps or self.plan.gres_mps) and not self.refusals:
            self._start_mps(daemon)
        if self.refusals:
            self.refuse(list(dict.fromkeys(self.refusals)))
        self.notices = list(dict.fromkeys(self.notices))

    def refuse(self, refusals: list[str]) -> None:
        self.refusals = refusals
        for claimed in self.claim.gpus:
            self._withdraw(claimed, *claimed.settings.given())
            if self.claim.governs(claimed.uuid):
                self.recorded[claimed.uuid].settings["clock"].applied = None
        self.claim.governing = None

    def _take_in(
        self, claimed: ClaimedGpu, outcome: Outcome | None, asked: dict[str, Asked]
    ) -> None:
        why: Exception = Failure("another job shares the GPU" if outcome else NO_ANSWER)
        # Jobs with gres/mps hold their compute mode together, in the name of one of them.
        if outcome and outcome.holder and (outcome.holder == self.claim.id or self.plan.gres_mps):
            lapsed = claimed.settings.given().keys() - outcome.applied.keys()
            failed = dict.fromkeys(lapsed, why) | outcome.failed
        else:
            failed = dict.fromkeys(claimed.settings.given(), why)
        if trouble := why_not_restored(outcome):
            message = f"{claimed.uuid} may not be at its baseline: {trouble}"
            if outcome:  # else it is only late
                self.faults.append(message)
            if not failed:  # else the job is told of that instead
                self.notices.append(message)
        if outcome and outcome.over_ceiling:
            self.faults.append(f"{claimed.uuid} may be above its ceiling: {outcome.over_ceiling}")
        claimed.journal = outcome.journal if outcome else None
        for name, wanted in claimed.settings.given().items():
            gpu = self.recorded[claimed.uuid]
            setting = gpu.settings[name]
            if outcome and name not in failed:
                value, setting.method = outcome.applied[name]
                setting.applied = _applied(value)
                self._note_cap(gpu, setting.applied, outcome.enforced_w)
                if name == "power" and outcome.journal and value != wanted:
                    self._note_outranked(
                        f"{request_name(name)}={asked[name].text}", outcome.journal
                    )
                elif value != wanted:
                    self.notices.append(f"{gpu.name} takes no range: {wanted} becomes {value}")
            else:
                setting.error = str(failed[name])
                self._unmet(f"{request_name(name)}={asked[name].text}", failed[name], asked[name])
                claimed.settings = replace(claimed.settings, **{name: None})
        if outcome is None and failed:
            self.to_undo.add(claimed.uuid)

    def _note_outranked(self, what: str, journal: Journal) -> None:
        """Even a job whose request is required runs so, since the admin's word is last."""
        limit = f"{journal.in_force.power:g} W"
        if journal.sources["power"] == CEILING:
            why = f"the site's power ceiling holds the GPU to {limit} for as long as it lasts"
        else:
            why = f"an admin has set the GPU's power limit to {limit}"
        self.notices.append(f"{what} is not applied in full: {why}")

    def _note_cap(self, gpu: GpuRecord, applied: Applied, enforced_w: float | None) -> None:
        if applied.watts and enforced_w and enforced_w < applied.watts - 0.5:
            applied.enforced_watts = enforced_w
            self.notices.append(
                f"the power limit is set to {applied.watts:g} W, but {gpu.name} is held to "
                f"{enforced_w:g} W from outside, as by its BMC"
            )

    def _unmet(self, what: str, cause: Exception, asked: Asked) -> None:
        why = "only root can change a GPU's settings" if isinstance(cause, NotPermitted) else cause
        if asked.required:
            self.refusals.append(f"{what} is refused: {why}")
        else:
            self.notices.append(f"{what} is not applied: {why}")

    def _clear_mps(self) -> None:
        """A job that ended badly may have left a daemon, whose server is still on the GPU."""
        from gpuhooks.node.mps import daemons

        worker = self.worker
        uuids = [claimed.uuid for claimed in self.claim.gpus]
        uuids += [uuid for slices in self.plan.slices.values() for uuid in slices]
        try:
            daemons.clear(worker.claims, uuids, worker.site, worker.deadline.within(_CLEAR_S))
        except (Failure, OSError) as error:
            self.faults.append(f"an earlier job's MPS daemon could not be stopped: {error}")
            self.notices.append(self.faults[-1])

    def _start_mps(self, asked: Asked) -> None:
        from gpuhooks.hardware.mps import PIPES
        from gpuhooks.node.mps import daemons

        worker, shared = self.worker, self.claim.job.gres_mps
        shown = [gpu.uuid for gpu in self.plan.gpus if gpu.shown]
        uuids = [uuid for gpu in shown for uuid in self.plan.slices.get(gpu, [gpu])]
        try:
            joined = [
                daemons.join(worker.claims, self.claim, served, worker.deadline)
                for served in ([[uuid] for uuid in uuids] if shared else [uuids])
            ]
        except (Failure, OSError) as error:
            self._unmet(GRES_MPS if shared else "gpu-mps", error, asked)
            stop = functools.partial(worker.stop_mps, self.claim.id, Deadline(_CLEAR_S))
            stopping = worker.start("stop the MPS daemons of the job's other GPUs", stop)
            worker.wait_for(stopping, worker.deadline)
            self._withdraw_exclusive()
            return
        if any(daemon.state.outlived for daemon in joined):
            self._withdraw_exclusive()
        self.exports[PIPES] = joined[0].folder
        if shared:  # the TaskProlog picks the daemon of each task's GPU
            self.exports |= {"GPUHOOKS_MPS": worker.layout.mps, "CUDA_VISIBLE_DEVICES": uuids[0]}
        if len(joined) > 1:
            self.notices.append(daemons.ONE_DAEMON)
        if any(set(daemon.state.claims.values()) != {self.claim.job.uid} for daemon in joined):
            self.notices.append(daemons.SECOND_USER)

    def _withdraw_exclusive(self) -> None:
        """Unless one server has the GPU, the mode would lock the job's processes out."""
        for gpu_plan, claimed in zip(self.plan.gpus, self.claim.gpus):
            if claimed.settings.compute_mode and not gpu_plan.settings.compute_mode:
                self._withdraw(claimed, "compute_mode")

    def _withdraw(self, claimed: ClaimedGpu, *names: str) -> None:
        for name in names:
            claimed.settings = replace(claimed.settings, **{name: None})
            self.recorded[claimed.uuid].settings[name].applied = None
            self.to_undo.add(claimed.uuid)


def _applied(value: SettingValue) -> Applied:
    if isinstance(value, ClockRange):
        return Applied(min_mhz=value.min_mhz, max_mhz=value.max_mhz)
    return Applied(mode=value) if isinstance(value, str) else Applied(watts=value)
