"""What the metrics must remember from one hook to the next. A reboot starts them afresh."""

from __future__ import annotations

from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.layout import Layout

BUCKETS_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


@dataclass
class Times:
    count: int = 0
    sum_s: float = 0.0
    within: dict[str, int] = field(default_factory=dict)  # by the bucket's upper bound

    def add(self, seconds: float) -> None:
        self.count += 1
        self.sum_s += seconds
        for bound in (f"{bound:g}" for bound in BUCKETS_S if seconds <= bound):
            self.within[bound] = self.within.get(bound, 0) + 1


@dataclass
class Counters:
    FORMAT = 1

    format: int = 1
    hooks: dict[str, Times] = field(default_factory=dict)
    refusals: int = 0
    last_tick: float | None = None  # Unix time
    # By "CLAIM UUID". An estimate can go down, which Prometheus would take for a restart.
    energy_j: dict[str, float] = field(default_factory=dict)


def load(layout: Layout) -> Counters:
    try:
        return schema.read(Counters, f"{layout.private}/counters.json", 2**24)
    except (FileNotFoundError, schema.Unreadable):  # Prometheus takes this for a restart
        return Counters()


def save(layout: Layout, counters: Counters) -> None:
    files.remove_unfinished(layout.private, "counters.json")
    files.write(f"{layout.private}/counters.json", schema.dumps(counters))
