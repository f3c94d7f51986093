"""The Prolog: leave a pending verdict, have a child do the work, and see the verdict settled."""

from __future__ import annotations

import contextlib
import time

from gpuhooks.node.control import drop, verdict
from gpuhooks.node.control.claims import Claims
from gpuhooks.node.control.verdict import PENDING, READY, REFUSED, Verdict
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.node.lifecycle.refusal import cancel_in_background
from gpuhooks.policy.request import parse_request
from gpuhooks.system import files, watchdog
from gpuhooks.system.deadline import Deadline, TimedOut
from gpuhooks.system.errors import EXPECTED, NO_ROOM

_NO_STATE = "gpuhooks can't keep its state: {}"
_LAST_CHANCE_S = 0.2  # of the second by which a hook may pass its deadline


def run(hook: Hook) -> watchdog.Result:
    claims, seconds = Claims(hook.layout), watchdog.remembered_deadline(hook.layout)
    started = hook.started or time.monotonic()
    pending = Verdict(
        format=Verdict.FORMAT,
        state=PENDING,
        required=parse_request(hook.job.comment, hook.job.options).required,
        wait_until=time.monotonic() + seconds,
        deadline_s=seconds,
        drop=f"{hook.layout.drop}/{hook.claim_id}",
        has_inbox=True,
    )
    try:
        claims.begin(hook.claim_id)
        if not hook.job.runner_pid:
            files.make_folder(hook.layout.named_by_slurmd)
        verdict.write(hook.layout, hook.job, hook.claim_id, pending)
        drop.create(pending.drop, hook.job.uid)
    except OSError as error:
        # With no journal nothing may be changed, and with no verdict no task can be stopped.
        why = _NO_STATE.format(error)
        if pending.required and _may_enforce(hook, Deadline(seconds, started)):
            cancel_in_background(hook, why, claimed=claims.is_live(hook.claim_id))
        else:
            verdict.withdraw(hook.layout, hook.job, hook.claim_id)
        return watchdog.Result(said=[why])

    def work(link: watchdog.Link) -> None:
        from gpuhooks.node.lifecycle.start import start_job  # here, so that it too has a deadline

        try:
            start_job(hook, link, pending)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            link.say(why := _NO_STATE.format(error))
            _settle_unfinished(hook, claims, why, link.deadline)

    result = watchdog.supervise(work, seconds, started)
    if not result.done:
        why = "the Prolog could not finish its work on the GPUs"
        _settle_unfinished(hook, claims, why, Deadline(seconds, started))
    return result


def _may_enforce(hook: Hook, deadline: Deadline) -> bool:
    """True also if there is no telling, as with a half-upgraded package.

    A child asks, since a thread that is stuck on the config's mount would keep us from ending.
    """

    def ask() -> bool:
        return hook.load_config(deadline).config.may_enforce_for(hook.job)

    from gpuhooks.system.child import Child

    try:
        return Child(ask).result(Deadline(max(deadline.left(), _LAST_CHANCE_S)))
    except (*EXPECTED, RuntimeError):
        return True


def _settle_unfinished(hook: Hook, claims: Claims, why: str, patience: Deadline) -> None:
    # The verdict may date from before the config was read.
    left = verdict.read(hook.layout, hook.job, hook.claim_id)
    enforced = left and left.required and _may_enforce(hook, patience)
    # If this fails, the verdict stays pending, which the tasks take as a refusal if they must.
    with contextlib.suppress(TimedOut, OSError), claims.lock(_LAST_CHANCE_S):
        left = verdict.read(hook.layout, hook.job, hook.claim_id)
        if left is None or left.state != PENDING:
            return
        if left.required and enforced:
            left.state, left.refusals = REFUSED, [f"the request is refused: {why}"]
            cancel_in_background(hook, left.refusals[0])
        else:
            left.state, left.node_notices = READY, [why]
            verdict.withdraw(hook.layout, hook.job, hook.claim_id)  # the next may find no room
        verdict.write(hook.layout, hook.job, hook.claim_id, left)
