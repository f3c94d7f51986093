"""A FIFO that only a running sampler has open: one write both wakes it and shows it is there."""

from __future__ import annotations

import contextlib
import os

from gpuhooks.system.layout import Layout


def listen(layout: Layout) -> int:
    with contextlib.suppress(FileExistsError):
        os.mkfifo(layout.sampler_fifo, 0o600)
    return os.open(layout.sampler_fifo, os.O_RDWR | os.O_NONBLOCK)


def poke(layout: Layout) -> bool:
    try:
        fd = os.open(layout.sampler_fifo, os.O_WRONLY | os.O_NONBLOCK)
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
