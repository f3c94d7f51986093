"""One job's place on one GPU."""

from __future__ import annotations

from gpuhooks.node.capture.drift import Drift
from gpuhooks.node.capture.tally import Tick
from gpuhooks.node.control.claims import Claim
from gpuhooks.records.gpu_totals import GpuTotals
from gpuhooks.records.summary import GpuRecord, Summary


class JobGpu:
    def __init__(
        self, claim: Claim, summary: Summary, gpu: GpuRecord, seen: GpuTotals, drift: Drift
    ) -> None:
        self.claim, self.summary, self.gpu, self.seen = claim, summary, gpu, seen
        claimed = claim.gpu(gpu.uuid)
        # A passive job watches the whole GPU, and shares nothing.
        self.passive = claimed is None or claimed.passive
        self.worked: bool | None = None  # at the last sample
        self.pids: list[int] = []  # its processes on this GPU
        self.memory_mib: int | None = None  # theirs
        self.ticks: list[Tick] = []  # that are not yet in its means and series
        self.missing: set[int] = set()  # listed by the driver, and not in /proc
        self.inherited: set[int] = set()  # those of them that were so at its first sample
        self.instances: list[int] = []  # the GPU instances of its MIG devices
        self.drift = drift
        self.resets_noticed = 0  # of its energy counter
        self.passed: tuple[float, float] | None = (
            None  # the times of a ceiling and a limit above it
        )
        self.needs_save = False  # A new fault or memory peak: the TaskEpilog must see it.
        self.memory_saved_mib = 0.0  # A peak up to here needs no save.

    def is_on(self, instance: int | None) -> bool:
        """None stands for the whole GPU."""
        return instance is None or not self.instances or instance in self.instances

    @property
    def grant(self) -> float:
        """What Slurm gave it, in whichever unit this GPU is shared out."""
        if granted := self.gpu.mig_share or self.summary.mps_pct:
            return granted
        return (self.summary.slurm and self.summary.slurm.shards) or 1
