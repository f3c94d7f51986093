"""Finds the site's own Slurm clients for root's helpers.

A site that builds Slurm in /opt often has its distribution's older one in /usr/bin, which can't
talk to the controller. No helper has the admin's PATH, so the running slurmd is the guide.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

from gpuhooks.system import proc
from gpuhooks.system.errors import Failure

# A launcher's PATH is these, and then the folder in which `setup` found Slurm.
SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_SLURMD = ("slurmd", "slurmd-wlm")  # the second is Debian's
_TIMEOUT_S = 10


def find(name: str, slurm_conf: str, path: str | None = None) -> str:
    """The client's full path. `path` stands in for our own PATH."""
    slurmd = running_slurmd(slurm_conf)
    folders = _folders(os.environ.get("PATH", "") if path is None else path, slurmd)
    found = [program for folder in folders if (program := shutil.which(name, path=folder))]
    if not found:
        raise Failure(f"there is no {name} beside slurmd, or in {':'.join(folders)}")
    # Whoever can change slurmd or slurm.conf can run anything as root already.
    admins = {"uid 0", f"uid {os.geteuid()}"}.union(*map(_writers, (slurmd or "/", slurm_conf)))
    safe: dict[str, str] = {}
    for program in found:
        if _writers(program) <= admins:
            safe.setdefault(os.path.realpath(program), program)
    if not safe:
        who = min(_writers(found[0]) - admins)
        raise Failure(f"{found[0]} is not trusted: {who} can change it")
    first, *others = safe.values()
    if others and slurmd and (wanted := release(slurmd, slurm_conf)):
        return next((one for one in safe.values() if release(one, slurm_conf) == wanted), first)
    return first


def running_slurmd(slurm_conf: str) -> str | None:
    """The program of the slurmd that serves this slurm.conf. Only root can see it."""
    for pid in proc.all_pids():
        with contextlib.suppress(*proc.GONE):
            if proc.read_text(pid, "comm").strip() not in _SLURMD or proc.read_uid(pid):
                continue
            program = os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")  # by an upgrade
            # Anyone can give a setuid program that name, or run a slurmd in a container.
            if (
                os.path.basename(program) in _SLURMD
                and not os.stat(f"/proc/{pid}/exe").st_mode & stat.S_ISUID
                and os.path.samefile(f"/proc/{pid}/root", "/")
                and _serves(pid, slurm_conf)
            ):
                return program
    return None


def release(program: str, slurm_conf: str) -> str | None:
    """As in 24.05."""
    whole = version(program, slurm_conf)
    return ".".join(whole.split(".")[:2]) if whole else None


def version(program: str, slurm_conf: str) -> str | None:
    """As in 24.05.3. No daemon is asked."""
    try:
        return _version(program, os.stat(program).st_ctime_ns, slurm_conf)
    except (OSError, subprocess.TimeoutExpired):
        return None


@functools.cache
def _version(program: str, _changed: int, slurm_conf: str) -> str | None:
    # A client reads slurm.conf even for this, and an old one may die of a key that is new to it.
    env = {"PATH": ":".join(SYSTEM_PATH), "SLURM_CONF": slurm_conf}
    done = subprocess.run(
        [program, "-V"], env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S
    )
    found = re.match(rb"slurm\S* (\d+\.\d+(?:\.\d+)?)", done.stdout)
    return found[1].decode() if found else None


def _folders(path: str, slurmd: str | None) -> list[str]:
    """The likeliest first."""
    on_path = [folder for folder in path.split(":") if os.path.isabs(folder)] or [*SYSTEM_PATH]
    is_launchers = tuple(on_path[: len(SYSTEM_PATH)]) == SYSTEM_PATH
    from_setup = on_path[len(SYSTEM_PATH) :] if is_launchers else []
    sbin = os.path.dirname(slurmd or "")
    beside = [os.path.join(os.path.dirname(sbin), "bin"), sbin] if slurmd else []
    return list(dict.fromkeys([*from_setup, *beside, *on_path]))


def _serves(pid: int, slurm_conf: str) -> bool:
    """A slurmd that names no file has its built-in one, or the controller's."""
    options = "\0".join(proc.read_argv(pid))
    named = re.search(r"\0-[A-Za-z]*?f\0?([^\0]+)", options)
    if not named and "\0--conf-server" not in options:
        named = re.search(r"(?:^|\0)SLURM_CONF=([^\0]+)", proc.read_text(pid, "environ"))
    if not named or not os.path.isabs(named[1]):
        return True
    return os.path.realpath(named[1]) == os.path.realpath(slurm_conf)


def _writers(path: str) -> set[str]:
    """Who could put something else at this path."""
    writers = set()
    for end in (Path(path), Path(os.path.realpath(path))):
        for step in (end, *end.parents):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                status = step.lstat()
                writers.add(f"uid {status.st_uid}")
                # In a sticky folder, such as /tmp, nobody can replace another's entries.
                sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
                if not sticky and not stat.S_ISLNK(status.st_mode):
                    bits = {stat.S_IWGRP: f"group {status.st_gid}", stat.S_IWOTH: "anyone"}
                    writers.update(who for bit, who in bits.items() if status.st_mode & bit)
    return writers
