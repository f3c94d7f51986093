"""A chart's upright axis."""

from __future__ import annotations

import math


class Scale:
    """From zero to a round number that is at least `peak`."""

    def __init__(self, peak: float) -> None:
        peak = peak if peak > 0 else 1
        power = 10.0 ** math.floor(math.log10(peak / 4))
        self._step = next(n * power for n in (1, 2, 2.5, 5, 10) if n * power >= peak / 4)
        self._steps = math.ceil(peak / self._step)
        self.top = self._step * self._steps

    def pct(self, value: float) -> float:
        return round(100 * min(1, max(0, value / self.top)), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Each has its height as a percentage, and its label."""
        values = (n * self._step for n in range(self._steps + 1))
        size, unit = (1e6, "M") if self.top >= 1e6 else (1e3, "k") if self.top >= 1e4 else (1, "")
        return [(self.pct(v), f"{v / size:,g}{unit if v else ''}") for v in values]
