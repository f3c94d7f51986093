"""The way of one node's record into its job's AdminComment.

Each write replaces the whole value, and Slurm has no lock for it. With a shared ledger the first
node writes for all. Otherwise the nodes take turns, and each looks again until its part has stayed.
"""

from __future__ import annotations

import contextlib
import functools
import random
import time
from collections.abc import Callable, Generator

from gpuhooks.node.filing.sacct.figures import Part, part_of
from gpuhooks.node.filing.sacct.handover import Handover
from gpuhooks.node.filing.sacct.merge import Look, Outcome
from gpuhooks.records.summary import Summary
from gpuhooks.slurm import clients, hostlist
from gpuhooks.system.errors import EXPECTED

ROW_S = 1.0  # for the job's end to reach the database
SITES_SCRIPT_S = 30.0  # an EpilogSlurmctld may set the value, and goes first
GATHER_S, HANDOVER_S = 30.0, 120.0
# A value that has stood for so long is final: a node that saw an older one has timed out by then.
SETTLE_S = 3 * clients.TIMEOUT_S
_POLL_S = 0.25, 5.0

# Each yields the seconds for which it is to be left alone, or None for a back-off.
Steps = Generator["float | None", None, "Outcome | None"]
Merge = Callable[[Summary, "dict[str, Part]", "list[str]", bool], "Look | None"]


def errand(summary: Summary, shared: str | None, merge: Merge, head_start_s: float) -> Steps:
    """`merge` returns None if Slurm failed. We return None if the first node has written for us."""
    nodes = hostlist.expand(summary.nodelist) if summary.nodelist else []
    nodes = list(dict.fromkeys([*nodes, summary.node]))
    rank, parts = nodes.index(summary.node), {summary.node: part_of(summary)}
    # From the job's end, which is the same moment on all its nodes, unless that is long past.
    start = summary.started_at + (summary.duration_s or 0) + head_start_s
    is_fresh = -head_start_s - 1 <= time.time() - start < GATHER_S
    handover = Handover(shared, nodes[0], summary) if shared and nodes[1:] and is_fresh else None

    if handover and rank:
        if (yield from _give(handover, parts[summary.node], start + HANDOVER_S)):
            return None
    elif handover:
        yield from _gather(handover, parts, nodes, start + GATHER_S)
    turn_s = max(0.25, min(1.0, 60 / len(nodes)))
    if not is_fresh or (handover and rank):
        start = time.time()
    yield start + rank * turn_s - time.time()

    outcome = yield from _write(functools.partial(merge, summary, parts, nodes), len(nodes), turn_s)
    if handover:
        with contextlib.suppress(*EXPECTED):  # then those nodes look for themselves
            handover.remove(parts.keys() - {summary.node})
    return outcome


def _write(merge: Callable[[bool], Look | None], count: int, turn_s: float) -> Steps:
    writes, last, since = 0, None, 0.0
    while True:
        if (look := merge(writes > 0)) is None or look.outcome is Outcome.TOO_EARLY:
            yield None
            continue
        if look.value != last:
            last, since = look.value, time.time()
        # A whole value made of first writes alone shows that none crossed, so that no node has
        # cause to write again. Of two nodes, only one ever has cause.
        is_final = not look.value.missing_nodes and (count <= 2 or not look.value.rewritten)
        stood_s = time.time() - since
        if look.outcome is Outcome.WROTE:
            if (writes := writes + 1) > 1:  # two writes have crossed, and must not do so again
                yield random.uniform(1, 2) * min(count, 2**writes) * turn_s + writes**2 / 4
            else:
                yield 0 if is_final else (count + 1) * turn_s
        elif look.outcome is Outcome.FOUND and not is_final and 0 <= stood_s < SETTLE_S:
            yield max(stood_s, count * turn_s)
        else:
            return look.outcome


def _give(handover: Handover, part: Part, until: float) -> Generator[float, None, bool]:
    """Return whether the first node has taken it."""
    is_given, node = False, part.summary.node
    with contextlib.suppress(*EXPECTED):
        for pause_s in _pauses(until):
            if is_given and node not in handover.nodes():
                return True
            is_given = is_given or handover.give(part)
            yield pause_s
        handover.remove([node] if is_given else [])
    return False


def _gather(
    handover: Handover, parts: dict[str, Part], nodes: list[str], until: float
) -> Generator[float, None, None]:
    own = parts[nodes[0]].summary
    with contextlib.suppress(*EXPECTED):
        for pause_s in _pauses(until):
            for node in sorted(set(handover.nodes()) - set(parts)):
                if (part := handover.read(node)) and _is_of_the_job(part.summary, own):
                    parts[node] = part
            if parts.keys() >= set(nodes):
                return
            yield pause_s


def _is_of_the_job(other: Summary, own: Summary) -> bool:
    """Clusters may share a ledger, and a node that died may have left a part of an older job."""
    ended_at = other.started_at + (other.duration_s or 0)
    return other.cluster == own.cluster and ended_at > own.started_at - HANDOVER_S


def _pauses(until: float) -> Generator[float, None, None]:
    pause_s, longest_s = _POLL_S
    while time.time() < until:
        yield pause_s
        pause_s = min(1.3 * pause_s, longest_s)
