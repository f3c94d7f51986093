"""How every hook's work ends: what earlier ones left is finished, and closed records are filed."""

from __future__ import annotations

import contextlib
import os
import time

from gpuhooks.node.control import drop, verdict
from gpuhooks.node.control.reconcile import why_not_restored
from gpuhooks.node.lifecycle import closing
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.mps import daemons
from gpuhooks.records import store
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline, TimedOut, boot_id
from gpuhooks.system.errors import Failure

_COMPRESS_HERE_BYTES = 2**20  # more is left to the archiver, which holds no driver handle


def wind_up(worker: Worker, *, prompt: bool, refused: bool = False) -> None:
    """With `prompt`, the hook returns as soon as all that a job depends on is done."""
    _finish_others(worker)
    seconds = time.monotonic() - worker.link.started
    if prompt:
        worker.link.done()
        worker.link.extend(worker.site.deadline_s)
    with worker.trying("start the sampler"):
        worker.keep_sampler(worker.deadline.part(0.7))
    worker.release_driver()
    file_away(worker)
    _publish(worker, seconds if prompt else None, refused)
    worker.flush_events()
    if worker.linger():
        _finish_others(worker)
        file_away(worker)
        _publish(worker)


def _publish(worker: Worker, seconds: float | None = None, refused: bool = False) -> None:
    if worker.site.textfile or worker.site.dcgm_mapping:
        with worker.trying("publish the metrics"):
            from gpuhooks.node.filing.exporters.publish import publish

            hook = None if seconds is None else worker.hook
            publish(worker.layout, worker.site, hook=hook, seconds=seconds or 0, refused=refused)


def _finish_others(worker: Worker) -> None:
    """Finish what killed hooks, a full disk or a reboot left."""
    claims = worker.claims
    with worker.trying("close earlier records"):
        for claim_id in claims.ended_ids():
            with (
                contextlib.suppress(TimedOut, FileNotFoundError),
                claims.lock_one(claim_id, Deadline(0)),
            ):
                daemons.stop(claims, claim_id, worker.site, worker.deadline.part(0.3))
                if claim := claims.load(claim_id):
                    closing.close(worker, claim, {})
                else:
                    claims.forget(claim_id)
    with worker.trying("close the records of lost jobs"):
        _close_orphans(worker)


def _close_orphans(worker: Worker) -> None:
    claims, layout = worker.claims, worker.layout
    # Listed in the order opposite to that of their making, so that nothing new looks lost.
    opened = store.Index(layout.open_records)
    records, dropped = opened.entries(), files.names_in(layout.drop)
    told = [name.partition(".")[2] for name in files.names_in(layout.verdicts)]
    known = {*files.names_in(layout.claims), *claims.ended_ids()}
    for claim_id in set(dropped) - known:
        drop.remove(f"{layout.drop}/{claim_id}")
    for claim_id in set(told) - known:
        verdict.remove(layout, claim_id)
    for claim_id in set(records) - known - worker.closed.keys():
        with contextlib.suppress(TimedOut), files.locked(layout.lock("orphans"), Deadline(0)):
            try:
                summary = store.load_summary(records[claim_id])
            except Failure:
                opened.remove(claim_id)
                continue
            if summary.state == RUNNING:
                _end_orphan(worker, summary)
                closing.write_closed(worker, claim_id, records[claim_id], summary, worker.site)


def _end_orphan(worker: Worker, summary: Summary) -> None:
    rebooted = summary.boot_id != boot_id()
    what = "restarted" if rebooted else "lost its state in /run"
    ending = closing.Ending(why_incomplete=f"the node {what} before the job's Epilog")
    closing.stamp_summary(summary, ending)
    worker.log.warning("record_closed_incomplete", job=summary.job_id)
    changed = [gpu for gpu in summary.gpus if any(s.restore for s in gpu.settings.values())]
    lost = [] if rebooted else [gpu.uuid for gpu in changed]
    for uuid in lost:
        worker.claims.journals.mark_lost(uuid)
    outcomes = worker.reconcile(lost, worker.deadline.part(0.7))
    for gpu in changed:
        cleared = rebooted or not why_not_restored(outcomes[gpu.uuid])
        for setting in gpu.settings.values():
            if setting.restore:
                setting.restore = "done" if cleared else "failed"
                setting.error = setting.error if cleared else "its journal was lost"


def file_away(worker: Worker) -> None:
    """Compress closed records, enter them in the ledger and send them off."""
    claims, layout, site = worker.claims, worker.layout, worker.site
    for claim_id, folder in store.Index(layout.open_records).entries().items():
        if claims.is_live(claim_id) and claim_id not in worker.closed:
            continue
        # Whoever holds a claim's lock is closing its record, and will come here afterwards.
        with (
            worker.trying("file a record"),
            contextlib.suppress(TimedOut),
            contextlib.ExitStack() as locks,
        ):
            locks.enter_context(files.locked(layout.lock("filing"), worker.deadline.part(0.5)))
            with contextlib.suppress(FileNotFoundError):
                locks.enter_context(claims.lock_one(claim_id, Deadline(0)))
            if os.path.lexists(f"{layout.open_records}/{claim_id}"):
                _file(worker, claim_id, folder)
    with worker.trying("start the archiver"):
        from gpuhooks.records import ledger

        if store.Index(layout.outbox).entries() or ledger.waiting(
            layout, site.archive, site.ledger
        ):
            from gpuhooks.system import spawn

            spawn.detached("ship", layout, *site.ship_arguments())


def _file(worker: Worker, claim_id: str, folder: str) -> None:
    from gpuhooks.records import ledger, rows

    summary, layout = store.load_summary(folder), worker.layout
    site = worker.closed.get(claim_id, worker.site)  # the config may have changed since its Prolog
    if summary.state == RUNNING:
        return
    files.remove_unfinished(folder)
    small = rows.plain_bytes(folder) <= _COMPRESS_HERE_BYTES
    if small:
        rows.compress(folder, files.Readers(summary.uid, site.admin_gid))
    if site.archive and not os.path.exists(f"{folder}/{store.ARCHIVED}"):
        store.Index(layout.outbox).add(claim_id, folder)
    elif not small:
        store.Index(layout.outbox).add(claim_id + store.TO_COMPRESS, folder)
    if not summary.job_id.startswith("run-"):  # it may have watched GPUs that a job is billed for
        ledger.add(layout, summary)
    store.Index(layout.open_records).remove(claim_id)
