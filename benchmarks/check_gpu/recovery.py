"""A sampler that is killed in the middle of a job, and what then reaches the ledger."""

from .gpu import joules_during
from .launchers import FIRST_JOB
from .node import kinds, until
from .table import expected, near, same, skipped


def check(node, gpu):
    node.set_up()
    with gpu.counting() as counter, node.slurm_job(FIRST_JOB):
        # Only the first sampler sees the larger load.
        job = node.load_outside(gpu.total_mib // 10)
        job.loads[0].do("arithmetic", 4)
        peak_mib = int(gpu.query("memory.used"))
        job.end()
        (killed := node.sampler()).kill()
        job = node.load_outside(512)
        job.loads[0].do("arithmetic", 3)
        yield expected("`status` sees a sampler after the kill", _is_sampling(node), False)
        node.command("recover")
        until(lambda: _is_sampling(node))
        running = [process.pid for process in node.processes("sampler") if process != killed]
        yield same("PID after `recover`", [node.status()["sampler"]["pid"]], running, "/proc")
        rows_before = len(node.rows(FIRST_JOB))
        job.loads[0].do("arithmetic", 5)
        job.end()
    node.rest()

    report, rows = node.json("report", FIRST_JOB), node.rows(FIRST_JOB)
    (seen,) = report["gpus"]
    yield near("rows since", len(rows) - rows_before, 5, "seconds", "rows", by=2)
    yield same("samples in the totals", seen["samples"], len(rows), "rows")
    yield near("peak memory", seen["memory_peak_mib"], peak_mib, "nvidia-smi", "MiB", by=1)
    yield expected("complete, with a `gap`", report["complete"] and "gap" in kinds(report), True)
    ledger = {line["job_id"]: line for line in node.ledger()}
    yield expected("job in the ledger", list(ledger), [str(FIRST_JOB)])
    if not gpu.has_counter:
        yield skipped("energy", "this GPU has no energy counter")
        return
    joules, filed = joules_during(report, counter), ledger.get(str(FIRST_JOB), {})
    yield near("energy", seen["energy_j"], joules, "counter", "J", percent=2)
    yield near("energy in the ledger", filed.get("energy_j"), joules, "counter", "J", percent=2)


def _is_sampling(node):
    return node.status()["sampler"]["running"]
