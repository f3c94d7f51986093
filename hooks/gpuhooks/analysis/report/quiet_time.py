"""The findings `idle` and `holding`: when a GPU's quiet time is too much, and what may cure it."""

from __future__ import annotations

from dataclasses import replace

from gpuhooks.analysis.report.evidence import Evidence, wasted
from gpuhooks.analysis.report.place import Place
from gpuhooks.records import quiet
from gpuhooks.records.gpu_totals import HOLDING_MIB, PAUSE_S, START_UP_S, Quiet, Spent, Stat

# Checkpoints and evaluation take up to a fifth of a healthy job. Nothing needs a GPU in the tail.
_NOTABLE_PART, _NOTABLE_TAIL_PART, _NOTABLE_STRETCH_S = 0.2, 0.1, 1800
_SHORTEST_S = 5  # a short job's tail counts once it is twice as long as its work
_NEXT_TO_ALL = 0.98
_AT_WORK_CPUS = 0.5

# Each pair is for a GPU without and with the job's memory on it.
_NEVER = "allocated, but no work was seen", "memory was held, but no work was done"
_HARDLY = (
    "allocated, but next to no work was seen",
    "memory was held, but next to no work was done",
)
_TAIL = "went quiet, and did no more work", "went quiet, and went on holding memory"
_START_UP = "waited long for its first work", "held memory long before its first work"
_PAUSES = "paused again and again", "paused again and again, holding memory"
_PART = "unused for part of the job", "memory was held with no work for part of the job"


def findings(place: Place, pauses_s: float | None = None) -> list[Evidence]:
    """Where another finding is about the pauses, `pauses_s` is what that leaves of them."""
    seen, split = place.seen, place.split
    if not seen.worked_s:
        if place.is_running and seen.measured_s < PAUSE_S:
            return []
        return of_all(place, _NEVER, _no_work_advice(place))
    pauses_s = split.pauses_s if pauses_s is None else pauses_s
    before_s = pauses_s + (split.start_up_s if split.start_up_s >= START_UP_S else 0)
    is_long = split.tail_s >= _least_tail_s(place)
    has_tail = is_long and split.tail_s >= min(
        _NOTABLE_TAIL_PART * seen.measured_s, _NOTABLE_STRETCH_S
    )
    had_stretch = seen.longest_quiet_s >= _NOTABLE_STRETCH_S
    if has_tail and split.tail_s > pauses_s and not (had_stretch or _adds_up(place, before_s)):
        return _of_tail(place)
    if seen.measured_s >= PAUSE_S and quiet.quiet_s(seen) >= _NEXT_TO_ALL * seen.measured_s:
        return of_all(place, _HARDLY, _no_work_advice(place))
    # The tail of a job that keeps pausing is one more pause.
    counted_s = before_s + (split.tail_s if is_long or 2 * pauses_s >= split.tail_s else 0)
    return _of_parts(place) if has_tail or had_stretch or _adds_up(place, counted_s) else []


def _least_tail_s(place: Place) -> float:
    return PAUSE_S if place.is_running else min(PAUSE_S, max(_SHORTEST_S, 2 * place.seen.worked_s))


def _adds_up(place: Place, seconds: float) -> bool:
    measured_s, start_up_s = place.seen.measured_s, place.split.start_up_s
    if seconds >= START_UP_S:
        return seconds >= _NOTABLE_PART * measured_s
    return seconds >= max(PAUSE_S, (measured_s - start_up_s) / 2)


def _of_tail(place: Place) -> list[Evidence]:
    tail = place.seen.quiet
    # To write out results for a minute or two is not worth a job of its own.
    is_brief = tail.seconds < START_UP_S and _cpus_worked(tail.cpus_busy)
    return [replace(e, harmless=is_brief) for e in _by_memory(tail, _TAIL, _tail_advice(place))]


