"""What the child of a Prolog, an Epilog or a recover works with."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping

from gpuhooks.hardware.nvidia.driver import Driver
from gpuhooks.node.capture import wake
from gpuhooks.node.control.claims import ClaimedGpu, Claims
from gpuhooks.node.control.reconcile import Outcome, reconcile
from gpuhooks.node.log import Events
from gpuhooks.node.site import Site
from gpuhooks.system import files
from gpuhooks.system.deadline import Call, Deadline, calls_for
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import is_running, read_stat
from gpuhooks.system.watchdog import Link


class Worker:
    def __init__(self, layout: Layout, site: Site, link: Link, hook: str, job: str | None) -> None:
        self.layout, self.site, self.link = layout, site, link
        self.claims = Claims(layout)
        self.driver = Driver(site.simulation)
        self.hook, self.closed = hook, dict[str, Site]()  # the claims whose records it has closed
        self._name = f"{os.getpid()}.{read_stat(os.getpid()).start_ticks}"
        self.events = Events(site.log, layout.node, hook, f"{layout.events}/{self._name}")
        self.log = self.events.log.bind(job=job)
        self._abandoned: list[Call[Outcome]] = []
        if link.retry:
            self.log.warning("worker_restarted")

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush_events()

    def flush_events(self) -> None:
        """Ours, and those of workers that were killed. A rename makes each of these ours."""
        folder, adopted = self.layout.events, []
        for name in files.names_in(folder):
            pid, ticks, *_ = name.split(".")
            if not is_running(int(pid), int(ticks)):
                with contextlib.suppress(OSError):
                    path = f"{folder}/{self._name}.{os.urandom(4).hex()}"
                    os.rename(f"{folder}/{name}", path)
                    adopted.append(path)
        self.events.flush(adopted)

    @property
    def deadline(self) -> Deadline:
        return self.link.deadline

    @contextlib.contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """A step whose failure must not keep the later ones from running."""
        try:
            yield
        except Exception as error:
            a_bug = not isinstance(error, (Failure, OSError))
            self.log.error("step_failed", step=what, error=str(error), exc_info=a_bug)
            self.link.say(f"could not {what}: {error}")
            self.link.failed()

    def attach(self, uuids: Iterable[str], deadline: Deadline) -> None:
        """Without persistence mode, a GPU that has no client is unloaded and its counter reset."""
        for call in calls_for(self.driver.device, uuids).values():
            call.done(deadline)

    def counters(self, uuids: Iterable[str], deadline: Deadline) -> dict[str, int | None]:
        def read(uuid: str) -> int | None:
            return self.driver.device(uuid).energy_mj()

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
            hold = (known or {}).get(uuid) or ClaimedGpu(uuid)
            return reconcile(
                self.claims,
                self.driver,
                uuid,
                self.log,
                deadline,
                spare=hold.journal,
                baseline=hold.baseline,
            )

        calls = calls_for(one, sorted(set(uuids)))
        outcomes: dict[str, Outcome | None] = dict.fromkeys(calls)
        for uuid, call in calls.items():
            try:
                outcomes[uuid] = call.result(deadline)
            except (Failure, OSError) as error:
                self.log.error("gpu_abandoned", gpu=uuid, error=str(error))
                self._abandoned.append(call)
        return outcomes

    def release_driver(self) -> None:
        """After the last job a site's own epilog may reset a GPU, which must have no client."""
        if threading.active_count() == 1 and not self.claims.live_ids():  # no call is stuck
            Call(self.driver.close).done(self.deadline.part(0.1))

    def linger(self) -> bool:
        """Let the hook return, then wait for abandoned calls, whose threads clean up after them."""
        self.link.done()
        for call in self._abandoned:
            call.join()
        return bool(self._abandoned)

    def keep_sampler(self, deadline: Deadline) -> None:
        """Tell the sampler that the claims have changed, starting it if a job needs it."""
        if wake.poke(self.layout) or not any(claim.sampled for claim in self.claims.live()):
            return
        with files.locked(self.layout.lock("sampler-start"), deadline):
            if not wake.poke(self.layout):
                from gpuhooks.system import spawn

                spawn.service("sampler", self.layout, deadline.part(0.5))
                self.log.info("sampler_started")
                deadline.poll(
                    lambda: (
                        wake.poke(self.layout)
                        or not any(claim.sampled for claim in self.claims.live())
                    ),
                    every=0.02,
                )
