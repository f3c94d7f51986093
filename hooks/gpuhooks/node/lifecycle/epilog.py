"""The Epilog: have a child end the job's claims."""

from __future__ import annotations

import time

from gpuhooks.node.control.claims import Claims, split_id
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.slurm import membership
from gpuhooks.system import watchdog


def run(hook: Hook, exit_code: int | None, exit_signal: int | None) -> watchdog.Result:
    claims = Claims(hook.layout)
    names = dict.fromkeys(claims.live_ids() + claims.ended_ids())
    ours = [name for name in names if _is_ours(hook, claims, name)]
    if not ours:  # an Epilog with no Prolog is normal
        return watchdog.Result(done=True)

    def work(link: watchdog.Link) -> None:
        from gpuhooks.node.lifecycle.end import end_job

        end_job(hook, link, ours, exit_code, exit_signal)

    seconds = watchdog.remembered_deadline(hook.layout)
    return watchdog.supervise(work, seconds, hook.started or time.monotonic())


def _is_ours(hook: Hook, claims: Claims, name: str) -> bool:
    """A requeue reuses the id, and the next attempt's Prolog may come before this Epilog."""
    job_id, born = split_id(name)
    if job_id != hook.job.id or born > hook.born:
        return False
    if (claim := claims.load(name)) is None:
        return True
    if claim.job.sluid and hook.job.sluid and claim.follows_same_id:
        return claim.job.sluid == hook.job.sluid
    # The restart count can't pair them, since an Epilog may see the next attempt's already.
    if hook.job.attempt < claim.job.attempt:
        return False
    return not (claim.follows_same_id and membership.has_stepd(claim.job))
