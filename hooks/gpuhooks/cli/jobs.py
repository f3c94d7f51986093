"""gpuhooks jobs"""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence

from gpuhooks.analysis import page
from gpuhooks.analysis.job import Report, build_report
from gpuhooks.cli import common
from gpuhooks.text import table

HELP = "your recent jobs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=int, default=20, metavar="COUNT", help="default: 20")
    parser.add_argument("--all-users", action="store_true", help="all that you may read")
    parser.add_argument("--json", action="store_true", help="a list of reports")


def run(args: argparse.Namespace) -> int:
    runs = common.search(args).recent(None if args.all_users else os.getuid(), max(0, args.n))
    reports = [build_report(run) for run in runs]
    if args.json:
        common.print_json(reports)
        return 0
    rows: list[Sequence[object]] = [
        ("Job", "Name", "User", "Started", "Time", "GPUs", "Energy", "Util %", "End")
    ]
    for report in reports:
        util = page.mean_of(report["gpus"], "util_mean_pct")
        rows.append((
            _label(report), report["name"], report["user"], page.local_time(report["started_at"]),
            page.duration(report["duration_s"]), len(report["gpus"]),
            page.joules(report["energy_j"]), None if util is None else round(util),
            page.outcome(report) + ", simulated" * report["simulated"],
        ))  # fmt: skip
    common.print_lines(table(rows, right=[4, 5, 6, 7]))
    return 0


def _label(report: Report) -> str:
    array = report["array_job_id"], report["array_task_id"]
    label = "_".join(array) if all(array) else str(report["job_id"])
    return f"{label} (attempt {report['attempt']})" if report["attempt"] else label
