"""Examines the whole node, which is the only way to tell that a GPU is missing."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection

from gpuhooks.hardware import vitals
from gpuhooks.hardware.device import Gpu
from gpuhooks.hardware.device_files import gpu_minor, is_foreign
from gpuhooks.hardware.errors import Lost
from gpuhooks.node.health import seen
from gpuhooks.node.health.checkup import Checkup
from gpuhooks.node.health.judge import REBOOT, Judge, is_incident
from gpuhooks.node.health.register import Chart, Register
from gpuhooks.node.health.seen import Seen
from gpuhooks.slurm.conf import read_slurm_conf
from gpuhooks.slurm.gpu_list import AUTODETECT
from gpuhooks.slurm.gres import read_gres, select
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.deadline import Call, Deadline, TimedOut, calls_for, wait_for_most
from gpuhooks.system.errors import EXPECTED, Failure

_LAG_S = 3.0  # a GPU that is this far behind the others is taken to hang
_CONF_S, _LOG_S = 2.0, 4.0


@dataclass
class Round:
    answered: list[Gpu] = field(default_factory=list)  # and were judged
    lost: list[int] = field(default_factory=list)  # by the driver's index, like the next
    silent: dict[int, str] = field(default_factory=dict)  # why each is unknown
    problem: str | None = None  # why nothing is known: the driver is absent, loading or hung

    @property
    def is_whole(self) -> bool:
        """Whether the register now speaks for every GPU."""
        return not (self.problem or self.silent)


@dataclass(frozen=True)
class _Wanted:
    """The whole GPUs that Slurm's files give this node."""

    count: int
    minors: Collection[int] | None  # None: the files give only their number


def examine_node(
    checkup: Checkup, slurm_conf: str | None, deadline: Deadline, *, thorough: bool = True
) -> Round:
    """It returns by the deadline, whatever the driver does."""
    backend, found = checkup.backend, Round()
    node, vendor = checkup.layout.node, backend.vendor_name.lower()
    wanted = Call(lambda: _wanted(slurm_conf, node, vendor) if slurm_conf else None)
    count = Call(backend.count)
    count.done(deadline.within(deadline.left() / 2))
    try:
        # Also when the driver hangs, which an Xid may explain.
        reading = Call(lambda: checkup.read_kernel_log(deadline if count.succeeded() else None))
        reading.result(deadline.within(_LOG_S), "the kernel log")
    except EXPECTED as error:
        checkup.log_problem = str(error)
    try:
        indices = range(count.result(deadline))
    except Failure as error:
        found.problem = str(error)
        return found
    calls = calls_for(lambda index: _examine(checkup, index, thorough), indices)
    wait_for_most(calls.values(), deadline, _LAG_S)
    for index, call in calls.items():
        try:
            if gpu := call.result(Deadline(0)):
                found.answered.append(gpu)
            else:
                found.lost.append(index)
        except EXPECTED as error:
            found.silent[index] = str(error)
    if not indices:
        found.problem = "the driver shows no GPU, and may still be loading"
    elif backend.hides_gpus():
        found.problem = "some GPUs are hidden from this process, as they are inside a job"
    else:
        # Without a second count that agrees, nothing is said to be missing.
        with contextlib.suppress(*EXPECTED):
            if Call(backend.count).result(deadline) == len(indices):
                wanted.done(deadline.within(_CONF_S))
                _call_the_roll(
                    checkup, found, wanted.result(deadline) if wanted.succeeded() else None
                )
    return found


def _examine(checkup: Checkup, index: int, thorough: bool) -> Gpu | None:
    """None: it is lost, and can't say which it is."""
    try:
        try:
            gpu = checkup.backend.describe(index)
        except Lost:
            gpu = checkup.backend.describe(index)
    except Lost as error:
        _note_lost(checkup, index, error)
        return None
    names = gpu.uuid, gpu.nvml_index, gpu.pci_bus_id, gpu.minor
    if checkup.examine(*names, thorough=thorough) is None:
        raise TimedOut("the driver gave no reading of it")
    return gpu


def _note_lost(checkup: Checkup, index: int, error: Lost) -> None:
    now = vitals.lost_for(error)
    known = [its for its in seen.everyone(checkup.layout) if its.index == index]
    if len(known) == 1:
        checkup.take(known[0].uuid, now)
        return
    with checkup.editing() as book:
        Judge(checkup.policy, book.chart(None, index, None), Seen(""), None).take(now)


