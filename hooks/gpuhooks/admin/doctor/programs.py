"""Checks that the hooks can find the programs that they run: Slurm's, and the MPS daemon."""

from __future__ import annotations

import shutil
from collections.abc import Iterator

from gpuhooks.admin.doctor.launchers import our_launchers
from gpuhooks.admin.doctor.mapping import has_amd_gpus
from gpuhooks.admin.doctor.result import FAIL, OK, WARN, Result
from gpuhooks.hardware.mps import CONTROL
from gpuhooks.policy.config import Config
from gpuhooks.slurm import programs
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.system.errors import Failure, InputError

_CLIENTS = ("scancel", "squeue", "scontrol")
_SUPPORTED_MONTHS = 21  # a controller talks to the two or three releases before its own
_CUT_OFF = "the hooks can't ask the controller, or cancel a job"
_FIND_SLURM = (
    "install this Slurm's clients in the bin folder beside slurmd's, where only root can write; "
    "or link them into /usr/local/bin"
)


def check_programs(conf: SlurmConf, config: Config, node: str) -> Iterator[Result]:
    """The hooks have a PATH of their own, which is written in the launcher."""
    for path in (written.path for written in our_launchers(conf, "Prolog").values()):
        yield from _check_clients(conf, path)
        yield from _check_namespace(conf, config, node)
        # One config may allow MPS for a fleet, of which this node has no NVIDIA GPU.
        if not (config.simulate or has_amd_gpus(conf, node)):
            yield from _check_mps(conf, config, node, path)


def _check_clients(conf: SlurmConf, path: str) -> Iterator[Result]:
    """Against the running slurmd, which only root can see; else against the caller's own."""
    slurmd = programs.running_slurmd(conf.path)
    if not (model := slurmd or shutil.which("scancel")):
        return
    wanted, found = programs.release(model, conf.path), []
    for name in _CLIENTS:
        try:
            found.append(client := programs.find(name, conf.path, path))
        except Failure as error:
            why = f"{error}, though Slurm has {model}"
            yield Result(FAIL, "Prolog", f"{_CUT_OFF}: {why}", _FIND_SLURM)
            return
        release = programs.release(client, conf.path)
        if release is None and wanted:
            why = f"`{client} -V` fails, as an older Slurm's does on a newer slurm.conf"
            yield Result(FAIL, "Slurm", f"{_CUT_OFF}: {why}", _FIND_SLURM)
            return
        if release and wanted and release != wanted:
            why = f"{client} is from Slurm {release}, and {model} from {wanted}"
            if _months(wanted) - _months(release) > _SUPPORTED_MONTHS:
                yield Result(FAIL, "Slurm", f"{_CUT_OFF}: {why}", _FIND_SLURM)
            else:
                yield Result(WARN, "Slurm", why, _FIND_SLURM)
            return
    yield Result(OK, "Slurm", f"the hooks use {', '.join(found)}")


def _months(release: str) -> int:
    year, month = map(int, release.split("."))
    return 12 * year + month


def _check_mps(conf: SlurmConf, config: Config, node: str, path: str) -> Iterator[Result]:
    fix = "install it with the NVIDIA driver's tools, or link it into /usr/local/bin"
    allowing = [r for r in config.rules if r.allow.mps and config.mode_under(r) == "enforce"]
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


def _check_namespace(conf: SlurmConf, config: Config, node: str) -> Iterator[Result]:
    plugin = conf.namespace_plugin
    if plugin and config.mps.gres and config.may_enforce and _has_mps_gres(conf, node):
        message = f"if {plugin} gives jobs their own /dev/shm, those with gres/mps run without MPS"
        fix = "leave /dev/shm out of that plugin's folders on this node, or offer gres/shard"
        yield Result(WARN, "MPS", message, fix)


def _has_mps_gres(conf: SlurmConf, node: str) -> bool:
    try:
        gres = (conf.node(node) or {}).get("gres", "")
    except InputError:  # the check of the node's name reports it
        return False
    return any(kind.lower().startswith("mps:") for kind in gres.split(","))
