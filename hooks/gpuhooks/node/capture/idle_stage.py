"""What the site's `idle` keys make due for a job. The sampler starts the helper when it changes."""

from __future__ import annotations

import math

from gpuhooks.policy.plan import Policing
from gpuhooks.records import quiet
from gpuhooks.records.summary import Summary
from gpuhooks.records.totals import Totals

_WARN, _CANCEL, _WARN_UNUSED = 1, 2, 4


def idle_stage(policing: Policing, summary: Summary, totals: Totals) -> int:
    """A bit for each thing that is due, so 0 while the job works."""
    if not policing.watches_idle:
        return 0
    quiet_s = totals.quiet_s([gpu.uuid for gpu in summary.gpus])
    stage = _WARN * (quiet_s >= (policing.idle_warn_s or math.inf))
    stage |= _CANCEL * (quiet_s >= (policing.idle_cancel_s or math.inf))
    if policing.idle_unused_s and quiet.most_unused(summary, totals, policing.idle_unused_s):
        stage |= _WARN_UNUSED
    return stage
