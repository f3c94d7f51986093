"""What the hooks and `recover` do about a sick GPU: drain the node, and send a new job away."""

from __future__ import annotations

import time

from gpuhooks.node.health.drain import Drain, causes, is_drained_by_us, may_pass
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.site import config_now
from gpuhooks.slurm import controller
from gpuhooks.slurm.clients import Silent
from gpuhooks.slurm.job import Job
from gpuhooks.system.data import dataclass
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import EXPECTED, Failure
from gpuhooks.system.text import printable

_SPARE_S = 1.5  # of a hook's time, for the verdict and the record
_GUESS_S = 5.0  # for a look at a node that is drained only if it has lost its files


@dataclass(frozen=True)
class TurnedAway:
    why: str
    is_requeued: bool


def drain(worker: Worker, patience: Deadline, *, may_resume: bool = False) -> None:
    """Or resume. What is not done in time is left to a process of its own."""
    node = Drain(worker.layout, worker.site, worker.log)
    config = config_now(worker.layout, worker.site)
    is_owed = is_drained_by_us(worker.layout) or bool(causes(worker.layout, config))
    settling = Call(lambda: node.settle(may_resume=may_resume))
    try:
        done = settling.result(patience if is_owed else patience.within(_GUESS_S), "the controller")
    except EXPECTED as error:
        done = not (is_owed and may_pass(error))
        if is_owed:
            with worker.trying("drain or resume the node"):
                raise error
    for line in node.said:
        worker.link.say(line)
    if not done:
        with worker.trying("go on trying to drain or resume the node"):
            node.settle_later(may_resume=may_resume)


def within_the_hook(worker: Worker) -> Deadline:
    left_s = worker.deadline.left()
    return Deadline(max(left_s - _SPARE_S, left_s / 2))


def turn_away(worker: Worker, job: Job) -> TurnedAway | None:
    """None if this node only shows its sick GPUs.

    The Prolog has to wait for the requeue, or the job's first task would fail the job for good.
    """
    if not (found := causes(worker.layout, config_now(worker.layout, worker.site))):
        return None
    chart, ailment = found[0]
    why = f"{chart.name} of {job.node} is sick: {printable(ailment.cause, 300)}"
    patience = within_the_hook(worker)
    requeuing = Call(lambda: _requeue(job, why, patience))
    drain(worker, patience)
    try:
        requeuing.result(patience, "the controller")
    except Failure as error:
        worker.log.warning("job_not_requeued", error=str(error))
        again = "This is not the job's fault. It could not be requeued, so please submit it again"
        return TurnedAway(f"{why}. {again}", is_requeued=False)
    worker.log.warning("job_requeued", reason=why)
    # Slurm keeps it for two minutes. Started sooner, 22.05 can skip its Prolog and drain a node.
    return TurnedAway(f"{why}. This is not the job's fault, and it is requeued", is_requeued=True)


def _requeue(job: Job, why: str, patience: Deadline) -> None:
    while True:
        try:
            if job.het_leader:  # its script does not wait for the other components' Prologs
                controller.notify(job, f"gpuhooks: {why}. This is not the job's fault")
            return controller.requeue(job)
        except Silent:
            if not patience.left():
                raise
            time.sleep(1)
