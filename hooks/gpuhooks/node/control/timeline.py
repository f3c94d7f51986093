"""Keeps in each running job's record what was in force on its GPUs, and why."""

from __future__ import annotations

from gpuhooks.node.control.claims import Claims
from gpuhooks.node.control.journal import Journal
from gpuhooks.records.summary import GOVERNOR, GpuRecord, InForce
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import boot_time

MAX_ENTRIES, _MAX_GOVERNED = 256, 48


def add(gpu: GpuRecord, journal: Journal, at_s: float) -> bool:
    """Return whether anything has changed. A full timeline keeps its first and latest entries."""
    entry = journal.timeline_entry(at_s)
    if gpu.timeline and replace(gpu.timeline[-1], at_s=at_s) == entry:
        return False
    gpu.timeline.append(entry)
    # A job that is only observed may find the baseline that the site enforces for others.
    gpu.baseline = gpu.baseline or str(journal.baseline) or None
    if len(gpu.timeline) > _MAX_GOVERNED:
        _merge_governed(gpu)
    if len(gpu.timeline) > MAX_ENTRIES:
        del gpu.timeline[1]
    return True


def _merge_governed(gpu: GpuRecord) -> None:
    """A governor changes the clock every minute or two. Its oldest entries become one range."""

    def but_the_clock(entry: InForce) -> tuple[object, ...]:
        others = {name: source for name, source in entry.sources.items() if name != "clock"}
        return others, entry.power_w, entry.ceiling_w, entry.ceiling_by, entry.mem_clock_mhz

    for at, (first, then) in enumerate(zip(gpu.timeline, gpu.timeline[1:-1])):
        if first.sources.get("clock") == GOVERNOR and but_the_clock(first) == but_the_clock(then):
            first.clock_min_mhz = min(filter(None, (first.clock_min_mhz, then.clock_min_mhz)))
            first.clock_mhz = max(first.clock_mhz or 0, then.clock_mhz or gpu.sm_clock_max_mhz or 0)
            del gpu.timeline[at + 1]
            return


def tell_jobs(claims: Claims, uuid: str, journal: Journal) -> bool:
    """With the claims lock held, after a reconcile. Return whether any record has changed.

    A job whose Prolog is still at work gets its first entry from that Prolog.
    """
    changed = False
    for claim in claims.live():
        if (
            claim.started
            and uuid in claim.recorded_gpus
            and (draft := claims.drafts.load(claim.id))
        ):
            at_s = round(boot_time() - draft.started_boot_s, 3)
            if any(add(gpu, journal, at_s) for gpu in draft.gpus if gpu.uuid == uuid):
                claims.drafts.save(claim.id, draft)
                changed = True
    return changed
