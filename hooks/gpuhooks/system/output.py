"""A file that a user names for a command's output."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

from gpuhooks.system import files
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable


def same_file(one: str, other: str) -> bool:
    return os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """An earlier file stays unless the new one is written whole. `-` is standard output."""
    if path == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    with contextlib.ExitStack() as stack:
        try:
            if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
                file = stack.enter_context(open(path, "wb"))
            else:
                target = os.path.realpath(path)
                fd = stack.enter_context(files.replacing(target, mode=0o666))
                file = stack.enter_context(open(fd, "wb", closefd=False))
                with contextlib.suppress(FileNotFoundError):
                    os.fchmod(fd, os.stat(target).st_mode & 0o777)
        except OSError as error:
            raise InputError(f"can't write {printable(path)}: {error.strerror}") from None
        yield file
