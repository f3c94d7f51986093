"""Examines GPUs, keeps the register up to date, and logs each change in it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuhooks.hardware import vitals
from gpuhooks.hardware.backend import Backend, vitals_of
from gpuhooks.hardware.vitals import KernelEvent, Vitals
from gpuhooks.node.control.claims import Claims, split_id
from gpuhooks.node.health import kernel_log, register, seen
from gpuhooks.node.health.judge import RESET, Judge, is_incident
from gpuhooks.node.health.register import Chart, Register
from gpuhooks.node.health.seen import Seen
from gpuhooks.node.logs import Log
from gpuhooks.policy.health import NO_LOG, SICK, Health
from gpuhooks.system import files, schema
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Deadline, boot_id, boot_time
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout

_OLD_S = 2 * 3600.0
_IDENTIFY_S = 2.0


class Checkup:
    """Its methods may run side by side, in any threads and processes."""

    def __init__(
        self,
        layout: Layout,
        policy: Health,
        backend: Backend,
        log: Log,
        ending: Mapping[str, str] | None = None,
    ) -> None:
        """`ending` is the id of the job that has had each GPU until now, by UUID."""
        self.layout, self.policy, self.backend, self.log = layout, policy, backend, log
        self._ending = ending or {}
        self.turned_sick = False  # some GPU did, through this object
        self.log_problem: str | None = None  # why the kernel log could not be read

    def examine(
        self,
        uuid: str,
        index: int | None = None,
        bus_id: str | None = None,
        minor: int | None = None,
        *,
        thorough: bool = False,
    ) -> Chart | None:
        """None: the GPU gave no answer to judge it by. This can hang, like any driver call."""
        last = seen.load(self.layout, uuid)
        pci = vitals.pci_address(bus_id) if bus_id else None
        given = {"index": index, "pci": pci, "minor": minor}
        names: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        trial = replace(last, **names)
        chart = register.load(self.layout).chart(uuid, trial.index, trial.pci)
        # Only the energy counter shows every reset.
        thorough = thorough or any(map(is_incident, chart.ailments))
        read = functools.partial(vitals_of, self.backend, uuid, thorough)
        now, before = read(), schema.dumps([chart, last])
        self._judge(chart, trial, now)
        if schema.dumps([chart, trial]) != before:
            now = vitals.confirmed(now, read)
            chart = self.take(uuid, now, names=names)
        return chart if now.answers or now.lost else None

    def take(
        self,
        uuid: str,
        now: Vitals,
        xids: Sequence[int] = (),
        names: Mapping[str, object] | None = None,
    ) -> Chart:
        """Enter a confirmed reading, and the Xids that came just before it. It needs no driver."""
        with self.editing() as book:
            its = seen.load(self.layout, uuid)
            vars(its).update(names or {})
            chart = book.chart(uuid, its.index, its.pci)
            self._judge(chart, its, now, xids)
            its.at_s = max(its.at_s, now.at_s)
            seen.save(self.layout, its)
        return chart

    def _judge(self, chart: Chart, its: Seen, now: Vitals, xids: Sequence[int] = ()) -> None:
        job_id = self._ending.get(its.uuid)
        if xids or chart.ailments:
            from gpuhooks.node.health import xid_table

            xid_table.relevel(self.policy, chart)
            for xid in xids:
                xid_table.note(self.policy, chart, its, xid, now.at_s, job_id)
        Judge(self.policy, chart, its, job_id).take(now)

    def read_kernel_log(self, deadline: Deadline | None = None) -> None:
        """Enter its news, of any of the node's GPUs. Call this before `examine`.

        With a deadline, it may ask the driver which GPU has an address that is new to us.
        """
        if (path := self._kernel_log()) is None:
            return
        place = self._place(path)
        before = replace(place)
        events = self._events(path, place)
        if place == before:
            return
        known = seen.everyone(self.layout) if events else []
        addresses = {event.address for event, _ in events if event.xid}
        ours = None
        if deadline and addresses - {its.pci for its in known}:
            ours = self._identify(deadline.within(_IDENTIFY_S))
        with self.editing() as book:
            place = self._place(path)  # again, since another process may have been quicker
            is_first = place.position < 0
            for event, at_s in self._events(path, place):
                if ours is None or event.address is None or event.address in ours:
                    self._enter(book, event, at_s, is_first)
            files.write(self._place_path(path), schema.dumps(place))

    def _kernel_log(self) -> str | None:
        named, simulation = self.policy.kernel_log, self.backend.simulation
        if named == NO_LOG:
            return None
        if simulation and not (named and os.path.isfile(named)):
            return simulation.kernel_log
        return named or kernel_log.KMSG

    def _place_path(self, path: str) -> str:
        """A file that the site names outlasts a reboot, so our place in it has to."""
        if self._is_timed(path):
            return f"{register.folder(self.layout)}/kernel-log.json"
        return f"{files.make_folder(self.layout.lib, 0o700)}/kernel-log.json"

    def _is_timed(self, path: str) -> bool:
        """Whether it is of this boot only, so that its times since boot can be trusted."""
        return path != self.policy.kernel_log or not os.path.isfile(path)

    def _place(self, path: str) -> kernel_log.Place:
        with contextlib.suppress(OSError, schema.Unreadable):
            place = schema.read(kernel_log.Place, self._place_path(path), 2**16)
            if place.path == path and (place.boot_id == boot_id() or not self._is_timed(path)):
                return place
        return kernel_log.Place(path, boot_id())

    def _events(self, path: str, place: kernel_log.Place) -> list[tuple[KernelEvent, float]]:
        try:
            messages = kernel_log.read(path, place, self.backend.kernel_word)
        except OSError as error:
            self.log_problem = f"can't read {path}: {error.strerror}"
            return []
        place.position = max(0, place.position)  # so the next look is not the first
        now, is_timed = boot_time(), self._is_timed(path)
        return [
            (event, message.at_s if is_timed and message.at_s is not None else now)
            for message in messages
            if (event := self.backend.kernel_event(message.text))
        ]

    def _identify(self, deadline: Deadline) -> set[str | None] | None:
        """Learn each GPU's address. Return them, if no GPU has failed to answer."""
        try:
            inventory = self.backend.inventory(deadline)
        except Failure:
            return None
        addresses = set()
        with self.editing():
            for gpu in inventory.gpus:
                its = seen.load(self.layout, gpu.uuid)
                its.index, its.minor = gpu.nvml_index, gpu.minor
                its.pci = vitals.pci_address(gpu.pci_bus_id or "") or its.pci
                seen.save(self.layout, its)
                addresses.add(its.pci)
        if inventory.unreadable or None in addresses:
            return None
        return addresses | {its.pci for its in seen.everyone(self.layout)}

    def _enter(self, book: Register, event: KernelEvent, at_s: float, is_first: bool) -> None:
        known = seen.everyone(self.layout)
        struck = [its for its in known if event.address in (None, its.pci)]
        places = [(book.chart(its.uuid, its.index, its.pci), its) for its in struck]
        if event.address is None:
            places += [(chart, Seen("")) for chart in book.gpus if not chart.uuid]
        elif not places:
            places = [(book.chart(None, None, event.address), Seen(""))]
        for chart, its in places:
            if event.xid is None:
                Judge(self.policy, chart, its, None).was_reset(at_s)
            else:
                from gpuhooks.node.health import xid_table

                is_old = is_first and boot_time() - at_s > _OLD_S
                job_id = self._holder(its.uuid, at_s)
                xid_table.note(self.policy, chart, its, event.xid, at_s, job_id, is_old)
            if its.uuid:
                seen.save(self.layout, its)

    def _holder(self, uuid: str, at_s: float) -> str | None:
        if uuid in self._ending:
            return self._ending[uuid]
        ticks = at_s * os.sysconf("SC_CLK_TCK")
        claims = (claim for claim in Claims(self.layout).live() if claim.gpu(uuid))
        return next((c.job.id for c in claims if c.started and split_id(c.id)[1] <= ticks), None)

    def could_not_put_back(self, uuid: str, index: int | None, why: str | None) -> None:
        """`why` says what is stuck. With None the GPU is as it should be, which is quick."""
        its = register.load(self.layout).of(uuid)
        if why is None and not (its and (its.get("unrestored") or its.cleared)):
            return
        with self.editing() as book:
            last = seen.load(self.layout, uuid)
            chart = book.chart(uuid, last.index if index is None else index, last.pci)
            cause, cure = f"it could not be put back ({why})", f"run gpuhooks recover, or {RESET}"
            judge = Judge(self.policy, chart, last, self._ending.get(uuid))
            judge.note("unrestored", why is not None, cause, cure)

    @contextlib.contextmanager
    def editing(self, lifted: str = "gpu_cured") -> Iterator[Register]:
        with register.editing(self.layout) as book:
            before = [
                (chart, ailment, ailment.level) for chart in book.gpus for ailment in chart.ailments
            ]
            yield book
        levels = {id(ailment): level for _, ailment, level in before}
        after = [(chart, ailment) for chart in book.gpus for ailment in chart.ailments]
        kept = {id(ailment) for _, ailment in after}
        for chart, ailment, _ in before:
            if id(ailment) not in kept:
                self.log.info(lifted, gpu=chart.uuid, index=chart.index, check=ailment.check)
        for chart, ailment in after:
            if levels.get(id(ailment)) != ailment.level:
                self.turned_sick |= ailment.level == SICK
                (self.log.error if ailment.level == SICK else self.log.warning)(
                    f"gpu_{ailment.level}",
                    gpu=chart.uuid, index=chart.index, pci=chart.pci, check=ailment.check,
                    cause=ailment.cause, cure=ailment.cure, hit_job=ailment.job_id,
                )  # fmt: skip
