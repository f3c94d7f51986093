"""Recover's part in MPS. The sampler calls for it as soon as a daemon has died."""

from __future__ import annotations

from gpuhooks.control import mps
from gpuhooks.control.claims import split_id
from gpuhooks.data import replace
from gpuhooks.entry.worker import Worker


def run(worker: Worker) -> None:
    """Leave dirty the GPUs whose compute mode has to change, for the reconcile that follows."""
    for daemon in mps.daemons(worker.claims, worker.site):
        with worker.trying(f"repair the MPS daemon {daemon.name}"):
            done = mps.repair(worker.claims, daemon.name, worker.site, worker.deadline.part(0.4))
            if done is None:
                continue
            (message, may_be_exclusive), served = done, list(daemon.state.claims)
            worker.log.warning("mps_repaired", daemon=daemon.name, what=message)
            jobs = ", ".join(split_id(claim_id)[0] for claim_id in served)
            worker.link.say(f"{f'job {jobs}' if jobs else daemon.name}: {message}")
            mps.tell(worker.claims, served, message)
            for claim_id in [] if may_be_exclusive else served:
                _lift_exclusive(worker, claim_id, daemon.state.uuids)


def _lift_exclusive(worker: Worker, claim_id: str, uuids: list[str]) -> None:
    with worker.claims.editing(claim_id) as claim:
        for hold in claim.holds if claim else []:
            # A mode that the job itself asked for stays.
            gpu = claim.gpus.get(hold.uuid) if claim else None
            setting = gpu.settings.get("compute_mode") if gpu else None
            if hold.uuid in uuids and setting and setting.source == "default":
                hold.settings = replace(hold.settings, compute_mode=None)
                worker.claims.journals.mark_dirty(hold.uuid)
