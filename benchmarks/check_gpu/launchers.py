"""The launchers as slurmd runs them, and how long they keep it waiting."""

import os
import statistics
import sys

import pynvml

from .node import until
from .table import at_most, expected

ROUNDS = 11
FIRST_JOB = 900_000_000  # above Slurm's highest MaxJobId, so no real job's processes are taken
PYTHON = [os.path.realpath(sys.executable), "-IS", "-c"]
IMPORT_PYNVML = f"import sys; sys.path.append({os.path.dirname(pynvml.__file__)!r}); import pynvml"


def check(node, gpu):
    node.set_up()
    listed = [[each["uuid"], each["minor"]] for each in node.json("devices")]
    yield expected("`devices` has the UUID and minor", [gpu.uuid, gpu.minor] in listed, True)
    jobs = range(FIRST_JOB, FIRST_JOB + 1 + ROUNDS)
    rounds = [_one_job(node, job_id) for job_id in jobs][1:]  # the first fills the caches
    ms = {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}
    yield at_most("Prolog", ms["prolog"], ms["nvml"], "Python, nvmlInit", "ms", times=2.5)
    yield at_most("TaskProlog", ms["task"], ms["python"], "Python", "ms", times=1.5)
    yield at_most("Epilog", ms["epilog"], ms["nvml"], "Python, nvmlInit", "ms", times=2.5)
    whole = sum(_is_whole(node.json("report", job_id), gpu) for job_id in jobs)
    yield expected("whole records", whole, len(jobs))
    # Its other results are about this passing folder, which no other user can enter.
    said = [r for r in node.json("doctor", statuses=(0, 1)) if r["check"] == "gres.conf"]
    is_mapped = any(r["level"] == "ok" and gpu.uuid in r["message"] for r in said)
    yield expected("`doctor` maps gres.conf to the GPU", is_mapped, True)


def _one_job(node, job_id):
    times = {"nvml": node.timed([*PYTHON, f"{IMPORT_PYNVML}; pynvml.nvmlInit()"])}
    try:
        times["prolog"] = node.launch("prolog", job_id)
        until(lambda: node.rows(job_id) and not node.processes("prolog"))
        times["python"] = node.timed([*PYTHON, "pass"])
        times["task"] = node.launch("task-prolog", job_id)
    finally:
        times["epilog"] = node.launch("epilog", job_id)
    node.rest()
    return times


def _is_whole(report, gpu):
    method = "counter" if gpu.has_counter else "integrated"
    found = [(g["uuid"], g["energy_method"], g["settings"]) for g in report["gpus"] if g["samples"]]
    return report["complete"] and found == [(gpu.uuid, method, {})]
