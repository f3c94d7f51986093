"""Takes the hooks' work off a node: for `gpuhooks disable`, and for a package's scriptlets."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection

import psutil

import gpuhooks
from gpuhooks.admin.processes import all_end
from gpuhooks.hardware.device import Settings
from gpuhooks.node.control.claims import ClaimedGpu, split_id
from gpuhooks.node.control.reconcile import why_not_restored
from gpuhooks.node.lifecycle import closing, last_steps, releasing
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.site import site_for
from gpuhooks.policy import loader
from gpuhooks.policy.config import Config
from gpuhooks.system import files, watchdog
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout

_PRIVATE = os.path.dirname(os.path.dirname(gpuhooks.__path__[0]))  # holds each release's folder
_LASTING = ("sampler", "snapshots", "expiry", "hold")


def nodes_under(root: str) -> list[Layout]:
    folders = (os.path.join(root, top, "gpuhooks") for top in ("run", "var/lib"))
    names = sorted({name for folder in folders for name in files.names_in(folder)})
    # A site may keep other things in those folders, such as the shared ledger.
    return [
        layout
        for layout in (Layout(root, name) for name in names)
        if any(map(os.path.exists, (layout.private, layout.open_records)))
        or any(map(os.path.exists, (layout.caps, layout.disabled, loader.last_good_file(layout))))
    ]


def our_processes(root: str) -> dict[psutil.Process, list[str]]:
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


def wait_for_hooks(root: str, nodes: list[Layout], only: Collection[str] = ()) -> None:
    """Only for those that run now: a busy node always has some. One may be stuck for good."""
    patience = Deadline(2 * max(map(watchdog.remembered_deadline, nodes), default=10))
    for _ in ("a hook", "the worker that it forked meanwhile"):
        running = [
            process
            for process, (role, *_) in our_processes(root).items()
            if (role in only if only else role not in _LASTING)
        ]
        all_end(running, patience)


def supervise(layout: Layout, work: Callable[[Worker], None], say: Callable[[str], None]) -> bool:
    """Return whether the work was done."""

    def in_child(link: watchdog.Link) -> None:
        site = site_for(loader.last_good(layout) or Config(), layout, for_hook=True)
        with Worker(layout, site, link, "package", None) as worker:
            work(worker)

    layout.create()
    seconds = 2 * watchdog.remembered_deadline(layout)
    result = watchdog.supervise(in_child, seconds, time.monotonic())
    for line in result.said:
        say(line)
    return result.done and not result.failed


def put_back(worker: Worker, how: str = "removed") -> None:
    """End every claim, and give each GPU what it had before us.

    A ceiling stays, since a cut for an emergency must not end as the side effect of anything.
    """
    claims = worker.claims
    if live := claims.live_ids():
        why = f"gpuhooks was {how} while the job ran: its record and its settings end there"
        releasing.end_claims(worker, live, closing.Ending(why_incomplete=why))
        jobs = ", ".join(split_id(name)[0] for name in live)
        worker.link.say(f"these jobs run on without their settings: {jobs}")
    uuids = {*claims.journals.journalled(), *claims.journals.dirty()}
    no_baseline = {uuid: ClaimedGpu(uuid, baseline=Settings()) for uuid in uuids}
    for uuid, outcome in worker.reconcile(uuids, no_baseline).items():
        if trouble := why_not_restored(outcome):
            worker.link.say(f"could not put back {uuid}: {trouble}")
            worker.link.failed()
    if any(journal.ceiling_w for _, journal in claims.journals.readable()):
        tool = "amd-smi set -o" if worker.backend.vendor_name == "AMD" else "nvidia-smi -pl"
        how_to = f"{tool}, or a reboot" if how == "removed" else "gpuhooks cap"
        worker.link.say(f"the GPUs stay at their power ceiling; to change that: {how_to}")
    last_steps.run(worker, after_return=False)
    last_steps.linger(worker)
