"""Which MPS daemons run: like a GPU's settings, that follows from the live claims.

gpu-mps gives a job a private one, as its user. Jobs with gres/mps share one for each GPU, which is
root's so that it can start a server for each of their users.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence

from gpuhooks.node.control.claims import Claim, Claims
from gpuhooks.node.mps.daemon import (
    Daemon,
    State,
    load_state,
    private_name,
    shared_name,
)
from gpuhooks.node.site import Site
from gpuhooks.system import files
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Deadline, TimedOut, calls_for
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import is_running

SECOND_USER = (
    "another user's job has MPS on this GPU too. MPS serves one user at a time, so this job's CUDA "
    "processes will wait until that user's have ended"
)
ONE_DAEMON = (
    "each of the job's GPUs has its own MPS daemon and a process can use only one, so a task is "
    "shown only its first GPU: bind one to each task"
)
NOTICES = (SECOND_USER, ONE_DAEMON)  # for a job that has joined
_MAX_RESTARTS = 3
_HUNG_S = 5.0  # a healthy daemon answers in milliseconds
_CLEAN_UP_S = 5.0  # after a start that has failed, perhaps for lack of time


def join(claims: Claims, claim: Claim, uuids: Sequence[str], deadline: Deadline) -> Daemon:
    """Return the daemon, once it answers. A job with gres/mps joins one GPU's at a time."""
    job, layout = claim.job, claims.layout
    if job.gres_mps:
        name, account = shared_name(uuids[0]), (os.geteuid(), os.getegid())
    else:
        name, account = private_name(claim.id), (job.uid, job.gid)
    state = State(1, f"{layout.mps}/{name}", list(uuids), *account, claim.site.simulation)
    fresh = Daemon(layout, name, state)
    with fresh.lock(deadline):
        daemon = _find(claims, name, claim.site)
        if daemon:
            daemon.state.claims.pop(claim.id, None)  # a killed worker may have come this far
            daemon = daemon if _settle(claims, daemon, deadline) else None
        daemon = daemon or fresh
        if daemon.state.uuids != list(uuids):
            raise Failure(f"another GPU's MPS daemon has the name {name}")
        try:
            _serve(claims, daemon, claim, deadline)
            if not claims.is_live(claim.id):
                raise Failure("the job has ended")
        except (Failure, OSError):
            daemon.state.claims.pop(claim.id, None)
            with contextlib.suppress(Failure, OSError):  # the first error is the one to tell
                _settle(claims, daemon, Deadline(_CLEAN_UP_S))
            raise
    return daemon


def _serve(claims: Claims, daemon: Daemon, claim: Claim, deadline: Deadline) -> None:
    others = list(daemon.state.claims)
    daemon.state.claims[claim.id] = claim.job.uid
    daemon.save()
    if others and _answers(daemon, deadline):
        daemon.admit()
        if not daemon.is_running():
            daemon.note_process(deadline)
        return
    daemon.state.restarts = 0
    daemon.start(deadline)
    message = "the MPS daemon had died or hung, and the next job on the GPU started another"
    _tell(claims, others, daemon, message, lift=daemon.state.outlived)


def _answers(daemon: Daemon, deadline: Deadline) -> bool:
    long_enough = deadline.left() >= _HUNG_S
    try:
        return daemon.control.answers(deadline.within(_HUNG_S))
    except TimedOut:
        if long_enough:
            return False
        raise  # it is this hook that is late, so leave the daemon to the jobs that it serves


def move(claims: Claims, claim_id: str, site: Site, way_in: list[str], deadline: Deadline) -> None:
    """Start a job's private daemon anew in its namespaces, before it has any client."""
    name = private_name(claim_id)
    if (found := _find(claims, name, site)) is None:
        raise Failure("the job has ended")
    with found.lock(deadline):
        daemon = _find(claims, name, site)
        if daemon is None or not claims.is_live(claim_id):
            raise Failure("the job has ended")
        daemon.state.way_in = way_in
        daemon.start(deadline)


def stop(claims: Claims, claim_id: str, site: Site, deadline: Deadline) -> None:
    """Take a claim off its daemons, and stop those that it was the last to use."""

    def concerned(daemon: Daemon) -> bool:
        served = daemon.state.claims
        return claim_id in served or not any(os.path.isdir(claims.folder(c)) for c in served)

    _settle_each(claims, site, concerned, deadline, leaving=claim_id)
    files.remove_unfinished(claims.layout.mps_state, f"{private_name(claim_id)}.")


def clear(claims: Claims, uuids: Collection[str], site: Site, deadline: Deadline) -> None:
    """Stop whatever daemon jobs that have ended left on these GPUs."""

    def concerned(daemon: Daemon) -> bool:
        here = not daemon.state.uuids or not set(uuids).isdisjoint(daemon.state.uuids)
        return here and not any(map(claims.is_live, daemon.state.claims))

    _settle_each(claims, site, concerned, deadline)


