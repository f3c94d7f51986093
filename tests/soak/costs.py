"""What the jobs cost Slurm's daemons and the shared disk, as those count it."""

import collections
import contextlib
import ctypes
import os
import re
import struct

from support import mounts

# The soak's own squeue and sinfo ask about all jobs and nodes, which are other messages.
_TO_THE_CONTROLLER = (
    "REQUEST_JOB_INFO_SINGLE",
    "REQUEST_NODE_INFO_SINGLE",
    "REQUEST_UPDATE_NODE",
    "REQUEST_UPDATE_JOB",
    "REQUEST_JOB_REQUEUE",
    "REQUEST_JOB_NOTIFY",
    "REQUEST_KILL_JOB",
)
_TO_SLURMDBD = ("DBD_GET_JOBS_COND", "DBD_MODIFY_JOB")
# From linux/fanotify.h
_CLOEXEC_NONBLOCK_UNLIMITED, _ADD_MOUNT, _CLOSE_WRITE = 0x13, 0x11, 0x8
_EVENT = struct.Struct("IBBHQii")


def calls_to_slurm(lab, own_cancels):
    """By message. Ask before the soak's own sacct."""
    text = "".join(
        lab.slurm.run(*argv, check=True).stdout
        for argv in (["sdiag"], ["sacctmgr", "show", "stats"])
    )
    counted = {name: int(n) for name, n in re.findall(r"(\w+) +\( *\d+\) count:(\d+)", text)}
    calls = collections.Counter({n: counted.get(n, 0) for n in _TO_THE_CONTROLLER + _TO_SLURMDBD})
    return calls - collections.Counter(REQUEST_KILL_JOB=own_cancels, REQUEST_UPDATE_NODE=2)


class SharedDisk:
    """The archive is a mount, and the kernel tells of each file there that was opened to write."""

    def __init__(self, archive):
        self._archive, self._events = archive, None
        self._ledger_sizes = {}
        self.writes, self.written_bytes = collections.Counter(), collections.Counter()

    @contextlib.contextmanager
    def mounted(self):
        self._archive.mkdir()
        self._archive.chmod(0o1777)
        (self._archive / "ledger").mkdir(0o755)
        with mounts.bound(self._archive, self._archive), contextlib.ExitStack() as stack:
            libc = ctypes.CDLL(None)
            if (events := libc.fanotify_init(_CLOEXEC_NONBLOCK_UNLIMITED, os.O_CLOEXEC)) >= 0:
                stack.callback(os.close, events)
                mask, path = ctypes.c_uint64(_CLOSE_WRITE), bytes(self._archive)
                if libc.fanotify_mark(events, _ADD_MOUNT, mask, -1, path) == 0:
                    self._events = events
            yield self

    def count(self):
        with contextlib.suppress(BlockingIOError):
            while self._events is not None:
                for *_, fd, _pid in _EVENT.iter_unpack(os.read(self._events, 100 * _EVENT.size)):
                    if fd >= 0:
                        self._note(os.readlink(f"/proc/self/fd/{fd}"), os.fstat(fd).st_size)
                        os.close(fd)

    def _note(self, path, size):
        top = path.removeprefix(f"{self._archive}/").partition("/")[0]
        kind = "records" if top[0].isdecimal() else top
        if kind == "ledger" and path.endswith(".jsonl"):  # all other files are written whole
            before, self._ledger_sizes[path] = self._ledger_sizes.get(path, 0), size
            size -= before
        self.writes[kind] += 1
        self.written_bytes[kind] += size

    def kept(self):
        found = collections.Counter()
        for path in self._archive.rglob("*"):
            if path.is_dir():
                found["folders"] += 1
            else:
                size = path.stat().st_size
                found.update(files=1, bytes=size)
                found["bytes in blocks of 4 KiB"] += -(-size // 4096) * 4096
        return found
