"""Tells GPUs apart in a log of `--query-gpu` that names none: they take turns, in a fixed order."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Callable, Iterator

from gpuhooks.analysis.convert import query_gpu
from gpuhooks.analysis.convert.log_reader import Row
from gpuhooks.system.errors import InputError

_LOOK_AHEAD, _MAX_GPUS = 1000, 32
_MAX_TURN_S = 0.25  # from one GPU's row to the next one's
_MIN_INTERVAL_S = 0.01  # Rows that all come faster may be a single round.
_MAX_ODD_ROUNDS = 5


def told_apart(
    rows: Iterator[Row], reader: query_gpu.Reader, count: int | None, warn: Callable[[str], None]
) -> Iterator[Row]:
    """Such a GPU is called #1, #2 and so on. Its index stays unknown, since `-i` may choose any."""
    marked = ((row, reader.headers, reader.skipped) for row in rows)
    first = list(itertools.islice(marked, _LOOK_AHEAD))
    unnamed = [(row, header) for row, header, _ in first if row.gpu is None and not row.name]
    if count and not unnamed:
        raise InputError(f"{reader.path}: its rows name their GPUs, so leave out --gpus")
    if unnamed and not count:
        count = _by_times(unnamed, reader.path) or _by_headers(unnamed)
        if not count:
            warn("the rows name no GPU, so the figures are of all together (see --gpus)")
    turn, under, odd_rounds, skipped_before = 0, -1, 0, 0
    times: collections.deque[float] = collections.deque(maxlen=(count or 0) + 1)
    for row, header, skipped in itertools.chain(first, marked):
        if row.gpu is not None or row.name:
            yield row
            continue
        if header != under:
            turn, under = 0, header
        elif skipped > skipped_before and row.date is None and (count or 0) > 1:
            raise InputError(
                f"{reader.path}: its rows have neither a GPU nor a time, and a line among them may "
                f"have been a GPU's turn: remove it, or its round ({'; '.join(reader.why_skipped)})"
            )
        skipped_before = skipped
        if count and (seconds := _seconds(row)) is not None:
            times.append(seconds)
            if turn >= count > 1 and not turn % count:
                *within, between = _gaps(list(times))
                odd_rounds = odd_rounds + 1 if between < max(within, default=0) else 0
            if odd_rounds > _MAX_ODD_ROUNDS:
                raise InputError(
                    f"{reader.path}: its rows name no GPU, and by {row.date} "
                    f"{int(seconds % 86400 // 3600):02}:{int(seconds % 3600 // 60):02} they don't "
                    f"come in rounds of {count}: split the file there, or give another --gpus N"
                )
        yield row._replace(name=f"#{turn % count + 1}" if count else "all")
        turn += 1


def _seconds(row: Row) -> float | None:
    return (
        row.date.toordinal() * 86400 + row.time_s if row.date and row.time_s is not None else None
    )


def _gaps(times: list[float]) -> list[float]:
    return [round(later - earlier, 3) for earlier, later in zip(times, times[1:])]


def _by_times(rows: list[tuple[Row, int]], path: str) -> int | None:
    """The rows of one round come close together, and then nvidia-smi sleeps."""
    times = [seconds for row, _ in rows if (seconds := _seconds(row)) is not None]
    if not (gaps := _gaps(times)):
        return None
    for count in range(2, min(_MAX_GPUS, len(gaps)) + 1):
        rounds = [gaps[at : at + count] for at in range(0, len(gaps) - count + 1, count)]
        # One long gap alone may be a pause between two runs.
        turn_s = _MAX_TURN_S if rounds[1:] else 5 * _MIN_INTERVAL_S
        fits = sum(max(each[:-1]) < min(turn_s, each[-1] / 2) for each in rounds)
        if fits >= 0.8 * len(rounds):
            return count
    usual = statistics.median(gaps)
    short, long = sum(gap < usual / 3 for gap in gaps), sum(gap > usual * 3 for gap in gaps)
    is_even = max(short, long) <= max(1, len(gaps) / 40)
    if usual >= _MIN_INTERVAL_S and (is_even or min(gaps) > _MAX_TURN_S):
        return 1
    raise InputError(
        f"{path}: its rows name no GPU, and their times don't show how many take turns: "
        "say so with --gpus N"
    )


def _by_headers(rows: list[tuple[Row, int]]) -> int | None:
    """A loop in the shell prints the header before each round. The last round may be cut."""
    *sizes, last = collections.Counter(header for _, header in rows).values()
    if len(rows) == 1:
        return 1
    is_loop = len(sizes) > 1 and len(set(sizes)) == 1  # Two headers may be two runs.
    return sizes[0] if is_loop and last <= sizes[0] <= _MAX_GPUS else None
