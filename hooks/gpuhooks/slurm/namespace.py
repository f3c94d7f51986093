"""The namespaces that job_container/tmpfs, namespace/tmpfs and namespace/linux give a job.

The job's extern step makes them after the Prolog, and they are gone before the Epilog. Slurm keeps
each open as a mount under its BasePath, which no user can imitate.
"""

from __future__ import annotations

import os
import re
import subprocess

from gpuhooks.slurm import hostlist
from gpuhooks.slurm.job import Job
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.proc import read_text

SHM = "/dev/shm"
_OPTIONS = {"mnt": "--mount", "pid": "--pid", "user": "--user"}


def way_in(job: Job) -> list[str]:
    """The words that have root's command run in the job's namespaces. Empty while it has none."""
    found: dict[str, dict[str, str]] = {}
    pattern = rf"(?m)^\S+ \S+ \S+ (mnt|pid|user):\[\d+\] ((\S*)/{job.id}/\.ns(?:/\1)?) .* - nsfs "
    for kind, path, base in re.findall(pattern, read_text(os.getpid(), "mountinfo")):
        raw = os.fsencode(path).decode("unicode_escape").encode("latin-1")  # a blank is \040
        found.setdefault(base, {})[kind] = os.fsdecode(raw)
    ours = [base for base in found if not _is_another_nodes(base, job)]
    if len(ours) != 1 or "mnt" not in (paths := found[ours[0]]):
        return []
    options = [f"{_OPTIONS[kind]}={path}" for kind, path in paths.items()]
    return ["nsenter", "--preserve-credentials", *options]


def _is_another_nodes(base: str, job: Job) -> bool:
    """Several slurmd on one host each need a BasePath of their own, which %n gives them."""
    names = base.split("/")
    return job.node not in names and any(hostlist.contains(job.nodelist or "", n) for n in names)


def our_shm() -> str:
    """What tells one /dev/shm from another. The TaskProlog repeats this."""
    status = os.stat(SHM)
    return f"{status.st_dev}:{status.st_ino}"


def shm_in(way: list[str], deadline: Deadline) -> str | None:
    """None if there is no way in, as while Slurm is still setting the namespaces up."""
    try:
        command = [*way, "stat", "--dereference", "--format=%d:%i", SHM]
        done = subprocess.run(command, capture_output=True, text=True, timeout=deadline.left())
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
