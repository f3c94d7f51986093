"""After the Prolog has returned: adds to the record the GPUs and counters that answer late."""

from __future__ import annotations

import time

from gpuhooks.hardware.errors import Lost
from gpuhooks.node.capture import service
from gpuhooks.node.lifecycle import claiming, new_claim, opening
from gpuhooks.node.lifecycle.counters import Counters
from gpuhooks.node.lifecycle.planning import Planner
from gpuhooks.node.lifecycle.search import Search
from gpuhooks.system.deadline import Deadline, wait_for_most

_LOOK_EVERY_S = 0.25
_COUNTER_S = 1.0  # for a new GPU's counter, which should be read before its first sample
_RETRY_S = 0.5, 30.0  # the least and the most between two questions to a GPU that fails
_RECONNECT_AFTER_S = 60.0  # by then the sampler has the job's other GPUs


def take_up(
    planner: Planner, counters: Counters, unidentified: set[int], doubts: list[str]
) -> None:
    """Go on for as long as the job does, or until there is nothing to wait for."""
    worker, search, claim_id = planner.worker, planner.search, planner.hook.claim_id
    began, retry, judged = time.monotonic(), Deadline(_RETRY_S[0]), -1
    was_lost = False
    while worker.claims.is_live(claim_id):
        pause, is_searching = Deadline(_LOOK_EVERY_S), False
        if search and unidentified:
            was_lost |= any(isinstance(error, Lost) for error in search.errors())
            if not retry.left():
                waited_s = time.monotonic() - began
                is_idle = not (counters.awaited() or worker.is_reconciling())
                search.ask_again(reconnect=is_idle and waited_s > _RECONNECT_AFTER_S)
                retry = Deadline(min(max(_RETRY_S[0], waited_s / 4), _RETRY_S[1]))
            search.wait(Deadline(2 * _LOOK_EVERY_S), 2 * _LOOK_EVERY_S, meanwhile=lambda _: None)
            is_searching = search.may_yet_succeed()
            if judged != (judged := search.answers()):
                unidentified = _add_gpus(planner, search, counters, unidentified)
                if not unidentified:
                    claiming.excuse(worker, claim_id, doubts, was_lost=was_lost)
        is_counting = bool(counters.awaited())
        _add_counters(planner, counters)
        if not (is_counting or (is_searching and unidentified)):
            break
        time.sleep(pause.left())
    opening.hand_over(worker, claim_id)


def _add_gpus(
    planner: Planner, search: Search, counters: Counters, unidentified: set[int]
) -> set[int]:
    """Return the positions that are still unidentified."""
    hook, worker = planner.hook, planner.worker
    if (still := unidentified & set(search.allocation().unidentified)) == unidentified:
        return still
    found = planner.assess(Deadline(0), observe_because="the GPU answered after the job began")
    claim, draft = new_claim.claim_and_draft(hook, worker.site, found, planner.config)
    counters.ask(claim.recorded_gpus)
    wait_for_most(counters.awaited(), Deadline(_COUNTER_S))
    affected = claiming.extend(worker, claim, draft, unidentified - still, counters)
    worker.log.info("gpus_taken_up", slurm_gpus=sorted(unidentified - still))
    worker.start_reconcile(affected)
    _publish(planner)
    return still


def _add_counters(planner: Planner, counters: Counters) -> None:
    claims, claim_id = planner.worker.claims, planner.hook.claim_id
    if not (new := {u: c for u, c in counters.calls.items() if c.done()}):
        return
    with claims.lock(), claims.editing_draft(claim_id) as draft:
        changed = bool(draft and counters.put_starts(draft))
    counters.calls = {uuid: call for uuid, call in counters.calls.items() if uuid not in new}
    if changed:
        _publish(planner)


def _publish(planner: Planner) -> None:
    worker = planner.worker
    with worker.trying("start the sampler"):
        service.ensure(worker.claims, worker.log, Deadline(worker.site.deadline_s))
    with worker.trying("update the job's record"):
        opening.save_record(worker, planner.hook.claim_id)
