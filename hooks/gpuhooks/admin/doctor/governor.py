"""Checks that this node's GPUs can have `clock: auto` wherever a rule names it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuhooks.admin.doctor.result import OK, WARN, Result
from gpuhooks.admin.doctor.rules import reaches_node
from gpuhooks.hardware.device import Gpu
from gpuhooks.policy.config import Config
from gpuhooks.policy.governing import DEFAULT_SLOWDOWN, terms_for
from gpuhooks.policy.limits import Unmet
from gpuhooks.policy.rules import Rule, Wishes
from gpuhooks.policy.values import AUTO
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.slurm.job import Job

_FIX = "correct that, or give these GPUs an earlier rule without auto, by `devices` in its match"


def check_governor(
    conf: SlurmConf, config: Config, node: str, gpus: Sequence[Gpu]
) -> Iterator[Result]:
    job = Job("0", node, 0, 0, "root", nodelist=node)
    for rule in config.rules:
        label, uses = f"rule {rule.number} (line {rule.line})", " and ".join(_uses(config, rule))
        if rule.slowdown and not uses and "clock" not in rule.allow.settings:
            message = f"{label} has a default slowdown, but gives no job an auto clock"
            yield Result(WARN, "governor", message, "add `clock: auto` to its defaults or allow")
        if not reaches_node(conf, rule.match, node):
            continue
        its = [gpu for gpu in gpus if rule.match.fits_gpu(gpu)]
        if not rule.match.job:  # It takes every job, so no later rule gets these GPUs.
            gpus = [gpu for gpu in gpus if gpu not in its]
        if not (uses and its) or rule.hide or config.mode_under(rule) != "enforce":
            continue
        reasons = []
        for gpu in its:
            try:
                terms_for(config, job, [(gpu, rule.allow.settings.get("clock"))], DEFAULT_SLOWDOWN)
            except Unmet as reason:
                reasons.append(str(reason))
            if gpu.mig_enabled:
                reasons.append(f"{gpu.name} is in MIG mode, where jobs share its clock")
        for why in dict.fromkeys(reasons):
            yield Result(WARN, "governor", f"{label} {uses}, but {why}", _FIX)
        if not reasons:
            yield Result(OK, "governor", f"{label} {uses}, which its GPUs here can have")


def _uses(config: Config, rule: Rule) -> Iterator[str]:
    """A rule that allows any clock, or a range, also allows auto, but promises it to nobody."""
    if _is_auto(rule.defaults):
        yield "has the default clock auto"
    if rule.allow.settings.get("clock") == (AUTO,):
        yield "allows only the clock auto"
    for name in sorted(rule.allow.profiles):
        if _is_auto(config.profiles[name]):
            yield f"allows the profile {name} with the clock auto"


def _is_auto(wishes: Wishes) -> bool:
    return "clock" in wishes and wishes["clock"].value == AUTO
