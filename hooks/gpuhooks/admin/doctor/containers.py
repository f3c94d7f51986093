"""The checks that a task under pyxis can run the TaskProlog, and read what the Prolog prepares."""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Iterator

from gpuhooks.admin import containers
from gpuhooks.admin.doctor.access import closed_to_users
from gpuhooks.admin.doctor.result import FAIL, OK, WARN, Result
from gpuhooks.admin.launchers import settings_of
from gpuhooks.slurm import programs
from gpuhooks.slurm.conf import SlurmConf

_CHECK = "containers"
_ENABLE = "run `gpuhooks enable` on this node"
_UNTOLD = "containers get no filter, notices or refusals"
# These start the TaskProlog through a new slurmstepd, which lacks its libraries in a container.
_BROKEN_SLURM = re.compile(r"24\.11\.[0-6]|25\.05\.[01]")


def check_containers(conf: SlurmConf, root: str, plugins: list[str]) -> Iterator[Result]:
    """`plugins` are the paths in plugstack.conf. A node without pyxis and enroot gets no line."""
    has_pyxis = _has_pyxis(plugins)
    # pyxis runs the machine's enroot, wherever we keep our state.
    top = next(filter(containers.installed_enroot, (root, "/") if has_pyxis else (root,)), None)
    if not (conf.get("TaskProlog") and (top or has_pyxis)):
        return
    top = top or root
    paths, folder = containers.mount_files(top), containers.mounts_folder(top)
    mounts = containers.read_mounts(paths)
    fix = _ENABLE + ("" if top == root else f", with ENROOT_SYSCONF_PATH={os.path.dirname(folder)}")
    faults = []
    for path, harm in _needs(conf, root).items():
        if not containers.is_provided(path, mounts):
            faults.append((f"no file in {folder} mounts {path}, so under pyxis {harm}", fix))
    for path in paths:
        closed = closed_to_users(path, stat.S_IROTH)
        if closed and "gpuhooks" in os.path.basename(path):
            message = f"enroot runs as the user, who can't read {path}"
            faults.append((message, f"chmod o+rX {closed}"))
    if why := why_no_task_prolog(conf, plugins):
        faults.append((why, "upgrade Slurm, or take the TaskProlog out of slurm.conf until then"))
    for message, cure in faults:
        yield Result(FAIL if has_pyxis else WARN, _CHECK, message, cure)
    if not faults:
        yield Result(OK, _CHECK, f"{folder} gives containers the TaskProlog")


def why_no_task_prolog(conf: SlurmConf, plugins: list[str]) -> str | None:
    """Why any TaskProlog at all would fail this site's container jobs."""
    if not _has_pyxis(plugins):
        return None
    path = os.pathsep.join([*os.get_exec_path(), *programs.SYSTEM_PATH])
    slurmd = programs.running_slurmd(conf.path) or shutil.which("slurmd", path=path)
    version = programs.version(slurmd, conf.path) if slurmd else None
    if not (version and _BROKEN_SLURM.fullmatch(version)):
        return None
    return (
        f"in Slurm {version}, any TaskProlog fails pyxis's jobs unless their containers have "
        "slurmstepd's libraries; Slurm 24.11.7 and 25.05.2 mend that"
    )


def _has_pyxis(plugins: list[str]) -> bool:
    return any("pyxis" in os.path.basename(path) for path in plugins)


def _needs(conf: SlurmConf, root: str) -> dict[str, str]:
    """Each path that a container needs, and what comes of its absence.

    The TaskEpilog is not among them, since slurmstepd runs it on the host.
    """
    # From 25.11 the name may be that of a file beside slurm.conf.
    path = os.path.join(os.path.dirname(os.path.abspath(conf.path)), conf.get("TaskProlog") or "")
    written = settings_of(path)
    needs = dict.fromkeys([path, *(written.chained if written else ())], "every job fails")
    if written and not written.disabled:
        ours = filter(None, (written.packaged, containers.state_folder(root)))
        needs.update(dict.fromkeys(ours, _UNTOLD))
    return needs
