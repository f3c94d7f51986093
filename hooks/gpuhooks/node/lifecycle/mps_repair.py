"""Recover's part in MPS. The sampler calls for it as soon as a daemon has died."""

from __future__ import annotations

from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.mps import daemons


def run(worker: Worker) -> None:
    """Leave dirty the GPUs whose compute mode has to change, for the reconcile that follows."""
    for daemon in daemons.daemons(worker.claims, worker.site):
        with worker.trying(f"repair the MPS daemon {daemon.name}"):
            if done := daemons.repair(
                worker.claims, daemon, worker.site, worker.deadline.part(0.4)
            ):
                worker.log.warning("mps_repaired", daemon=daemon.name, what=done)
                worker.link.say(f"{daemon.name}: {done}")
