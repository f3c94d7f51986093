"""One job's place on one GPU."""

from __future__ import annotations

from gpuhooks.hardware.nvidia.telemetry import Values
from gpuhooks.node.control.claims import Claim
from gpuhooks.records.summary import GpuRecord, Summary
from gpuhooks.records.totals import GpuTotals

_MAX_SHARDS = 1024


class JobGpu:
    def __init__(self, claim: Claim, summary: Summary, gpu: GpuRecord, seen: GpuTotals) -> None:
        self.claim, self.summary, self.gpu, self.seen = claim, summary, gpu, seen
        hold = claim.hold(gpu.uuid)
        self.passive = hold is None or hold.passive  # it watches the whole GPU, and shares nothing
        self.pids: list[int] = []  # its processes on this GPU
        self.memory_mib: int | None = None  # theirs
        self.ticks: list[tuple[float, Values]] = []  # that are not yet in its means and series
        self.missing: set[int] = set()  # listed by the driver, and not in /proc
        self.has_news = False  # that the lines at the end of the job's output must not miss
        self.memory_told_mib = 0.0  # up to here, a peak is no news

    @property
    def grant(self) -> float:
        """What Slurm gave it, in whichever unit this GPU is shared out."""
        if granted := self.gpu.mig_share or self.summary.mps_pct:
            return granted
        shards = self.summary.shards or ""  # the job's own word
        return min(_MAX_SHARDS, max(1, int(shards))) if shards.isdecimal() else 1
