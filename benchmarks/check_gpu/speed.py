"""The governor's estimate of speed, against a load's own count of its iterations.

No clock is changed and no governor runs: the load slows itself, by pausing between its kernels.
"""

import json
import subprocess
import sys
from pathlib import Path

from .node import NAME
from .table import Failed, Skip, failed, near

TICKS, TICK_S = 5, 1
DUTIES = (0.7, 0.4)
_COUNTERS = ("pipes", "memory")  # in the order of a sample's rates
WORKS = {"tensor": "pipes", "arithmetic": "pipes", "copy": "memory"}  # and what must show each
_LIMIT_PCT = 7
_ESTIMATE = [sys.executable, str(Path(__file__).with_name("estimate.py"))]


def check(node, gpu):
    if not gpu.has_gpm:
        raise Skip("this GPU has no GPM, so it can't have gpu-clock=auto")
    job = node.load_outside(512)
    (load,) = job.loads
    with (
        open(node.errors, "a") as errors,
        subprocess.Popen(
            [*_ESTIMATE, node.folder, NAME, gpu.index],
            env=node.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as reader,
    ):

        def answer():
            if not (line := reader.stdout.readline()):
                raise Failed(f"the speed could not be read: {node.last_error()}")
            return line

        def measure(work, duty):
            load.do(work, 1.5 * TICK_S, duty)  # The kernel is compiled, and the clock settles.
            load.begin(work, (TICKS + 0.5) * TICK_S, duty)  # It outlasts the last reading.
            print(TICKS, TICK_S, file=reader.stdin, flush=True)
            return *json.loads(answer()), load.rate()

        answer()
        for work in WORKS:
            yield from _compare(work, measure)
    job.end()


def _compare(work, measure):
    """Every counter that the governor would go by must follow the speed."""
    full_rates, telling, full_speed = measure(work, 1)
    if (own := _COUNTERS.index(WORKS[work])) not in telling:
        yield failed(work, f"the counter of the {WORKS[work]} shows {full_rates[own]:.2%}")
        return
    for duty in DUTIES:
        rates, _, speed = measure(work, duty)
        for at in telling:
            what = f"{work} for {duty:.0%} of the time, by {_COUNTERS[at]}"
            ours, theirs = 100 * rates[at] / full_rates[at], 100 * speed / full_speed
            yield near(what, ours, theirs, "iterations", "% of full speed", percent=_LIMIT_PCT)
