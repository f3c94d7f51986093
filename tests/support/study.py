"""Records whose power is known at every moment, and the command called in this process."""

import contextlib
import io
import json
import os
from pathlib import Path
from subprocess import CompletedProcess

from gpuhooks.cli.main import main
from gpuhooks.records import marks, rows
from gpuhooks.records.gpu_totals import GpuTotals, Series, Stat
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import Applied, Energy, GpuRecord, Setting
from gpuhooks.records.totals import Totals
from gpuhooks.system import files
from gpuhooks.system.layout import user_records
from support.records import write_record

START = 1_700_000_000.0
FIXTURES = Path(__file__).parents[1] / "data/study-1"


def cli(*argv, status=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([*map(str, argv)])
    assert code == status, out.getvalue() + err.getvalue()
    return CompletedProcess(argv, code, out.getvalue(), err.getvalue())


def cli_json(*argv):
    return json.loads(cli(*argv, "--json").stdout)


def completed(**changes):
    """Slurm's word of a job that has ended well."""
    well = {"state": "COMPLETED", "exit_code": 0, "exit_signal": 0, "steps_failed": False}
    return SlurmFacts(**{**well, "elapsed_s": 10**6, "suspended_s": 0, **changes})


def write_node(
    job, watts, clock=1005, late_s=0, counters=(), seen=None, applied=True, of_gpu=None, **fields
):
    """One GPU that draws `watts[n]` around second n. Return the record's folder."""
    seconds = len(watts) - 1
    joules = counters[-1] / 1000 if counters else sum(watts) - (watts[0] + watts[-1]) / 2
    setting = Setting(str(clock), "option", Applied(clock, clock) if applied else None)
    gpu = GpuRecord("GPU-1", "A100", 0, settings={"clock": setting})
    gpu.energy_start_mj, gpu.energy_end_mj = 0, round(joules * 1000)
    gpu.energy = Energy(joules, "counter", "device")
    vars(gpu).update(of_gpu or {})
    series = Series(1.0)
    for second, value in enumerate(watts):
        series.add(second, value)
    totals = GpuTotals(len(watts), seconds, {"sm_clock_mhz": Stat(clock, 1)}, {"power_w": series})
    totals.measured_s = totals.worked_s = seconds
    totals.part = Stat(len(watts), len(watts), 1)
    vars(totals).update(seen or {})
    folder = write_record(
        user_records(),
        job,
        started_at=START + late_s,
        duration_s=seconds,
        gpus=[gpu],
        totals=Totals(1, seconds, {gpu.uuid: totals}, attribution="cgroup"),
        **{"exit_code": 0, "slurm": None if "exit_code" in fields else completed(), **fields},
    )
    lines = [rows.FORMAT_LINE, "time,elapsed_s,gpu,power_w,sm_clock_mhz,energy_mj\n"]
    for second, value in enumerate(watts):
        counter = counters[second] if counters and second % 30 == 0 else ""
        lines.append(f"{START + late_s + second},{second},{gpu.uuid},{value},{clock},{counter}\n")
    (folder / rows.SAMPLES).write_text("".join(lines))
    return folder


def write_marks(folder, *given):
    """Each is a second, a kind and a name."""
    found = [
        marks.Mark(1, kind, second, pid, name) for pid, (second, kind, name) in enumerate(given)
    ]
    marks.append(str(folder), found, files.Readers(os.getuid()))
