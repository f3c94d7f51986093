"""The Epilog's work. It needs no config: the claim says all, unless that is torn."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping, Sequence

from gpuhooks.node.control.claims import Claim, ClaimedGpu, Claims, split_id
from gpuhooks.node.control.index import Index
from gpuhooks.node.control.reconcile import Outcome
from gpuhooks.node.lifecycle import closing, last_steps, releasing
from gpuhooks.node.lifecycle.gate import Gate
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.node.lifecycle.worker import SPOOL_S, Worker
from gpuhooks.node.site import config_now
from gpuhooks.records import store
from gpuhooks.records.summary import INCOMPLETE, Note, Summary
from gpuhooks.system import schema, watchdog
from gpuhooks.system.deadline import boot_time

DRAIN = 1  # the status of an Epilog that is to fail, so that Slurm drains the node


def end_job(
    hook: Hook,
    link: watchdog.Link,
    claim_ids: Sequence[str],
    exit_code: int | None,
    exit_signal: int | None,
) -> None:
    claims = Claims(hook.layout)
    loaded = {name: claims.load(name) for name in claim_ids}
    site = next((claim.site for claim in loaded.values() if claim), None)
    site = site or hook.site_for(hook.load_config(link.deadline).config)
    if not hook.given:  # the first releases did not store it
        site.slurm_conf = hook.job.slurm_conf
    link.set_deadline(site.deadline_s)
    ending = closing.Ending(exit_code, exit_signal)

    # Under RunInJob this process dies with the job, as soon as the hook returns.
    in_job = any(claim and claim.run_in_job for claim in loaded.values())
    after_return = not (hook.job.runner_pid or in_job)

    def on_outcomes(outcomes: Mapping[str, Outcome | None]) -> None:
        if not hook.job.runner_pid:
            with worker.trying("look after the GPUs' health"):
                _pass_the_gate(worker, hook.job.id, claim_ids, outcomes)
        stuck = (uuid for uuid, outcome in outcomes.items() if outcome and outcome.stuck)
        if failed := [uuid for uuid in stuck if claims.journals.stuck(uuid) is not None]:
            link.say(f"could not put back {', '.join(failed)}; see `gpuhooks status`")
            config = None if hook.given else config_now(hook.layout, site)
            link.set_status(
                DRAIN if config and config.drain_unrestored and not config.all_off else 0
            )
        if late := [uuid for uuid, outcome in outcomes.items() if outcome is None]:
            from gpuhooks.node.lifecycle.late_end import watch_restores

            link.say(f"could not put back {', '.join(late)} in time, and goes on trying")
            worker.start("watch the late GPUs", lambda: watch_restores(worker, hook.job, late))
        if after_return:
            link.shorten(SPOOL_S)

    with Worker(hook.layout, site, link, "epilog", hook.job.id) as worker:
        for name, claim in loaded.items():
            is_torn = claim is None or (claim.record and claims.drafts.load(name) is None)
            if is_torn and claims.is_live(name) and not hook.job.runner_pid:
                with worker.trying("rebuild a claim"):
                    _rebuild(hook, worker, name, claim, ending)

        releasing.end_claims(worker, claim_ids, ending, on_outcomes)
        last_steps.run(worker, after_return=after_return)
        last_steps.linger(worker)


def _pass_the_gate(
    worker: Worker, job_id: str, claim_ids: Sequence[str], outcomes: Mapping[str, Outcome | None]
) -> None:
    """A sick GPU's node is drained before the Epilog returns, so that no job is sent there."""
    claims = worker.claims
    gpus = [gpu for claim in map(claims.load, claim_ids) if claim for gpu in claim.gpus]
    gate = Gate(worker, {gpu.uuid: job_id for gpu in gpus})
    gate.examine([(gpu.uuid, gpu.nvml_index, None, None) for gpu in gpus], lacks_some=False)
    gate.note_restores(uuid for uuid, outcome in outcomes.items() if outcome and outcome.stuck)
    gate.drain_if_sick()
    gate.follow_late_answers()


def _rebuild(
    hook: Hook, worker: Worker, name: str, claim: Claim | None, ending: closing.Ending
) -> None:
    """The journals say which GPUs to put back, and the draft or the record all the rest."""
    claims = worker.claims
    folder = claim.record if claim else Index(hook.layout.open_records).entries().get(name)
    problem = claims.problem(name)
    # A Prolog that was killed between its draft and its claim had not begun on the GPUs.
    was_filled = bool(claim or problem)
    draft = (claims.drafts.load(name) if was_filled else None) or _opened_record(folder)
    why = "the job's claim was torn, and was rebuilt from its record"
    if draft is None:
        why = "the job's Prolog did not finish, or its state was lost: nothing was measured"
        draft = closing.new_summary(hook, worker.site)
        draft.state = INCOMPLETE
        draft.gpus = [closing.unidentified_gpu(at, why) for at in hook.positions]
        draft.started_boot_s = split_id(name)[1] / os.sysconf("SC_CLK_TCK")
        draft.started_at -= boot_time() - draft.started_boot_s
        draft.exit_code, draft.exit_signal = ending.exit_code, ending.exit_signal
    if claim is None:
        recorded = {gpu.uuid: gpu.nvml_index for gpu in draft.gpus if not gpu.unidentified}
        claim = Claim(Claim.FORMAT, name, hook.job, worker.site, started=True)
        claim.record = folder or store.folder_for(worker.site.spool, draft)
        claim.gpus = [
            ClaimedGpu(uuid, recorded=uuid in recorded, nvml_index=recorded.get(uuid))
            for uuid in sorted({*claims.affected_by(name), *recorded})
        ]
    draft.notes.append(Note(time.time(), "fault", why))
    worker.log.warning("claim_rebuilt", reason=why, error=problem)
    if problem:
        worker.link.say(problem)
    with claims.lock():
        claims.drafts.save(name, draft)
        claims.save(claim)


def _opened_record(folder: str | None) -> Summary | None:
    with contextlib.suppress(schema.Unreadable):
        return store.load_summary(folder) if folder else None
    return None
