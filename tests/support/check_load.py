"""check-gpu's load, on a simulated GPU: check_load.py SIMULATOR COUNTERS SOCKET MIB

Its clock is made up, so that a busy machine changes no figure. COUNTERS is `true`, `spinning` for
counters that also count its pauses, or `blind` for counters that show nothing.
"""

import os
import sys
import time
from pathlib import Path

from gpuhooks.hardware.simulator.curves import Row
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.physics import Load

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks.check_gpu import load

STEP_S = 0.01


class Work:
    sms = 132

    def __init__(self, simulator, counters):
        self._node, self._counters = Node.at(simulator), counters
        self._load = Load(os.getpid(), "matmul", 512, time.monotonic())
        self._now = self._paused_s = 0

    def perf_counter(self):
        return self._now

    def sleep(self, seconds):
        self._now, self._paused_s = self._now + seconds, seconds

    def tensor(self):
        return self._step(tensor=0.9, dram=0.2)

    def arithmetic(self):
        return self._step(fp32=0.9)

    def copy(self):
        return self._step(dram=0.9)

    def _step(self, tensor=0, fp32=0, dram=0):
        busy = round(STEP_S / (STEP_S + self._paused_s), 6)
        shown = {"true": busy, "spinning": 1, "blind": 0}[self._counters]
        curve = [[*Row(1, 1, 300, tensor, 0, fp32, dram, 1)]]
        if (curve, shown) != (self._load.curve, self._load.wander):
            self._load.curve, self._load.wander = curve, shown
            self._node.save_load(0, self._load)
        self._now, self._paused_s = self._now + STEP_S, 0
        return 1


if __name__ == "__main__":
    load.time = work = Work(*sys.argv[1:3])
    load.serve(sys.argv[3], work)
