"""The site's baseline, as one GPU can take it."""

from __future__ import annotations

from typing import Any

from gpuhooks.hardware.device import Gpu, Settings
from gpuhooks.policy.config import Config
from gpuhooks.policy.limits import Unmet, fit, is_given
from gpuhooks.policy.rules import Wishes


def baseline_for(config: Config, gpu: Gpu, node: str) -> Settings | None:
    """The baseline of an idle GPU, or None unless it is enforced for jobs in general."""
    general = (rule for rule in config.rules if not rule.match.job and rule.match.fits_node(node))
    rule = next((rule for rule in general if rule.match.fits_gpu(gpu)), None)
    return fit_baseline(config, gpu, node)[0] if config.mode_under(rule) == "enforce" else None


def fit_baseline(config: Config, gpu: Gpu, node: str) -> tuple[Settings, list[str]]:
    """The settings, and a notice for each that the GPU can't take."""
    fitted: dict[str, Any] = {}
    notices = []
    for setting, wish in _wishes(config, gpu, node).items():
        try:
            fitted[setting] = fit(setting, wish.value, gpu)
        except Unmet as reason:
            notices.append(f"the site's baseline {setting} {wish.text} is not applied: {reason}")
    return Settings(**fitted), notices


def baseline_profiles(config: Config, gpu: Gpu, node: str) -> dict[str, str]:
    """As in a record's `profiles`."""
    wishes = _wishes(config, gpu, node).items()
    return {f"baseline {setting}": wish.profile for setting, wish in wishes if wish.profile}


def _wishes(config: Config, gpu: Gpu, node: str) -> Wishes:
    entries = (e for e in config.baseline if e.match.fits_node(node) and e.match.fits_gpu(gpu))
    wishes = next((entry.settings for entry in entries), {})
    return {name: wish for name, wish in wishes.items() if not is_given(name, wish.value, gpu)}
