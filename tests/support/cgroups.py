"""A test cluster's place in the cgroup tree, such that clusters can share a machine."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpuhooks.slurm.membership import cgroup_folder, cgroups_of

ROOT = Path("/sys/fs/cgroup")
V1_CONTROLLERS, V1_METERS = ("freezer", "devices"), ("cpuacct", "memory")


def reserve(
    folder: Path, nodes: Sequence[str], job_ids: range, timeout: float, meters: bool = False
) -> contextlib.AbstractContextManager[str]:
    """Gives the text of cgroup.conf, or raises OSError where cgroups can't be had.

    With `meters`, Slurm can count a job's CPU time under v1 too, and it limits its memory.
    """
    more = "\nConstrainRAMSpace=yes" if meters else ""
    if (ROOT / "cgroup.controllers").exists():
        return _v2(nodes, job_ids, timeout, more)
    return _v1(folder / "cgroup", V1_CONTROLLERS + V1_METERS * meters, timeout, more)


def _parent(controller: str) -> Path:
    """Jobs must stay within whatever limits the tests' own memory."""
    if controller not in V1_METERS:
        return ROOT / controller
    ours = cgroups_of(os.getpid()).get(controller)
    mounts = Path("/proc/self/mountinfo").read_text()
    if not (folder := ours and cgroup_folder(controller, ours, mounts)):
        raise FileNotFoundError(f"there is no {controller} cgroup")
    return Path(folder)


@contextlib.contextmanager
def _v1(mountpoint: Path, controllers: Sequence[str], timeout: float, more: str) -> Iterator[str]:
    name = f"gpuhooks-test-{os.urandom(4).hex()}"
    branches: list[Path] = []
    mountpoint.mkdir(exist_ok=True)
    try:
        for controller in controllers:
            parent = _parent(controller)
            (parent / "tasks").stat()
            (parent / name).mkdir()
            branches.append(parent / name)
            # Slurm takes a link for a mount, and no clean-up of the folder descends into a link.
            (mountpoint / controller).symlink_to(branches[-1])
        yield f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={mountpoint}\nConstrainDevices=yes{more}"
    finally:
        for link in mountpoint.iterdir():
            link.unlink()
        _destroy(lambda: [branch for branch in branches if branch.exists()], timeout)


@contextlib.contextmanager
def _v2(nodes: Sequence[str], job_ids: range, timeout: float, more: str) -> Iterator[str]:
    """Slurm insists on its own paths here, so clusters share them and own only their jobs'."""
    parent = ROOT / "system.slice"
    scopes = [parent / f"{node}_slurmstepd.scope" for node in nodes]
    parent.mkdir(exist_ok=True)
    if not os.access(parent, os.W_OK):
        raise PermissionError(f"{parent} is read-only")

    def our_jobs() -> list[Path]:
        jobs = [job for scope in scopes for job in scope.glob("job_[0-9]*")]
        return [job for job in jobs if int(job.name.removeprefix("job_")) in job_ids]

    users = os.open(parent, os.O_RDONLY)
    try:
        fcntl.flock(users, fcntl.LOCK_SH)
        yield f"CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\nConstrainDevices=yes{more}"
    finally:
        _destroy(our_jobs, timeout)
        with contextlib.suppress(OSError):  # still in use
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for scope in scopes:
                for group, _, _ in os.walk(scope, topdown=False):
                    os.rmdir(group)
        os.close(users)


def _destroy(remaining: Callable[[], list[Path]], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while tops := remaining():
        if time.monotonic() > deadline:
            raise TimeoutError(f"cgroups still in use: {tops}")
        for top in tops:
            for group, _, _ in os.walk(top, topdown=False):
                with contextlib.suppress(OSError):
                    _remove_group(Path(group))
        time.sleep(0.01)


def _remove_group(group: Path) -> None:
    for pid in map(int, (group / "cgroup.procs").read_text().split()):
        if pid:  # 0 stands for a process of another PID namespace
            os.kill(pid, signal.SIGKILL)
    if (group / "freezer.state").exists():
        (group / "freezer.state").write_text("THAWED")  # a suspended job can't die
    group.rmdir()
