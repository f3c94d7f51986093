"""MPS for a job with a /dev/shm of its own, which a client must share with its server.

Slurm makes the job's namespace only after the Prolog. So the Prolog starts the daemon as usual,
which shows that it works, and leaves the verdict pending. Its worker stays, and then moves a
private daemon into the namespace, or takes the job off a shared one.
"""

from __future__ import annotations

import contextlib
import time

from gpuhooks.hardware.mps import PIPES
from gpuhooks.node.control.verdict import PENDING, READY, REFUSED, Verdict
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.node.lifecycle.opening import publish_verdict
from gpuhooks.node.lifecycle.refusal import cancel_in_background
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.mps import daemons
from gpuhooks.policy.plan import Plan
from gpuhooks.slurm import namespace
from gpuhooks.system import files
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure

_TASKS_SHM = "shm"  # in the drop folder: a task is waiting, and has this /dev/shm
_NOT_KNOWN = "?"  # from a task in a container, whose shell can't tell
_OTHER_PROLOGS_S = 3600.0  # the site's own scripts may run after ours
_PAUSE_S = 0.05
_OWN_SHM = "Slurm gives the job its own /dev/shm"
_UNSHARED = (
    f"the job runs without MPS, and its share of the GPU is not enforced: {_OWN_SHM}, "
    "so it can't use the GPU's shared MPS daemon"
)
_UNFINISHED = f"CUDA may fail to reach the MPS daemon: {_OWN_SHM}, and the Prolog did not finish"


def settle_later(hook: Hook, worker: Worker, plan: Plan, out: Verdict) -> None:
    """Publish a pending verdict now, and `out` once the job's /dev/shm is known."""
    follower = _Follower(hook, worker, out, required=bool(plan.mps and plan.mps.required))
    follower.keep_tasks_waiting()
    worker.start("follow the job into its namespace", follower.run)


class _Follower:
    def __init__(self, hook: Hook, worker: Worker, out: Verdict, required: bool) -> None:
        self._hook, self._worker, self._out, self._required = hook, worker, out, required
        self._claims, self._seconds = worker.claims, worker.site.deadline_s
        self._renewed = 0.0

    def keep_tasks_waiting(self) -> None:
        """For one deadline at a time, so that they go on if this worker is killed."""
        self._renewed = time.monotonic()
        notices = [*self._out.node_notices, _UNFINISHED]
        waiting = replace(self._out, state=PENDING, required=False, node_notices=notices)
        publish_verdict(
            self._hook, self._worker, replace(waiting, wait_until=self._renewed + self._seconds)
        )

    def run(self) -> None:
        way_in = self._wait_for_own_shm()
        if way_in is not None and self._claims.is_live(self._hook.claim_id):
            self.keep_tasks_waiting()
            if self._hook.job.gres_mps:
                self._go_without(_UNSHARED)
            else:
                self._move(way_in)
        publish_verdict(self._hook, self._worker, self._out)

    def _wait_for_own_shm(self) -> list[str] | None:
        """The way to it, which is empty if none is found. None: the job has the host's."""
        ours, patience = namespace.our_shm(), Deadline(_OTHER_PROLOGS_S)
        way_in: list[str] = []
        while patience.left() and self._claims.is_live(self._hook.claim_id):
            tasks_shm = self._tasks_shm()  # first: once a task runs, the namespace is there
            if not way_in and (way_in := namespace.way_in(self._hook.job)):
                patience = Deadline(self._seconds)  # for Slurm's few mounts in it
            if tasks_shm not in ("", _NOT_KNOWN):
                return None if tasks_shm == ours else way_in
            # No task may come for hours.
            if way_in and namespace.shm_in(way_in, patience) not in (None, ours):
                return way_in
            if tasks_shm:
                return None
            if time.monotonic() > self._renewed + self._seconds / 2:
                self.keep_tasks_waiting()
            time.sleep(_PAUSE_S)
        return None

    def _tasks_shm(self) -> str:
        with contextlib.suppress(OSError):  # none yet, or the job has put something else there
            path = f"{self._out.drop}/{_TASKS_SHM}"
            return files.read(path, 100, owner=self._hook.job.uid).decode(errors="replace")
        return ""

    def _move(self, way_in: list[str]) -> None:
        worker, deadline = self._worker, Deadline(self._seconds)
        try:
            if not way_in:
                raise Failure("its namespace was not found")
            daemons.move(self._claims, self._hook.claim_id, worker.site, way_in, deadline)
        except (Failure, OSError) as error:
            why = f"{_OWN_SHM}, and no daemon could be started there: {error}"
            self._go_without(f"gpu-mps is {'refused' if self._required else 'not applied'}: {why}")
        else:
            worker.log.info("mps_moved_into_namespace")

    def _go_without(self, message: str) -> None:
        hook, worker, out = self._hook, self._worker, self._out
        worker.log.warning("mps_withdrawn", why=message)
        for name in (PIPES, "GPUHOOKS_MPS", "CUDA_VISIBLE_DEVICES"):
            out.exports.pop(name, None)

        def still_true(notices: list[str]) -> list[str]:
            kept = [notice for notice in notices if notice not in daemons.NOTICES]
            return kept if self._required else [*kept, message]

        out.node_notices = still_true(out.node_notices)
        out.state, out.refusals = (REFUSED, [message]) if self._required else (READY, [])
        with self._claims.lock():
            uuids = daemons.lift_exclusive_mode(self._claims, hook.claim_id, None)
            with self._claims.editing_draft(hook.claim_id) as draft:
                if draft:
                    draft.notices, draft.refusals = still_true(draft.notices), out.refusals
                    for gpu in draft.gpus:
                        if gpu.uuid in uuids:
                            gpu.settings["compute_mode"].applied = None
        deadline, lifting = Deadline(self._seconds), worker.start_reconcile(uuids)
        with worker.trying("take the job off its MPS daemons"):
            daemons.stop(self._claims, hook.claim_id, worker.site, deadline)
        for call in lifting.values():
            call.done(deadline)
        if out.refusals:
            cancel_in_background(hook, message)
