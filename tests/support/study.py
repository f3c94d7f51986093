"""Records whose power is known at every moment, and the command called in this process."""

import contextlib
import io
import json
import os
from pathlib import Path
from subprocess import CompletedProcess

from gpuhooks import files
from gpuhooks.cli.main import main
from gpuhooks.layout import user_records
from gpuhooks.records import marks, rows
from gpuhooks.records.summary import Applied, Energy, GpuRecord, Setting
from gpuhooks.records.totals import GpuTotals, Series, Stat, Totals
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


def write_node(job, watts, clock=1005, late_s=0, counter_gain=1, seen=None, applied=True, **fields):
    """One GPU that draws `watts[n]` around second n. Return the record's folder."""
    seconds = len(watts) - 1
    joules = counter_gain * (sum(watts) - (watts[0] + watts[-1]) / 2)
    setting = Setting(str(clock), "option", Applied(clock, clock) if applied else None)
    gpu = GpuRecord("GPU-1", "A100", 0, settings={"clock": setting})
    gpu.energy_start_mj, gpu.energy_end_mj = 0, round(joules * 1000)
    gpu.energy = Energy(joules, "counter", "device")
    series = Series(1.0)
    for second, value in enumerate(watts):
        series.add(second, value)
    totals = GpuTotals(len(watts), seconds, {"sm_clock_mhz": Stat(clock, 1)}, {"power_w": series})
    vars(totals).update(seen or {})
    folder = write_record(
        user_records(),
        job,
        started_at=START + late_s,
        duration_s=seconds,
        gpus=[gpu],
        totals=Totals(1, seconds, {gpu.uuid: totals}, attribution="cgroup"),
        **{"exit_code": 0, **fields},
    )
    file = rows.RowFile(str(folder), rows.SAMPLES, files.Readers(os.getuid()), 2**24)
    usual = {"gpu": gpu.uuid, "sm_clock_mhz": clock}
    file.append([
        {"time": START + late_s + second, "elapsed_s": second, "power_w": value, **usual}
        for second, value in enumerate(watts)
    ])  # fmt: skip
    file.close()
    return folder


def write_marks(folder, *given):
    """Each is a second, a kind and a name."""
    found = [
        marks.Mark(1, kind, second, pid, name) for pid, (second, kind, name) in enumerate(given)
    ]
    marks.append(str(folder), found, files.Readers(os.getuid()))
