"""The Epilog's work. It needs no config: the claim says all, unless that is torn."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

from gpuhooks.node.control.claims import Claim, ClaimedGpu, Claims
from gpuhooks.node.lifecycle import closing, last_steps
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.site import Site, site_for
from gpuhooks.records import store
from gpuhooks.records.summary import INCOMPLETE, Note
from gpuhooks.system import watchdog
from gpuhooks.system.errors import Failure


def finish_job(
    hook: Hook,
    link: watchdog.Link,
    claim_ids: Sequence[str],
    exit_code: int | None,
    exit_signal: int | None,
) -> None:
    claims = Claims(hook.layout)
    loaded = {name: claims.load(name) for name in claim_ids}
    site = next((claim.site for claim in loaded.values() if claim), None) or _site(hook, link)
    link.set_deadline(site.deadline_s)
    ending = closing.Ending(exit_code, exit_signal)

    def give_up(uuids: list[str]) -> None:
        link.say(f"could not put back {', '.join(uuids)}; see `gpuhooks status`")
        link.set_status(75 * site.drain_unrestored)

    with Worker(hook.layout, site, link, "epilog", hook.job.id) as worker:
        for name, claim in loaded.items():
            if claim is None and claims.is_live(name) and not hook.job.runner_pid:
                with worker.trying("rebuild a claim"):
                    _rebuild(hook, worker, name, ending)

        closing.end_claims(worker, claim_ids, ending, on_unrestored=give_up)
        # Under RunInJob this process dies with the job, as soon as the hook returns.
        in_job = any(claim and claim.run_in_job for claim in loaded.values())
        last_steps.wind_up(worker, prompt=not (hook.job.runner_pid or in_job))


def _site(hook: Hook, link: watchdog.Link) -> Site:
    from gpuhooks.policy import loader

    if hook.given:
        return hook.given[1]
    patience = link.deadline.part(0.3)
    loaded = loader.load(hook.layout, hook.job.slurm_conf, hook.config_path, patience)
    return site_for(loaded.config, hook.layout)


def _rebuild(hook: Hook, worker: Worker, name: str, ending: closing.Ending) -> None:
    """The journals say which GPUs to put back, and the record, if it was opened, all the rest."""
    claim = Claim(format=1, id=name, job=hook.job, site=worker.site, started=True)
    claim.holds = [ClaimedGpu(uuid) for uuid in worker.claims.affected_by(name)]
    if folder := store.Index(hook.layout.open_records).entries().get(name):
        with contextlib.suppress(Failure):
            claim.summary, claim.record = store.load_summary(folder), folder
    why = "the job's claim was torn, and was rebuilt from its record"
    if claim.summary is None:
        why = "the job's Prolog did not finish, or its state was lost: nothing was measured"
        claim.summary = closing.new_summary(hook, worker.site)
        claim.summary.state = INCOMPLETE
        claim.summary.exit_code, claim.summary.exit_signal = ending.exit_code, ending.exit_signal
        claim.record = folder or store.folder_for(worker.site.spool, claim.summary)
    claim.summary.notes.append(Note(time.time(), "fault", why))
    worker.log.warning("claim_rebuilt", reason=why)
    with worker.claims.lock():
        worker.claims.save(claim)
