"""Makes room in marks.jsonl, by putting one line in the place of many spans of a phase.

A fold keeps their time, their energy and their metrics. Only when each span began is lost.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpuhooks.records import marks
from gpuhooks.records.marks import Fold, Mark
from gpuhooks.system import schema
from gpuhooks.system.data import replace

_MAX_PHASES, _MAX_FOLDS = 256, 64  # the second is for each phase
# The latest marks stay as they are, since a slower rank's may yet come in between them.
_RECENT_S, _MAX_RECENT = 2.0, 200


def folded(lines: Iterable[bytes], room: int) -> list[bytes]:
    """The same in about `room` bytes, if that can be. A phase that takes little is left alone."""
    found = [(mark, line) for line in dict.fromkeys(lines) if (mark := marks.parse(line))]
    found.sort(key=lambda pair: pair[0].elapsed_s)
    since_s = found[-1][0].elapsed_s - _RECENT_S if found else 0
    most_recent = min(_MAX_RECENT, room // 2**10)
    kept: list[tuple[Mark, bytes]] = []
    phases: dict[str | None, list[tuple[Mark, bytes]]] = {}
    lost: Mark | None = None
    for position, (mark, line) in enumerate(found):
        is_recent = mark.elapsed_s > since_s and len(found) - position <= most_recent
        if mark.kind == marks.FULL:
            lost = lost or mark
        elif mark.kind == marks.PROVENANCE or (is_recent and not mark.fold):
            kept.append((mark, line))
        elif mark.name in phases or mark.name is None or len(phases) < _MAX_PHASES:
            phases.setdefault(mark.name, []).append((mark, line))
        else:
            lost = lost or Mark(marks.FORMAT, marks.FULL, mark.elapsed_s)
    room -= _size(kept)
    for done, own in enumerate(sorted(phases.values(), key=_size)):
        if _size(own) > (share := room // (len(phases) - done)):
            own = [(mark, _line(mark)) for mark in _fold_phase([mark for mark, _ in own], share)]
        room -= _size(own)
        kept += own
    kept.sort(key=lambda pair: pair[0].elapsed_s)
    return [_line(lost)] * bool(lost) + [line for _, line in kept]


def _line(mark: Mark | None) -> bytes:
    return schema.dumps(mark).encode()


def _size(own: Iterable[tuple[Mark, bytes]]) -> int:
    return sum(len(line) for _, line in own)


def _fold_phase(own: Sequence[Mark], room: int) -> list[Mark]:
    """Like the report, this lets a span last from the ranks' first start to their last stop."""
    folds: list[Mark] = []
    unpaired: list[Mark] = []
    span: list[Mark] = []
    depth = 0
    for mark in own:
        if mark.fold:
            folds.append(mark)
        elif mark.kind == marks.METRIC:
            folds.append(_metrics_of([mark]))
        elif mark.kind == marks.STOP and not depth:  # its start may be on another node
            unpaired.append(mark)
        else:
            span.append(mark)
            depth += 1 if mark.kind == marks.START else -1
            if not depth:
                folds.append(_whole(span))
                span = []
    if span:  # Ranks that overlap can keep one span open for the whole job.
        folds.append(_metrics_of(span))
        starts = [mark for mark in span if mark.kind == marks.START][:depth]
        unpaired += [replace(mark, metrics={}, rates=None) for mark in starts]
    if not (folds := [mark for mark in folds if mark.metrics or _fold_of(mark).spans]):
        return unpaired
    count = max(1, min(_MAX_FOLDS, room // (2 * len(_line(folds[0])))))
    first_s, last_s = min(m.elapsed_s for m in folds), max(m.elapsed_s for m in folds)
    periods: dict[int, list[Mark]] = {}
    for mark in folds:
        period = int(count * (mark.elapsed_s - first_s) / (last_s - first_s + 1e-3))
        periods.setdefault(period, []).append(mark)
    return [*map(_merged, periods.values()), *unpaired]


def _fold_of(mark: Mark) -> Fold:
    return mark.fold or Fold(mark.elapsed_s, given=dict.fromkeys(mark.metrics, 1))


def _metrics_of(some: Sequence[Mark]) -> Mark:
    """A fold with their metrics, and with no span yet."""
    sums: dict[str, float] = {}
    rates: set[str] = set()
    fold = Fold(some[0].elapsed_s)
    for mark in some:
        for name, value in mark.metrics.items():
            sums[name] = max(-marks.MAX_VALUE, min(marks.MAX_VALUE, sums.get(name, 0) + value))
            fold.given[name] = fold.given.get(name, 0) + _fold_of(mark).given[name]
            if mark.is_rate(name):
                rates.add(name)
    return Mark(marks.FORMAT, marks.FOLD, fold.until_s, 0, some[0].name, sums, [*rates], fold=fold)


def _whole(span: Sequence[Mark]) -> Mark:
    fold = _fold_of(whole := _metrics_of(span))
    fold.spans, fold.until_s = 1, span[-1].elapsed_s
    fold.open_s = fold.until_s - whole.elapsed_s
    firsts = {uuid: mark for mark in reversed(span) for uuid in mark.counters_mj}
    for uuid, last in {uuid: mark for mark in span for uuid in mark.counters_mj}.items():
        first = firsts[uuid]
        rise_mj = last.counters_mj[uuid] - first.counters_mj[uuid]
        if rise_mj >= 0 and last is not first:
            fold.energy_mj[uuid], fold.counted_s[uuid] = rise_mj, last.elapsed_s - first.elapsed_s
    return whole


def _merged(some: Sequence[Mark]) -> Mark:
    fold = _fold_of(merged := _metrics_of(some))
    if timed := [mark for mark in some if _fold_of(mark).spans]:
        merged.elapsed_s = timed[0].elapsed_s
    for part in map(_fold_of, timed):
        fold.until_s = max(fold.until_s, part.until_s)
        fold.spans += part.spans
        fold.open_s += part.open_s
        for uuid, rise_mj in part.energy_mj.items():
            fold.energy_mj[uuid] = min(2**63, fold.energy_mj.get(uuid, 0) + rise_mj)
            fold.counted_s[uuid] = fold.counted_s.get(uuid, 0) + part.counted_s[uuid]
    fold.open_s = round(min(fold.open_s, fold.until_s - merged.elapsed_s), 6)
    fold.counted_s = {uuid: round(min(s, fold.open_s), 6) for uuid, s in fold.counted_s.items()}
    return merged
