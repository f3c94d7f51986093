"""Where a job's phases go above the charts, in the units of their SVG."""

from __future__ import annotations

from dataclasses import dataclass

from gpuhooks.analysis.report.html.charts import WIDTH, x_of
from gpuhooks.analysis.report.model import JobReport

_MAX_PHASES, _MAX_LANES, _MAX_EDGES = 500, 5, 12
_OUTLINE_PIXEL = 10  # The table's drawing of a phase is a tenth as wide.

Stretch = tuple[float, float]


@dataclass
class DrawnPhase:
    number: int  # Its row in the table.
    name: str
    stretches: list[Stretch]
    lane: int | None = None

    def path(self, y: float, height: float) -> str:
        return _boxes(self.stretches, y, height)

    @property
    def outline(self) -> str:
        return _boxes(_merged(self.stretches, _OUTLINE_PIXEL), 0, 1)


class Lanes:
    """Phases share a lane unless they overlap."""

    def __init__(self, report: JobReport) -> None:
        def x(unix_time: float) -> float:
            return x_of(unix_time - report.started_at, report.duration_s)

        self.phases = [
            DrawnPhase(number, phase.name, _merged([(x(a), x(b)) for a, b in phase.spans], 1))
            for number, phase in enumerate(report.phases[:_MAX_PHASES], 1)
        ]
        taken: list[set[int]] = [set() for _ in range(_MAX_LANES)]
        for phase in self.phases:
            used = {at for a, b in phase.stretches for at in range(round(a), round(b))}
            phase.lane = next((at for at, its in enumerate(taken) if not its & used), None)
            if phase.lane is not None:
                taken[phase.lane] |= used
        lanes = [phase.lane for phase in self.phases if phase.lane is not None]
        self.count = max(lanes, default=-1) + 1
        self.left_out = len(report.phases) - len(lanes)
        edges = {at for phase in self.phases for stretch in phase.stretches for at in stretch}
        self.edges = sorted(edges) if len(edges) <= _MAX_EDGES else []


def _merged(stretches: list[Stretch], pixel: float) -> list[Stretch]:
    """None is narrower than a pixel, or closer than that to the next."""
    found: list[Stretch] = []
    for left, right in stretches:
        if found and left - found[-1][1] < pixel:
            left = found.pop()[0]
        left = min(left, WIDTH - pixel)
        found.append((left, round(max(right, left + pixel), 1)))
    return found


def _boxes(stretches: list[Stretch], y: float, height: float) -> str:
    return "".join(f"M{a:g},{y:g}H{b:g}v{height:g}H{a:g}Z" for a, b in stretches)
