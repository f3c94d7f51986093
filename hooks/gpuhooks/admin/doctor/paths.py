"""Checks of the config's optional paths: the shared ledger, and the files for Prometheus."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator

from gpuhooks.admin.doctor.access import closed_to_users, nearest_existing
from gpuhooks.admin.doctor.archive import check_admins_access
from gpuhooks.admin.doctor.result import AS_ROOT, FAIL, OK, WARN, Result
from gpuhooks.node.filing.exporters.publish import textfile_path
from gpuhooks.node.site import admin_gid
from gpuhooks.policy.config import Config
from gpuhooks.records import ledger_folders
from gpuhooks.system import systemd
from gpuhooks.system.deadline import Call, Deadline, TimedOut

_ANSWER_S = 5.0


def check_paths(config: Config, node: str) -> Iterator[Result]:
    paths = config.paths
    if folder := ledger_folders.shared_folder(paths.archive, paths.ledger):
        yield from _check_ledger(folder, paths.archive, named=paths.ledger is not None)
    if folder and (gid := admin_gid(config)) is not None:
        yield from check_admins_access(paths.archive, folder, gid)
    if paths.textfile:
        folder = os.path.dirname(textfile_path(paths.textfile, node))
        yield _check_exported("textfile", folder, "node_exporter's --collector.textfile.directory")
    if paths.dcgm_mapping:
        yield _check_exported(
            "dcgm_mapping", paths.dcgm_mapping, "dcgm-exporter's --hpc-job-mapping-dir"
        )
    for key, path in vars(paths).items():
        if path and path.startswith(("/usr/", "/boot/")) and systemd.from_package():
            message = f"{path} is read-only for the systemd units"
            yield Result(FAIL, key, message, f"move it, and correct paths.{key}")


def _check_ledger(folder: str, archive: str | None, named: bool) -> Iterator[Result]:
    """Unless it is `named` it is in the archive, whose own faults are reported elsewhere."""

    def look() -> Result | None:
        # In a hung mount, looking up a name that the archiver waits for can't even be killed.
        if archive and folder.startswith(f"{archive}/"):
            with contextlib.suppress(OSError):  # check_archive reports it
                os.statvfs(archive)
        if not os.path.isdir(parent := os.path.dirname(os.path.abspath(folder))):
            message = f"the folder above {folder} does not exist"
            return Result(FAIL, "ledger", message, "mount it, or make it") if named else None
        ledgers = ledger_folders.ledgers_at(folder)
        if named and (fault := _unwritable("ledger", [*ledgers.trusted, parent][0])):
            return fault
        for trusted in ledgers.trusted:
            ledgers.left_out += ledger_folders.nodes_in(trusted).left_out
        if ledgers.left_out:
            message = f"{'; '.join(ledgers.left_out[:3])}: nothing in such a folder is counted"
            return Result(WARN, "ledger", message, "move it away; the nodes write to another")
        return Result(OK, "ledger", folder)

    try:
        if result := Call(look).result(Deadline(_ANSWER_S), folder):
            yield result
    except TimedOut as error:
        yield Result(FAIL, "ledger", str(error), "repair the mount; its lines wait on the node")
    except ledger_folders.Forgeable as error:
        yield Result(FAIL, "ledger", error.fault, error.fix)
    except OSError as error:
        yield Result(FAIL, "ledger", f"{folder}: {error.strerror}", "correct paths.ledger")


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
