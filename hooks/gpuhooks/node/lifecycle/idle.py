"""Warns a job whose GPUs sit idle, and later cancels it. The sampler starts one for each such job.

A job that leaves only most of its GPUs unused is warned once, and never cancelled.

Whatever is in doubt spares the job: stale totals, a silent controller, a node not heard from.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase

from gpuhooks.node.control.claims import Claim, Claims
from gpuhooks.node.filing import access
from gpuhooks.node.logs import crashes, structured
from gpuhooks.node.site import config_now
from gpuhooks.records import quiet, store
from gpuhooks.records.gpu_totals import gap_limit_s
from gpuhooks.records.summary import RUNNING, GpuRecord, Summary
from gpuhooks.records.totals import SAVE_EVERY_S, Totals
from gpuhooks.slurm import controller, hostlist
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline, TimedOut, boot_time
from gpuhooks.system.errors import NO_ROOM, Failure
from gpuhooks.system.layout import Layout
from gpuhooks.system.text import duration

_PAUSE_S = 5.0
_ASK_EVERY_S = 60.0  # at most, while the controller or another node says no
_ARCHIVE_LAG_S = 360.0  # a sampler sends its totals when its job wakes, and before 0.4 seldom
_UNUSED = "warned that most of its GPUs had been unused for"


def run(layout: Layout, claim_id: str) -> None:
    claims = Claims(layout)
    claim, draft = claims.load(claim_id), claims.drafts.load(claim_id)
    if claim is None or draft is None:
        return
    folder, policing = f"{layout.claims}/{claim_id}", claim.policing
    if policing.idle_unused_s:
        with _turn(f"{folder}/unused.lock", 0) as is_ours:
            if is_ours:
                _UnusedWatch(claims, claim, draft).run()
    if policing.idle_warn_s:
        # One whose stretch has just ended needs a moment to leave.
        with _turn(f"{folder}/idle.lock", 2 * min(_PAUSE_S, policing.idle_warn_s / 4)) as is_ours:
            if is_ours:
                _IdleWatch(claims, claim, draft).run()


@contextlib.contextmanager
def _turn(path: str, patience_s: float) -> Iterator[bool]:
    with contextlib.ExitStack() as held:
        is_ours = True
        try:
            held.callback(os.close, files.lock(path, Deadline(patience_s)))
        except (TimedOut, FileNotFoundError):  # another watches the job, or the job has ended
            is_ours = False
        except OSError as error:
            if error.errno not in NO_ROOM:  # with no room for the lock, a job may be warned twice
                raise
        yield is_ours


class _Watch:
    """The safeguards that both warnings have."""

    def __init__(self, claims: Claims, claim: Claim, draft: Summary) -> None:
        self._claims, self._claim, self._job, self._draft = claims, claim, claim.job, draft
        self._log = structured.logger(claims.layout, claim.site.log, "idle").bind(job=claim.job.id)
        crashes.send_to(self._log)
        self._complained = False

    def _is_enforced(self) -> bool:
        return config_now(self._claims.layout, self._claim.site).may_enforce_for(self._job)

    def _fresh_totals(self) -> Totals | None:
        summary, totals = self._draft, store.load_totals(self._claim.record)
        if not totals:
            return None
        age_s = boot_time() - summary.started_boot_s - totals.elapsed_s
        return totals if age_s <= SAVE_EVERY_S + gap_limit_s(summary.interval_s) else None

    def _quiet_s(self) -> float:
        totals = self._fresh_totals()
        return totals.quiet_s([gpu.uuid for gpu in self._draft.gpus]) if totals else 0

    def _is_left_alone(self, queued: controller.Queued) -> bool:
        exempt = self._claim.policing.idle_exempt_qos
        is_exempt = any(fnmatchcase(queued.qos.lower(), pattern) for pattern in exempt)
        return is_exempt or not hostlist.contains(queued.nodes, self._job.node)

    def _spare(self, error: Failure) -> None:
        if not self._complained:
            self._log.warning("idle_job_spared", error=str(error))
        self._complained = True

    def _rest(self, seconds: float) -> None:
        Deadline(seconds).poll(lambda: not self._claims.is_live(self._claim.id), every=0.25)

    def _note(self, message: str) -> None:
        try:
            with self._claims.lock():
                self._claims.note(self._claim.id, "idle", message)
        except (TimedOut, OSError) as error:
            self._log.warning("step_failed", step="add a note to the record", error=str(error))


class _UnusedWatch(_Watch):
    def __init__(self, claims: Claims, claim: Claim, draft: Summary) -> None:
        super().__init__(claims, claim, draft)
        self._unused_s = claim.policing.idle_unused_s or 0
        self._due_at_s = 0.0  # of the job's run time, which suspension stops

    def run(self) -> None:
        draft = self._claims.drafts.load(self._claim.id)  # Another may have just warned it.
        if not draft or any(note.message.startswith(_UNUSED) for note in draft.notes):
            return
        ask = Deadline(0)
        while self._claims.is_live(self._claim.id) and self._unused():
            if not ask.left() and self._is_enforced():
                ask = Deadline(min(_ASK_EVERY_S, self._unused_s / 4))
                try:
                    if self._act():
                        return
                except Failure as error:
                    self._spare(error)
            self._rest(min(_PAUSE_S, self._unused_s / 4))

    def _unused(self) -> list[GpuRecord]:
        """A job that is due the warning for all its GPUs gets only that one."""
        totals = self._fresh_totals()
        if not totals or self._quiet_s() >= (self._claim.policing.idle_warn_s or math.inf):
            return []
        return quiet.most_unused(self._draft, totals, self._unused_s)

    def _act(self) -> bool:
        """Return whether there is no more to do."""
        queued = controller.look_up(self._job)
        if queued is None or queued.run_s is None:
            return queued is None
        if queued.state != "RUNNING":
            self._due_at_s = queued.run_s + self._unused_s  # Its GPUs are quiet for that reason.
            return False
        if self._is_left_alone(queued):
            return True
        if queued.reason == "Prolog" or queued.run_s < self._due_at_s:
            return False
        # The controller can take a while, in which the job may have woken.
        if not (self._is_enforced() and (unused := self._unused())):
            return False
        usable, span = sum(not gpu.withheld for gpu in self._draft.gpus), duration(self._unused_s)
        message = f"gpuhooks: job {self._job.id} has left {len(unused)} of its {usable} GPUs on "
        message += f"{self._job.node} unused for {span}; ask only for the GPUs that it uses"
        controller.notify(self._job, message)
        self._note(f"{_UNUSED} {span}")
        self._log.warning("unused_gpus_warned", unused=len(unused), gpus=usable)
        return True


class _IdleWatch(_Watch):
    def __init__(self, claims: Claims, claim: Claim, draft: Summary) -> None:
        super().__init__(claims, claim, draft)
        self._warn_s = claim.policing.idle_warn_s or 0
        # scancel would end all components of a heterogeneous job, and we see only this one.
        self._cancel_s = None if claim.job.het_leader else claim.policing.idle_cancel_s
        self._warned_at_s: int | None = None  # of the job's run time, which suspension stops

    def run(self) -> None:
        pause_s, ask = min(_PAUSE_S, self._warn_s / 4), Deadline(0)
        least_s = self._warn_s
        # Less quiet than before is a new stretch, which gets a warning of its own.
        while self._claims.is_live(self._claim.id) and (quiet_s := self._quiet_s()) >= least_s:
            least_s = quiet_s
            if not (is_enforced := self._is_enforced()):
                self._warned_at_s = None  # should enforce come back, it is warned anew
            due = self._warned_at_s is None or quiet_s >= (self._cancel_s or 0)
            if due and is_enforced and not ask.left():
                ask = Deadline(min(_ASK_EVERY_S, self._warn_s / 4))
                try:
                    if self._act(quiet_s):
                        return
                except Failure as error:
                    self._spare(error)
            self._rest(pause_s)

    def _act(self, quiet_s: float) -> bool:
        """Return whether there is no more to do."""
        queued = controller.look_up(self._job)
        if queued is None or queued.state != "RUNNING" or queued.run_s is None:
            return queued is None
        if self._is_left_alone(queued):
            return True
        if queued.reason == "Prolog":  # on another node: a warning would have nowhere to go
            return False
        others = set(hostlist.expand(queued.nodes)) - {self._job.node}
        cancel_s = self._cancel_s if self._claim.site.archive or not others else None
        if not self._is_enforced():  # the controller can take a while
            return False
        if self._warned_at_s is None:
            self._warn(quiet_s, cancel_s, bool(others))
            self._warned_at_s = queued.run_s
            return cancel_s is None
        if cancel_s is None or queued.run_s - self._warned_at_s < cancel_s - self._warn_s:
            return False
        if others - _idle_nodes(self._claim, self._draft, cancel_s):
            return False
        # The controller and the archive can take a while, in which the job may have woken.
        if self._quiet_s() < cancel_s or not self._claims.is_live(self._claim.id):
            return False
        message = f"cancelled, since its GPUs were idle for {duration(quiet_s)}"
        controller.notify(self._job, f"gpuhooks: job {self._job.id} is {message}")
        time.sleep(0.5)  # the cancel could overtake the message
        if not self._is_enforced():
            return False
        if self._claims.is_live(self._claim.id):
            self._note(message)  # first, as the Epilog closes the record
            controller.cancel(self._job, queued)
            self._log.warning("idle_job_cancelled", idle_s=round(quiet_s))
        return True

    def _warn(self, quiet_s: float, cancel_s: float | None, has_others: bool) -> None:
        message = f"gpuhooks: job {self._job.id}'s GPUs on {self._job.node} have been idle "
        message += f"for {duration(quiet_s)}"
        if cancel_s:
            unless = "any of its GPUs works" if has_others else "they work"
            message += (
                f"; it will be cancelled in {duration(cancel_s - self._warn_s)} unless {unless}"
            )
        controller.notify(self._job, message)
        self._note(f"warned that its GPUs had been idle for {duration(self._warn_s)}")
        self._log.warning("idle_job_warned", idle_s=round(quiet_s))


def _idle_nodes(claim: Claim, draft: Summary, for_s: float) -> set[str]:
    """The job's nodes whose copies in the archive show that their GPUs, too, are idle."""
    job, found = claim.job, set()
    if not claim.site.archive:
        return set()
    # A node whose copy can't be read is not known to be idle.
    with contextlib.suppress(OSError), access.acting_as(draft.uid, draft.gid):
        job_folders = store.job_folders(claim.site.archive, job.id, job.uid)
        for folder in (record for each in job_folders for record in store.records_in(each)):
            with contextlib.suppress(Failure):
                summary = store.load(folder)
                is_ours = store.is_in_place(folder, summary) and summary.attempt == job.attempt
                if is_ours and _is_idle(summary, for_s):
                    found.add(summary.node)
    return found


def _is_idle(summary: Summary, for_s: float) -> bool:
    totals = summary.totals
    if summary.state != RUNNING or not totals:
        return False
    is_fresh = time.time() - summary.started_at - totals.elapsed_s <= _ARCHIVE_LAG_S
    return is_fresh and totals.quiet_s([gpu.uuid for gpu in summary.gpus]) >= for_s
