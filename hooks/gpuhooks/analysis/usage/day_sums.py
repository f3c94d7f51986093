"""Makes the table `day_sums`: the cached days' terms, summed by label and local day.

A job is summed only if all its lines fall into one row, so that the rows' counts of jobs add up.
Prices and dates are the same for all the lines of a row, and are put in when a question is asked.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gpuhooks.analysis.usage import days, figures, jobs
from gpuhooks.analysis.usage.cache import Cache
from gpuhooks.analysis.usage.days import Day
from gpuhooks.analysis.usage.period import QUARTER_S, first_of_each
from gpuhooks.analysis.usage.query import SORTS, UsageQuery
from gpuhooks.analysis.usage.records import END, Records

# These have few values for each user, so one set of sums serves every question about them.
_USUAL = ("cluster", "user", "account", "partition", "qos", "model", "profile", "clock")
# A day's first jobs in each order stay lines, and one more, which shows that there are more.
FIRST_JOBS = 50
MOST_LINES = 1_000_000
_SUMS = ", ".join(f"sum({name}) AS {name}" for name in figures.SUMMED)
_RANKED = [figure for figure in SORTS.values() if figure]

_First = tuple[int, list[tuple[str, Sequence[str]]]]  # How many jobs, and under which filters.


def load(
    records: Records,
    cache: Cache,
    cached: Sequence[Day],
    labels: Sequence[str],
    price_changes: Collection[float],
    of_jobs: UsageQuery | None,
) -> None:
    """If a table of jobs is wanted, `records` gets the lines of all that could be in it."""
    first: _First = (FIRST_JOBS, [])
    if of_jobs and not (_can_rank(of_jobs) and _is_usual(of_jobs)):
        # Summing the days for this one question is slower than loading a few lines.
        if _can_rank(of_jobs) and days.count_lines(records, cached, of_jobs.only) > MOST_LINES:
            first = (max(of_jobs.limit or 0, FIRST_JOBS), sorted(of_jobs.only.items()))
        else:
            days.add_lines(records, cached, of_jobs.only)
            cached = []
    by = _USUAL if set(labels) <= set(_USUAL) else tuple(labels)

    def cuts(day: Day) -> list[float]:
        """The times from which the day's lines have another date or price."""
        first, last = day.first_end, day.last_end
        quarters = range(int(first // QUARTER_S) * QUARTER_S, int(last) + 1, QUARTER_S)
        midnights = [at for at, _ in first_of_each(quarters, "%Y-%m-%d")]
        return [
            first,
            *sorted({float(t) for t in (*midnights, *price_changes) if first < t <= last}),
        ]

    sums = days.summed(
        records, cache, cached, (by, first), cuts, lambda one, day: _sum(one, by, cuts(day), first)
    )
    # With these two, `END` gives a time at which a row's lines could have ended.
    keys = ", ".join(["started_at", *(f'"{label}"' for label in labels)])
    source = sums or f"(SELECT *, {figures.LISTED_TERMS}, 0 AS summed_jobs FROM records LIMIT 0)"
    records.query(f"""
        CREATE TABLE day_sums AS
        SELECT {keys}, 0 AS duration_s, sum(summed_jobs)::BIGINT AS summed_jobs, {_SUMS}
        FROM {source} GROUP BY {keys}
    """)


def _can_rank(query: UsageQuery) -> bool:
    is_by_job_alone = "job" not in query.by or list(query.by) == ["job"]
    return is_by_job_alone and bool(query.limit) and query.nodelist is None


def _is_usual(query: UsageQuery) -> bool:
    return not query.only and (query.limit or 0) <= FIRST_JOBS


def _sum(one: Records, by: Sequence[str], cuts: Sequence[float], first: _First) -> str:
    jobs.join(one, ["qos", "name"])
    later = "".join(f"WHEN {END} >= '{at!r}'::DOUBLE THEN '{at!r}'::DOUBLE " for at in cuts[::-1])
    one.query(f"""
        CREATE VIEW lines AS SELECT *, {figures.LISTED_TERMS}, CASE {later} END AS cut,
            NULL::DOUBLE AS price_per_kwh, NULL::DOUBLE AS co2_g_per_kwh
        FROM records
    """)
    labels = "".join(f', "{label}"' for label in by)
    one.query(f"""
        INSERT INTO left_out SELECT job_id FROM lines
        GROUP BY job_id HAVING min(hash(cut{labels})) != max(hash(cut{labels}))
    """)
    count, only = first
    wanted = " AND ".join(
        ["true", *(days.has_wanted(at, name) for at, (name, _) in enumerate(only))]
    )
    ranked = f"""
        CREATE TABLE ranked AS SELECT job_id, {", ".join(_RANKED)} FROM (
            SELECT job_id, {figures.selected("1")} FROM lines WHERE {wanted}
            GROUP BY job_id, "user", account, cluster, reuse
        )
    """
    one.query(ranked, *(list(values) for _, values in only))
    for figure in _RANKED:  # That by `jobs` is also that by name.
        order = f"ORDER BY {figure} DESC NULLS LAST, length(job_id), job_id LIMIT {count + 1:d}"
        one.query(f"INSERT INTO left_out SELECT job_id FROM ranked {order}")
    return f"""
        SELECT cut AS started_at{labels}, count(DISTINCT {jobs.JOB}) AS summed_jobs, {_SUMS}
        FROM lines WHERE job_id NOT IN (FROM left_out) GROUP BY cut{labels}
    """
