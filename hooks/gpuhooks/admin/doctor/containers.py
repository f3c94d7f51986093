"""The check that enroot gives each container the task hooks, and what the Prolog prepares."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from gpuhooks.admin import containers
from gpuhooks.admin.doctor.access import closed_to_users
from gpuhooks.admin.doctor.result import FAIL, OK, WARN, Result
from gpuhooks.admin.launchers import settings_of
from gpuhooks.slurm.conf import SlurmConf

_CHECK = "containers"
_ENABLE = "run `gpuhooks enable` on this node, which writes enroot's mount file"


def check_containers(conf: SlurmConf, root: str, plugins: list[str]) -> Iterator[Result]:
    """`plugins` are the paths in plugstack.conf. A node without pyxis and enroot gets no line."""
    has_pyxis = any("pyxis" in os.path.basename(path) for path in plugins)
    # pyxis runs the machine's enroot, wherever we keep our state.
    top = next(filter(containers.installed_enroot, (root, "/") if has_pyxis else (root,)), None)
    if not (top or has_pyxis):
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
    for message, cure in faults:
        yield Result(FAIL if has_pyxis else WARN, _CHECK, message, cure)
    if not faults:
        yield Result(OK, _CHECK, f"{folder} gives containers the task hooks")


def _needs(conf: SlurmConf, root: str) -> dict[str, str]:
    """Each path that a container needs, and what comes of its absence."""
    needs = {containers.state_folder(root): "containers get no filter, notices or refusals"}
    harms = {"TaskEpilog": "it does not run", "TaskProlog": "every container job fails"}
    for key, harm in harms.items():
        if (path := conf.get(key)) and os.path.isabs(path):
            needs[path] = harm
            if written := settings_of(path):
                needs.update(dict.fromkeys(written.chained, harm))
                if written.packaged:
                    needs[written.packaged] = "containers get no filter, notices or refusals"
    return needs
