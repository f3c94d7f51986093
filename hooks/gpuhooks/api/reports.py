"""`gpuhooks.report`"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuhooks.analysis.report.model import JobReport


def report(
    job: int | str | None = None,
    *,
    attempt: int | None = None,
    wait_s: float = 0,
    exact: bool = False,
) -> JobReport:
    """What a job asked for, got and used. Its `to_dict()` is what `gpuhooks report --json` prints.

    `job` is an id such as 4242 or "4242_7". The default is this job, or else your latest.
    `attempt` picks one of a requeued job, from 0. With `exact`, the phases come from every sample.
    This waits for up to `wait_s` seconds until every node's final record is here.

    Raise `gpuhooks.Failure` if there is no such record, or the wait runs out.
    """
    from argparse import Namespace

    from gpuhooks.analysis.report.lookup import Query
    from gpuhooks.cli import report as command
    from gpuhooks.study import this_job
    from gpuhooks.system.errors import Failure

    root, node = this_job.default_place()
    site = Namespace(root=root, node=node, config=None)
    query = Query(None if job is None else str(job), attempt, will_wait=wait_s > 0)
    try:
        lookup = command.look_up(site, query, wait_s)
        if lookup.elements or (lookup.accounted and lookup.is_accounted_array):
            raise Failure(f"job {job} is an array: name one of its elements, as in '{job}_0'")
        if query.will_wait:
            command.check_arrived(lookup, wait_s)
        return command.job_report(site, lookup, exact)
    except OSError as error:
        raise Failure(str(error)) from error
