"""A FIFO that only a running sampler has open: one write both wakes it and shows it is there."""

from __future__ import annotations

import contextlib
import os

from gpuhooks.system.layout import Layout


def _path(layout: Layout) -> str:
    return f"{layout.private}/sampler.fifo"


def listen(layout: Layout) -> int:
    with contextlib.suppress(FileExistsError):
        os.mkfifo(_path(layout), 0o600)
    return os.open(_path(layout), os.O_RDWR | os.O_NONBLOCK)


def poke(layout: Layout) -> bool:
    try:
        fd = os.open(_path(layout), os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        os.write(fd, b".")
    except BlockingIOError:
        pass  # it has plenty to wake it
    except BrokenPipeError:
        return False
    finally:
        os.close(fd)
    return True
