"""What an Xid says of its GPU's health."""

from __future__ import annotations

import time

from gpuhooks.hardware import xids
from gpuhooks.node.health import judge
from gpuhooks.node.health.register import Ailment, Chart
from gpuhooks.node.health.seen import Seen
from gpuhooks.policy.health import DEGRADED, IGNORE, SICK, Health
from gpuhooks.system.deadline import boot_time


def level_of(policy: Health, xid: int) -> str:
    """One that the catalogue does not list, or that a program can provoke, drains no node."""
    if xid in policy.xids:
        return policy.xids[xid]
    if xid in xids.GRAVE:
        return SICK
    return DEGRADED if xids.blame_for(xid) in (xids.Blame.GPU, xids.Blame.CHANCE) else IGNORE


def counts(policy: Health, xid: int) -> bool:
    """A contained error explains the ECC count, even where the site ignores it."""
    return xid == xids.CONTAINED or level_of(policy, xid) != IGNORE


def note(
    policy: Health,
    chart: Chart,
    seen: Seen,
    xid: int,
    at_s: float,
    job_id: str | None,
    is_old: bool = False,
) -> None:
    """`is_old`: it came long before our first look, so a reset since then may have left no sign."""
    check, level = f"xid_{xid}", level_of(policy, xid)
    cause = str(xids.Cause(xid, 1, xids.Blame.GPU))
    if xid == xids.CONTAINED:
        seen.contained_s = at_s
    if xids.blame_for(xid) is xids.Blame.CHANCE:
        last_s, seen.xids_s[xid] = seen.xids_s.get(xid), at_s
        if xid not in policy.xids:
            recurs = last_s is not None and at_s - last_s > judge.TOGETHER_S
            level, cause = level if recurs else IGNORE, f"{cause}, more than once"
    if is_old and level != IGNORE:
        check, level, cause = "old_xid", policy.level("old_xid"), f"{cause}, hours before"
    if level == IGNORE:
        return
    cure = xids.CURES.get(xid, judge.RESET if level == SICK else judge.WHEN_FREE)
    since = time.time() - (boot_time() - at_s)
    chart.add(Ailment(check, level, cause, cure, 0, job_id, since, at_s))
    if its := chart.get(check):  # a reset cures it only if it came after the last one
        its.since_boot_s = max(its.since_boot_s, at_s)


def relevel(policy: Health, chart: Chart) -> None:
    """The site may have changed its table since."""
    for ailment in chart.ailments:
        if ailment.check.startswith("xid_"):
            ailment.level = level_of(policy, int(ailment.check.removeprefix("xid_")))
        elif ailment.check == "old_xid":
            ailment.level = policy.level(ailment.check)
    chart.ailments = [ailment for ailment in chart.ailments if ailment.level != IGNORE]
