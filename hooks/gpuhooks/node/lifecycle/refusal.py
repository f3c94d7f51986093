"""Starts the helper that cancels a refused job. What the helper does is in cancel.py."""

from __future__ import annotations

from gpuhooks.node.lifecycle.hook import Hook


def cancel_in_background(hook: Hook, reason: str, claimed: bool = True) -> None:
    from gpuhooks.system import spawn

    job = hook.job
    if job.runner_pid is None:
        arguments = (hook.claim_id, job.het_leader or "", job.slurm_conf, reason[:2000])
        spawn.detached("cancel", hook.layout, *arguments, "claimed" if claimed else "unclaimed")
