"""The part of totals.json about the node's meter. Users read it, so it has no raw reading."""

from __future__ import annotations

from gpuhooks.records.gpu_totals import Series
from gpuhooks.system.data import dataclass

COARSE_S = 10.0  # RAPL is shown only as whole watts over at least this long.


@dataclass
class MeterTotals:
    """What the whole node drew besides its GPUs. Times are since the job's Prolog."""

    source: str  # cray | acpi | grace | rapl
    covers: str  # node | cpus+memory | cpus
    has_cpus: bool = True  # which a GPU's counter has too, if that covers a module
    node_cpus: int | None = None  # counted in the same way as the job's
    joules: float = 0.0  # from `from_s` to `until_s`, which are equal until there are any
    from_s: float = 0.0
    until_s: float = 0.0
    # These are means over the sampler's windows.
    first_w: int = 0
    last_w: int = 0
    least_w: int = 0
    most_w: int = 0
    series: Series | None = None
    problem: str | None = None  # why a stretch is unknown, and with it the total
    last_error: str | None = None  # why the latest reading failed
