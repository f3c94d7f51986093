"""The files that the packages' scriptlets put in place, so that they can outlast an erase.

Slurm drains a node whose Prolog or Epilog is missing, even for a moment. So neither rpm nor dpkg
removes the launchers: the erase does, and only if Slurm has no more use for them.
"""

from __future__ import annotations

import glob
import os
import shutil
import subprocess
from pathlib import Path

from gpuhooks.admin.launchers import SLURM_KEYS
from gpuhooks.slurm import programs
from gpuhooks.slurm.conf import find_slurm_conf, read_slurm_conf
from gpuhooks.system import files, systemd
from gpuhooks.system.errors import Failure, InputError

_MOUNTS = "etc/enroot/mounts.d/50-gpuhooks.fstab"
KEPT_MOUNTS = "etc/enroot/mounts.d/50-gpuhooks-erased.fstab"
# No `exit`: the scripts that `enable` writes source it, and go on to the site's own.
_INERT = """\
#!/bin/sh
# gpuhooks was removed while Slurm still named this file. Delete it once Slurm no longer does.
"""


def place(root: str, release: str) -> None:
    """From the release's folder, each in one rename."""
    for name, path in _launchers(root).items():
        files.write(path, Path(release, "launchers", name).read_text(), mode=0o755)
    files.remove(os.path.join(root, KEPT_MOUNTS))


def remove(root: str) -> None:
    for path in _launchers(root).values():
        files.remove(path)


def leave_inert(root: str) -> None:
    """With their mounts, since pyxis fails a task whose hooks are not in its container."""
    for path in filter(os.path.exists, _launchers(root).values()):
        files.write(path, _INERT, mode=0o755)
    if (mounts := Path(root, _MOUNTS)).exists():
        files.write(os.path.join(root, KEPT_MOUNTS), mounts.read_text(), mode=0o644)


def why_needed() -> str | None:
    """None if no hook of this node's Slurm leads to the package's launchers."""
    path = find_slurm_conf(os.environ)
    try:
        conf = read_slurm_conf(path)
    except InputError:  # Slurm may be gone already, or its config be fetched by slurmd
        is_node = shutil.which("slurmd") or programs.running_slurmd(path)
        return f"{path} can't be read, and may still name the hooks" if is_node else None
    if keys := [key for key in SLURM_KEYS.values() if any(map(_leads_to_us, conf.all(key)))]:
        return f"{path} still names the hooks ({', '.join(keys)})"
    return _ask_controller(path) if programs.running_slurmd(path) else None


def _ask_controller(slurm_conf: str) -> str | None:
    """A running slurmd keeps its hooks until `scontrol reconfigure`, as the controller does."""
    try:
        command = [programs.find("scontrol", slurm_conf), "show", "config"]
        shown = subprocess.run(command, capture_output=True, timeout=10, check=True).stdout
    except (Failure, OSError, subprocess.SubprocessError):
        return "Slurm did not say whether it still names the hooks"
    for line in os.fsdecode(shown).splitlines():
        key, _, value = line.partition("=")
        # From Slurm 24.05 the keys are Prolog[0], Prolog[1] and so on.
        if key.partition("[")[0].strip() in SLURM_KEYS.values() and _leads_to_us(value.strip()):
            return "Slurm has not been reconfigured, and still runs the hooks"
    return None


def _leads_to_us(pattern: str) -> bool:
    """A script of the site's, or of `enable`, may call a launcher, or be a link to one."""
    for path in map(os.path.realpath, glob.glob(pattern) or [pattern]):
        if os.path.dirname(path) == systemd.LAUNCHERS:
            return True
        try:
            if os.fsencode(systemd.LAUNCHERS) in files.read(path, 2**20):
                return True
        except OSError:  # a folder, or too large for a script
            continue
    return False


def _launchers(root: str) -> dict[str, str]:
    return {name: f"{root.rstrip('/')}{systemd.LAUNCHERS}/{name}" for name in SLURM_KEYS}
