"""A job's state and times as sacct writes them. Like sacct, it gives the last attempt's."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpuhooks.analysis.usage.records import END, LAST_S

# Where the line lacks Slurm's times, its Prolog and its Epilog stand in for them. Among lines
# that know as much, the one that ended last counts, whatever the order in which they were read.
SQL = f"""
    arg_max({{
        'sacct_id': sacct_id, 'attempt': attempt, 'submit': submitted_at,
        'state': coalesce(state, if(running, 'RUNNING', NULL)),
        'start': coalesce(slurm_start, started_at),
        'end': coalesce(slurm_end, if(running, NULL, {END})),
        'elapsed': coalesce(elapsed_s, duration_s)
    }}, 4 * attempt::BIGINT + CASE WHEN state IS NOT NULL THEN 2 WHEN running THEN 1 ELSE 0 END
        + least(greatest({END}, 0), {LAST_S}) / {2 * LAST_S})
"""


@dataclass
class JobDetails:
    """The times are local."""

    job_id_raw: str | None
    state: str | None
    submit: str | None
    start: str | None
    end: str | None
    elapsed: str | None
    elapsed_s: int | None
    restarts: int


def of(job_id: str | None, last: Mapping[str, Any]) -> JobDetails:
    """`last` is the value of SQL."""
    submit, start, end, seconds = (
        int(last[key]) if last[key] is not None and 0 <= last[key] < LAST_S else None
        for key in ("submit", "start", "end", "elapsed")
    )
    times = _moment(submit), _moment(start), _moment(end), _elapsed(seconds)
    return JobDetails(job_id, last["state"], *times, seconds, last["attempt"])


def _moment(at: int | None) -> str | None:
    return None if at is None else time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(at))


def _elapsed(seconds: int | None) -> str | None:
    if seconds is None:
        return None
    days, rest = divmod(seconds, 86400)
    return f"{f'{days}-' if days else ''}{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
