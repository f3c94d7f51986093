"""Makes the report of a whole job array from the records of its elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gpuhooks.analysis.report import next_time
from gpuhooks.analysis.report.host_energy import with_host_energy
from gpuhooks.analysis.report.job import report_without_marks, total_energy
from gpuhooks.analysis.report.model import ArrayReport
from gpuhooks.analysis.report.run import Run, attempts_of

Elements = Mapping[int, Sequence[Run]]  # The runs of each element, by its task id.


def unrecorded(elements: Elements) -> int:
    """How many of an array's elements are known to have no record."""
    sizes = [len(elements)]
    for run in (run for runs in elements.values() for run in runs):
        told = run.any_node(lambda node: node.array_task_count) or ""
        sizes += [run.array_size, int(told) if told.isdecimal() else 0]
        sizes.append((run.slurm and run.slurm.array_size) or 0)
    return max(sizes) - len(elements)


def array_report(array: str, elements: Elements) -> ArrayReport:
    every = [run for runs in elements.values() for run in attempts_of(runs, runs[-1])]
    reports = [report_without_marks(run) for run in every]
    whole = ArrayReport(
        array_job_id=array,
        cluster=reports[0].cluster,
        name=reports[0].name,
        user=reports[0].user,
        simulated=any(report.simulated for report in reports),
        running=any(report.running for report in reports),
        complete=all(report.complete for report in reports),
        energy_j=total_energy(report.energy_j for report in reports),
        energy_partial=any(report.energy_partial or report.energy_j is None for report in reports),
        unrecorded_elements=unrecorded(elements),
        elements=reports,
        next_time=next_time.for_array(list(zip(every, reports)), unrecorded(elements)),
    )
    return with_host_energy(whole, any(run.missing_count for run in every))
