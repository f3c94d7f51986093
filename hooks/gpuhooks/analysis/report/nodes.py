"""Which nodes a run had, and when: a resized job's nodes each have their own time window."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from gpuhooks.records.summary import COMPLETE, INCOMPLETE, RUNNING, Summary
from gpuhooks.slurm import hostlist
from gpuhooks.system.errors import InputError

if TYPE_CHECKING:
    from gpuhooks.analysis.report.model import NodeWindow
    from gpuhooks.records.snapshot import JobOnNode

# The hooks of a job's nodes never run at quite the same moment.
_SKEW_S, _SKEW_PART = 5.0, 0.01
_TEXT_AND_NUMBER = re.compile(r"([^0-9]*)([0-9]{0,18})")


@functools.lru_cache(2**14)
def natural(name: str) -> tuple[tuple[str, int], ...]:
    """A sort key that puts n2 before n10."""
    return tuple([(text, int(n or -1)) for text, n in _TEXT_AND_NUMBER.findall(name)])


def ended_at(node: Summary) -> float:
    """For a running node, how far its record goes."""
    return node.started_at + (node.duration_s or 0)


def listed(nodes: Iterable[Summary | JobOnNode]) -> set[str]:
    """All that were the job's at any of these nodes' Prologs."""
    names: set[str] = set()
    for text in {node.nodelist for node in nodes if node.nodelist and node.node_count > 1}:
        # A user can edit a record in the archive, so its list may be malformed.
        with contextlib.suppress(InputError):
            names.update(hostlist.expand(text))
    return names


def missing(nodes: Sequence[Summary]) -> list[str]:
    return sorted(listed(nodes) - {node.node for node in nodes}, key=natural)


def windows(nodes: Sequence[Summary]) -> list[NodeWindow]:
    from gpuhooks.analysis.report.model import NodeWindow  # slow, and of no use to `top`

    start = min(node.started_at for node in nodes)
    # A record that no Epilog closed may have been closed long after the job.
    end = max((ended_at(node) for node in nodes if node.state != INCOMPLETE), default=start)
    skew_s = max(_SKEW_S, _SKEW_PART * (end - start))
    return [
        NodeWindow(
            node=node.node,
            started_at=round(node.started_at, 3),
            duration_s=node.duration_s,
            running=node.state == RUNNING,
            joined_late=node.started_at - start > skew_s,
            left_early=node.state == COMPLETE and end - ended_at(node) > skew_s,
        )
        for node in nodes
    ]


def fold(names: Iterable[str]) -> str:
    """As Slurm writes them: n[01-03,07],login."""
    if len(names := set(names)) == 1:
        return names.pop()
    numbers: dict[str, list[str]] = {}
    terms = []
    for name in sorted(names, key=natural):
        if match := re.fullmatch(r"(.*?)([0-9]{1,18})", name):
            numbers.setdefault(match[1], []).append(match[2])
        else:
            terms.append(name)
    for prefix, found in numbers.items():
        ranges = [[found[0]]]
        for before, number in zip(found, found[1:]):
            if number != str(int(before) + 1).zfill(len(ranges[-1][0])):
                ranges.append([])
            ranges[-1].append(number)
        inner = ",".join("-".join(dict.fromkeys((r[0], r[-1]))) for r in ranges)
        terms.append(f"{prefix}[{inner}]" if found[1:] else prefix + inner)
    return ",".join(terms)
