"""A GPU's target: a pure function of its baseline, claims, governor and ceiling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuhooks.hardware.device import ClockRange, Settings
from gpuhooks.records.summary import BASELINE, CEILING, GOVERNOR, HAND, JOB
from gpuhooks.system.data import dataclass

if TYPE_CHECKING:
    from gpuhooks.hardware.backend import SettingValue
    from gpuhooks.node.control.claims import Claim, ClaimedGpu
    from gpuhooks.node.control.journal import Journal
    from gpuhooks.node.control.orders import Orders

    Choices = list[tuple[str, SettingValue]]  # each with its source


@dataclass(frozen=True)
class Found:
    """The power limit that the GPU would have without us."""

    watts: float
    by_hand: bool  # it is not the default, so someone has chosen it


@dataclass(frozen=True)
class Target:
    holder: str | None  # the claim whose settings are in `job`
    job: Settings
    baseline: Settings | None  # None: no claim knows it, so that in the GPU's journal stands
    ceiling_w: float | None = None
    ceiling_by: str | None = None
    running: tuple[str, ...] = ()  # the claims on the GPU whose Prologs are done
    off: bool = False
    governor: Settings | None = None  # None: the holder has none. Empty: it is at the reference

    @property
    def is_frozen(self) -> bool:
        """Under `mode: off` a running job keeps what it has, and nothing is set for it again."""
        return self.off and self.holder in self.running

    def choices(self, setting: str, journalled_baseline: Settings) -> Choices:
        """Each source's value, the best first. One is used if the driver refuses those before it.

        With none, the setting goes back to what it was before we changed it.
        """
        baseline = journalled_baseline if self.baseline is None else self.baseline
        governor = self.governor.given() if self.governor else {}
        layers = {GOVERNOR: governor, JOB: self.job.given(), BASELINE: baseline.given()}
        return [(source, given[setting]) for source, given in layers.items() if setting in given]

    def limit_power(self, wanted: Choices, found: Found | None, journal: Journal) -> Choices:
        """Lay a limit that was set by hand over the choices, and then the ceiling.

        `found` is None if the GPU's limit can't be read.
        """
        limits = [(source, float(watts)) for source, watts in wanted]  # type: ignore[arg-type]
        ceiling_w = self.ceiling_w
        if found:
            theirs = (HAND, found.watts)
            if not set(self.running).isdisjoint(journal.overruled):
                limits = [theirs] if found.by_hand else []
            overruled = (BASELINE, journal.overruled_baseline_w)
            limits = [
                theirs
                if found.by_hand and (limit == overruled or limit[1] > found.watts)
                else limit
                for limit in limits
            ]
            # Setting it again changes nothing, but keeps the persistence mode that it needs.
            if found.by_hand and (journal.changed_by_hand or ceiling_w):
                limits.append(theirs)
        if ceiling_w:
            limits = [(CEILING, ceiling_w) if limit[1] > ceiling_w else limit for limit in limits]
            if not found or found.watts > ceiling_w:
                limits.append((CEILING, ceiling_w))
        return list(dict.fromkeys(limits))


def target_for(
    uuid: str,
    on_gpu: Sequence[tuple[Claim, ClaimedGpu]],
    baseline: Settings | None,
    orders: Orders | None,
    governed_mhz: int | None = None,
) -> Target:
    """`baseline` is what an ended claim, or the config, knows. A live claim's word comes first."""
    baseline = next((gpu.baseline for _, gpu in on_gpu if gpu.baseline is not None), baseline)
    holder, job = None, Settings()
    if has_job_settings(on_gpu):
        holder, job = on_gpu[0][0].id, on_gpu[0][1].settings
    governor = None
    if len(on_gpu) == 1 and on_gpu[0][0].governs(uuid):
        mhz = None if orders and orders.off else governed_mhz
        holder, governor = on_gpu[0][0].id, Settings(ClockRange(mhz, mhz) if mhz else None)
    running = tuple(claim.id for claim, _ in on_gpu if claim.started)
    if orders is None:
        return Target(holder, job, baseline, running=running, governor=governor)
    baseline = Settings() if orders.off else baseline
    ceiling = orders.ceiling_w(uuid), orders.ceiling_by(uuid)
    return Target(holder, job, baseline, *ceiling, running, orders.off, governor)


def has_job_settings(on_gpu: Sequence[tuple[Claim, ClaimedGpu]]) -> bool:
    """Whether a GPU with these claims has their settings, and not only its baseline."""
    # Jobs with gres/mps have one setting, their daemon's compute mode, which holds if all want it.
    together = len(on_gpu) == 1 or {claim.job.gres_mps for claim, _ in on_gpu} == {True}
    return together and all(gpu.settings for _, gpu in on_gpu)
