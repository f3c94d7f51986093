"""The TaskEpilog: ends a batch script's output with a few lines on how it used its GPUs."""

from __future__ import annotations

import os
import sys

from gpuhooks.analysis.job import Run, build_report
from gpuhooks.analysis.page import brief
from gpuhooks.entry.task_prolog import read_verdicts
from gpuhooks.errors import Failure
from gpuhooks.layout import Layout
from gpuhooks.records import store


def main(root: str, node: str) -> int:
    for verdict in read_verdicts(Layout(root, node), os.environ.get("SLURM_JOB_ID", "")):
        if verdict["summary"] == "never" or verdict["refusals"] or not verdict["record"]:
            continue
        try:
            summary = store.load(verdict["record"])
        except Failure:
            continue
        summary.node_count = 1  # the other nodes' records are not to be had from here
        report = build_report(Run([summary]))
        if report["energy_j"] and (report["findings"] or verdict["summary"] == "always"):
            # Slurm drops a TaskEpilog's standard output.
            print("\n".join(brief(report)), file=sys.stderr, flush=True)
    return 0
