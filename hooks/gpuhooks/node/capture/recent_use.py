"""Keeps a job's recent use of a GPU, from how its totals have grown between saves."""

from __future__ import annotations

import collections
import math

from gpuhooks.node.capture.job_gpu import JobGpu
from gpuhooks.records import energy, quiet
from gpuhooks.records.gpu_totals import Stat
from gpuhooks.records.totals import Recent, Totals
from gpuhooks.system.data import replace

_NOW_S, _FADES_S = 10.0, 300.0


class _Sums:
    def __init__(self, job_gpu: JobGpu, totals: Totals) -> None:
        gpu, seen = job_gpu.gpu, job_gpu.seen
        util = seen.stats.get("sm_active_pct" if gpu.mig_uuids else "util_pct") or Stat()
        self.at_s, self.stopped_s = totals.elapsed_s, totals.stopped_s
        self.weight = energy.weight(replace(job_gpu.summary, totals=totals), gpu)
        # Each is a sum and its weight.
        self.util = util.sum, util.weight
        self.power = seen.integrated_j, seen.integrated_s
        self.unused = quiet.unused_s(gpu, seen, self.weight), seen.measured_s


class RecentUse:
    def __init__(self, job_gpu: JobGpu, totals: Totals) -> None:
        self._job_gpu, self._totals = job_gpu, totals
        self._earlier = collections.deque([_Sums(job_gpu, totals)])

    def update(self) -> None:
        earlier, now = self._earlier, _Sums(self._job_gpu, self._totals)
        last = earlier[-1]
        if now.at_s <= last.at_s:
            return
        earlier.append(now)
        while now.at_s - earlier[1].at_s >= min(_NOW_S, now.at_s / 3):
            earlier.popleft()
        then, recent = earlier[0], self._totals.recent.setdefault(self._job_gpu.gpu.uuid, Recent())
        recent.util_pct = _mean_between(then.util, now.util)
        recent.power_w = _mean_between(then.power, now.power)
        recent.stopped = now.stopped_s - then.stopped_s > (now.at_s - then.at_s) / 2
        if (unused := _mean_between(last.unused, now.unused)) is not None:
            kept = math.exp((last.at_s - now.at_s) / _FADES_S)
            recent.unused = Stat(recent.unused.sum * kept, recent.unused.weight * kept)
            # The sum jumps when Slurm tells the job's part of a shared GPU.
            recent.unused.add(min(now.weight, max(0, unused)), now.unused[1] - last.unused[1])


def _mean_between(then: tuple[float, float], now: tuple[float, float]) -> float | None:
    return round((now[0] - then[0]) / (now[1] - then[1]), 3) if now[1] > then[1] else None
