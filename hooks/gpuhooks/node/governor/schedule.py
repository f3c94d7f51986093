"""When the governor measures what. Every node of a job works out the same slots by itself.

Time is cut into slots of one window each. In a cycle, one slot at the reference is followed by two
probes, which go down a fixed ladder. A node may pass over a probe, but it never tries another clock
in its place, and it never probes in a slot of the reference.
"""

from __future__ import annotations

import math
import zlib

from gpuhooks.policy.plan import Governing

_CYCLE, _RUNGS = 12, 8
_CHECK_EVERY = 2 * _CYCLE  # then even a settled node is at the reference


class Schedule:
    def __init__(self, terms: Governing, job_id: str) -> None:
        self._window_s = terms.window_s
        # Jobs take their turns at different times, so that a site's power does not swing.
        self._offset_s = zlib.crc32(job_id.encode()) / 2**32 * _CHECK_EVERY * terms.window_s
        clocks, top = terms.clocks_mhz, terms.top_mhz
        # The best clock is mostly among the first rungs, so those are closer together.
        wanted = (top - (top - clocks[0]) * (n / _RUNGS) ** 1.2 for n in range(1, _RUNGS + 1))
        self.ladder = [min(clocks, key=lambda mhz: abs(mhz - each)) for each in wanted]

    def slot(self, unix_time: float) -> int:
        return math.floor((unix_time - self._offset_s) / self._window_s)

    def end_of(self, slot: int) -> float:
        return (slot + 1) * self._window_s + self._offset_s

    def is_check(self, slot: int) -> bool:
        return slot % _CHECK_EVERY == 0

    def rung(self, slot: int) -> int | None:
        """None in a slot of the reference."""
        turn, place = divmod(slot % _CYCLE, 3)
        return self.ladder[2 * turn + place - 1] if place else None