def _wanted(slurm_conf: str, node: str, vendor: str) -> _Wanted | None:
    """None where they don't say, as with MIG, another vendor's GPUs or a dynamic node."""
    gres = read_gres(read_slurm_conf(slurm_conf), node)
    devices = select(gres.devices, gres.counts) if gres.counts else []
    ours = [d for d in devices if not (d.files and all(is_foreign(f, vendor) for f in d.files))]
    if ours and all(device.files for device in ours):
        minors = {gpu_minor(file, vendor) for device in ours for file in device.files}
        if known := {minor for minor in minors if minor is not None}:
            return _Wanted(len(known), known)
    is_sliced = any(re.search(r"[0-9]g\.[0-9]+gb", device.type or "") for device in ours)
    if ours and not is_sliced and gres.autodetect in AUTODETECT[vendor]:
        return _Wanted(len(ours), None)
    return None


def _call_the_roll(checkup: Checkup, found: Round, wanted: _Wanted | None) -> None:
    layout, here = checkup.layout, {gpu.uuid for gpu in found.answered}
    unnamed = [*found.lost, *found.silent]
    count = len(found.answered) + len(unnamed)
    may_be_sliced = unnamed or any(gpu.mig_enabled for gpu in found.answered)
    if wanted and wanted.minors is None and may_be_sliced:
        wanted = None  # its number may be that of slices
    addresses = {vitals.pci_address(gpu.pci_bus_id or "") for gpu in found.answered} - {None}
    minors = {gpu.minor for gpu in found.answered if gpu.minor is not None}

    def is_needed(its: Seen) -> bool:
        if its.pci in addresses:  # it has been replaced
            return False
        if wanted and wanted.minors is not None and its.minor is not None:
            return its.minor in wanted.minors and its.minor not in minors
        return not wanted or count < wanted.count

    with checkup.editing() as book:
        gone = []
        if not unnamed:  # else any of those may be the one
            absent = {its.uuid: its for its in seen.everyone(layout) if its.uuid not in here}
            for chart in book.gpus:  # of an earlier boot
                if chart.uuid and chart.uuid not in here:
                    absent.setdefault(chart.uuid, Seen(chart.uuid, chart.index, chart.pci))
            gone = [its for its in absent.values() if is_needed(its)]
            for uuid in absent.keys() - {its.uuid for its in gone}:
                seen.forget(layout, uuid)
            kept = here | {its.uuid for its in gone}
            book.gpus = [c for c in book.gpus if c.uuid in kept or c.name == Chart().name]
        for its in gone:
            judge = Judge(checkup.policy, book.chart(its.uuid, its.index, its.pci), its, None)
            judge.note("missing", True, "the driver no longer shows it", REBOOT)
        nameless = [chart for chart in book.gpus if chart.pci and not chart.uuid]
        if len(nameless) == len(unnamed) == 1:  # the log and the driver speak of the same GPU
            book.chart(None, unnamed[0], nameless[0].pci)
        if wanted:
            named = sum(bool(chart.uuid and chart.get("missing")) for chart in book.gpus)
            cause = f"the driver shows {count} of the {wanted.count} GPUs that Slurm has"
            if not unnamed and (lacking := sorted({*(wanted.minors or ())} - minors)):
                cause += f", without minor {','.join(map(str, lacking))}"
            judge = Judge(checkup.policy, book.chart(None, None, None), Seen(""), None)
            judge.note("missing", count + named < wanted.count, cause, REBOOT)


def clear(checkup: Checkup, charts: Collection[Chart]) -> None:
    """Take these GPUs to be well until something new happens. One that is gone stays sick."""
    with checkup.editing(lifted="gpu_cleared") as book:
        for given in charts:
            _clear(checkup, book, book.chart(given.uuid, given.index, given.pci))


def _clear(checkup: Checkup, book: Register, chart: Chart) -> None:
    if chart.uuid and chart.get("missing"):  # it is missed again if Slurm counts on it
        seen.forget(checkup.layout, chart.uuid)
        book.gpus = [other for other in book.gpus if other is not chart]
    chart.cleared += [
        ailment
        for ailment in chart.ailments
        if not is_incident(ailment) and ailment.check not in ("lost", "missing")
    ]
    chart.ailments = [ailment for ailment in chart.ailments if ailment.check == "lost"]
