"""Processes on a job's GPU that belong to no job on that GPU."""

from __future__ import annotations

import contextlib
import os
import re

from gpuhooks.node.capture.owners import Owners
from gpuhooks.records.gpu_totals import ForeignProcess, GpuTotals
from gpuhooks.slurm.membership import HOLD_NAME
from gpuhooks.system.proc import read_stat, read_uid
from gpuhooks.system.text import printable

_MAX_NAMED = 8
# The first that matches a part of the cgroup's path says where the process runs.
_PLACES = (
    (r"/(docker|libpod|crio|cri-containerd|containerd)[-/]([0-9a-f]{12})", "{} container {}"),
    (r"/kubepods.*[-/]([0-9a-f]{12})[0-9a-f]{52}", "Kubernetes container {}"),
    (r"/lxc(?:\.payload\.|/)([^/\n]+)", "lxc container {}"),
    (r".*/([^/\n]+\.(?:service|scope))", "unit {}"),
)


def identify(pid: int, owners: Owners) -> ForeignProcess | None:
    """None if /proc has no such process."""
    try:
        stat = read_stat(pid)
        process = ForeignProcess(pid, stat.start_ticks, read_uid(pid), printable(stat.name))
    except OSError:
        return None
    process.is_hold, process.is_zombie = stat.name == HOLD_NAME and not stat.zombie, stat.zombie
    if owner := owners.owner(pid):
        process.place = f"job {owner.job}"
    else:
        # It has ended, or its user has made its cgroup's path too long to be read.
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cgroup", "rb") as file:
            process.place = place_in(os.fsdecode(file.read()))
    return process


def place_in(cgroups: str) -> str | None:
    """The container or the systemd unit, from the text of /proc/PID/cgroup."""
    for pattern, words in _PLACES:
        if match := re.search(pattern, cgroups):
            return printable(words.format(*match.groups()).replace("libpod", "podman"), 100)
    return None


def add(
    seen: GpuTotals,
    found: ForeignProcess,
    memory_mib: int | None,
    util_pct: float | None,
    step_s: float,
) -> None:
    """Count one more sample with `found` on the GPU. Of many, those that stay longest are kept."""
    same = (s for s in seen.strangers if (s.pid, s.start_ticks) == (found.pid, found.start_ticks))
    if (kept := next(same, None)) is None:
        if len(seen.strangers) >= _MAX_NAMED:
            gone = [s for s in seen.strangers if s.last_s < seen.last_s - step_s - 0.01]
            if not gone:
                return
            seen.strangers.remove(min(gone, key=lambda process: process.seconds))
        seen.strangers.append(kept := ForeignProcess(**{**vars(found), "first_s": seen.last_s}))
    kept.samples += 1
    kept.is_zombie = found.is_zombie
    kept.seconds += step_s
    kept.last_s = seen.last_s
    if memory_mib is not None:
        kept.memory_peak_mib = max(kept.memory_peak_mib or 0, memory_mib)
    if util_pct is not None:
        kept.util_peak_pct = max(kept.util_peak_pct or 0, util_pct)
