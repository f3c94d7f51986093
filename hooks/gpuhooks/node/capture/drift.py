"""The job's own settings that a GPU does not show. A lock's only witness is the clock."""

from __future__ import annotations

from collections.abc import Callable

from gpuhooks.hardware.readings import Reading, Reason
from gpuhooks.records.summary import JOB, InForce

_TOLERANCE_MHZ = 15
# At the start of a burst of work the clock dips, and the driver gives the reason a moment later.
# So a low clock counts once it has stood still for this long, or has wandered for longer.
_STILL_SAMPLES, _STILL_S, _WANDERING_SAMPLES = 3, 1.5, 10


class _Dip:
    def __init__(self, at_s: float, mhz: float) -> None:
        self.since_s, self.mhz, self.is_still = at_s, mhz, True
        self.samples = self.counted = 0

    def add(self, at_s: float, mhz: float) -> int:
        """Return how many more of its samples are now known to be drift."""
        self.samples += 1
        self.is_still &= abs(mhz - self.mhz) <= _TOLERANCE_MHZ
        enough = _STILL_SAMPLES if self.is_still else _WANDERING_SAMPLES
        if not self.counted and (self.samples < enough or at_s - self.since_s < _STILL_S):
            return 0
        new, self.counted = self.samples - self.counted, self.samples
        return new


class Drift:
    def __init__(self, is_ceiling: Callable[[float], bool]) -> None:
        self._is_ceiling = is_ceiling
        self._dips: dict[str, _Dip] = {}

    def add(self, counts: dict[str, int], in_force: InForce, reading: Reading, at_s: float) -> None:
        """Add to the number of samples in which each setting did not hold."""
        values = reading.values
        found = {
            name: self._of_clock(name, mhz, lowest, highest, reading, at_s)
            for name, mhz, lowest, highest in (
                ("clock", values.get("sm_clock_mhz"), in_force.clock_min_mhz, in_force.clock_mhz),
                (
                    "mem_clock", values.get("mem_clock_mhz"),
                    in_force.mem_clock_min_mhz, in_force.mem_clock_mhz,
                ),
            )
            if mhz is not None and lowest is not None and highest is not None
        }  # fmt: skip
        limit_w, wanted_w = reading.power_limit_w, in_force.power_w
        if limit_w is not None and wanted_w is not None:
            found["power"] = abs(limit_w - wanted_w) > 0.5 and not self._is_ceiling(limit_w)
        for name, samples in found.items():
            if samples and in_force.sources.get(name) == JOB:
                counts[name] = counts.get(name, 0) + samples

    def _of_clock(
        self, name: str, mhz: float, lowest: int, highest: int, reading: Reading, at_s: float
    ) -> int:
        is_low, reasons = mhz < lowest - _TOLERANCE_MHZ, reading.reasons
        if is_low and not reasons and reading.values.get("event_reasons") is not None:
            return self._dips.setdefault(name, _Dip(at_s, mhz)).add(at_s, mhz)
        if not (is_low and reasons == [Reason.IDLE]):  # which says nothing either way
            self._dips.pop(name, None)
        return mhz > highest + _TOLERANCE_MHZ
