"""What the scriptlets of the RPM and the .deb do at an install, an upgrade and an erase."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import psutil

import gpuhooks
from gpuhooks.admin import package_files
from gpuhooks.admin.processes import all_end, signal_all
from gpuhooks.admin.withdraw import nodes_under, our_processes, put_back, supervise, wait_for_hooks
from gpuhooks.node.capture import service
from gpuhooks.node.control import wake
from gpuhooks.node.filing.exporters.publish import textfile_path
from gpuhooks.node.filing.sink import ARCHIVE, queued
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.policy import loader
from gpuhooks.system import files, systemd
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import LINKS, Layout
from gpuhooks.system.text import printable

_RELEASE = os.path.dirname(gpuhooks.__path__[0])
_LINK = os.path.join(os.path.dirname(_RELEASE), "lib")


def main(action: str, root: str) -> None:
    os.umask(0o022)
    if action == "installed":
        installed(root)
        return
    nodes = nodes_under(root)
    {"upgraded": upgraded, "erase": erase}[action](root, nodes)


def installed(root: str) -> None:
    """It enables no unit."""
    _point_link_at(os.path.basename(_RELEASE))
    package_files.place(root, _RELEASE)
    if systemd.is_running(root):
        subprocess.run(["systemctl", "daemon-reload"])
        subprocess.run(["systemd-tmpfiles", "--create", "gpuhooks.conf"])


def upgraded(root: str, nodes: list[Layout]) -> None:
    """The old release's files go when this returns, so nothing may be running from them."""
    if os.path.islink(_LINK):  # what we start may start a helper that outlives the next upgrade
        LINKS[_RELEASE] = _LINK
    wait_for_hooks(root, nodes)
    for layout in nodes:
        if wake.poke(layout):
            supervise(layout, _restart_sampler, _say)
    wait_for_hooks(root, nodes)  # the helpers that those hooks, or the old sampler, started


def erase(root: str, nodes: list[Layout]) -> None:
    if root == "/" and shutil.which("systemctl"):
        subprocess.run(["systemctl", "--quiet", "--no-reload", "disable", *systemd.UNITS])
        if systemd.is_running(root):
            subprocess.run(["systemctl", "stop", *systemd.UNITS])
    # With no code to import, the launchers do nothing: no job can set a GPU behind our back.
    _point_link_at("erased")
    wait_for_hooks(root, nodes)
    restored = [supervise(layout, put_back, _say) for layout in nodes]
    wait_for_hooks(root, nodes)  # the filing step
    _end(list(our_processes(root)))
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
            f"{why}. No job fails for that, and your own scripts still run. To take the hooks out, "
            "install the package again and run `gpuhooks disable`, or put back "
            f"slurm.conf.before-gpuhooks. Only then delete {systemd.LAUNCHERS} and "
            f"/{package_files.KEPT_MOUNTS}"
        )
    else:
        package_files.remove(root)


def _point_link_at(target: str) -> None:
    if os.path.islink(_LINK):
        files.remove(new := f"{_LINK}.new")
        os.symlink(target, new)
        os.replace(new, _LINK)


def _say(message: str) -> None:
    print(f"gpuhooks: {printable(message)}", file=sys.stderr, flush=True)


def _end(processes: list[psutil.Process]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        signal_all(processes, number)
        if all_end(processes, Deadline(3)):
            return


def _restart_sampler(worker: Worker) -> None:
    root, node = worker.layout.root, worker.layout.node
    old = [
        process
        for process, words in our_processes(root).items()
        if words == ["sampler", root, node]
    ]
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
    for name in files.names_in(layout.lib):
        if os.path.isfile(path := f"{layout.lib}/{name}"):
            files.remove(path)
    for name in files.names_in(layout.default_log):
        if name.startswith(f"{layout.node}.log"):
            files.remove(f"{layout.default_log}/{name}")
    with contextlib.suppress(OSError):  # it has the ledger, or is a mount point
        os.rmdir(layout.lib)
