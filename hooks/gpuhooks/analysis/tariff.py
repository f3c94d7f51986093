"""What energy costs and emits, by the site's factors. A record is charged at those of its end."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

J_PER_KWH = 3.6e6
Factor = tuple[tuple[str, float], ...]  # as in the config: days and values, in order


@dataclass(frozen=True)
class Charge:
    """A figure is None if the energy is unknown, or if the site has no factor for that day."""

    cost: float | None
    currency: str
    co2_kg: float | None


@dataclass(frozen=True)
class Tariff:
    """It has the fields of the config's section: `Tariff(**vars(config.usage))`."""

    price_per_kwh: Factor = ()
    currency: str = ""
    co2_g_per_kwh: Factor = ()

    def charge(self, ended_at: float, joules: float | None) -> Charge:
        def times(factor: Factor, scale: float) -> float | None:
            value = value_at(factor, ended_at)
            return None if value is None or joules is None else joules / J_PER_KWH * value * scale

        return Charge(times(self.price_per_kwh, 1), self.currency, times(self.co2_g_per_kwh, 1e-3))


def value_at(factor: Factor, unix_time: float) -> float | None:
    return next((value for since, value in steps(factor)[::-1] if since <= unix_time), None)


def steps(factor: Factor) -> list[tuple[float, float]]:
    """Each value, after the Unix time from which it holds. A day begins as for `--since`."""
    return [
        (time.mktime(time.strptime(day, "%Y-%m-%d")) if day else -math.inf, value)
        for day, value in factor
    ]