def _settle_each(
    claims: Claims,
    site: Site,
    concerned: Callable[[Daemon], bool],
    deadline: Deadline,
    leaving: str = "",
) -> None:
    def settle(found: Daemon) -> None:
        with found.lock(deadline):
            if daemon := _find(claims, found.name, site):
                daemon.state.claims.pop(leaving, None)
                _settle(claims, daemon, deadline)

    troubles = []
    for call in calls_for(settle, filter(concerned, daemons(claims, site))).values():
        try:
            call.join()  # each of its waits keeps to the deadline
            call.result(deadline)
        except (Failure, OSError) as error:
            troubles.append(str(error))
    if troubles:
        raise Failure("; ".join(troubles))


def _settle(claims: Claims, daemon: Daemon, deadline: Deadline) -> bool:
    """With its lock held: shut ended jobs out, or stop it after the last. Return if it stays."""
    state = daemon.state
    state.claims = {name: uid for name, uid in state.claims.items() if claims.is_live(name)}
    if not state.claims:
        daemon.stop(deadline)
        return False
    with contextlib.suppress(FileNotFoundError):
        daemon.admit()  # first, as whoever is no longer in the state is taken to be shut out
    daemon.save()
    return True


def has_died(layout: Layout) -> bool:
    """Whether a daemon that should be running is not. Cheap enough to ask every second."""
    states = (load_state(layout, name) for name in files.names_in(layout.mps_state))
    return any(state and state.process and not is_running(*state.process) for state in states)


def repair(claims: Claims, found: Daemon, site: Site, deadline: Deadline) -> str | None:
    """Stop a daemon that no job needs, or replace one that has died. Return what happened."""
    with found.lock(deadline):
        if (daemon := _find(claims, found.name, site)) is None:
            return None
        if not _settle(claims, daemon, deadline):
            return "the MPS daemon had no job, and is stopped"
        state = daemon.state
        if state.process is None or daemon.is_running():
            return None
        with contextlib.suppress(Failure, OSError):  # it is dead, as we thought
            if _answers(daemon, deadline):  # a user has started it again
                daemon.note_process(deadline)
                return None
        state.process = None
        daemon.save()
        if not (daemon.shared or daemon.has_socket()):  # the job told its own daemon to quit
            return None
        if state.init and not is_running(*state.init):  # the job is ending
            return None
        message, usable = "the MPS daemon died, and was started again", True
        try:
            if (orders := claims.orders()) and orders.off:
                raise Failure("gpuhooks is in off mode")
            if state.restarts >= _MAX_RESTARTS:
                raise Failure(f"it has been restarted {_MAX_RESTARTS} times")
            state.restarts += 1
            daemon.start(deadline)
        except (Failure, OSError) as error:
            message = f"the MPS daemon died, and later processes run without MPS: {error}"
            usable = False
        _tell(claims, list(state.claims), daemon, message, lift=state.outlived or not usable)
        return message


def _tell(claims: Claims, ids: Sequence[str], daemon: Daemon, message: str, lift: bool) -> None:
    """Put a fault in these jobs' records. `lift` ends exclusive mode at the next reconcile."""
    for claim_id in ids:
        with claims.lock():
            claims.note(claim_id, "fault", message)
            if lift:
                lift_exclusive_mode(claims, claim_id, daemon.state.uuids)


def lift_exclusive_mode(claims: Claims, claim_id: str, only: Collection[str] | None) -> list[str]:
    """With the claims' lock held. Return the GPUs. A mode that the job asked for itself stays."""
    claim, draft = claims.load(claim_id), claims.drafts.load(claim_id)
    if claim is None or draft is None or not claims.is_live(claim_id):
        return []
    lifted = []
    for recorded in draft.gpus:
        gpu, mode = claim.gpu(recorded.uuid), recorded.settings.get("compute_mode")
        if gpu and (only is None or gpu.uuid in only) and mode and mode.source == "default":
            gpu.settings = replace(gpu.settings, compute_mode=None)
            claims.journals.mark_dirty(gpu.uuid)
            lifted.append(gpu.uuid)
    claims.save(claim)
    return lifted


def daemons(claims: Claims, site: Site) -> Iterator[Daemon]:
    layout = claims.layout
    for name in sorted({*files.names_in(layout.mps), *files.names_in(layout.mps_state)}):
        if daemon := _find(claims, name, site):
            yield daemon


def _find(claims: Claims, name: str, site: Site) -> Daemon | None:
    layout = claims.layout
    if state := load_state(layout, name):
        return Daemon(layout, name, state)
    # The state is torn or gone, so the folder and the claims have to tell.
    try:
        owner = os.lstat(f"{layout.mps}/{name}")
    except FileNotFoundError:
        if not os.path.exists(f"{layout.mps_state}/{name}"):
            return None
        owner = os.stat(layout.private)
    state = State(1, f"{layout.mps}/{name}", [], owner.st_uid, owner.st_gid, site.simulation)
    for claim_id in claims.live_ids():
        claim = claims.load(claim_id)
        uuids = [gpu.uuid for gpu in claim.gpus] if claim else []
        shared = [uuid for uuid in uuids if shared_name(uuid) == name]
        if name == private_name(claim_id):
            state.uuids, state.claims = uuids, {claim_id: claim.job.uid if claim else owner.st_uid}
        elif claim and claim.job.gres_mps and shared:
            state.uuids, state.claims[claim_id] = shared, claim.job.uid
    return Daemon(layout, name, state)
