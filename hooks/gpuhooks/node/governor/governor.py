"""Goes through the schedule: it takes in each tick, and says which clock the GPUs should have."""

from __future__ import annotations

from gpuhooks.node.governor import choice
from gpuhooks.node.governor.account import Account, describe
from gpuhooks.node.governor.choice import Point
from gpuhooks.node.governor.progress import Sample, is_faint, mean_of
from gpuhooks.node.governor.schedule import Schedule
from gpuhooks.node.governor.work import Work
from gpuhooks.policy.plan import Governing
from gpuhooks.records import governor as states
from gpuhooks.records.governor import Receipt
from gpuhooks.system.data import dataclass

_SETTLE = 0.2  # of a window. A change takes up to 0.5 s, and power is a mean over a second.
_LEAST_TICKS, _LEAST_REFERENCES, _MAX_WORKS = 2, 3, 6
_SURE, _MOST_PROBES = 0.008, 2  # a rung is done at this standard error, or this many windows
_HEADROOM = 0.9  # of the bound. The rest is for probes, and for the counters' own error.
# After these, it holds the best clock so far between the probes that are left.
_SURVEY_WINDOWS = 28
_UNNOTICED = 0.4  # of a window: how long a change of the work may run at the old clock
_OBEYS_MHZ = 30


@dataclass
class _Locked:
    """A stretch at a lower clock. The next window of the reference shows whether it counts."""

    mhz: int
    seconds: float
    window: Sample
    speed: float
    is_probe: bool