def _of_parts(place: Place) -> list[Evidence]:
    """Of the parts that count, the largest decides the advice."""
    split, seen = place.split, place.seen
    start_up_s = split.start_up_s if split.start_up_s >= START_UP_S else 0
    tail_s = split.tail_s if split.tail_s >= _least_tail_s(place) else 0
    texts, largest_s = _PART, max(start_up_s, split.pauses_s, tail_s)
    if split.pauses_s == largest_s:
        advice: str | None = _pause_advice(place)
        texts = _PAUSES if seen.longest_quiet_s < split.pauses_s / 2 else _PART
    elif start_up_s == largest_s:
        advice = "prepare data and software in a job without a GPU, and start this one after it"
        texts = _START_UP if split.start_up_s >= 0.9 * quiet.quiet_s(seen) else _PART
    else:
        advice = _tail_advice(place)
    found = of_all(place, texts, advice)
    return [
        replace(e, percent=(100 * (e.seconds or 0) / seen.measured_s, "of the time")) for e in found
    ]


def _cpus_worked(cpus_busy: Stat) -> bool:
    return (cpus_busy.mean or 0) >= _AT_WORK_CPUS


def _no_work_advice(place: Place) -> str | None:
    seen = place.seen
    if _cpus_worked(seen.quiet.plus(seen.short_quiet).plus(seen.long_quiet).cpus_busy):
        return (
            "its CPUs worked meanwhile: check that the program computes on the GPU, "
            "or run it in a job without one"
        )
    return "ask for a GPU only while there is work for it" if place.ended_well else None


def _tail_advice(place: Place) -> str | None:
    if not _cpus_worked(place.seen.quiet.cpus_busy):
        ended_well = "end the job when its GPU work is done, and do the rest in a job without a GPU"
        return ended_well if place.ended_well else None
    advice = "its CPUs went on working: if that takes long, do it in a job without a GPU"
    # A rank that waits for a dead peer keeps its core full too. The TaskEpilog knows no ending.
    facts, node = place.node.slurm, place.node
    has_ending = (facts and facts.state) or node.exit_code or node.exit_signal or node.ended_by
    if place.is_running or (has_ending and not place.ended_well):
        return f"{advice}; if none was due, look for a process that spins as it waits"
    return advice


def _pause_advice(place: Place) -> str:
    cpus_busy = place.seen.short_quiet.cpus_busy.plus(place.seen.long_quiet.cpus_busy)
    if place.fills_its_cpus(cpus_busy.mean):
        return "all its CPUs were busy in the pauses: ask for more CPUs, with --cpus-per-task"
    if _cpus_worked(cpus_busy):
        return "its CPUs worked in the pauses: do that work while the GPU computes, or in parallel"
    waited = "its CPUs rested too, so " if cpus_busy.weight else ""
    return f"{waited}find what it waits for between bursts: files, the network, or a person"


def of_all(place: Place, texts: tuple[str, str], advice: str | None) -> list[Evidence]:
    """All the GPU's quiet time, which is what `usage` calls wasted."""
    seen = place.seen
    whole = seen.long_quiet.plus(seen.short_quiet).plus(seen.quiet)
    # A record before 0.4 has only the length of its short stretches.
    if (rest_s := quiet.quiet_s(seen) - whole.seconds) > place.node.interval_s:
        # One before 0.3 has only the memory of the whole GPU.
        held = seen.held_mib if seen.held_mib.weight else seen.stats.get("memory_used_mib", Stat())
        held_mib = round(held.mean or 0)
        (whole.holding if held_mib >= HOLDING_MIB else whole.idle).add(rest_s, 0)
        whole.idle.joules = whole.holding.joules = 0
        whole.memory_peak_mib = max(whole.memory_peak_mib, held_mib)
    return _by_memory(whole, texts, advice)


def _by_memory(time: Quiet, texts: tuple[str, str], advice: str | None) -> list[Evidence]:
    """A job that holds memory has had a moment without, at its start and its end."""

    def is_told(part: Spent) -> bool:
        is_most = 2 * part.seconds >= time.seconds > 0
        return is_most or part.seconds > max(PAUSE_S, time.seconds / 10)

    idle = wasted("idle", texts[0], time.idle, advice)
    holding = wasted("holding", texts[1], time.holding, advice)
    holding.facts = {"memory_mib": time.memory_peak_mib}
    return [idle] * is_told(time.idle) + [holding] * is_told(time.holding)
