"""Why a job was slow: how hard its GPUs worked, their clock, and the limit in force."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from gpuhooks.analysis.report.evidence import some_of
from gpuhooks.analysis.report.formatting import mean, rounded
from gpuhooks.analysis.report.model import GpuReport, TimelineEntry
from gpuhooks.analysis.report.use_model import Speed
from gpuhooks.records.summary import BASELINE, CEILING, GOVERNOR, HAND, JOB

_WHOSE = {
    JOB: "as the job asked",
    BASELINE: "by the site's baseline",
    CEILING: "by the site's ceiling",
    HAND: "by an admin",
}
_SITES_DEFAULT, _UNKNOWN_HAND = "by the site's default", "by a BMC or an admin"
_NOTABLE_PCT = 10
_LOCKED_PART = 0.95
# Left to themselves, some models stay a fifth below the top of their table of clocks.
_UNEXPLAINED_PART = 0.75


def speed(gpus: Sequence[GpuReport]) -> Speed:
    working = _working(gpus)
    lowest = min(working, key=_limit_part, default=None)
    tops = {gpu.sm_clock_max_mhz for gpu in working} - {None}
    return Speed(
        sm_active_pct=_at_work(working, "sm_active_mean_pct"),
        tensor_active_pct=_at_work(working, "tensor_active_mean_pct"),
        dram_active_pct=_at_work(working, "dram_active_mean_pct"),
        clock_mhz=rounded(mean(gpu.sm_clock_working_mhz for gpu in working)),
        clock_max_mhz=rounded(mean(tops)) if len(tops) == 1 else None,
        power_limit_w=lowest.power_limit_w if lowest else None,
        power_default_w=lowest.power_default_w if lowest else None,
        power_capped_pct=_at_work(working, "power_capped_pct"),
        reasons=lock_sentences(working) + _sentences(working, _other_reasons),
    )


def lock_sentences(gpus: Sequence[GpuReport]) -> list[str]:
    return _sentences(_working(gpus), _lock_reasons)


def _working(gpus: Sequence[GpuReport]) -> list[GpuReport]:
    return [gpu for gpu in gpus if gpu.time_split and gpu.time_split.work_s and not gpu.withheld]


def _limit_part(gpu: GpuReport) -> float:
    return gpu.power_limit_w / (gpu.power_default_w or 1) if gpu.power_limit_w else float("inf")


def _at_work(gpus: Sequence[GpuReport], field: str) -> float | None:
    """A mean over the whole job is spread over the time of work, as it is 0 in the rest."""
    timed = [(getattr(gpu, field), gpu.time_split) for gpu in gpus]
    pairs = [
        (pct * split.total_s, split.work_s) for pct, split in timed if split and pct is not None
    ]
    if not pairs:
        return None
    return rounded(min(100, sum(area for area, _ in pairs) / sum(work_s for _, work_s in pairs)))


def _sentences(
    gpus: Sequence[GpuReport], reasons_of: Callable[[GpuReport], Iterator[str]]
) -> list[str]:
    """A reason has no measured figure, so that GPUs with one cause share a sentence."""
    places: dict[str, list[str]] = {}
    for gpu in gpus:
        for reason in reasons_of(gpu):
            places.setdefault(reason, []).append(gpu.place)
    return [
        f"On {some_of(names)}, the {reason}" if len(names) < len(gpus) else f"The {reason}"
        for reason, names in places.items()
    ]


def _lock_reasons(gpu: GpuReport) -> Iterator[str]:
    (lock_mhz, source), top_mhz = _lock(gpu), gpu.sm_clock_max_mhz
    varied = len({entry.clock_mhz for entry in _ungoverned(gpu)}) > 1
    # A lock at the top slowed nothing. One that did not hold is a finding.
    if not lock_mhz or (top_mhz and lock_mhz >= _LOCKED_PART * top_mhz):
        return
    seen_mhz = gpu.sm_clock_loaded_mhz or gpu.sm_clock_mean_mhz or 0
    if varied or seen_mhz <= lock_mhz / _LOCKED_PART:
        part = f" ({100 * lock_mhz / top_mhz:.0f} % of its top)" if top_mhz else ""
        how = f"{'for a time ' * varied}{_whose(gpu, 'clock', source)}"
        yield f"clock was held to {lock_mhz:,.0f} MHz{part} {how}"


def _other_reasons(gpu: GpuReport) -> Iterator[str]:
    is_capped = (_at_work([gpu], "power_capped_pct") or 0) >= _NOTABLE_PCT
    if is_capped and gpu.limit_lowered:
        lowered = f"lowered to {gpu.power_limit_w:g} W{' for a time' * gpu.limit_varied}"
        yield f"power limit was {lowered} {_whose_limit(gpu)}, and held the clock down"
    if gpu.slowed_by:
        yield f"clock was lowered by {' and '.join(gpu.slowed_by)}"
    # Only the clock under load counts, since a GPU with light work lowers its own.
    governed = (e.clock_min_mhz for e in gpu.timeline if e.sources.get("clock") == GOVERNOR)
    expected_mhz = min(filter(None, governed), default=gpu.sm_clock_max_mhz or 0)
    is_low = 0 < (gpu.sm_clock_loaded_mhz or 0) < _UNEXPLAINED_PART * expected_mhz
    if is_low and not (is_capped or gpu.slowed_by or any(_lock_reasons(gpu))):
        yield "clock was low under load, and gpuhooks had not set it so: ask the admins why"


def _ungoverned(gpu: GpuReport) -> list[TimelineEntry]:
    """The governor's clocks are no lock that slowed the job. Its receipt says what they cost."""
    return [entry for entry in gpu.timeline if entry.sources.get("clock") != GOVERNOR]


def _lock(gpu: GpuReport) -> tuple[float | None, str]:
    locks = [(e.clock_mhz, e.sources.get("clock", JOB)) for e in _ungoverned(gpu) if e.clock_mhz]
    setting = gpu.settings.get("clock")
    if not gpu.timeline and setting and setting.applied and setting.applied.max_mhz:
        locks = [(setting.applied.max_mhz, JOB)]
    return min(locks, default=(None, JOB))


def _whose_limit(gpu: GpuReport) -> str:
    if gpu.power_held_w:
        return _UNKNOWN_HAND
    limits = [(e.power_w, e.sources.get("power", JOB)) for e in gpu.timeline if e.power_w]
    return _whose(gpu, "power", min(limits)[1] if limits else JOB)


def _whose(gpu: GpuReport, name: str, source: str) -> str:
    if source == JOB and (setting := gpu.settings.get(name)) and setting.source == "default":
        return _SITES_DEFAULT
    return _WHOSE.get(source, _UNKNOWN_HAND)
