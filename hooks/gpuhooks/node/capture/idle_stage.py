"""What the site's `idle` keys make due for a job. The sampler starts the helper when it changes."""

from __future__ import annotations

import math

from gpuhooks.policy.plan import Policing
from gpuhooks.records import quiet
from gpuhooks.records.summary import Summary
from gpuhooks.records.totals import Totals

_WARN, _CANCEL, _WARN_UNUSED = 1, 2, 3


def idle_stage(policing: Policing, summary: Summary, totals: Totals) -> int:
    """0 while nothing is due."""
    if not policing.watches_idle:
        return 0
    quiet_s = totals.quiet_s([gpu.uuid for gpu in summary.gpus])
    if quiet_s >= (policing.idle_warn_s or math.inf):
        return _CANCEL if quiet_s >= (policing.idle_cancel_s or math.inf) else _WARN
    unused_s = policing.idle_unused_s
    return _WARN_UNUSED if unused_s and quiet.most_unused(summary, totals, unused_s) else 0
