"""Carries out a claim's settings and MPS, and rolls all back if the job is refused."""

from __future__ import annotations

import contextlib

from gpuhooks.hardware.device import ClockRange
from gpuhooks.hardware.nvidia.mps import PIPES
from gpuhooks.node.control.claims import Claim, ClaimedGpu
from gpuhooks.node.control.reconcile import NO_ANSWER, Outcome, SettingValue, why_not_restored
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.mps import daemons
from gpuhooks.policy.plan import Asked, Plan
from gpuhooks.policy.planner import GRES_MPS
from gpuhooks.policy.request import request_name
from gpuhooks.records.summary import Applied
from gpuhooks.system.data import dataclass, field, replace
from gpuhooks.system.errors import Failure

_SECOND_USER = (
    "another user's job has MPS on this GPU too. MPS serves one user at a time, so this job's CUDA "
    "processes will wait until that user's have ended"
)
_ONE_DAEMON = (
    "each of the job's GPUs has its own MPS daemon and a process can use only one, so a task is "
    "shown only its first GPU: bind one to each task"
)


@dataclass
class Application:
    """Leaves in `claim` only what took effect, or a stuck call could apply it later."""

    worker: Worker
    plan: Plan
    claim: Claim
    refusals: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    exports: dict[str, str] = field(default_factory=dict)
    to_undo: set[str] = field(default_factory=set)  # GPUs, once the claim is saved

    def run(self, affected: set[str]) -> None:
        self.refusals += self.plan.refusals
        self._clear_mps()
        outcomes = self.worker.reconcile(affected, self.worker.deadline.part(0.7))
        for gpu_plan, hold in zip(self.plan.gpus, self.claim.holds):
            if hold.uuid in outcomes:
                self._take_in(hold, outcomes[hold.uuid], self.plan.with_mps(gpu_plan).asked)
        if (daemon := self.plan.mps or self.plan.gres_mps) and not self.refusals:
            self._start_mps(daemon)
        for hold in self.claim.holds if self.refusals else []:
            self._withdraw(hold, *hold.settings.given())
        self.refusals = list(dict.fromkeys(self.refusals))
        self.notices = list(dict.fromkeys(self.notices))

    def _take_in(self, hold: ClaimedGpu, outcome: Outcome | None, asked: dict[str, Asked]) -> None:
        # Jobs with gres/mps hold their compute mode together, in the name of one of them.
        if outcome and outcome.holder and (outcome.holder == self.claim.id or self.plan.gres_mps):
            failed = outcome.failed
        else:
            why = "another job shares the GPU" if outcome else NO_ANSWER
            failed = dict.fromkeys(hold.settings.given(), why)
        if trouble := why_not_restored(outcome):
            self.faults.append(f"{hold.uuid} may not be at its baseline: {trouble}")
            self.notices += [] if failed else self.faults[-1:]
        hold.journal = outcome.journal if outcome else None
        for name, wanted in hold.settings.given().items():
            gpu = self.claim.gpus[hold.uuid]
            setting = gpu.settings[name]
            if outcome and name not in failed:
                value, setting.method = outcome.applied[name]
                setting.applied = _applied(value)
                if value != wanted:
                    self.notices.append(f"{gpu.name} takes no range: {wanted} becomes {value}")
            else:
                setting.error = failed[name]
                self._unmet(f"{request_name(name)}={asked[name].text}", failed[name], asked[name])
                hold.settings = replace(hold.settings, **{name: None})
        if outcome is None and failed:
            self.to_undo.add(hold.uuid)

    def _unmet(self, what: str, why: str, asked: Asked) -> None:
        if "Insufficient Permissions" in why:
            why = "only root can change a GPU's settings"
        if asked.required:
            self.refusals.append(f"{what} is refused: {why}")
        else:
            self.notices.append(f"{what} is not applied: {why}")

    def _clear_mps(self) -> None:
        """A job that ended badly may have left a daemon, whose server is still on the GPU."""
        worker = self.worker
        uuids = [hold.uuid for hold in self.claim.holds]
        uuids += [uuid for slices in self.plan.slices.values() for uuid in slices]
        try:
            daemons.clear(worker.claims, uuids, worker.site, worker.deadline.part(0.4))
        except (Failure, OSError) as error:
            self.faults.append(f"an earlier job's MPS daemon could not be stopped: {error}")
            self.notices += self.faults[-1:]

    def _start_mps(self, asked: Asked) -> None:
        worker, shared = self.worker, self.claim.job.gres_mps
        shown = [gpu.uuid for gpu in self.plan.gpus if gpu.shown]
        uuids = [uuid for gpu in shown for uuid in self.plan.slices.get(gpu, [gpu])]
        deadline = worker.deadline.part(0.7)
        try:
            joined = [
                daemons.join(worker.claims, self.claim, served, deadline)
                for served in ([[uuid] for uuid in uuids] if shared else [uuids])
            ]
        except (Failure, OSError) as error:
            self._unmet(GRES_MPS if shared else "gpu-mps", str(error), asked)
            with contextlib.suppress(Failure, OSError):  # those of its other GPUs
                daemons.stop(worker.claims, self.claim.id, worker.site, worker.deadline.part(0.3))
            self._withdraw_exclusive()
            return
        if any(daemon.state.outlived for daemon in joined):
            self._withdraw_exclusive()
        self.exports[PIPES] = joined[0].folder
        if shared:  # the TaskProlog picks the daemon of each task's GPU
            self.exports |= {"GPUHOOKS_MPS": worker.layout.mps, "CUDA_VISIBLE_DEVICES": uuids[0]}
        if len(joined) > 1:
            self.notices.append(_ONE_DAEMON)
        if any(set(daemon.state.claims.values()) != {self.claim.job.uid} for daemon in joined):
            self.notices.append(_SECOND_USER)

    def _withdraw_exclusive(self) -> None:
        """Unless one server has the GPU, the mode would lock the job's processes out."""
        for gpu_plan, hold in zip(self.plan.gpus, self.claim.holds):
            if hold.settings.compute_mode and not gpu_plan.settings.compute_mode:
                self._withdraw(hold, "compute_mode")

    def _withdraw(self, hold: ClaimedGpu, *names: str) -> None:
        for name in names:
            hold.settings = replace(hold.settings, **{name: None})
            self.claim.gpus[hold.uuid].settings[name].applied = None
            self.to_undo.add(hold.uuid)


def _applied(value: SettingValue) -> Applied:
    if isinstance(value, ClockRange):
        return Applied(min_mhz=value.min_mhz, max_mhz=value.max_mhz)
    return Applied(mode=value) if isinstance(value, str) else Applied(watts=value)
