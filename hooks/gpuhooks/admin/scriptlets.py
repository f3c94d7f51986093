"""What the scriptlets of the RPM and the .deb do at an install, an upgrade and an erase."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable

import psutil

import gpuhooks
from gpuhooks.admin import package_files
from gpuhooks.admin.processes import all_end, signal_all
from gpuhooks.hardware.device import Settings
from gpuhooks.node.capture import service
from gpuhooks.node.control import wake
from gpuhooks.node.control.claims import ClaimedGpu, split_id
from gpuhooks.node.control.reconcile import why_not_restored
from gpuhooks.node.filing.exporters.publish import textfile_path
from gpuhooks.node.filing.sink import ARCHIVE, queued
from gpuhooks.node.lifecycle import closing, last_steps, releasing
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.site import site_for
from gpuhooks.policy import loader
from gpuhooks.policy.config import Config
from gpuhooks.system import files, systemd, watchdog
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout
from gpuhooks.system.text import printable

_RELEASE = os.path.dirname(gpuhooks.__path__[0])
_PRIVATE = os.path.dirname(_RELEASE)  # holds each release's folder
_UNITS = os.path.join(os.path.dirname(__file__), "units")
_LASTING = ("sampler", "hold")


def main(action: str, root: str) -> None:
    os.umask(0o022)
    if action == "installed":
        installed(root)
        return
    folders = (os.path.join(root, top, "gpuhooks") for top in ("run", "var/lib"))
    names = sorted({name for folder in folders for name in files.names_in(folder)})
    # A site may keep other things in those folders, such as the shared ledger.
    nodes = [
        layout
        for layout in (Layout(root, name) for name in names)
        if any(map(os.path.exists, (layout.private, layout.open_records, layout.last_good_config)))
    ]
    {"upgraded": upgraded, "erase": erase}[action](root, nodes)


def installed(root: str) -> None:
    """It enables no unit."""
    _point_link_at(os.path.basename(_RELEASE))
    package_files.place(root, _RELEASE)
    if root == "/" and os.path.isdir("/run/systemd/system"):
        subprocess.run(["systemctl", "daemon-reload"])
        subprocess.run(["systemd-tmpfiles", "--create", "gpuhooks.conf"])


def upgraded(root: str, nodes: list[Layout]) -> None:
    """The old release's files go when this returns, so nothing may be running from them."""
    _wait_for_hooks(root, nodes)
    for layout in nodes:
        if wake.poke(layout):
            _supervise(layout, _restart_sampler)
    _wait_for_hooks(root, nodes)  # the helpers that those hooks, or the old sampler, started


def erase(root: str, nodes: list[Layout]) -> None:
    if root == "/" and shutil.which("systemctl"):
        units = [name for name in files.names_in(_UNITS) if "@" not in name]
        subprocess.run(["systemctl", "--quiet", "--no-reload", "disable", *units])
        if os.path.isdir("/run/systemd/system"):
            subprocess.run(["systemctl", "stop", *units])
    # With no code to import, the launchers do nothing: no job can set a GPU behind our back.
    _point_link_at("erased")
    _wait_for_hooks(root, nodes)
    restored = [_supervise(layout, _put_back) for layout in nodes]
    _wait_for_hooks(root, nodes)  # the filing step
    _end(list(_ours(root)))
    for layout in nodes:
        _remove_textfile(layout)
        if waiting := len(queued(layout, ARCHIVE)):
            _say(f"{waiting} records did not reach the archive, and stay in the node's spool")
    if all(restored):
        for layout in nodes:
            _remove_state(layout)
    else:
        _say("not all is put back: reboot the node. Its state and its log are left in place")
    if why := package_files.why_needed():
        package_files.leave_inert(root)
        _say(
            f"{why}. So that it drains no node, the launchers in {systemd.LAUNCHERS} stay, and do "
            "nothing. Delete them once Slurm no longer names them"
        )
    else:
        package_files.remove(root)


def _point_link_at(target: str) -> None:
    if os.path.islink(link := f"{_PRIVATE}/lib"):
        files.remove(f"{link}.new")
        os.symlink(target, f"{link}.new")
        os.replace(f"{link}.new", link)


def _say(message: str) -> None:
    print(f"gpuhooks: {printable(message)}", file=sys.stderr, flush=True)


