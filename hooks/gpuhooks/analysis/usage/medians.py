"""The median of a fleet's figure without a few of its GPUs, for each of thousands of GPUs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable


class Medians:
    def __init__(self, values: Iterable[tuple[Hashable, float | None]]) -> None:
        """Each value comes after whose it is. Unknown ones are left out."""
        known = [(value, owner) for owner, value in values if value is not None]
        known.sort(key=lambda pair: pair[0])
        self._values = [value for value, _ in known]
        self._places = {owner: at for at, (_, owner) in enumerate(known)}

    def without(self, owners: Iterable[Hashable]) -> float | None:
        skipped = sorted(self._places[owner] for owner in owners if owner in self._places)

        def nth(at: int) -> float:
            for place in skipped:
                at += place <= at
            return self._values[at]

        count = len(self._values) - len(skipped)
        if count % 2:
            return nth(count // 2)
        return (nth(count // 2 - 1) + nth(count // 2)) / 2 if count else None
