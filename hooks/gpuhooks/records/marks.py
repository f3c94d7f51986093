"""marks.jsonl: what a job has said of itself with `gpuhooks mark` and `gpuhooks provenance`."""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence

from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field

FILE, FORMAT = "marks.jsonl", 1
START, STOP, METRIC, PROVENANCE = "start", "stop", "metric", "provenance"
FULL = "full"  # the last line of a file that had no room for more; never a job's own word
MAX_BYTES, MAX_NAME_CHARS, MAX_PATH_CHARS, MAX_METRICS = 2**20, 64, 512, 8
MAX_VALUE = 1e100  # no sum of them overflows


@dataclass
class Mark:
    format: int
    kind: str
    elapsed_s: float  # since the node's Prolog; in the drop folder, since its boot
    pid: int = 0
    name: str | None = None  # a phase, or the folder with the provenance
    metrics: dict[str, float] = field(default_factory=dict)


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
    }
    sound = (
        mark.format == FORMAT
        and named.get(mark.kind)
        and 0 <= mark.elapsed_s < 1e10
        and len(mark.metrics) <= MAX_METRICS
        and all(is_name(name) and abs(value) <= MAX_VALUE for name, value in mark.metrics.items())
    )
    return mark if sound else None


def append(folder: str, marks: Sequence[Mark], readers: files.Readers) -> None:
    fd = files.open_to_append(os.path.join(folder, FILE), readers)
    try:
        room, lines = MAX_BYTES - os.fstat(fd).st_size, []
        for mark in marks:
            if room <= 0:
                break
            lines.append(schema.dumps(mark).encode())
            room -= len(lines[-1])
            if room <= 0:
                lines.append(schema.dumps(Mark(FORMAT, FULL, mark.elapsed_s)).encode())
        data = b"".join(lines)
        if os.write(fd, data) < len(data):
            raise OSError(f"no room for the marks in {folder}")
    finally:
        os.close(fd)


def read(folder: str) -> list[Mark]:
    """A mark is there twice if its collector was killed, or the sampler and the Epilog raced."""
    try:
        lines = files.read(os.path.join(folder, FILE), 2 * MAX_BYTES).splitlines()
    except OSError as error:  # most jobs have no such file
        return [Mark(FORMAT, FULL, 0)] if error.errno == errno.EFBIG else []
    return [mark for line in dict.fromkeys(lines) if (mark := parse(line))]
