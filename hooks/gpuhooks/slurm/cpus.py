"""How many CPUs a job has on this node, as the Prolog's variables tell it."""

from __future__ import annotations

import contextlib
import math
import os
import re

from gpuhooks.slurm import hostlist
from gpuhooks.slurm.job import Job
from gpuhooks.system.errors import EXPECTED, InputError


def cpus_on_node(job: Job) -> int | None:
    if job.runner_pid:
        with contextlib.suppress(OSError):
            return len(os.sched_getaffinity(job.runner_pid))
    terms = (job.cpus_per_node or "").split(",")  # as in 8(x2),4
    found = [re.fullmatch(r"([1-9][0-9]{0,5})(?:\(x([0-9]{1,6})\))?", term) for term in terms]
    runs = [(int(match[1]), int(match[2] or 1)) for match in found if match]
    if len(runs) != len(terms):
        return None
    if len({cpus for cpus, _ in runs}) == 1:
        return runs[0][0]
    with contextlib.suppress(InputError):
        nodes = hostlist.expand(job.nodelist or "")
        counts = [cpus for cpus, repeats in runs for _ in range(repeats)]
        # A Prolog that a step sets off may get that step's nodes, and not the job's.
        if len(set(nodes)) == len(nodes) == len(counts):
            return dict(zip(nodes, counts)).get(job.node)
    return None


def configured_cpus(job: Job) -> int | None:
    """How many slurm.conf gives the job's node, which may be its cores and not its threads."""
    from gpuhooks.slurm.conf import read_slurm_conf

    with contextlib.suppress(*EXPECTED, ValueError):
        pairs = read_slurm_conf(job.slurm_conf).node(job.node) or {}
        if given := pairs.get("cpus") or pairs.get("procs"):
            return int(given)
        sockets = ("boards", "socketsperboard") if "socketsperboard" in pairs else ("sockets",)
        keys = pairs.keys() & {*sockets, "corespersocket", "threadspercore"}
        return math.prod(int(pairs[key]) for key in keys) if keys else None
    return None
