"""Which phases a job was in when each of its samples was taken."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from gpuhooks.analysis.convert.table import Cell
from gpuhooks.analysis.report import power
from gpuhooks.analysis.report.model import Phase
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import marks
from gpuhooks.system.text import printable


class OpenPhases:
    def __init__(self, run: Run, phases: Sequence[Phase]) -> None:
        self._zeros = {n.node: power.zero_time(n, run.folders[n.node]) for n in run.nodes}
        spans = [(a, b, phase.name, False) for phase in phases for a, b in phase.spans]
        # A fold keeps only sums, so within its window nobody knows when its phase was open.
        spans += [
            (round(zero + mark.elapsed_s, 3), round(zero + mark.fold.until_s, 3), mark.name, True)
            for node, zero in self._zeros.items()
            for mark in marks.read(run.folders[node])
            if mark.fold and mark.name
        ]
        # Of two phases that start together, the longer is the outer one.
        changes = [(a, True, -b, name, is_fold) for a, b, name, is_fold in spans if a < b]
        changes += [(b, False, 0, name, is_fold) for a, b, name, is_fold in spans if a < b]
        changes.sort()
        self._edges = [change[0] for change in changes]
        self._names: list[tuple[Cell, Cell]] = [(None, None)]
        opened: list[str] = []
        folded: list[str] = []
        for _, is_start, _, name, is_fold in changes:
            names = folded if is_fold else opened
            (names.append if is_start else names.remove)(name)
            sure = [printable(each) for each in opened if each not in folded]
            innermost = sure[-1] if sure and not folded else None
            self._names.append((innermost, " > ".join(sure + ["?"] * bool(folded)) or None))

    def at(self, node: str, elapsed_s: Cell) -> tuple[Cell, Cell]:
        """The innermost phase, and all of them from the outermost on."""
        if not isinstance(elapsed_s, (int, float)):
            return None, None
        return self._names[bisect.bisect_right(self._edges, self._zeros[node] + elapsed_s)]
