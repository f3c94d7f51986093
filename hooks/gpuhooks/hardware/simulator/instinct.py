"""The settings of simulated AMD GPUs, which refuse what amdgpu in Linux 6.12 refuses."""

from __future__ import annotations

import errno
import os
import re

from gpuhooks.hardware.simulator.node import Node

_MI200_LEVELS = ("low", "high", "profile_standard", "profile_peak")


def refusal(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _valid(condition: object) -> None:
    if not condition:
        raise refusal(errno.EINVAL)


def set_cap(node: Node, index: int, text: str) -> None:
    card = node.cards[index]
    _valid(card.part == 0 and text.isdecimal())
    watts = int(text) // 10**6
    _valid(watts <= card.model.power_limits_w[1])
    for member in node.package(index) if watts else ():  # 0 succeeds, and changes nothing
        with node.changing(member) as state:
            state.enforced_limit_mw = watts * 1000 // card.parts
            if member == index:
                state.power_limit_mw = watts * 1000


def _set(node: Node, index: int, **values: object) -> None:
    """Each die has its own clock, and a socket's partitions have one."""
    for member in [index] if node.cards[index].model.dies > 1 else node.package(index):
        with node.changing(member) as state:
            vars(state).update(values)


def set_level(node: Node, index: int, level: str) -> None:
    model, state = node.cards[index].model, node.state(index)
    others = _MI200_LEVELS if model.chiplets == 1 else ()
    _valid(level in ("auto", "manual", "perf_determinism", *others))
    whole = [model.sm_clocks[0], model.sm_clocks[-1]]
    if level == "auto":  # what is staged stays, for the next commit
        _set(node, index, level=None, gpu_lock=None)
    elif level != state.level:
        _set(node, index, level=level, gpu_lock=(level == "manual" and state.gpu_lock) or whole)


def edit_clock(node: Node, index: int, line: str) -> None:
    clocks, state = node.cards[index].model.sm_clocks, node.state(index)
    _valid(state.level in ("manual", "perf_determinism"))
    staged = state.staged or [clocks[0], clocks[-1]]
    if match := re.fullmatch(r"s ([01]) ([0-9]{1,9})", line):
        end, mhz = int(match[1]), int(match[2])
        _valid(mhz <= clocks[-1] if end else mhz >= clocks[0])
        _set(node, index, staged=[staged[0], mhz] if end else [mhz, staged[1]])
    else:
        low = staged[0] if state.level == "manual" else clocks[0]
        _valid(line == "c" and low < staged[1])
        _set(node, index, gpu_lock=[low, staged[1]])
