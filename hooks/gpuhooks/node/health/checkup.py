"""Examines GPUs, keeps the register up to date, and logs each change in it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuhooks.hardware import vitals
from gpuhooks.hardware.backend import Backend, vitals_of
from gpuhooks.hardware.vitals import Vitals
from gpuhooks.node.control.claims import Claim, Claims, split_id
from gpuhooks.node.health import register, seen
from gpuhooks.node.health.judge import RESET, Judge, is_incident
from gpuhooks.node.health.kernel_log import KernelLog, News
from gpuhooks.node.health.register import Chart, Register
from gpuhooks.node.health.seen import Seen
from gpuhooks.node.logs import Log
from gpuhooks.policy.health import NO_LOG, SICK, Health
from gpuhooks.records.gpu_totals import UNRESTORED
from gpuhooks.system import schema
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Deadline, boot_time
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
        self._ending, self._is_amd = ending or {}, backend.vendor_name == "AMD"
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
        Judge(self.policy, chart, its, job_id, by_ras=self._is_amd).take(now)

    def read_kernel_log(self, deadline: Deadline | None = None) -> None:
        """Enter its news, of any of the node's GPUs. Call this before `examine`.

        With a deadline, it may ask the driver which GPU has an address that is new to us.
        """
        if self.policy.kernel_log == NO_LOG or self._is_amd:  # its faults are read from RAS
            return
        log = KernelLog(self.layout, self.policy.kernel_log, self.backend)
        try:
            news = log.news()
        except OSError as error:
            self.log_problem = f"can't read {log.path}: {error.strerror}"
            return
        if news.place is None:
            return
        knows_all = False
        struck = {event.address for event, _ in news.events if self._counts(event.xid)}
        if deadline and struck and struck - {its.pci for its in seen.everyone(self.layout)}:
            knows_all = self._identify(deadline.within(_IDENTIFY_S))
        with self.editing() as book:
            news = log.news()  # again, since another process may have been quicker
            self._enter(book, news, knows_all)
            if news.place:
                log.keep(news.place)

    def _counts(self, xid: int | None) -> bool:
        if xid is None:
            return False
        from gpuhooks.node.health import xid_table

        return xid_table.counts(self.policy, xid)

    def _identify(self, deadline: Deadline) -> bool:
        """Learn each GPU's address. Return whether all are now known."""
        try:
            inventory = self.backend.inventory(deadline)
        except Failure:
            return False
        addresses = set()
        with self.editing():
            for gpu in inventory.gpus:
                its = seen.load(self.layout, gpu.uuid)
                its.index, its.minor = gpu.nvml_index, gpu.minor
                its.pci = vitals.pci_address(gpu.pci_bus_id or "") or its.pci
                seen.save(self.layout, its)
                addresses.add(its.pci)
        return bool(addresses) and None not in addresses and not inventory.unreadable

    def _enter(self, book: Register, news: News, knows_all: bool) -> None:
        if not news.events:
            return
        from gpuhooks.node.health import xid_table

        known, claims = seen.everyone(self.layout), Claims(self.layout).live()
        for event, at_s in news.events:
            struck = [its for its in known if event.address in (None, its.pci)]
            places = [(book.chart(its.uuid, its.index, its.pci), its) for its in struck]
            if event.address is None:
                places += [(chart, Seen("")) for chart in book.gpus if not chart.uuid]
            elif not (places or knows_all):
                places = [(book.chart(None, None, event.address), Seen(""))]
            for chart, its in places:
                if event.xid is None:
                    Judge(self.policy, chart, its, None).was_reset(at_s)
                elif xid_table.counts(self.policy, event.xid):
                    is_old = news.is_first and boot_time() - at_s > _OLD_S
                    job_id = self._ending.get(its.uuid) or _holder(claims, its.uuid, at_s)
                    xid_table.note(self.policy, chart, its, event.xid, at_s, job_id, is_old)
        for its in known:
            seen.save(self.layout, its)

    def could_not_put_back(self, uuid: str, index: int | None, why: str | None) -> None:
        """`why` says what is stuck. With None the GPU is as it should be, which is quick."""
        its = register.load(self.layout).of(uuid)
        if why is None and not (its and (its.get("unrestored") or its.cleared)):
            return
        with self.editing() as book:
            last = seen.load(self.layout, uuid)
            chart = book.chart(uuid, last.index if index is None else index, last.pci)
            cause, cure = f"{UNRESTORED} ({why})", f"run gpuhooks recover, or {RESET}"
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


def _holder(claims: Sequence[Claim], uuid: str, at_s: float) -> str | None:
    """A running job that had the GPU by then."""
    ticks = at_s * os.sysconf("SC_CLK_TCK")
    holders = (c for c in claims if c.started and c.gpu(uuid) and split_id(c.id)[1] <= ticks)
    return next((claim.job.id for claim in holders), None)
