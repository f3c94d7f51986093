"""Checks that the hooks can find the programs that they run: scancel, and the MPS daemon."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Iterator

from gpuhooks.admin.doctor.launchers import our_launchers
from gpuhooks.admin.doctor.result import FAIL, OK, Result
from gpuhooks.hardware.mps import CONTROL
from gpuhooks.policy.config import Config
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.system import files
from gpuhooks.system.errors import InputError


def check_programs(conf: SlurmConf, config: Config, node: str) -> Iterator[Result]:
    """The hooks have a PATH of their own, which is written in the launcher."""
    for launcher in our_launchers(conf, "Prolog"):
        named = re.search(
            r"\bPATH=(.*?) \"", os.fsdecode(files.read(os.path.realpath(launcher), 2**16))
        )
        path = "".join(shlex.split(named[1])) if named else os.defpath
        if (scancel := shutil.which("scancel")) and not shutil.which("scancel", path=path):
            message = f"the hooks can't find {scancel}, so they can't cancel a refused job"
            fix = "run `gpuhooks setup DIR` with Slurm on the PATH, and put its lines in slurm.conf"
            yield Result(FAIL, "Prolog", message, fix)
        if not config.simulate:
            yield from _check_mps(conf, config, node, path)


def _check_mps(conf: SlurmConf, config: Config, node: str, path: str) -> Iterator[Result]:
    fix = "install it with the NVIDIA driver's tools, or link it into /usr/local/bin"
    allowing = [r for r in config.rules if r.allow.mps and (r.mode or config.mode) == "enforce"]
    if allowing:
        use = f"rule {allowing[0].number} allows gpu-mps"
    elif config.mps.gres and config.may_enforce and _has_mps_gres(conf, node):
        use, fix = "the node has gres/mps", f"{fix}; or set `mps: {{gres: false}}`"
    else:
        return
    if found := shutil.which(CONTROL, path=path):
        yield Result(OK, "MPS", found)
    else:
        yield Result(FAIL, "MPS", f"{use}, but the hooks can't find {CONTROL}", fix)


def _has_mps_gres(conf: SlurmConf, node: str) -> bool:
    try:
        gres = (conf.node(node) or {}).get("gres", "")
    except InputError:  # the check of the node's name reports it
        return False
    return any(kind.lower().startswith("mps:") for kind in gres.split(","))
