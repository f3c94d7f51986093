"""Settings that several GPUs get together: the dies of a card, or the partitions of a socket."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gpuhooks.hardware.device import Gpu
from gpuhooks.policy.limits import Unmet
from gpuhooks.policy.plan import GpuPlan
from gpuhooks.system.data import replace

_CONTROLS = {"clock": "clock", "power": "power limit"}


def members(gpu: Gpu, setting: str) -> str:
    kind = "dies" if gpu.partition is None else "partitions"
    return f"the {len(gpu.group(setting))} {kind} of each {gpu.name}"


def need_whole(gpu: Gpu, setting: str, own: Collection[str]) -> None:
    """`own` are the GPUs that the job has to itself. Slurm may give out any other at any time."""
    if not all(uuid in own for uuid in gpu.group(setting)):
        raise Unmet(
            f"{members(gpu, setting)} have one {_CONTROLS[setting]}, and the job does not have "
            "them all to itself, so this could slow another job: ask for all of a node's GPUs"
        )


def meaning(gpu: Gpu, watts: float) -> str | None:
    """What an AMD GPU's power limit is for, unless that is this GPU alone."""
    cpu = ", with its CPU cores" if gpu.energy_covers == "module" else ""
    if gpu.power_group:
        return f"{watts:g} W for {members(gpu, 'power')} together{cpu}"
    return f"{watts:g} W for each {gpu.name}{cpu}" if cpu else None


def agree(gpus: Sequence[Gpu], plans: list[GpuPlan]) -> list[tuple[str, GpuPlan, str]]:
    """Give each group's hidden GPUs what its shown ones get, since they have the same control.

    Where the shown ones differ, none gets the setting. Return it, one that wanted it, and why not.
    """
    places, dropped = {gpu.uuid: at for at, gpu in enumerate(gpus)}, []
    for gpu in gpus:
        for setting in _CONTROLS:
            group = gpu.group(setting)
            if group[:1] != [gpu.uuid] or not all(uuid in places for uuid in group):
                continue
            its = [plans[places[uuid]] for uuid in group]
            speaking = [plan for plan in its if plan.shown] or its
            values = {plan.settings.given().get(setting) for plan in speaking}
            first = next((p for p in speaking if setting in p.settings.given()), speaking[0])
            if len(values) > 1:
                why = f"the site's rules differ among {members(gpu, setting)}"
                dropped.append((setting, first, why))
            value = None if len(values) > 1 else values.pop()
            for plan in its:
                asked = {setting: first.asked[setting]} if value else {}
                plans[places[plan.uuid]] = replace(
                    plan,
                    asked=plan.asked | asked,
                    settings=replace(plan.settings, **{setting: value}),  # type: ignore[arg-type]
                )
    return dropped
