"""The part of totals.json about how a job has been using one GPU of late."""

from __future__ import annotations

from gpuhooks.records.gpu_totals import Stat
from gpuhooks.system.data import dataclass, field

NOW_S, FADES_S = 10.0, 300.0


@dataclass
class Recent:
    # Means over the last NOW_S. A single reading is a glance, which may fall between two bursts.
    use_pct: float | None = None
    power_w: float | None = None
    # A reading loses weight with its age, down to 1/e after FADES_S.
    fading_use_pct: Stat = field(default_factory=Stat)
