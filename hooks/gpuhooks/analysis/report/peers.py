"""Findings that come from comparing a job's GPUs with each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuhooks.analysis.report import quiet_time
from gpuhooks.analysis.report.evidence import Evidence, tenths
from gpuhooks.analysis.report.place import Place
from gpuhooks.records.gpu_totals import PAUSE_S
from gpuhooks.records.receipts import was_locked
from gpuhooks.records.summary import CEILING

_WORKING_S = 10
_BLIP_PART = 0.02  # of the busiest GPU's work, as from a context that is made on every GPU
_SLOWER_PART, _USE_APART_PCT, _WORK_APART_PCT = 0.1, 30, 20
_BUSY_PCT, _HARDLY_USED_PCT = 50, 10
_KIND_OF_WORK = ("tensor_active_pct", "mem_util_pct")  # the first needs GPM


def left_out(places: Sequence[Place]) -> dict[Place, list[Evidence]]:
    """The GPUs that got no work, in a job that gave work to others."""
    most_s = max((place.split.work_s for place in places), default=0)
    blip_s = max(_BLIP_PART * most_s, min(_WORKING_S, most_s / 10))
    unused = [place for place in places if place.seen.measured_s and place.seen.worked_s <= blip_s]
    if not most_s or any(p.is_running and p.seen.measured_s < PAUSE_S for p in unused):
        return {}
    text = (
        f"next to no work, as the job used only {len(places) - len(unused)} of {len(places)} GPUs"
    )
    advice = "ask only for the GPUs that the job uses, or start a task on each, as with srun"
    return {place: quiet_time.of_all(place, (text, text), advice) for place in unused}


def by_model(places: Sequence[Place]) -> list[list[Place]]:
    """Only whole GPUs that worked are compared."""
    models: dict[str, list[Place]] = {}
    for place in places:
        if place.is_own and place.seen.worked_s >= _WORKING_S and place.use_pct:
            models.setdefault(place.gpu.name, []).append(place)
    return list(models.values())


def lighter(peers: Sequence[Place]) -> Iterator[tuple[Place, Evidence]]:
    """A GPU that only evaluates, or serves a small model, holds up nobody."""
    usual = _median([place.use_pct for place in peers]) or 0
    for place in peers if usual >= _BUSY_PCT else ():
        if (its := place.use_pct or 0) <= usual - _USE_APART_PCT:
            text = f"was {_about(its)} busy, where its peers were {usual:.0f} % busy"
            is_minor = its >= _HARDLY_USED_PCT
            yield place, Evidence("uneven", text, place.fed_s, harmless=is_minor)


def stragglers(peers: Sequence[Place]) -> Iterator[tuple[Place, Evidence]]:
    usual = {column: _median([place.mean(column) for place in peers]) for column in _KIND_OF_WORK}
    use = _median([place.use_pct for place in peers]) or 0
    terms = {place: _clocks_terms(place) for place in peers}
    clocks: dict[object, list[float | None]] = {}
    for place, its_terms in terms.items():
        clocks.setdefault(its_terms, []).append(place.mean("loaded_sm_clock_mhz"))
    medians = {its_terms: _median(its) for its_terms, its in clocks.items()}
    for place in peers:
        clock = medians[terms[place]]
        its_clock, its_use = place.mean("loaded_sm_clock_mhz"), place.use_pct or 0
        # Other work draws other power, and so runs at another clock.
        apart = (abs((place.mean(c) or 0) - (usual[c] or 0)) for c in _KIND_OF_WORK)
        alike = max(apart) < _WORK_APART_PCT
        if clock and its_clock and alike and its_clock < (1 - _SLOWER_PART) * clock:
            lower = tenths(1 - its_clock / clock)
            text = f"under load, its clock was {lower} below its peers' {clock:,.0f} MHz"
            advice = "the other ranks may wait for it: tell the admins, or --exclude its node"
        elif its_use >= use + _USE_APART_PCT:
            text = f"was {_about(its_use)} busy, where its peers were {use:.0f} % busy"
            advice = "the other ranks may wait for it: look for work that is split unevenly"
        else:
            continue
        seen = place.seen
        energy_j = seen.integrated_j or None
        yield place, Evidence("straggler", text, seen.measured_s, energy_j, advice=advice)


def _clocks_terms(place: Place) -> tuple[object, ...]:
    """Each node's governor chooses its own clock, and the report names a ceiling by itself."""
    held_w = (entry.power_w or 0 for entry in place.gpu.timeline if entry.source == CEILING)
    return place.node.node if was_locked(place.gpu) else None, min(held_w, default=None)


def _about(percent: float) -> str:
    return tenths(percent / 100) if percent >= _HARDLY_USED_PCT else "under a tenth"


def _median(values: Sequence[float | None]) -> float | None:
    """Of two, the higher."""
    known = sorted(value for value in values if value is not None)
    return known[len(known) // 2] if known else None
