"""The health gate: examines GPUs for a hook or `recover`, and notes those not put back.

A well node's hooks need only this file. What a sick one's do is in quarantine.py.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from gpuhooks.node.control.claims import Claims
from gpuhooks.node.health import register
from gpuhooks.node.health.checkup import Checkup
from gpuhooks.node.lifecycle.worker import METERING_S, Worker
from gpuhooks.system.deadline import Call, Deadline, calls_for

if TYPE_CHECKING:
    from gpuhooks.node.health.rounds import Round
    from gpuhooks.node.lifecycle.quarantine import TurnedAway
    from gpuhooks.slurm.job import Job

    Names = tuple[str, int | None, str | None, int | None]  # UUID, index, bus id and minor

# A job waits no longer for a GPU's answer. One that comes later can still drain the node.
_ANSWER_S = 3.0
_ROUND_S = 10.0


class Gate:
    def __init__(self, worker: Worker, ending: Mapping[str, str] | None = None) -> None:
        """`ending` is the id of the job that has had each GPU until now."""
        self._worker = worker
        self._checkup = Checkup(
            worker.layout, worker.site.health, worker.backend, worker.log, ending
        )
        self._late: list[Call[Any]] = []

    def _is_sick(self) -> bool:
        return bool(register.load(self._worker.layout).sick)

    def _patience(self, seconds: float) -> Deadline:
        """Half of a hook's time is kept for acting on the answer."""
        return Deadline(min(seconds, self._worker.deadline.left() / 2))

    def examine(self, gpus: Collection[Names], *, lacks_some: bool) -> None:
        """If the job `lacks_some` of its GPUs, only the whole node's count tells if one is gone."""
        patience = self._patience(_ROUND_S if lacks_some else _ANSWER_S)

        def ask(names: Names | None) -> None:
            if names:
                self._checkup.examine(*names)
            else:
                self._checkup.read_kernel_log(patience)

        calls: list[Call[Any]]
        if lacks_some:
            calls = [self._start_round(Deadline(0.9 * patience.left()), thorough=False)]
        else:  # they are taken in turn, so the log comes first unless it is slow
            calls = list(calls_for(ask, [None, *gpus]).values())
        self._late = [call for call in calls if not call.done(patience)]
        for error in {str(call.error) for call in calls if call.error}:
            self._worker.log.warning("health_unknown", error=error)

    def examine_all(self) -> bool:
        """Return whether every GPU has answered."""
        patience = self._patience(METERING_S)
        call = self._start_round(Deadline(0.9 * patience.left()), thorough=True)
        return call.done(patience) and call.result(patience).is_whole

    def _start_round(self, deadline: Deadline, *, thorough: bool) -> Call[Round]:
        from gpuhooks.node.health.rounds import examine_node

        conf = self._worker.site.slurm_conf
        return Call(lambda: examine_node(self._checkup, conf, deadline, thorough=thorough))

    def note_restores(self, uuids: Iterable[str] = ()) -> None:
        """Enter which of these GPUs can't be put back, and lift that from any that now is.

        Each gets a second try first, so that one failed call drains no node.
        """
        worker, journals = self._worker, self._worker.claims.journals
        charts = register.load(worker.layout).gpus
        uuids = {*uuids, *(chart.uuid for chart in charts if chart.uuid)}
        if stuck := {uuid: why for uuid in uuids if (why := _left_by_a_job(worker.claims, uuid))}:
            worker.outcomes(worker.start_reconcile(stuck), self._patience(_ANSWER_S))
        with worker.trying("note the GPUs that are not put back"):
            for uuid in sorted(uuids):
                if journals.stuck(uuid) is None:
                    if charts:
                        self._checkup.could_not_put_back(uuid, None, None)
                elif uuid in stuck:
                    self._checkup.could_not_put_back(uuid, None, stuck[uuid])

    def turn_away(self, job: Job) -> TurnedAway | None:
        """Before a job. None if it may start."""
        if not self._is_sick():
            return None
        from gpuhooks.node.lifecycle import quarantine

        return quarantine.turn_away(self._worker, job)

    def drain_if_sick(self) -> None:
        if self._is_sick():
            from gpuhooks.node.lifecycle import quarantine

            quarantine.drain(self._worker, quarantine.within_the_hook(self._worker))

    def follow_late_answers(self) -> None:
        def follow(call: Call[Any]) -> None:
            call.join()
            if self._checkup.turned_sick:
                from gpuhooks.node.lifecycle import quarantine

                quarantine.drain(self._worker, Deadline(self._worker.site.deadline_s))

        for call in self._late:
            self._worker.start("act on a late answer", functools.partial(follow, call))


def _left_by_a_job(claims: Claims, uuid: str) -> str | None:
    """Why an ended job's setting is stuck. A baseline that won't hold must not drain a fleet."""
    if not (stuck := claims.journals.stuck(uuid)):
        return None
    if (journal := claims.journals.load(uuid)) is None:
        is_left = True
    elif journal.holder and not claims.is_live(journal.holder):
        is_left = bool(journal.before)
    else:
        ended = (claim.gpu(uuid) for claim in map(claims.load, claims.ended_ids()) if claim)
        is_left = any(gpu and stuck.keys() & gpu.settings.given().keys() for gpu in ended)
    return "; ".join(sorted(set(stuck.values()))) if is_left else None
