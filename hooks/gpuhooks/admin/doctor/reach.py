"""Whether earlier rules take every job and GPU that a rule matches. In doubt, they don't."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from gpuhooks.policy.filters import Selector
from gpuhooks.policy.rules import JOB_KEYS, Match, Rule
from gpuhooks.slurm import hostlist

_IN_EVERY_JOB = ("partition", "user", "group")  # so that * leaves no job out
_MAX_NODES = 20_000
_MAX_CASES = 2_000


def outranked_by(rule: Rule, earlier: Sequence[Rule]) -> list[int]:
    """The numbers of the rules that share out its jobs, or none if it gets some."""
    # Each case is one choice among the rule's values for each key, held as the earlier rules that
    # match all of that choice.
    cases = {frozenset(other.number for other in earlier)}
    for choices in _choices(rule.match, earlier):
        cases = {case & choice for case in cases for choice in choices}
        if frozenset() in cases or len(cases) > _MAX_CASES:
            return []
    return sorted(set(map(min, cases)))


def _choices(match: Match, earlier: Sequence[Rule]) -> Iterator[set[frozenset[int]]]:
    """For each key and each of its values, the earlier rules that accept that value."""
    for key in JOB_KEYS:
        yield {
            frozenset(rule.number for rule in earlier if _has_name(rule.match, key, pattern))
            for pattern in match.job.get(key, ("*" if key in _IN_EVERY_JOB else None,))
        }
    yield {
        frozenset(rule.number for rule in earlier if _has_gpus(rule.match, selector))
        for selector in (match.devices.selectors if match.devices else (Selector(),))
    }
    if 0 < sum(map(hostlist.count, match.nodes)) <= _MAX_NODES:
        yield {
            frozenset(rule.number for rule in earlier if rule.match.fits_node(node))
            for hosts in match.nodes
            for node in hostlist.expand(hosts)
        }
    else:
        yield {frozenset(rule.number for rule in earlier if not rule.match.nodes)}


def _has_name(match: Match, key: str, pattern: str | None) -> bool:
    if key not in match.job:
        return True
    return pattern is not None and _includes(match.job[key], pattern)


def _includes(patterns: Sequence[str], narrow: str) -> bool:
    """A wildcard in the narrow pattern is sure to be matched only by a * in a wide one."""
    is_plain = set(narrow).isdisjoint("*?[")
    return any(
        wide == narrow
        or wide == "*"
        or (
            fnmatchcase(narrow, wide)
            and (is_plain or ("[" not in narrow and set(wide).isdisjoint("?[")))
        )
        for wide in patterns
    )


def _has_gpus(match: Match, narrow: Selector) -> bool:
    def includes(wide: Selector) -> bool:
        sets = ((wide.ids, narrow.ids), (wide.uuids, narrow.uuids), (wide.vendors, narrow.vendors))
        names = narrow.names or ("*",)
        return (
            all(not allowed or (asked and set(asked) <= set(allowed)) for allowed, asked in sets)
            and (wide.indices is None or (narrow.indices or {None}) <= wide.indices)
            and (not wide.names or all(_includes(wide.names, name) for name in names))
            and wide.min_memory_bytes <= narrow.min_memory_bytes
        )

    return match.devices is None or any(map(includes, match.devices.selectors))
