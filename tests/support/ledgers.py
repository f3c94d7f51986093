"""Closed records with round figures, for the ledger."""

import contextlib
import os
import pwd
import time
import uuid

from gpuhooks.records.gpu_totals import GpuTotals, Stat
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import COMPLETE, FORMAT, Energy, GpuRecord, Summary
from gpuhooks.records.totals import HostTotals, Totals

HOUR, DAY = 3600, 86400


def gpu_of(
    node,
    index,
    *,
    measured=1,
    wasted=0,
    watts=500,
    mhz=1980,
    celsius=60,
    seen=(),
    busy=None,
    peak_mib=None,
    **more,
):
    """A GPU's hour in one job. `measured` and `wasted` are parts of that hour.

    `busy` is its utilisation in the rest.
    """
    name = f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{node}.{index}')}"
    record = GpuRecord(
        **{"uuid": name, "name": "NVIDIA H100 80GB HBM3", "nvml_index": index, **more}
    )
    record.energy = watts and Energy(watts * HOUR, "counter", "device")
    totals = GpuTotals(samples=round(measured * HOUR), **dict(seen))
    totals.measured_s, totals.wasted_s = measured * HOUR, wasted * HOUR
    if loaded := (measured - wasted) * HOUR:
        totals.stats["loaded_sm_clock_mhz"] = Stat(mhz * loaded, loaded)
        totals.stats["loaded_gpu_temp_c"] = Stat(celsius * loaded, loaded)
    if busy is not None:
        totals.stats["util_pct"] = Stat(busy * loaded, measured * HOUR, busy)
        totals.use_pct = Stat(busy * loaded, loaded, busy)
    if peak_mib is not None:
        totals.stats["memory_used_mib"] = Stat(peak_mib, 1, peak_mib)
        record.memory_total_mib = 80_000
    return record, totals


def host_of(cpus, cpus_busy, limit_mib, peak_mib):
    return HostTotals(
        cpus=cpus,
        cpu_s=cpus_busy * HOUR,
        memory_limit_mib=limit_mib,
        memory_peak_mib=peak_mib,
        last_s=HOUR,
    )


def summary_of(job, gpus, ended_at=None, host=None, **fields):
    """A job of one hour."""
    usual = {"attempt": 0, "node": "n1", "uid": 1000, "gid": 1000, "user": "u1", "cluster": "lab"}
    usual |= {"account": "physics", "partition": "gpu", "name": "train", "state": COMPLETE}
    usual |= {"started_at": (ended_at or time.time()) - HOUR, "duration_s": float(HOUR)}
    usual["slurm"] = SlurmFacts(state="COMPLETED", elapsed_s=HOUR, suspended_s=0)
    summary = Summary(format=FORMAT, job_id=str(job), started_boot_s=0, **{**usual, **fields})
    summary.gpus = [record for record, _ in gpus]
    summary.totals = Totals(FORMAT, HOUR, {record.uuid: totals for record, totals in gpus})
    summary.totals.host = host
    return summary


def picked(result, *names):
    return [tuple(row[name] for name in names) for row in result["rows"]]


@contextlib.contextmanager
def being(user):
    """For a command in this process, which has DuckDB. The user may be unable to import more."""
    account, groups = pwd.getpwnam(user), os.getgroups()
    os.setgroups([])
    os.setresgid(account.pw_gid, account.pw_gid, 0)
    os.setresuid(account.pw_uid, account.pw_uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        os.setgroups(groups)