class Governor:
    def __init__(self, terms: Governing, job_id: str, receipt: Receipt, now: float) -> None:
        """All its times are Unix times. Of an earlier governor's work, only the receipt is kept."""
        self._terms, self._schedule, self.receipt = terms, Schedule(terms, job_id), receipt
        self._account = Account(receipt, terms.window_s)
        self._works: list[Work] = []
        self._work: Work | None = None  # which the last window of the reference showed
        self._pending: list[_Locked] = []
        self._strangers = 0  # windows of the reference in a row that fitted no known work
        self._host_w = 0.0
        self._ticks: list[Sample] = []
        self._why_missed: str | None = None
        self._slot, self._since = self._schedule.slot(now), now
        self._first_slot = self._slot
        self._usable_from = self._ticked_at = now
        receipt.clock_mhz, receipt.state = None, states.WATCHING

    @property
    def clock_mhz(self) -> int | None:
        """None is the reference."""
        return self.receipt.clock_mhz

    @property
    def due(self) -> float:
        return self._schedule.end_of(self._slot)

    def changed(self, now: float) -> None:
        """The driver has only now been given the clock, so the ticks so far are not of it."""
        self._ticks.clear()
        self._usable_from = max(self._usable_from, now + self._terms.window_s * _SETTLE / 2)

    def take(self, now: float, tick: Sample) -> None:
        began, self._ticked_at = self._ticked_at, now
        if began < self._usable_from:
            return
        self._ticks.append(tick)
        self._host_w += ((tick.host_w or 0) - self._host_w) * (0.05 if self._host_w else 1)
        mhz, work = self.clock_mhz, self._work
        if mhz and tick.clock_mhz > mhz + _OBEYS_MHZ and any(tick.busy):
            self.doubt(now, states.UNSET)
        elif mhz and work and work.has_left(tick, mhz, is_tick=True):
            self.doubt(now, states.WATCHING, tick)

    def missed(self, now: float, why: str) -> None:
        """A tick that tells nothing. A window that is left with too few ends in doubt."""
        self._ticked_at = now
        self._why_missed = why if self._slot > self._first_slot else None  # GPM's first has nothing

    def write_off(self, seconds: float, mhz: int, power_w: float) -> None:
        """Time at a lower clock that no governor watched."""
        slowest = min(1, mhz / (self.receipt.reference_mhz or self._terms.top_mhz))
        self._account.spend(seconds, slowest)
        self._account.doubted(seconds, slowest, power_w)
        self.receipt.state_s[states.UNREAD] = self.receipt.state_s.get(states.UNREAD, 0) + seconds

    def finish(self, now: float) -> None:
        """The job has ended. What it was doing at that moment stays in the receipt."""
        mhz, state = self.clock_mhz, self.receipt.state
        self.doubt(now, state)
        self.receipt.clock_mhz = mhz

    def doubt(self, now: float, why: str, seen: Sample | None = None) -> None:
        """Go back to the reference at once, and stay there until the work is known again."""
        ticks, work, mhz = self._ticks[:-1], self._work, self.clock_mhz
        seconds, self._ticks = self._pass(now, was_set=why != states.UNSET), []
        if mhz and work:
            sure_s = max(0, seconds - _UNNOTICED * self._terms.window_s) if ticks else 0
            if ticks:
                self._add_locked(sure_s, mhz, mean_of(ticks), work)
            self._write_off(seconds - sure_s, mhz, work, seen)
        else:
            self._account.spend(seconds, 1)
        self._settle(has_kept=False)
        self._work = None
        self._set(now, None, why)

    def advance(self, now: float) -> None:
        """Call it at `due`, or as soon after as may be."""
        if (slot := self._schedule.slot(now)) == self._slot:
            return
        ticks, mhz, work = self._ticks, self.clock_mhz, self._work
        is_whole = len(ticks) >= _LEAST_TICKS and slot == self._slot + 1
        window, why = mean_of(ticks) if is_whole else None, self._why_missed or self.receipt.state
        self._slot, self._why_missed = slot, None
        if mhz and work and (window is None or work.has_left(window, mhz, is_tick=False)):
            self._ticks = []
            self.doubt(now, states.WATCHING if window else why, window)
            return
        seconds, self._ticks = self._pass(now), []
        if mhz and work and window:
            self._add_locked(seconds, mhz, window, work)
        else:
            why = self._add_reference(window) if window else why
            self._account.spend(seconds, self._speed_left_by_others(window))
        self._account.close()
        if self._work:
            self._work.seconds += seconds
        self._set(now, *(self._next(self._work) if self._work and window else (None, why)))

    def _speed_left_by_others(self, window: Sample | None) -> float:
        """The bound is the whole job's, so what its other nodes cost it counts here too."""
        if not (self._terms.has_other_nodes and window and self._work):
            return 1
        return sum(speeds := self._work.speeds(window)) / len(speeds)

    def _pass(self, now: float, *, was_set: bool = True) -> float:
        receipt, seconds, self._since = self.receipt, max(0, now - self._since), now
        receipt.state_s[receipt.state] = receipt.state_s.get(receipt.state, 0) + seconds
        if was_set and (mhz := receipt.clock_mhz):
            receipt.clock_s[mhz] = receipt.clock_s.get(mhz, 0) + seconds
        return seconds

    def _set(self, now: float, mhz: int | None, state: str) -> None:
        if mhz != self.clock_mhz:
            self._usable_from = now + self._terms.window_s * _SETTLE
        self.receipt.clock_mhz, self.receipt.state = mhz, state

    def _add_locked(self, seconds: float, mhz: int, window: Sample, work: Work) -> None:
        speed = work.speed_in(window, mhz)
        self._account.spend(seconds, speed)
        self._account.measured(seconds, mhz, window, work, speed)
        self._pending.append(
            _Locked(mhz, seconds, window, speed, self.receipt.state == states.PROBING)
        )

    def _write_off(self, seconds: float, mhz: int, work: Work, seen: Sample | None = None) -> None:
        slowest = min(1, mhz / work.clock_mhz)
        # Every counter has fallen, and by more than the clock. Some work does have such a cliff.
        if seen and any(seen.busy) and not is_faint(seen) and max(work.speeds(seen)) < slowest:
            slowest = max(*work.speeds(seen), 0.01)
            work.strike(mhz, seen)
            self._account.stalled(seconds, slowest, seen.power_w, work.power_w)
        else:
            self._account.doubted(seconds, slowest, work.power_w)
        self._account.spend(seconds, slowest)

    def _settle(self, has_kept: bool) -> None:
        """A hold has been checked against its own past. A probe has nothing but its references."""
        work, pending, self._pending = self._work, self._pending, []
        for each in pending:
            if work and each.is_probe and not has_kept:
                self._account.spend(-each.seconds, each.speed)
                self._account.measured(-each.seconds, each.mhz, each.window, work, each.speed)
                self._write_off(each.seconds, each.mhz, work)

    def _add_reference(self, window: Sample) -> str:
        """Return why to stay at the reference, should this be no known work."""
        last, pending = self._work, self._pending
        work = next((its for its in (last, *self._works) if its and its.is_reference(window)), None)
        has_kept = bool(work and work.add_reference(window)) and work is last
        self._settle(has_kept)
        self._work, self._strangers = work, 0 if work else self._strangers + 1
        if work:
            for each in pending if has_kept else ():
                work.add(each.mhz, each.window)
            return states.WATCHING
        if not any(window.busy):
            return states.IDLE
        if is_faint(window):
            return states.FAINT
        if len(self._works) >= _MAX_WORKS:
            self._works.remove(min(self._works, key=lambda each: each.seconds))
        others = self._terms.slowdown if self._terms.has_other_nodes else 0
        self._works.append(work := Work(window, others))
        self._work = work
        return states.WATCHING

    def _next(self, work: Work) -> tuple[int | None, str]:
        if work.references < _LEAST_REFERENCES:
            return None, states.UNSTEADY if self._strangers > 2 else states.WATCHING
        if not work.is_steady:
            return None, states.UNSTEADY
        terms, curve, rung = self._terms, work.curve(), self._schedule.rung(self._slot)
        is_young = work.seconds < _SURVEY_WINDOWS * terms.window_s
        # A verdict that nothing can be saved may be bad luck, and is tried again now and then.
        tries = 1 if work.best else min(int(work.seconds / terms.window_s / _SURVEY_WINDOWS), 6)
        wanted = self._wanted(work, curve, _MOST_PROBES if is_young else tries)
        if rung in wanted and rung and self._account.allows(terms.window_s, wanted[rung]):
            return rung, states.PROBING
        # A node that has finished early must not slow the probes of the job's other nodes.
        is_surveying = is_young and (wanted or terms.has_other_nodes)
        if is_surveying or any(each.is_probe for each in self._pending):
            return None, states.PROBING
        bound = _HEADROOM * terms.slowdown
        work.best = best = choice.choose(
            work.reference(), curve, terms.clocks_mhz, bound, self._host_w, work.best
        )
        if best is None:
            return None, states.NO_GAIN if all(p.agrees for p in curve[:1]) else states.DISAGREE
        # Enough is kept in hand to pay for noticing, a moment late, that the work has changed.
        if not self._account.allows(_UNNOTICED * terms.window_s, best / work.clock_mhz):
            return None, states.REPAYING
        # A clock that lies between two rungs is soon checked, since it has not been measured.
        is_new = len(self._pending) >= 4 and all(point.mhz != best for point in curve)
        is_check = self._schedule.is_check(self._slot) or (is_new and rung is None)
        return None if is_check else best, states.HOLDING

    def _wanted(self, work: Work, curve: list[Point], windows: int) -> dict[int, float]:
        """The rungs that are still to be tried, each with the least speed that it could leave."""
        # A probe that awaits its second reference is already a good guide to the next one.
        fresh = [Point(p.mhz, 1 / p.speed, work.scatter, p.window.power_w) for p in self._pending]
        fresh += [
            Point(mhz, 1 / max(speed, 0.01), 0, work.power_w)
            for mhz, speed in work.suspects.items()
        ]
        so_far = sorted({p.mhz: p for p in (*fresh, *curve)}.values(), key=lambda p: -p.mhz)
        done = {p.mhz for p in curve if p.error <= _SURE or p.windows >= windows}
        reference, bound = work.reference(), self._terms.slowdown
        return {
            mhz: choice.slowest(mhz, reference, so_far)
            for mhz in {*self._schedule.ladder} - done - work.cliffs
            if choice.is_worth_trying(mhz, reference, so_far, bound, self._host_w)
        }

    def describe(self) -> None:
        """Bring the receipt's curve up to date."""
        describe(self.receipt, self._works, self._terms.window_s, self._host_w)
