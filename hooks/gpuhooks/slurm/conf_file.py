"""The syntax that slurm.conf and gres.conf share: pairs, comments, continuations, Include."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator

from gpuhooks.system import decoding
from gpuhooks.system.data import dataclass
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

MIB = 1 << 20
_MAX_INCLUDE_DEPTH = 32

_PAIR = re.compile(r'\s*([\w.]+)\s*[-*+/]?=\s*(?:"([^"]*)"|(\S+))(?=\s|$)', re.ASCII)
_NO_VALUE = re.compile(r"\s*([\w.]+)\s*=\s*", re.ASCII)
_INCLUDE = re.compile(r"\s*include\s+([^\s=]\S*)\s*", re.IGNORECASE)
_BEFORE_COMMENT = re.compile(r"(?:[^\\#]+|\\.?)*")


@dataclass(frozen=True)
class Line:
    """One logical line, without its comments."""

    path: str
    number: int
    text: str
    last: int = 0  # the number of the line on which its continuation ends

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Each key, in lower case, and its value."""
        at = 0
        while match := _PAIR.match(self.text, at):
            yield match[1].lower(), match[3] or match[2]
            at = match.end()
        if match := _NO_VALUE.fullmatch(self.text, at):
            yield match[1].lower(), ""
        elif rest := self.text[at:].strip():
            raise self.error(f"expected Key=Value, found '{printable(rest, 60)}'")

    def error(self, reason: object) -> InputError:
        return InputError(f"{self.path}, line {self.number}: {reason}")


def read_lines(path: str, max_bytes: int, cluster: str | None = None) -> list[Line]:
    """The file's lines, with each Include replaced by its own. The limit covers them all."""
    return Reader(path, max_bytes, cluster).all_lines()


class Reader:
    def __init__(self, path: str, max_bytes: int, cluster: str | None = None) -> None:
        self.path = path
        self.max_bytes = max_bytes
        self.bytes_read = 0
        self.cluster = cluster

    def all_lines(self) -> list[Line]:
        return list(self.lines(self.path, self.read(self.path), ()))

    def included(self, name: str, parent: str) -> str:
        """Slurm looks beside slurm.conf. Up to 22.05, it looked beside the including file."""
        places = [os.path.join(os.path.dirname(file), name) for file in (self.path, parent)]
        return next(filter(os.path.exists, places), places[0])

    def read(self, path: str) -> str:
        try:
            # Without O_NONBLOCK, opening a FIFO would hold up the Prolog for ever.
            with open(path, "rb", opener=lambda p, f: os.open(p, f | os.O_NONBLOCK)) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise InputError(f"can't read {path}: not a regular file")
                self.bytes_read += status.st_size
                if self.bytes_read > self.max_bytes:
                    raise InputError(
                        f"{path} takes the configuration over {self.max_bytes // MIB} MiB"
                    )
                data = file.read(status.st_size)
        except OSError as error:
            raise InputError(f"can't read {path}: {error.strerror}") from error
        if b"\0" in data:
            raise InputError(f"{path} holds NUL bytes: it must be plain text, and not UTF-16")
        try:
            # Slurm keeps bytes that are not UTF-8, as in a comment or a path, and so do we.
            return decoding.decode(data, "surrogateescape")
        except UnicodeDecodeError:  # It only begins as UTF-16 does.
            raise InputError(f"{path} must be plain text, and not UTF-16") from None

    def lines(self, path: str, text: str, parents: tuple[str, ...]) -> Iterator[Line]:
        for line in logical_lines(path, text):
            if include := _INCLUDE.fullmatch(line.text):
                yield from self._include(line, include[1], (*parents, path))
                continue
            if "clustername" in line.text.lower():
                self.cluster = dict(line.pairs()).get("clustername", self.cluster)
            yield line

    def _include(self, line: Line, name: str, parents: tuple[str, ...]) -> Iterator[Line]:
        if "%c" in name:
            if self.cluster is None:
                raise line.error("Include uses %c before ClusterName is set")
            name = name.replace("%c", self.cluster.lower())
        if "*" in name:
            raise line.error("Slurm takes no pattern in an Include: name each file")
        path = self.included(name, line.path)
        if path in parents:
            raise line.error(f"{path} includes itself")
        if len(parents) > _MAX_INCLUDE_DEPTH:
            raise line.error(f"Include is nested more than {_MAX_INCLUDE_DEPTH} deep")
        try:
            text = self.read(path)
        except InputError as error:
            raise line.error(error) from error
        return self.lines(path, text, parents)


def logical_lines(path: str, text: str) -> Iterator[Line]:
    pieces: list[str] = []
    for number, physical in enumerate([*text.split("\n"), ""], 1):
        piece = _without_comment(physical).rstrip()
        if (len(piece) - len(piece.rstrip("\\"))) % 2:
            pieces.append(piece[:-1])
            continue
        joined = "".join(pieces) + piece
        if "\\" in joined:
            joined = re.sub(r"\\(.)", r"\1", joined)
        if joined.strip():
            yield Line(path, number - len(pieces), joined, number)
        pieces = []


def _without_comment(text: str) -> str:
    """Quotes do not protect a #; only a backslash does."""
    if "\\" in text and (match := _BEFORE_COMMENT.match(text)):
        return match[0]
    return text.partition("#")[0]
