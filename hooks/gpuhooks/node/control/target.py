"""What a GPU's settings should be: a pure function of its claims and its baseline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuhooks.hardware.device import Settings
from gpuhooks.records.summary import BASELINE, JOB, PRECEDENCE
from gpuhooks.system.data import dataclass

if TYPE_CHECKING:
    from gpuhooks.hardware.backend import SettingValue
    from gpuhooks.node.control.claims import Claim, ClaimedGpu


@dataclass(frozen=True)
class Target:
    holder: str | None  # the claim whose settings are in `job`
    job: Settings
    baseline: Settings | None  # None: no claim knows it, so that in the GPU's journal stands

    def choices(
        self, setting: str, journalled_baseline: Settings
    ) -> list[tuple[str, SettingValue]]:
        """Each source's value, the best first. One is used if the driver refuses those before it.

        With none, the setting goes back to what it was before we changed it.
        """
        baseline = journalled_baseline if self.baseline is None else self.baseline
        layers = {JOB: self.job.given(), BASELINE: baseline.given()}
        return [
            (source, layers[source][setting]) for source in PRECEDENCE if setting in layers[source]
        ]


def target_for(on_gpu: Sequence[tuple[Claim, ClaimedGpu]], baseline: Settings | None) -> Target:
    """`baseline` is what an ended claim, or the config, knows. A live claim's word comes first."""
    baseline = next((gpu.baseline for _, gpu in on_gpu if gpu.baseline is not None), baseline)
    if has_job_settings(on_gpu):
        claim, gpu = on_gpu[0]
        return Target(claim.id, gpu.settings, baseline)
    return Target(None, Settings(), baseline)


def has_job_settings(on_gpu: Sequence[tuple[Claim, ClaimedGpu]]) -> bool:
    """Whether a GPU with these claims has their settings, and not only its baseline."""
    # Jobs with gres/mps have one setting, their daemon's compute mode, which holds if all want it.
    together = len(on_gpu) == 1 or {claim.job.gres_mps for claim, _ in on_gpu} == {True}
    return together and all(gpu.settings for _, gpu in on_gpu)
