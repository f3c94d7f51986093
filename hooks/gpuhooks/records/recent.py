"""The part of totals.json about how a job has been using one GPU of late."""

from __future__ import annotations

from gpuhooks.records.gpu_totals import Stat
from gpuhooks.system.data import dataclass, field

ROUND_S = 20.0  # at most, between a job's saves, and between its node's writes to the archive


@dataclass
class Recent:
    # These are of the last 10 to 30 s. A single reading may fall between two bursts.
    util_pct: float | None = None  # under MIG, which has none, the slices' SM activity
    power_w: float | None = None  # of the whole GPU
    stopped: bool = False  # the job's processes were, for most of that time
    # The part of a GPU that it left unused. A second's weight fades within some minutes.
    unused: Stat = field(default_factory=Stat)
