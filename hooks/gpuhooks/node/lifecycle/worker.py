"""What the child of a Prolog, an Epilog or a recover works with."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping

from gpuhooks.hardware.vendors import open_backend
from gpuhooks.node.control.claims import ClaimedGpu, Claims
from gpuhooks.node.control.reconcile import Outcome, reconcile
from gpuhooks.node.logs import crashes
from gpuhooks.node.logs.queued import EventQueue
from gpuhooks.node.site import Site
from gpuhooks.system.deadline import Call, Deadline, any_call_is_unfinished, calls_for
from gpuhooks.system.errors import EXPECTED, NO_ROOM, Failure, report_crash
from gpuhooks.system.layout import Layout
from gpuhooks.system.watchdog import Link


class Worker:
    def __init__(self, layout: Layout, site: Site, link: Link, hook: str, job: str | None) -> None:
        self.layout, self.site, self.link, self.hook = layout, site, link, hook
        self.claims = Claims(layout)
        self.backend = open_backend(site.simulation)
        self.closed: dict[str, Site] = {}  # the claims whose records it has closed
        self.events = EventQueue(layout, site.log, hook)
        self.log = self.events.log.bind(job=job)
        self._abandoned: list[Call[Outcome]] = []
        crashes.send_to(self.log)
        if link.retry:
            self.log.warning("worker_restarted")

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """What ends the work early is logged, and what it had closed by then is still filed."""
        crashed = None
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            self.log.error("step_failed", step="keep the node's state", error=str(error))
        elif isinstance(error, Exception):
            crashed = report_crash(error)
            if self.closed or self.site.exports:
                with self.trying("start the filing step"):
                    from gpuhooks.node.filing.request import Request

                    Request(self.site, self.closed).start(self.layout)
        self.events.flush()
        if crashed:
            raise crashed from error

    @property
    def deadline(self) -> Deadline:
        return self.link.deadline

    @contextlib.contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """A step whose failure must not keep the later ones from running."""
        try:
            yield
        except Exception as error:
            unexpected = not isinstance(error, EXPECTED)
            self.log.error("step_failed", step=what, error=str(error), exc_info=unexpected)
            self.link.say(f"could not {what}: {error}")
            self.link.failed()

    def attach(self, uuids: Iterable[str], deadline: Deadline) -> None:
        """Without persistence mode, a GPU that has no client is unloaded and its counter reset."""
        for call in calls_for(self.backend.device, uuids).values():
            call.done(deadline)

    def counters(self, uuids: Iterable[str], deadline: Deadline) -> dict[str, int | None]:
        def read(uuid: str) -> int | None:
            return self.backend.device(uuid).energy_mj()

        calls = calls_for(read, uuids)
        found: dict[str, int | None] = dict.fromkeys(calls)
        for uuid, call in calls.items():
            try:
                found[uuid] = call.result(deadline)
            except Failure as error:
                self.log.warning("counter_unread", gpu=uuid, error=str(error))
        return found

    def reconcile(
        self,
        uuids: Iterable[str],
        deadline: Deadline,
        known: Mapping[str, ClaimedGpu] | None = None,
    ) -> dict[str, Outcome | None]:
        """Reconcile GPUs side by side. None: it was abandoned, and stays dirty until it is done."""

        def one(uuid: str) -> Outcome:
            gpu = (known or {}).get(uuid) or ClaimedGpu(uuid)
            return reconcile(
                self.claims,
                self.backend,
                uuid,
                self.log,
                deadline,
                spare=gpu.journal,
                baseline=gpu.baseline,
            )

        calls = calls_for(one, sorted(set(uuids)))
        outcomes: dict[str, Outcome | None] = dict.fromkeys(calls)
        for uuid, call in calls.items():
            try:
                outcomes[uuid] = call.result(deadline)
            except EXPECTED as error:
                self.log.error("gpu_abandoned", gpu=uuid, error=str(error))
                self._abandoned.append(call)
        return outcomes

    def release_driver(self) -> None:
        """After the last job a site's own epilog may reset a GPU, which must have no client."""
        if not (any_call_is_unfinished() or self.claims.live_ids()):
            Call(self.backend.close).done(self.deadline.part(0.1))

    def linger(self) -> bool:
        """Let the hook return, then wait for abandoned calls, whose threads clean up after them."""
        self.link.done()
        for call in self._abandoned:
            call.join()
        return bool(self._abandoned)
