"""The kernel's messages since our last look, from /dev/kmsg or from a file that stands for it."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator

from gpuhooks.hardware.backend import Backend
from gpuhooks.hardware.vitals import KernelEvent
from gpuhooks.node.health import register
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, replace
from gpuhooks.system.deadline import boot_id, boot_time
from gpuhooks.system.layout import Layout

_KMSG = "/dev/kmsg"
_RECORD_BYTES = 8192
_TAIL_BYTES = 2**24  # of a file, at one look
_HEAD_BYTES = 64
# As /dev/kmsg has it, or as dmesg or syslog write it. Priorities above 7 are not the kernel's.
_PREFIX = (
    rb"[0-7],[0-9]+,([0-9]{1,18}),[^;]*;"
    rb"|(?:<[0-7]>)?(?:(?:[A-Z][a-z]{2} +[0-9]+ [0-9:]+|[0-9]{4}-[-0-9T:.,+Z]+) \S+ kernel: )?"
    rb"(?:\[[^]]{1,30}\] )?"
)


@dataclass
class Place:
    """How far the log has been read."""

    path: str = ""
    boot_id: str | None = None
    position: int = -1  # the last record's number, or in a file the next byte
    head: str = ""  # of a file, by which a new one is known


@dataclass
class News:
    events: list[tuple[KernelEvent, float]]  # each with its time since boot
    place: Place | None  # to be kept once they are entered. None: it has not moved
    is_first: bool  # look of this boot


class KernelLog:
    def __init__(self, layout: Layout, named: str | None, backend: Backend) -> None:
        self._backend = backend
        # A file that the site names outlasts a reboot, so our place in it has to. Its times may be
        # of any boot: there the driver's next load marks the end of an earlier one.
        self._outlasts = bool(named and os.path.isfile(named))
        self.path = named or _KMSG
        if backend.simulation and not self._outlasts:
            self.path = backend.simulation.kernel_log
        self._folder = layout.lib if self._outlasts else register.folder(layout)
        self._place = f"{self._folder}/kernel-log.json"

    def news(self) -> News:
        """Raise OSError if the log can't be read."""
        before = Place(self.path, boot_id())
        with contextlib.suppress(FileNotFoundError, schema.Unreadable):
            kept = schema.read(Place, self._place, 2**16)
            if kept.path == self.path and (self._outlasts or kept.boot_id == before.boot_id):
                before = kept
        place = replace(before, position=max(0, before.position))
        lines, now = _lines(self.path, place, self._backend.kernel_word), boot_time()
        events = []
        for line in lines:
            prefix = re.match(_PREFIX, line)
            text = line[prefix.end() if prefix else 0 :].decode(errors="replace")
            if event := self._backend.kernel_event(text):
                at_us = prefix[1] if prefix and not self._outlasts else None
                events.append((event, min(int(at_us) / 1e6, now) if at_us else now))
        return News(events, None if place == before else place, before.position < 0)

    def keep(self, place: Place) -> None:
        """With the register's lock held."""
        files.make_folder(self._folder, 0o700)
        files.write(self._place, schema.dumps(place))


def _lines(path: str, place: Place, word: bytes) -> list[bytes]:
    """Those that have `word` in them. This moves `place` past them."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(fd)
        if stat.S_ISREG(status.st_mode):
            return _of_file(fd, status.st_size, place, word)
        if stat.S_ISCHR(status.st_mode) and status.st_rdev == os.makedev(1, 11):
            return list(_of_device(fd, place, word))
        raise OSError(errno.EINVAL, "it is neither the kernel's log nor a plain file", path)
    finally:
        os.close(fd)


def _of_device(fd: int, place: Place, word: bytes) -> Iterator[bytes]:
    """The device can't seek to a record. Each read gives one, with its text's newlines escaped."""
    last = place.position
    while True:
        try:
            record = os.read(fd, _RECORD_BYTES)
        except BrokenPipeError:  # the ring has overwritten the one that was next
            continue
        except BlockingIOError:
            return
        if word in record and (number := int(record.split(b",", 2)[1])) > last:
            place.position = number
            yield record.partition(b"\n")[0]


def _of_file(fd: int, size: int, place: Place, word: bytes) -> list[bytes]:
    head = os.pread(fd, _HEAD_BYTES, 0).hex()
    is_same = head.startswith(place.head) and place.position <= size
    due = place.position if is_same else 0
    start = max(due, size - _TAIL_BYTES)
    data = os.pread(fd, size - start, start)
    whole = data[: data.rfind(b"\n") + 1]
    place.position, place.head = start + len(whole), head
    lines = whole.split(b"\n")[start > due :] if word in whole else []
    return [line for line in lines if word in line]
