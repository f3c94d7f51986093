"""The tables and remarks of `top`, for the live screen and the printed page alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuhooks.analysis.report.formatting import about, count, known, paragraphs, whole
from gpuhooks.analysis.report.nodes import fold
from gpuhooks.analysis.top.model import Gpu, Job, Process, View
from gpuhooks.system import text

_MAX_REMARKS = 5  # of each kind
_WASTEFUL, _HALF_USED = 0.8, 0.5  # of a job's GPUs, that it leaves unused
_START_UP_S = 300  # A younger job gets no colour.
_OF_JOBS = (
    "Job", "User", "GPUs", "Unused", "GPU %", "Mem %", "CPU %", "Watts", "Time", "Age", "Name",
    "Nodes",
)  # fmt: skip
_OF_GPUS = (
    "Node", "GPU", "GPU %", "Mean %", "MiB", "Of MiB", "Watts", "MHz", "Temp C", "Quiet", "Model",
)  # fmt: skip
_OF_PROCESSES = ("Node", "PID", "%CPU", "RSS MiB", "GPUs", "GPU MiB", "~GPU %", "Command")


@dataclass
class Row:
    cells: Sequence[object]  # None is unknown
    style: str = ""


@dataclass
class Table:
    heads: Sequence[str]
    right: Sequence[int]  # the columns of numbers
    loose: Sequence[int]  # those that a narrow screen may cut short
    rows: list[Row]


def tables(view: View) -> list[Table]:
    if not view.jobs:
        return []
    found = [Table(_OF_JOBS, range(2, 10), (10, 11), [_job_row(job) for job in view.jobs])]
    if gpus := view.jobs[0].gpus:
        found.append(Table(_OF_GPUS, range(1, 10), (10,), [_gpu_row(gpu) for gpu in gpus]))
    if processes := view.jobs[0].processes:
        found.append(
            Table(_OF_PROCESSES, range(1, 7), (7,), [_process_row(one) for one in processes])
        )
    return found


def _job_row(job: Job) -> Row:
    unused = (job.unused_gpus or 0) / (job.gpu_count or 1) * (job.elapsed_s >= _START_UP_S)
    cells = [
        job.label + ("*" if job.nodes_missing or job.gpus_unread else ""),
        job.user,
        f"{job.gpu_count:.4g}",
        None if job.unused_gpus is None else f"{job.unused_gpus:.1f}",
        *map(whole, (job.gpu_util_pct, job.gpu_memory_pct, job.cpu_pct)),
        None if job.power_w is None else f"{about(job.power_is_estimated)}{job.power_w:,.0f}",
        _clock(job.elapsed_s),
        _span(job.age_s),
        job.name,
        fold(job.nodes),
    ]
    return Row(cells, "red" if unused >= _WASTEFUL else "yellow" if unused >= _HALF_USED else "")


def _gpu_row(gpu: Gpu) -> Row:
    now = gpu.now
    cells = [
        gpu.node,
        now.index,
        *map(whole, (now.util_pct, now.mean_util_pct, now.memory_mib, now.memory_total_mib)),
        None if now.power_w is None else f"{about(now.share < 1)}{now.power_w:,.0f}",
        *map(whole, (now.clock_mhz, now.temp_c)),
        None if now.quiet_for_s is None else _span(now.quiet_for_s),
        now.model if now.share >= 1 else f"{now.share:.0%} of {now.model}",
    ]
    return Row(cells, "red" if (now.quiet_for_s or 0) >= _START_UP_S else "")


def _process_row(process: Process) -> Row:
    on_gpus = [
        ",".join(map(str, process.gpus)),
        *map(whole, (process.gpu_memory_mib, process.gpu_util_pct)),
    ]
    figures = [*map(whole, (process.cpu_pct, process.rss_mib))]
    figures += on_gpus if process.gpus else ["", "", ""]
    return Row([process.node, process.pid, *figures, process.command_line or process.name])


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _span(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def heading(view: View) -> str:
    jobs = view.jobs
    if not jobs:
        return "No running GPU job that you may see."
    gpus = round(sum(job.gpu_count for job in jobs), 2)
    line = f"{count(len(jobs), 'job')} on {gpus:g} {'GPU' if gpus == 1 else 'GPUs'}"
    if unused := known(job.unused_gpus for job in jobs):
        line += f", {sum(unused):,.1f} unused"
    if watts := known(job.power_w for job in jobs):
        line += f", {sum(watts):,.0f} W"
    return line + (" (simulated)" if any(job.simulated for job in jobs) else "")


def remarks(view: View) -> list[str]:
    silent = [
        f"{node.node} has sent nothing new for {_span(node.age_s)}, so its part of "
        f"{'jobs' if node.job_ids[1:] else 'job'} {', '.join(node.job_ids)} is left out."
        for node in view.silent_nodes
    ]
    of_jobs = [remark for job in view.jobs for remark in _remarks_on(job)]
    lines = [*_some(view.warnings), *_some(silent), *_some(of_jobs)]
    return [text.printable(line, 400) for line in lines]


def _some(lines: list[str]) -> list[str]:
    more = len(lines) - _MAX_REMARKS
    return lines if more < 2 else [*lines[:_MAX_REMARKS], f"--json has {more} more like these."]


def _remarks_on(job: Job) -> Iterator[str]:
    if job.nodes_missing:
        yield f"* Job {job.label} has no figures from {fold(job.nodes_missing)}."
    if job.gpus_unread:
        yield f"* Job {job.label} lacks readings from {job.gpus_unread} of its GPUs."
    if job.stopped:
        yield f"Job {job.label} is suspended, or all its processes are stopped."


def page(view: View) -> list[str]:
    blocks = [
        text.table([table.heads, *(row.cells for row in table.rows)], table.right)
        for table in tables(view)
    ]
    return paragraphs([[heading(view)], *blocks, remarks(view)])
