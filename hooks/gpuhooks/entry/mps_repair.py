"""Recover's part in MPS. The sampler calls for it as soon as a daemon has died."""

from __future__ import annotations

from gpuhooks.control import mps
from gpuhooks.entry.worker import Worker


def run(worker: Worker) -> None:
    """Leave dirty the GPUs whose compute mode has to change, for the reconcile that follows."""
    for daemon in mps.daemons(worker.claims, worker.site):
        with worker.trying(f"repair the MPS daemon {daemon.name}"):
            if done := mps.repair(worker.claims, daemon, worker.site, worker.deadline.part(0.4)):
                worker.log.warning("mps_repaired", daemon=daemon.name, what=done)
                worker.link.say(f"{daemon.name}: {done}")