def _ours(root: str) -> dict[psutil.Process, list[str]]:
    """The hooks and helpers that run from this installation, each with its role and arguments."""
    found: dict[psutil.Process, list[str]] = {}
    if not os.path.exists("/proc/self"):  # a node's image is being built
        return found
    for process in psutil.process_iter(["cmdline"]):
        argv = process.info["cmdline"] or []
        if argv[2:4] == ["/usr/bin/gpuhooks", "recover"] and root == "/":
            words = ["recover", root]
        elif argv[5:] and "gpuhooks.entry" in argv[3] and f"'{_PRIVATE}/" in argv[3]:
            words = argv[4:]
        else:
            continue
        if (words[0] == "hold" or words[1] == root) and _shares_our_root(process.pid):
            found[process] = words
    return found


def _shares_our_root(pid: int) -> bool:
    """In the chroot of a node's image, /proc also shows the helpers of the host's own package."""
    try:
        return os.path.samefile(f"/proc/{pid}/root", "/")
    except PermissionError:  # without CAP_SYS_PTRACE, as in a container
        return True
    except (FileNotFoundError, ProcessLookupError):  # it has ended
        return False


def _wait_for_hooks(root: str, nodes: list[Layout]) -> None:
    """Only for those that run now: a busy node always has some. One may be stuck for good."""
    patience = Deadline(2 * max(map(watchdog.remembered_deadline, nodes), default=10))
    for _ in ("a hook", "the worker that it forked meanwhile"):
        running = [process for process, words in _ours(root).items() if words[0] not in _LASTING]
        all_end(running, patience)


def _end(processes: list[psutil.Process]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        signal_all(processes, number)
        if all_end(processes, Deadline(3)):
            return


def _supervise(layout: Layout, work: Callable[[Worker], None]) -> bool:
    def in_child(link: watchdog.Link) -> None:
        site = site_for(loader.last_good(layout) or Config(), layout, for_hook=True)
        with Worker(layout, site, link, "package", None) as worker:
            work(worker)

    layout.create()
    seconds = 2 * watchdog.remembered_deadline(layout)
    result = watchdog.supervise(in_child, seconds, time.monotonic())
    for line in result.said:
        _say(line)
    return result.done and not result.failed


def _restart_sampler(worker: Worker) -> None:
    root, node = worker.layout.root, worker.layout.node
    old = [process for process, words in _ours(root).items() if words == ["sampler", root, node]]
    # It has the hooks' paths, and we have only rpm's or dpkg's. Anyone's process can have its
    # arguments, so only the PID that it left in the private folder is believed.
    pid = service.announced_pid(worker.layout)
    if sampler := next((process for process in old if process.pid == pid), None):
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            env = sampler.environ()
            os.environ.update({key: env[key] for key in ("PATH", "LD_LIBRARY_PATH") if key in env})
    _end(old)
    if old:
        service.expect_successor(worker.claims)
    with worker.trying("start the sampler"):
        service.ensure(worker.claims, worker.log, worker.deadline)


def _put_back(worker: Worker) -> None:
    claims = worker.claims
    if live := claims.live_ids():
        why = "gpuhooks was removed while the job ran: its record and its settings end there"
        releasing.end_claims(worker, live, closing.Ending(why_incomplete=why))
        jobs = ", ".join(split_id(name)[0] for name in live)
        worker.link.say(f"these jobs run on without their settings: {jobs}")
    uuids = {*claims.journals.journalled(), *claims.journals.dirty()}
    no_baseline = {uuid: ClaimedGpu(uuid, baseline=Settings()) for uuid in uuids}
    for uuid, outcome in worker.reconcile(uuids, no_baseline).items():
        if trouble := why_not_restored(outcome):
            worker.link.say(f"could not put back {uuid}: {trouble}")
            worker.link.failed()
    last_steps.run(worker, after_return=False)
    last_steps.linger(worker)


def _remove_textfile(layout: Layout) -> None:
    """Only once the filing step has ended, since it writes the file as it ends."""
    if (config := loader.last_good(layout)) and config.paths.textfile:
        path = textfile_path(config.paths.textfile, layout.node)
        try:
            files.remove(path)
        except OSError as error:  # no reason to keep the package
            _say(f"could not remove {path}: {error.strerror}")


def _remove_state(layout: Layout) -> None:
    """Each record has its job's lines of the log. The node's ledger stays, as a record."""
    for folder in (layout.run, layout.open_records, layout.outbox, layout.backlog):
        shutil.rmtree(folder, ignore_errors=True)
    files.remove(layout.last_good_config)
    files.remove(layout.last_admin_gid)
    files.remove(layout.last_archive)
    for name in files.names_in(layout.default_log):
        if name.startswith(f"{layout.node}.log"):
            files.remove(f"{layout.default_log}/{name}")
    with contextlib.suppress(OSError):  # it has the ledger, or is a mount point
        os.rmdir(layout.lib)
