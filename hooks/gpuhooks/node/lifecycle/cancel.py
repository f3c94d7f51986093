"""Cancels a refused job, whose ranks on other nodes would otherwise wait for ever."""

from __future__ import annotations

import contextlib
import os
import time

from gpuhooks.node.control.claims import Claims
from gpuhooks.node.site import Site, config_now
from gpuhooks.slurm import controller
from gpuhooks.slurm.job import Job
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import REFUSAL_TOLD, Layout

# Usually a task prints the refusal and the job ends by itself, with no call to the controller.
_GRACE_S = 1.5
_GIVE_UP_S = 900.0


def run(layout: Layout, claim: str, job: Job, reason: str, *, claimed: bool) -> None:
    """Without `claimed`, the Prolog had no room for a claim, so none tells of the job's end."""
    claims, node = Claims(layout), layout.node

    def ended() -> bool:
        return claimed and not claims.is_live(claim)

    give_up, pause_s, was_starting = Deadline(_GIVE_UP_S), _GRACE_S, True
    while not Deadline(pause_s).poll(ended, every=0.05) and give_up.left():
        pause_s = min(pause_s * 1.5, 30)
        with contextlib.suppress(Failure):  # the controller is silent: ask again after a pause
            queued = controller.look_up(job)
            if queued is None or queued.state not in ("RUNNING", "CONFIGURING", "SUSPENDED"):
                break
            # Until all Prologs are through and the script has begun, a message has nowhere to go.
            # The controller shows only the first, so one more pause is allowed for the second.
            starting = controller.is_starting(job, queued)
            if starting or was_starting:
                was_starting = starting
                continue
            found = claims.load(claim)
            site = found.site if found else Site("", "", slurm_conf=job.slurm_conf)
            if config_now(layout, site).all_off:
                break
            if not os.path.lexists(f"{layout.drop}/{claim}/{REFUSAL_TOLD}"):
                controller.notify(job, f"gpuhooks: stopping the job on {node}: {reason}")
            time.sleep(0.5)  # the cancel could overtake the message, ours or a task's
            if not ended():
                controller.cancel(job, queued)
            break
