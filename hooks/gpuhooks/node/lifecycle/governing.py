"""Carries out the governor's choice for one job, in a process that may hang in the driver."""

from __future__ import annotations

import time

from gpuhooks.node.control.claims import Claim, Claims
from gpuhooks.node.lifecycle import following
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.system import watchdog
from gpuhooks.system.layout import Layout


def run(layout: Layout, claim_id: str) -> None:
    def work(link: watchdog.Link, claim: Claim) -> None:
        with Worker(layout, claim.site, link, "govern", claim.job.id) as worker:
            worker.expect(claim.gpus)
            uuids = claim.governing.gpus if claim.governing else []
            following.update_records(worker, worker.reconcile(uuids))
            following.finish(worker, [])

    if claim := Claims(layout).load(claim_id):
        watchdog.supervise(lambda link: work(link, claim), claim.site.deadline_s, time.monotonic())
