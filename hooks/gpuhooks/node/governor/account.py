"""What the governor has cost the job and saved it, and what the bound still allows."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhooks.node.governor.progress import Sample
from gpuhooks.node.governor.work import Work
from gpuhooks.records.governor import FAINT, UNREAD, UNSTEADY, CurvePoint, Receipt

_KEPT_WINDOWS = 36  # Credit that is older is given up, so that the bound holds for each stretch.
# Nine in ten of the speeds of whole runs on A100s were this close. A power reading is good to 2 %.
_SPEED_ERROR, _POWER_ERROR = 0.033, 0.02
_SPARE = 0.2  # of the bound, which a fixed clock may spend on work that was not measured


class Account:
    def __init__(self, receipt: Receipt, window_s: float) -> None:
        self._receipt, self._bound = receipt, receipt.bound_pct / 100
        self._most_s = max(_KEPT_WINDOWS * self._bound, 1) * window_s

    @property
    def credit_s(self) -> float:
        return self._receipt.credit_s

    def allows(self, seconds: float, speed: float) -> bool:
        return self.credit_s + self._earned_s(seconds, speed) >= 0

    def _earned_s(self, seconds: float, speed: float) -> float:
        return seconds * (speed * (1 + self._bound) - 1)

    def spend(self, seconds: float, speed: float) -> None:
        """A negative time takes an earlier entry back."""
        self._receipt.credit_s += self._earned_s(seconds, speed)

    def close(self) -> None:
        self._receipt.credit_s = min(self.credit_s, self._most_s)

    def measured(self, seconds: float, mhz: int, window: Sample, work: Work, speed: float) -> None:
        receipt = self._receipt
        error_s = seconds * min(_SPEED_ERROR, max(0, 1 - mhz / work.clock_mhz))
        self._lose(seconds * (1 - speed), error_s, window.host_w)
        receipt.saved_j += seconds * (work.power_w * speed - window.power_w)
        receipt.saved_error_j += error_s * work.power_w
        receipt.saved_error_j += seconds * _POWER_ERROR * abs(work.power_w - window.power_w)

    def doubted(self, seconds: float, slowest: float, power_w: float) -> None:
        """The speed was anything from `slowest` up. No saving is claimed for such a stretch."""
        lost_s = seconds * (1 - slowest)
        self._lose(lost_s / 2, lost_s / 2, None)
        # At best the power fell with the cube of the clock, and at worst not at all.
        self._receipt.saved_error_j += seconds * power_w * (1 - slowest**3)

    def stalled(self, seconds: float, speed: float, power_w: float, reference_w: float) -> None:
        """That was its speed, though the clock may not have been the cause."""
        lost_s = seconds * (1 - speed)
        self._lose(lost_s, lost_s, None)
        self._receipt.saved_j += seconds * (reference_w * speed - power_w)
        self._receipt.saved_error_j += lost_s * reference_w

    def _lose(self, seconds: float, error_s: float, host_w: float | None) -> None:
        receipt = self._receipt
        receipt.lost_s += seconds
        receipt.lost_error_s += error_s
        if host_w is not None:
            receipt.host_cost_j = (receipt.host_cost_j or 0) + seconds * host_w


def describe(receipt: Receipt, works: Sequence[Work], window_s: float, host_w: float) -> None:
    if not (measured := [work for work in works if work.curve()]):
        return
    work = max(measured, key=lambda each: each.seconds)
    receipt.reference_mhz, receipt.reference_w = round(work.clock_mhz), round(work.power_w, 1)
    receipt.curve = [
        CurvePoint(
            int(point.mhz),
            round(100 * (point.time - 1), 2),
            round(200 * point.error, 2),
            round(point.power_w, 1),
            round(100 * (point.energy(host_w) / (work.power_w + host_w) - 1), 2),
            point.windows * window_s,
        )
        for point in work.curve()
    ]
    receipt.best_mhz = work.best
    # A fixed clock also slows the work that has no best clock, at worst by as much as it can.
    unknown_s = sum(receipt.state_s.get(state, 0) for state in (FAINT, UNREAD, UNSTEADY))
    unknown_s += sum(each.seconds for each in works if not each.best)
    fixed = max(each.best or 0 for each in works)
    spare_s = _SPARE * receipt.bound_pct / 100 * sum(receipt.state_s.values())
    is_safe = fixed and unknown_s * (work.clock_mhz / fixed - 1) <= spare_s
    receipt.fixed_mhz = fixed if is_safe else None
