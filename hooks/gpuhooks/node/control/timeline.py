"""Keeps in each running job's record what was in force on its GPUs, and why."""

from __future__ import annotations

from collections.abc import Mapping

from gpuhooks.node.control.claims import Claim, Claims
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


def update(
    claims: Claims,
    claim: Claim,
    gpu: GpuRecord,
    at_s: float,
    fresh: Mapping[str, Journal] | None = None,
) -> bool:
    """`add`, from its own journal and its carriers'. Those in `fresh` may not have been saved."""

    def load(uuid: str) -> Journal | None:
        return (fresh or {}).get(uuid) or claims.journals.load(uuid)

    if not ((claimed := claim.gpu(gpu.uuid)) and (journal := load(gpu.uuid))):
        return False
    for setting, uuid in claimed.carriers.items():
        if carrier := load(uuid):
            journal = journal.with_setting(setting, carrier)
    return add(gpu, journal, at_s)


def tell_jobs(claims: Claims, uuid: str, journal: Journal) -> bool:
    """With the claims lock held, after a reconcile. Return whether any record has changed.

    A job whose Prolog is still at work gets its first entry from that Prolog.
    """
    changed = False
    for claim in claims.live():
        recorded = claim.recorded_gpus.values()
        felt = {gpu.uuid for gpu in recorded if uuid in (gpu.uuid, *gpu.carriers.values())}
        if claim.started and felt and (draft := claims.drafts.load(claim.id)):
            at_s, fresh = round(boot_time() - draft.started_boot_s, 3), {uuid: journal}
            if sum(update(claims, claim, g, at_s, fresh) for g in draft.gpus if g.uuid in felt):
                claims.drafts.save(claim.id, draft)
                changed = True
    return changed
