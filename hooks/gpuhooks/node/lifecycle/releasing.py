"""Ends claims and puts their GPUs back. Every step is safe to repeat, by any later hook."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence

from gpuhooks.hardware.device import Settings
from gpuhooks.node.control import wake
from gpuhooks.node.control.claims import Claim, ClaimedGpu
from gpuhooks.node.control.reconcile import EVERYTHING, Outcome, why_not_restored
from gpuhooks.node.lifecycle import closing
from gpuhooks.node.lifecycle.closing import Ending
from gpuhooks.node.lifecycle.counters import TOGETHER_S, Counters
from gpuhooks.node.lifecycle.worker import METERING_S, Worker
from gpuhooks.node.site import config_now
from gpuhooks.records.summary import RUNNING, Note, Summary
from gpuhooks.system.deadline import Deadline, TimedOut, boot_time, calls_for, wait_for_most

_LOCK_S = 1.0
_PROMPT_S = 0.5  # a longer wait for the driver is left out of the job's time
# A step that should go before the restore gets this long, and then runs beside it.
_HEAD_START_S = 1.0
_LEFTOVERS_S = 5.0
_MPS_S = 10.0  # for a daemon to quit, or else to be killed


def end_claims(
    worker: Worker,
    claim_ids: Sequence[str],
    ending: Ending,
    on_outcomes: Callable[[Mapping[str, Outcome | None]], None] = lambda _: None,
) -> None:
    """End claims, put their GPUs back and close their records.

    `on_outcomes` hears how the GPUs fared before the spool, which may hang, is touched.
    """
    claims, deadline = worker.claims, worker.deadline
    patience = deadline.within(METERING_S)
    found = [claim for claim_id in claim_ids if (claim := claims.load(claim_id))]
    worker.expect(gpu for claim in found for gpu in claim.gpus)
    # Without persistence mode, a GPU that has no client is unloaded and its counter reset. So we
    # become one before the sampler lets go.
    attaching = calls_for(
        worker.backend.device, {u for claim in found for u in claim.recorded_gpus}
    )
    with contextlib.ExitStack() as stack:
        for claim_id in claim_ids:
            # The lock keeps other hooks from closing the record half done. GPUs don't wait for it.
            with contextlib.suppress(TimedOut, FileNotFoundError):
                stack.enter_context(claims.lock_one(claim_id, deadline.within(_LOCK_S)))
        prompt = patience.within(_PROMPT_S)
        if not all(call.done(prompt) for call in attaching.values()):
            _stop_the_clock(worker, claim_ids)
        wait_for_most(attaching.values(), patience)
        with claims.lock():
            affected = set()
            for claim_id in claim_ids:
                closing.stamp(claims, claim_id, ending)
                affected.update(claims.end(claim_id))
        wake.poke(worker.layout)

        ended = [claim for claim_id in claim_ids if (claim := claims.load(claim_id))]
        drafts = {claim.id: claims.drafts.load(claim.id) for claim in ended}
        recorded = [(claim, draft) for claim in ended if (draft := drafts[claim.id])]
        gpus = {gpu.uuid: gpu for claim in ended for gpu in claim.neighbours}
        gpus |= {gpu.uuid: gpu for claim in ended for gpu in claim.gpus if not gpu.passive}
        affected.update(uuid for uuid in claims.journals.dirty() if uuid in gpus)
        if ending.by_own_epilog and any(gpu.baseline for gpu in gpus.values()):
            with worker.trying("look at the config"):
                _drop_old_baselines(worker, ended)
        head_start = deadline.within(_HEAD_START_S)
        counting = _ask_counters(worker, recorded, ending, head_start)
        searched = recorded if ending.by_own_epilog else []
        clear_up = functools.partial(_clear_up, worker, claim_ids, searched, patience)
        clearing = worker.start("clear up after the job", clear_up)
        clearing.done(head_start)
        outcomes = _restore(worker, affected, gpus)
        worker.wait_for(clearing, deadline)
        for _, draft, counters in counting:
            counters.wait(patience)
            counters.put_ends(draft)

        on_outcomes(outcomes)
        unrestored = [uuid for uuid, outcome in outcomes.items() if why_not_restored(outcome)]
        worker.log.info("job_ended", exit_code=ending.exit_code, not_restored=unrestored)
        for claim in ended:
            with worker.trying("close the job's record"):
                closing.close(worker, claim, drafts[claim.id], outcomes)
    for claim, draft, counters in counting:
        if counters.awaited() or counters.put_ends(draft):
            from gpuhooks.node.lifecycle.late_end import add_counters

            worker.start(
                "add a late counter", functools.partial(add_counters, worker, claim, counters)
            )


def _drop_old_baselines(worker: Worker, ended: Sequence[Claim]) -> None:
    """The site may have left enforce mode a moment ago, or with no sampler there to notice."""
    from gpuhooks.node.lifecycle.following import has_left_enforce

    for claim in ended:
        if claim.follows_config and has_left_enforce(config_now(worker.layout, claim.site), claim):
            for gpu in (*claim.gpus, *claim.neighbours):
                gpu.baseline = Settings()


def _stop_the_clock(worker: Worker, claim_ids: Sequence[str]) -> None:
    """Have the sampler take its last sample and counter now, and go on keeping the GPUs open."""
    claims = worker.claims
    with worker.trying("tell the sampler of the job's end"), claims.lock():
        for claim in map(claims.load, filter(claims.is_live, claim_ids)):
            if claim and claim.sampled and not claim.ended_boot_s:
                claim.ended_boot_s = boot_time()
                claims.save(claim)
    wake.poke(worker.layout)


def _restore(
    worker: Worker, uuids: set[str], known: Mapping[str, ClaimedGpu]
) -> dict[str, Outcome | None]:
    """None is kept for a GPU that is only late."""
    calls = worker.start_reconcile(uuids, known)
    outcomes = worker.outcomes(calls, worker.deadline)
    for uuid, call in calls.items():
        if call.error and not isinstance(call.error, TimedOut):
            outcomes[uuid] = outcome = Outcome(stuck={EVERYTHING: str(call.error)})
            worker.claims.journals.mark_dirty(uuid, outcome.stuck)
    return outcomes


def _ask_counters(
    worker: Worker, recorded: Sequence[tuple[Claim, Summary]], ending: Ending, head_start: Deadline
) -> list[tuple[Claim, Summary, Counters]]:
    """This also fixes each job's duration, unless an earlier worker has."""
    counting = [(c, draft, Counters(worker)) for c, draft in recorded if draft.duration_s is None]
    ended_boot_s = boot_time()
    for claim, _, counters in counting:
        counters.ask(claim.recorded_gpus)
    for claim, draft, counters in counting:
        if draft.state == RUNNING:  # the draft could not be written to
            closing.stamp_summary(draft, ending)
        if worker.link.retry:
            message = "the Epilog's worker died, and its work was repeated"
            draft.notes.append(Note(time.time(), "fault", message))
        for call in counters.awaited():
            call.done(head_start)
        until_boot_s = max((at for _, at in counters.readings().values()), default=ended_boot_s)
        if claim.ended_boot_s and until_boot_s - claim.ended_boot_s > TOGETHER_S:
            until_boot_s = claim.ended_boot_s
        draft.duration_s = round(until_boot_s - draft.started_boot_s, 3)
        counters.put_ends(draft)
        with worker.trying("keep the energy counters"):
            worker.claims.drafts.save(claim.id, draft)
    return counting


def _clear_up(
    worker: Worker,
    claim_ids: Sequence[str],
    searched: Sequence[tuple[Claim, Summary]],
    patience: Deadline,
) -> None:
    """Leftovers go first, since an MPS daemon will not quit while it has clients."""
    for claim, draft in searched:
        from gpuhooks.node.lifecycle import leftovers  # a Prolog has no use for it

        with worker.trying("look for leftover processes"):
            leftovers.handle(worker, claim, draft, Deadline(max(patience.left(), _LEFTOVERS_S)))
    for claim_id in claim_ids:
        with worker.trying("stop the MPS daemon"):
            worker.stop_mps(claim_id, Deadline(_MPS_S))
