"""gpuhooks ps"""

from __future__ import annotations

import argparse

from gpuhooks.cli import common
from gpuhooks.errors import Failure
from gpuhooks.records.summary import RUNNING
from gpuhooks.text import printable, table

HELP = "a running job's processes on this node, as last sampled"
_HEADINGS = ("PID", "User", "Name", "CPU %", "RSS MiB", "GPUs", "GPU MiB", "~GPU %")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--pipe", action="store_true", help="separate the columns with |")
    form.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    nodes = (node for run in common.search(args).runs_of(args.job) for node in run.nodes)
    here = [node for node in nodes if node.node == args.node and node.state == RUNNING]
    if not here:
        raise Failure(f"no running job {args.job} that you may read on {args.node}")
    summary, totals = here[-1], here[-1].totals
    index = {gpu.uuid: str(gpu.nvml_index) for gpu in summary.gpus}
    rows = [
        {
            "pid": process.pid,
            "user": process.user,
            "name": process.name,
            "cpu_pct": process.cpu_pct,
            "rss_mib": process.rss_mib,
            "gpus": list(process.gpu_memory_mib),
            "gpu_memory_mib": sum(filter(None, process.gpu_memory_mib.values())) or None,
            "gpu_util_pct": process.gpu_util_pct if process.gpu_memory_mib else None,
        }
        for process in (totals.processes.values() if totals else ())
        if totals and process.last_s == totals.elapsed_s
    ]
    if summary.simulated:
        common.warn("these GPUs are simulated")
    if args.json:
        common.print_json(rows)
        return 0
    cells = [
        [
            ",".join(index.get(u, u) for u in v) or None if isinstance(v, list) else v
            for v in row.values()
        ]
        for row in rows
    ]
    if args.pipe:
        for line in (_HEADINGS, *cells):
            texts = ("" if cell is None else printable(str(cell)) for cell in line)
            print("|".join(text.replace("|", "\\x7c") for text in texts))
    else:
        common.print_lines(table([_HEADINGS, *cells], right=[0, 3, 4, 6, 7]))
    return 0
