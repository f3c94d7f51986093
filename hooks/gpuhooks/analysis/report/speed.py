"""Why a job was slow: how hard its GPUs worked, their clock, and the limit in force."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuhooks.analysis.report.evidence import some_of
from gpuhooks.analysis.report.formatting import mean, rounded
from gpuhooks.analysis.report.model import GpuReport
from gpuhooks.analysis.report.use_model import Speed
from gpuhooks.records.summary import BASELINE, CEILING, HAND, JOB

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
    working = [gpu for gpu in gpus if gpu.time_split and gpu.time_split.work_s and not gpu.withheld]
    places: dict[str, list[GpuReport]] = {}
    for gpu in working:
        for reason in _reasons(gpu):
            places.setdefault(reason, []).append(gpu)
    lowest = min(working, key=_limit_part, default=None)
    return Speed(
        sm_active_pct=_at_work(working, "sm_active_mean_pct"),
        tensor_active_pct=_at_work(working, "tensor_active_mean_pct"),
        dram_active_pct=_at_work(working, "dram_active_mean_pct"),
        clock_mhz=rounded(mean(gpu.sm_clock_working_mhz for gpu in working)),
        clock_max_mhz=rounded(mean(gpu.sm_clock_max_mhz for gpu in working)),
        power_limit_w=lowest.power_limit_w if lowest else None,
        power_default_w=lowest.power_default_w if lowest else None,
        power_capped_pct=_at_work(working, "power_capped_pct"),
        reasons=[_sentence(text, its, len(working)) for text, its in places.items()],
    )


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


def _sentence(text: str, gpus: Sequence[GpuReport], working: int) -> str:
    where = f"On {some_of([gpu.place for gpu in gpus])}, the" if len(gpus) < working else "The"
    return f"{where} {text}"


def _reasons(gpu: GpuReport) -> Iterator[str]:
    """These have no measured figure, so that GPUs with one cause share a sentence."""
    top_mhz, clock_mhz = gpu.sm_clock_max_mhz, gpu.sm_clock_working_mhz
    lock_mhz, whose = _lock(gpu)
    is_capped = (_at_work([gpu], "power_capped_pct") or 0) >= _NOTABLE_PCT
    is_locked = bool(lock_mhz and (not top_mhz or lock_mhz < _LOCKED_PART * top_mhz))
    # A lock that did not hold slowed nothing, and is a finding.
    if lock_mhz and is_locked and (clock_mhz or 0) <= lock_mhz / _LOCKED_PART:
        part = f", which is {100 * lock_mhz / top_mhz:.0f} % of its top" if top_mhz else ""
        yield f"clock was held to {lock_mhz:,.0f} MHz{whose}{part}"
    if is_capped and gpu.limit_lowered:
        lowered = f"lowered to {gpu.power_limit_w:g} W{' for a time' * gpu.limit_varied}"
        yield f"power limit was {lowered} {_whose_limit(gpu)}, and held the clock down"
    if gpu.slowed_by:
        yield f"clock was lowered by {' and '.join(gpu.slowed_by)}"
    is_low = top_mhz and clock_mhz and clock_mhz < _UNEXPLAINED_PART * top_mhz
    # A GPU with light work lowers its own clock.
    if is_low and gpu.sm_clock_loaded_mhz and not (is_locked or is_capped or gpu.slowed_by):
        yield "clock was low under load, and gpuhooks had not set it: ask the admins why"


def _lock(gpu: GpuReport) -> tuple[float | None, str]:
    locks = [(e.clock_mhz, e.sources.get("clock", JOB)) for e in gpu.timeline if e.clock_mhz]
    setting = gpu.settings.get("clock")
    if not gpu.timeline and setting and setting.applied and setting.applied.max_mhz:
        locks = [(setting.applied.max_mhz, JOB)]
    if not locks:
        return None, ""
    mhz, source = min(locks)
    for_a_time = " for a time" * (len({entry.clock_mhz for entry in gpu.timeline}) > 1)
    return mhz, f"{for_a_time} {_whose(gpu, 'clock', source)}"


def _whose_limit(gpu: GpuReport) -> str:
    if gpu.power_held_w:
        return _UNKNOWN_HAND
    limits = [(e.power_w, e.sources.get("power", JOB)) for e in gpu.timeline if e.power_w]
    return _whose(gpu, "power", min(limits)[1] if limits else JOB)


def _whose(gpu: GpuReport, name: str, source: str) -> str:
    if source == JOB and (setting := gpu.settings.get(name)) and setting.source == "default":
        return _SITES_DEFAULT
    return _WHOSE.get(source, _UNKNOWN_HAND)
