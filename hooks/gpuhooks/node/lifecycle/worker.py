"""What the child of a Prolog, an Epilog or a recover works with."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from gpuhooks.hardware.vendors import open_backend
from gpuhooks.node.control.claims import ClaimedGpu, Claims
from gpuhooks.node.control.reconcile import Outcome, reconcile
from gpuhooks.node.logs import crashes
from gpuhooks.node.logs.queued import EventQueue
from gpuhooks.node.site import Site
from gpuhooks.system.deadline import Call, Deadline, TimedOut, any_call_is_unfinished, calls_for
from gpuhooks.system.errors import EXPECTED, NO_ROOM, report_crash
from gpuhooks.system.layout import Layout
from gpuhooks.system.watchdog import Link

# How long a hook waits for a silent driver when no setting depends on its answer. Without
# PrologFlags=Alloc, srun gives a Prolog 20 s: MessageTimeout and BatchStartTimeout.
METERING_S = 18.0
SPOOL_S = 10.0  # and for the spool, once the GPUs are as they should be
_SHUTDOWN_S = 2.0


class Worker:
    def __init__(self, layout: Layout, site: Site, link: Link, hook: str, job: str | None) -> None:
        self.layout, self.site, self.link, self.hook = layout, site, link, hook
        self.claims = Claims(layout)
        self.began_at = time.time()
        self.backend = open_backend(site.simulation)
        self.closed: dict[str, Site] = {}  # the claims whose records it has closed
        self.events = EventQueue(layout, site.log, hook)
        self.log = self.events.log.bind(job=job)
        self._reconciles: list[Call[Outcome]] = []
        self._unfinished: list[Call[Any]] = []  # what goes on after the hook has returned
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

    def may_have_mps(self) -> bool:
        """False on most nodes, whose hooks are spared the modules for MPS."""
        folders = filter(os.path.exists, (self.layout.mps, self.layout.mps_state))
        try:
            return any(map(os.listdir, folders))
        except OSError:  # those modules meet it too, and say so
            return True

    def stop_mps(self, claim_id: str, patience: Deadline) -> None:
        if self.may_have_mps():
            from gpuhooks.node.mps import daemons

            daemons.stop(self.claims, claim_id, self.site, patience)

    def expect(self, gpus: Iterable[ClaimedGpu]) -> None:
        for gpu in gpus:
            self.backend.expect(gpu.uuid, gpu.nvml_index)

    def start_reconcile(
        self, uuids: Iterable[str], known: Mapping[str, ClaimedGpu] | None = None
    ) -> dict[str, Call[Outcome]]:
        """Side by side. Each goes on to its end, whether or not the hook waits for it."""

        def one(uuid: str) -> Outcome:
            gpu = (known or {}).get(uuid) or ClaimedGpu(uuid)
            return reconcile(
                self.claims,
                self.backend,
                uuid,
                self.log,
                Deadline(self.site.deadline_s),
                spare=gpu.journal,
                baseline=gpu.baseline,
            )

        calls = calls_for(one, sorted(set(uuids)))
        self._reconciles += calls.values()
        self._unfinished += calls.values()
        return calls

    def outcomes(
        self, calls: Mapping[str, Call[Outcome]], deadline: Deadline
    ) -> dict[str, Outcome | None]:
        """None: the GPU is late, and stays dirty until it is done."""
        outcomes: dict[str, Outcome | None] = dict.fromkeys(calls)
        for uuid, call in calls.items():
            try:
                outcomes[uuid] = call.result(deadline)
            except TimedOut as error:
                self.log.warning("gpu_abandoned", gpu=uuid, error=str(error))
            except EXPECTED as error:
                self.log.error("gpu_abandoned", gpu=uuid, error=str(error))
            else:
                self._unfinished.remove(call)
        return outcomes

    def reconcile(
        self, uuids: Iterable[str], known: Mapping[str, ClaimedGpu] | None = None
    ) -> dict[str, Outcome | None]:
        return self.outcomes(self.start_reconcile(uuids, known), self.deadline)

    def is_reconciling(self) -> bool:
        return not all(call.done() for call in self._reconciles)

    def start(self, what: str, work: Callable[[], object]) -> Call[None]:
        """A step that runs beside the others, and goes on after the hook has returned."""

        def step() -> None:
            with self.trying(what):
                work()

        self._unfinished.append(call := Call(step))
        return call

    def wait_for(self, step: Call[None], deadline: Deadline) -> None:
        if step.done(deadline):
            self._unfinished.remove(step)

    def release_driver(self) -> None:
        """A GPU that has a client can't be reset, as a site's own epilog may want to."""
        if not any_call_is_unfinished():
            Call(self.backend.close).done(Deadline(_SHUTDOWN_S))

    def linger(self) -> Iterator[None]:
        """Yield each time that something unfinished has ended."""
        while self._unfinished:
            calls = list(self._unfinished)
            while not (ended := [call for call in calls if call.done()]):
                calls[0].done(Deadline(0.2))
            for call in ended:
                self._unfinished.remove(call)
            yield
