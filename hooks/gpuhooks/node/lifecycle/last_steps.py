"""How every worker ends: it finishes what earlier ones left, and starts the sampler and filing."""

from __future__ import annotations

import contextlib
import os
import time

from gpuhooks.node.control.index import Index
from gpuhooks.node.lifecycle import unfinished
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.records.summary import GOVERNOR
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline


def run(worker: Worker, *, after_return: bool, refused: bool = False) -> None:
    """With `after_return`, the hook returns as soon as all that a job depends on is done."""
    unfinished.finish(worker)
    seconds = time.monotonic() - worker.link.started
    if after_return:
        worker.link.done()
        worker.link.extend(worker.site.deadline_s)
    with worker.trying("take back the clocks of a governor that has died"):
        _end_orphaned_locks(worker)
    with worker.trying("start the sampler"):
        from gpuhooks.node.capture import service

        service.ensure(worker.claims, worker.log, Deadline(worker.site.deadline_s))
    if worker.hook in ("prolog", "epilog"):
        with worker.trying("have the other GPUs follow the config"):
            _follow(worker)
    if worker.hook != "prolog":  # which is the GPUs' client until the sampler is
        worker.release_driver()
    with worker.trying("file the records"):
        _file(worker, seconds if after_return else None, refused)
    worker.events.flush()
    worker.link.done()


def _end_orphaned_locks(worker: Worker) -> None:
    for claim in worker.claims.live():
        if claim.governing and claim.started:
            from gpuhooks.node.control import governed

            if not governed.clock_mhz(worker.layout, claim.id):
                journals = ((u, worker.claims.journals.load(u)) for u in claim.governing.gpus)
                worker.expect(claim.gpus)
                worker.start_reconcile(
                    u for u, j in journals if j and GOVERNOR in j.sources.values()
                )


def _follow(worker: Worker) -> None:
    claims, path = worker.claims, worker.site.config_path
    if worker.hook == "prolog" and path:
        _remember(worker.layout.hooks_config, path)
    if claims.orders() or any(journal.baseline for _, journal in claims.journals.readable()):
        from gpuhooks.node.lifecycle import following

        following.after_hook(worker)


def _remember(file: str, text: str) -> None:
    with contextlib.suppress(OSError):  # on a full /run, the next Prolog tries again
        if not os.path.exists(file) or os.fsdecode(files.read(file, 2**12)) != text:
            with files.replacing(file) as fd:
                os.write(fd, os.fsencode(text))


def linger(worker: Worker) -> None:
    """Stay for whatever is late, and file the records that it completes."""
    for _ in worker.linger():
        worker.link.extend(worker.site.deadline_s)
        unfinished.finish(worker)
        if worker.closed:
            with worker.trying("file the records"):
                _file(worker, None, False)


def _file(worker: Worker, hook_s: float | None, refused: bool) -> None:
    """Wait for the filing step's work on the node's own disks, so as to pass on its complaints."""
    import subprocess

    from gpuhooks.node.filing.request import Request

    if not _has_anything_to_file(worker):
        return
    closed, worker.closed = worker.closed, {}
    request = Request(worker.site, closed, refused=refused)
    request.retry_all = worker.hook not in ("prolog", "epilog")
    if hook_s is not None:
        request.hook, request.hook_s = worker.hook, hook_s
    filing = request.start(worker.layout, piped=True)
    try:
        said, _ = filing.communicate(timeout=worker.deadline.left())
    except subprocess.TimeoutExpired:
        return  # it goes on by itself
    for line in os.fsdecode(said).splitlines():
        worker.link.say(line)
        worker.link.failed()
    if filing.returncode:
        # It could not log this itself, if it was killed or could not even start.
        worker.log.error("filing_died", status=filing.returncode, said=os.fsdecode(said)[-2000:])


def _has_anything_to_file(worker: Worker) -> bool:
    from gpuhooks.node.filing import destination, ledger

    layout, site = worker.layout, worker.site
    return bool(
        worker.closed
        or site.exports
        or (worker.hook == "prolog" and site.slurm_conf)  # Slurm is asked about the new job
        or not all(map(worker.claims.is_live, Index(layout.open_records).entries()))
        or files.names_in(layout.outbox)
        or destination.has_changed(layout, site.archive)
        or ledger.waiting(layout, site.archive, site.ledger)
        or (worker.hook == "recover" and ledger.Ledger(layout).destination())  # is it still there?
    )
