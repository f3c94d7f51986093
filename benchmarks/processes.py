"""Times the sampler's read of each of a job's processes, against the same facts from psutil.

python benchmarks/processes.py     # the limit says when our own read no longer earns its place
"""

import contextlib
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
from measuring import Row, interleaved, print_rows

from gpuhooks.node.capture.processes import JobProcesses, _Followed
from gpuhooks.node.site import Site
from gpuhooks.records.totals import Totals
from gpuhooks.slurm.job import Job

PROCESSES, ROUNDS = 256, 30


@contextlib.contextmanager
def sleepers():
    children = [subprocess.Popen(["sleep", "600"]) for _ in range(PROCESSES)]
    try:
        yield [child.pid for child in children]
    finally:
        for child in children:
            child.kill()
            child.wait()


def read_by_psutil(process):
    """Its cheapest way: the object is kept between ticks, and no reuse of the PID is looked for."""
    with process.oneshot():
        return process.status(), process.name(), process.cpu_times(), process.memory_info()


def measure(pids):
    """The median CPU seconds of one tick, each way."""
    claim = SimpleNamespace(job=Job("1", "n1", 0, 0, "root"), site=Site("", ""))
    sampler = JobProcesses(claim, Totals(1, 0, {}), interval_s=1)
    followed = {pid: _Followed(pid) for pid in pids}
    processes = [psutil.Process(pid) for pid in pids]

    def one_round(elapsed_s):
        start = time.process_time()
        for pid, one in followed.items():
            assert sampler._update(pid, one, elapsed_s)
        between = time.process_time()
        for process in processes:
            assert read_by_psutil(process)
        return {"ours": between - start, "psutil": time.process_time() - between}

    return interleaved(one_round, ROUNDS)


if __name__ == "__main__":
    with sleepers() as pids:
        seconds = measure(pids)
    what = f"The sampler's read of {PROCESSES} processes, to psutil's"
    sys.exit(print_rows([Row(what, seconds["ours"], seconds["psutil"], 0.5)]))
