"""The kernel's messages since our last look, from /dev/kmsg or from a file that stands for it."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator

from gpuhooks.system.data import dataclass
from gpuhooks.system.deadline import boot_time

KMSG = "/dev/kmsg"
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


@dataclass(frozen=True)
class Message:
    text: str
    at_s: float | None  # since boot


def read(path: str, place: Place, word: bytes) -> list[Message]:
    """Those that start with `word`, and move `place` past them. Raise OSError."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(fd)
        if stat.S_ISREG(status.st_mode):
            lines = _of_file(fd, status.st_size, place, word)
        elif stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) == 1:
            is_kmsg = os.minor(status.st_rdev) == 11  # a container may have /dev/null there
            lines = list(_of_device(fd, place, word)) if is_kmsg else []
        else:
            raise OSError(0, "neither the kernel's log nor a plain file", path)
    finally:
        os.close(fd)
    return [message for line in lines if (message := _parse(line, word))]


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
    is_same = head.startswith(place.head) and 0 <= place.position <= size
    due = place.position if is_same else 0
    start = max(due, size - _TAIL_BYTES)
    data = os.pread(fd, size - start, start)
    whole = data[: data.rfind(b"\n") + 1]
    place.position, place.head = start + len(whole), head
    lines = whole.removeprefix(b"\xef\xbb\xbf").split(b"\n")[start > due :] if word in whole else []
    return [line for line in lines if word in line]


def _parse(line: bytes, word: bytes) -> Message | None:
    prefix = re.match(_PREFIX, line)
    if not prefix or not line.startswith(word, prefix.end()):
        return None
    text = line[prefix.end() :].decode(errors="replace")
    if not prefix[1]:
        return Message(text, None)
    return Message(text, min(int(prefix[1]) / 1e6, boot_time()))
