"""The job that a sweep runs at each setting."""

from __future__ import annotations

import hashlib
import os
import shutil
from dataclasses import dataclass

from gpuhooks.system import files
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.output import same_file
from gpuhooks.system.text import printable

_COPY = "job-script"
_MAX_BYTES = 2**22


@dataclass(frozen=True)
class Script:
    command: list[str]  # The script's path, and its arguments.
    content: bytes  # This is empty for a program, which only a local sweep can run.

    @property
    def path(self) -> str:
        return self.command[0]

    @property
    def text(self) -> str:
        """Any part of it that goes into a command line has the same bytes again there."""
        return os.fsdecode(self.content)

    @property
    def sha256(self) -> str | None:
        return hashlib.sha256(self.content).hexdigest() if self.content else None

    def keep_copy(self, folder: str) -> None:
        """It may hold secrets, so the copy is for its owner alone."""
        if self.content and not same_file(self.path, copy := f"{folder}/{_COPY}"):
            with files.replacing(copy, mode=0o600) as fd, open(fd, "wb", closefd=False) as file:
                file.write(self.content)

    def check_unchanged(self, folder: str) -> None:
        """Each run reads the file anew, and a sweep may last for days."""
        if self.content and _read(self.path) != self.content:
            raise Failure(
                f"{printable(self.path)} has changed, so the sweep stops: to resume, copy "
                f"{printable(folder)}/{_COPY} over it"
            )


def load(command: list[str], local: bool) -> Script:
    name = command[0]
    if not os.path.isfile(name):
        if local and shutil.which(name):
            return Script(command, b"")
        raise InputError(f"{printable(name)}: no such script")
    content = _read(name)
    if not local and not content.startswith(b"#!"):
        raise InputError(f"{printable(name)} is no job script: its first line must begin with #!")
    if len(content) > _MAX_BYTES and b"\0" not in content:
        raise InputError(f"{printable(name)} is larger than the limit of 4 MiB for a job script")
    return Script(command, b"" if b"\0" in content else content)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_MAX_BYTES + 1)
