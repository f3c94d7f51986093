"""Closed records with round figures, for the ledger."""

import time
import uuid

from gpuhooks.records.gpu_totals import GpuTotals, Stat
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import COMPLETE, FORMAT, Energy, GpuRecord, Summary
from gpuhooks.records.totals import Totals

HOUR = 3600


def gpu_of(node, index, *, measured=1, wasted=0, watts=500, mhz=1980, celsius=60, seen=(), **more):
    """A GPU's hour in one job. `measured` and `wasted` are parts of that hour."""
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
    return record, totals


def summary_of(job, gpus, ended_at=None, **fields):
    """A job of one hour."""
    usual = {"attempt": 0, "node": "n1", "uid": 1000, "gid": 1000, "user": "u1", "cluster": "lab"}
    usual |= {"account": "physics", "partition": "gpu", "name": "train", "state": COMPLETE}
    usual |= {"started_at": (ended_at or time.time()) - HOUR, "duration_s": float(HOUR)}
    usual["slurm"] = SlurmFacts(state="COMPLETED", elapsed_s=HOUR, suspended_s=0)
    summary = Summary(format=FORMAT, job_id=str(job), started_boot_s=0, **{**usual, **fields})
    summary.gpus = [record for record, _ in gpus]
    summary.totals = Totals(FORMAT, HOUR, {record.uuid: totals for record, totals in gpus})
    return summary
