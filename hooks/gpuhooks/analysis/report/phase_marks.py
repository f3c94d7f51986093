"""Pairs the marks of all a job's nodes into phases. Times count from the first node's Prolog."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuhooks.analysis.report.energy_curve import Span
from gpuhooks.records import marks
from gpuhooks.records.marks import Fold, Mark

_MAX_PHASES = 200


class Timed(NamedTuple):
    time: float
    node: str
    mark: Mark


class Folded(NamedTuple):
    """Many early spans of a long job, of which only the sums were kept."""

    window: Span
    fold: Fold


@dataclass
class Marked:
    """One phase, as its marks have it."""

    name: str
    spans: list[Span] = field(default_factory=list)
    folds: dict[str, list[Folded]] = field(default_factory=dict)  # by node
    marks: list[Timed] = field(default_factory=list)
    starts: int = 0  # No stop has answered these yet. Every rank may mark the same phase.
    since: float = 0.0

    def parts(self, node: str | None = None) -> tuple[list[Span], list[Folded]]:
        """Each node folds its marks when it must, so a span may be whole on one and folded on
        another. A node with no folds of its own goes by the node that has folded the most."""
        if not self.folds:
            return self.spans, []
        most = max(self.folds.values(), key=lambda its: sum(each.fold.open_s for each in its))
        folds = self.folds.get(node or "", most)
        return _outside(self.spans, [each.window for each in folds]), folds

    @property
    def all_spans(self) -> list[Span]:
        spans, folds = self.parts()
        return sorted([*spans, *(each.window for each in folds)])

    @property
    def seconds(self) -> float:
        spans, folds = self.parts()
        return sum(end - start for start, end in spans) + sum(each.fold.open_s for each in folds)

    @property
    def times(self) -> int:
        spans, folds = self.parts()
        return len(spans) + sum(each.fold.spans for each in folds)


def pair(timeline: Sequence[Timed], end: float, problems: list[str]) -> list[Marked]:
    found: dict[str, Marked] = {}
    for timed in timeline:
        time, node, mark = timed
        if mark.name is None or mark.kind not in (marks.START, marks.STOP, marks.FOLD):
            continue
        phase = found.setdefault(mark.name, Marked(mark.name))
        phase.marks.append(timed)
        if fold := mark.fold:
            if fold.spans:
                window = time, time + fold.until_s - mark.elapsed_s
                phase.folds.setdefault(node, []).append(Folded(window, fold))
        elif mark.kind == marks.START:
            if not phase.starts:
                phase.since = time
            phase.starts += 1
        elif not phase.starts:
            problems.append(f"{mark.name} was stopped without a start")
        else:
            phase.starts -= 1
            if not phase.starts:
                phase.spans.append((phase.since, time))
    for phase in found.values():
        if phase.starts:
            phase.spans.append((phase.since, max(phase.since, end)))
    paired = [phase for phase in found.values() if phase.spans or phase.folds]
    if paired[_MAX_PHASES:]:
        problems.append(f"only the first {_MAX_PHASES} of {len(paired)} phases are given")
    return paired[:_MAX_PHASES]


def _outside(spans: Sequence[Span], windows: Sequence[Span]) -> list[Span]:
    """What the windows leave of the spans. Both are in order."""
    ends, left = [end for _, end in windows], []
    for start, end in spans:
        at, since = bisect.bisect_right(ends, start), start
        while at < len(windows) and windows[at][0] < end:
            if since < windows[at][0]:
                left.append((since, windows[at][0]))
            since, at = windows[at][1], at + 1
        if since < end or since == start:
            left.append((since, end))
    return left
