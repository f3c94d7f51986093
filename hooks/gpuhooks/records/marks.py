"""marks.jsonl: what a job has said of itself, from Python, `mark` and `provenance`."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Sequence

from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field

FILE, FORMAT = "marks.jsonl", 1
START, STOP, METRIC, PROVENANCE = "start", "stop", "metric", "provenance"
# These two are never a job's own word.
FULL = "full"  # there was no room for some marks
FOLD = "fold"  # stands for many earlier marks of one phase, or of none, to make room
MAX_BYTES, MAX_NAME_CHARS, MAX_PATH_CHARS, MAX_METRICS = 2**20, 64, 512, 8
MAX_VALUE = 1e100  # no sum of them overflows
MAX_GPUS = 64
MAX_STORED_BYTES = 8 * MAX_BYTES  # A file is folded only when more comes after MAX_BYTES.
_RATE = (
    r"(?i)flops|throughput|bandwidth|(?<![a-z])(rate|[kmgt]?i?bps|[fq]ps)(?![a-z])"
    r"|(/|(?<![a-z])per.?)(s|sec|second)$"
)


@dataclass
class Fold:
    """A phase's whole spans on one node, from the mark's `elapsed_s` until `until_s`.

    The mark's metrics are sums, those of rates too.
    """

    until_s: float
    spans: int = 0
    open_s: float = 0.0  # their length, without the gaps between them
    # By UUID: the counter's rise, and the part of `open_s` in which that was read.
    energy_mj: dict[str, int] = field(default_factory=dict)
    counted_s: dict[str, float] = field(default_factory=dict)
    given: dict[str, int] = field(default_factory=dict)  # how many marks gave each metric


@dataclass
class Mark:
    format: int
    kind: str
    elapsed_s: float  # since the node's Prolog; in the drop folder, since its boot
    pid: int = 0
    name: str | None = None  # a phase, or the folder with the provenance
    metrics: dict[str, float] = field(default_factory=dict)
    # Version 0.3 takes a mark that has the keys below, and keeps none of them.
    rates: list[str] | None = None  # the metrics that are rates. None: their names decide.
    # By UUID, what the energy counters read. It may shape phases, and never the job's bill.
    counters_mj: dict[str, int] = field(default_factory=dict)
    fold: Fold | None = None

    def is_rate(self, metric: str) -> bool:
        return looks_like_a_rate(metric) if self.rates is None else metric in self.rates


def looks_like_a_rate(metric: str) -> bool:
    return bool(re.search(_RATE, metric))


def is_name(text: str | None, limit: int = MAX_NAME_CHARS) -> bool:
    return text is not None and text.isprintable() and 0 < len(text.strip()) <= len(text) <= limit


def parse(line: bytes) -> Mark | None:
    """None for anything that `gpuhooks mark` would not have written."""
    try:
        mark = schema.loads(Mark, line)
    except ValueError:
        return None
    named = {
        START: is_name(mark.name),
        STOP: is_name(mark.name),
        PROVENANCE: is_name(mark.name, MAX_PATH_CHARS),
        METRIC: mark.name is None,
        FULL: mark.name is None,
        FOLD: mark.name is None or is_name(mark.name),
    }
    sound = (
        mark.format == FORMAT
        and named.get(mark.kind)
        and 0 <= mark.elapsed_s < 1e10
        and (len(mark.metrics) <= MAX_METRICS or mark.kind == FOLD)
        and all(is_name(name) and abs(value) <= MAX_VALUE for name, value in mark.metrics.items())
        and len(mark.rates or ()) <= len(mark.metrics)
        and set(mark.rates or ()) <= mark.metrics.keys()
        and len(mark.counters_mj) <= MAX_GPUS
        and all(value >= 0 for value in mark.counters_mj.values())
        and (_is_sound(mark, mark.fold) if mark.fold else True)
        and (mark.kind == FOLD) == bool(mark.fold)
    )
    return mark if sound else None


def _is_sound(mark: Mark, fold: Fold) -> bool:
    return (
        mark.elapsed_s <= fold.until_s < 1e10
        and 0 <= fold.open_s <= fold.until_s - mark.elapsed_s + 1
        and fold.spans >= 0
        and fold.energy_mj.keys() == fold.counted_s.keys()
        and all(value >= 0 for value in (*fold.energy_mj.values(), *fold.counted_s.values()))
        and fold.given.keys() == mark.metrics.keys()
        and all(count > 0 for count in fold.given.values())
    )


def append(folder: str, marks: Sequence[Mark], readers: files.Readers) -> None:
    data = "".join(map(schema.dumps, marks)).encode()
    fd = files.open_to_append(os.path.join(folder, FILE), readers)
    try:
        if os.write(fd, data) < len(data):
            raise OSError(f"no room for the marks in {folder}")
    finally:
        os.close(fd)


def read(folder: str) -> list[Mark]:
    """A mark is there twice if its collector was killed, or the sampler and the Epilog raced.

    One of the kind FULL comes last.
    """
    try:
        lines = files.read(os.path.join(folder, FILE), MAX_STORED_BYTES).splitlines()
    except OSError as error:  # most jobs have no such file
        return [Mark(FORMAT, FULL, 0)] if error.errno == errno.EFBIG else []
    found = (mark for line in dict.fromkeys(lines) if (mark := parse(line)))
    return sorted(found, key=lambda mark: mark.kind == FULL)
