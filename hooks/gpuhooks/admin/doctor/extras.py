"""Checks of what only some sites use: the ledger, Prometheus' files, MPS and the RPM's units."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import stat
import subprocess
from collections.abc import Iterator

from gpuhooks.admin.doctor.access import closed_to_users, nearest_existing
from gpuhooks.admin.doctor.launchers import our_launchers
from gpuhooks.admin.doctor.result import AS_ROOT, FAIL, OK, WARN, Result
from gpuhooks.hardware.mps import CONTROL
from gpuhooks.node.filing.exporters.publish import textfile_path
from gpuhooks.policy.config import Config
from gpuhooks.records import ledger
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.system import files, systemd
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure, InputError

_ANSWER_S = 5.0
_UNITS = ("gpuhooks-recover.service", "gpuhooks-recover.timer", "gpuhooks-prune.timer")


def check_paths(config: Config, node: str) -> Iterator[Result]:
    paths = config.paths
    if folder := ledger.shared_folder(paths.archive, paths.ledger):
        yield from _check_ledger(folder, paths.archive, named=paths.ledger is not None)
    if paths.textfile:
        folder = os.path.dirname(textfile_path(paths.textfile, node))
        yield _check_exported("textfile", folder, "node_exporter's --collector.textfile.directory")
    if paths.dcgm_mapping:
        yield _check_exported(
            "dcgm_mapping", paths.dcgm_mapping, "dcgm-exporter's --hpc-job-mapping-dir"
        )
    for key, path in vars(paths).items():
        if path and path.startswith(("/usr/", "/boot/")) and systemd.from_rpm():
            message = f"{path} is read-only for the systemd units"
            yield Result(FAIL, key, message, f"move it, and correct paths.{key}")


def _check_ledger(folder: str, archive: str | None, named: bool) -> Iterator[Result]:
    """Unless it is `named` it is in the archive, whose own faults are reported elsewhere."""

    def look() -> Result | None:
        # In a hung mount, looking up a name that the archiver waits for can't even be killed.
        if archive and folder.startswith(f"{archive}/"):
            with contextlib.suppress(OSError):
                os.statvfs(archive)
        nearest = nearest_existing(folder)
        if nearest not in (os.path.normpath(folder), os.path.dirname(os.path.normpath(folder))):
            message = f"the folder above {folder} does not exist"
            return Result(FAIL, "ledger", message, "mount it, or make it") if named else None
        if named and (fault := _unwritable("ledger", nearest)):
            return fault
        if os.path.lexists(folder):
            ledger.check(folder)
        return Result(OK, "ledger", folder)

    try:
        yield from filter(None, [Call(look).result(Deadline(_ANSWER_S), folder)])
    except Failure as error:
        yield Result(FAIL, "ledger", str(error), "repair the mount; its lines wait on the node")
    except OSError as error:
        if error.strerror:
            yield Result(FAIL, "ledger", f"{folder}: {error.strerror}", "correct paths.ledger")
        else:
            message, _, fix = str(error).rpartition(": ")
            yield Result(FAIL, "ledger", message, fix)


def _unwritable(check: str, folder: str) -> Result | None:
    if not os.path.isdir(folder):
        return Result(FAIL, check, f"{folder} is not a folder", f"correct paths.{check}")
    space = os.statvfs(folder)
    if space.f_flag & os.ST_RDONLY:
        return Result(FAIL, check, f"{folder} is read-only", "mount it for writing")
    if space.f_blocks and not space.f_bavail:
        return Result(FAIL, check, f"{folder} is full", "make room")
    return None


def _check_exported(check: str, folder: str, option: str) -> Result:
    nearest = nearest_existing(folder)
    if fault := _unwritable(check, nearest):
        return fault
    closed = closed_to_users(folder, stat.S_IROTH | stat.S_IXOTH)
    if closed and (os.stat(closed).st_uid, os.stat(closed).st_gid) == (0, 0):
        message = f"only an exporter that runs as root can read {folder}"
        return Result(WARN, check, message, f"chmod o+rx {closed}")
    if nearest != os.path.normpath(folder):
        if closed and os.geteuid() != 0:
            return Result(WARN, check, f"you may not read {folder}", AS_ROOT)
        return Result(
            WARN, check, f"{folder} does not exist yet", f"make it, and name it in {option}"
        )
    if os.stat(folder).st_mode & stat.S_IWOTH:
        return Result(
            FAIL, check, f"any user can forge the files in {folder}", f"chmod o-w {folder}"
        )
    return Result(OK, check, folder)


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
        if (use := _use_of_mps(conf, config, node)) and not config.simulate:
            if found := shutil.which(CONTROL, path=path):
                yield Result(OK, "MPS", found)
            else:
                fix = "install it with the NVIDIA driver's tools, or link it into /usr/local/bin"
                fix += "; or set `mps: {gres: false}`" * ("gres/mps" in use)
                yield Result(FAIL, "MPS", f"{use}, but the hooks can't find {CONTROL}", fix)


def _use_of_mps(conf: SlurmConf, config: Config, node: str) -> str | None:
    for rule in config.rules:
        if rule.allow.mps and (rule.mode or config.mode) == "enforce":
            return f"rule {rule.number} allows gpu-mps"
    try:
        gres = (conf.node(node) or {}).get("gres", "")
    except InputError:
        return None
    shares = any(kind.lower().startswith("mps:") for kind in gres.split(","))
    return "the node has gres/mps" if shares and config.mps.gres and config.may_enforce else None


def check_units(config: Config) -> Iterator[Result]:
    if not (systemd.from_rpm() and os.path.isdir("/run/systemd/system")):
        return
    off = [
        name
        for name in _UNITS
        if subprocess.run(["systemctl", "-q", "is-enabled", name]).returncode
    ]
    fix = f"systemctl enable --now {' '.join(off)}"
    if not off:
        yield Result(OK, "units", "enabled")
    elif config.may_enforce:
        yield Result(WARN, "units", f"not enabled: {', '.join(off)}", fix)
    else:
        yield Result(OK, "units", f"not needed for a trial; before you enforce, run `{fix}`")
