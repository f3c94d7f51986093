"""slurm.conf and the files that it includes, as text that can be edited and read again."""

from __future__ import annotations

import codecs
import os
from collections.abc import Sequence
from dataclasses import dataclass

from gpuhooks.admin.conf_edit import marks
from gpuhooks.slurm.conf import CONFIGLESS_SLURM_CONF, MAX_BYTES, RECORDS, SlurmConf
from gpuhooks.slurm.conf_file import Line, Reader, logical_lines
from gpuhooks.system.errors import InputError


@dataclass(frozen=True)
class Entry:
    """A line that gives a key its value."""

    line: Line
    value: str

    @property
    def file(self) -> str:
        return os.path.realpath(self.line.path)

    @property
    def span(self) -> range:
        return range(self.line.number - 1, self.line.last)


class Draft:
    def __init__(self, path: str, release: str | None) -> None:
        self.path, self.release = path, release
        self.texts: dict[str, str] = {}  # by each file's real path
        self._parsed: tuple[dict[str, str], list[Line]] | None = None
        self.lines()
        self.on_disk = dict(self.texts)

    @property
    def is_a_copy(self) -> bool:
        """A configless slurmd keeps what the controller sent it, and overwrites any edit."""
        folder = os.path.dirname(os.path.realpath(self.path))
        return self.path == CONFIGLESS_SLURM_CONF or os.path.basename(folder) == "conf-cache"

    @property
    def is_configless(self) -> bool:
        parameters = self.conf().get("SlurmctldParameters") or ""
        return self.is_a_copy or "enable_configless" in parameters.lower()

    def lines(self) -> list[Line]:
        if self._parsed is None or self._parsed[0] != self.texts:
            lines = _Reader(self).all_lines()
            self._parsed = dict(self.texts), lines
        return self._parsed[1]

    def conf(self) -> SlurmConf:
        return SlurmConf(self.path, self.lines())

    def entries(self, key: str) -> list[Entry]:
        found = []
        for line in self.lines():
            pairs = list(line.pairs()) if key.lower() in line.text.lower() else []
            if pairs and pairs[0][0] not in RECORDS and key.lower() in dict(pairs):
                if pairs[1:]:
                    raise line.error("Slurm takes one key on a line: give each a line of its own")
                found.append(Entry(line, pairs[0][1]))
        return found

    def in_force(self, key: str) -> list[Entry]:
        """Where the release is unknown it is the last line, which counts in all of them."""
        entries = self.entries(key)
        return entries if self.takes_several(key) else entries[-1:]

    def takes_several(self, key: str) -> bool:
        return key in ("Prolog", "Epilog") and (self.release or "") >= "24.05"

    def replace(self, entry: Entry, new: Sequence[str]) -> None:
        """For good, with no mark."""
        lines, end = marks.split(self.texts[entry.file]), marks.line_end(self.texts[entry.file])
        lines[entry.span.start : entry.span.stop] = [line + end for line in new]
        self.texts[entry.file] = "".join(lines)

    def put(self, new: str, instead_of: Sequence[Entry], mark: str, words: str = "") -> None:
        """Our line takes the place of the site's, so whatever reads that file loses nothing."""
        for entry in instead_of:
            self.texts[entry.file] = marks.set_aside(self.texts[entry.file], entry.span, mark)
        if len({(entry.file, entry.span) for entry in instead_of}) < len(instead_of):
            raise InputError(f"{instead_of[-1].line.path} is included twice: include it once")
        file, at = (instead_of[-1].file, instead_of[-1].span.stop) if instead_of else self._end()
        self.texts[file] = marks.add(self.texts[file], at, [new], words)

    def _end(self) -> tuple[str, int]:
        """Before a last line that ends with a backslash, which would swallow ours."""
        file = os.path.realpath(self.path)
        count = len(marks.split(self.texts[file]))
        last = [*logical_lines(file, self.texts[file])][-1:]
        return file, last[0].number - 1 if last and last[0].last > count else count


class _Reader(Reader):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft.path, MAX_BYTES)
        self.draft = draft

    def included(self, name: str, parent: str) -> str:
        if self.draft.release is None:
            return super().included(name, parent)
        beside = parent if self.draft.release < "23.02" else self.path
        return os.path.join(os.path.dirname(beside), name)

    def read(self, path: str) -> str:
        if (real := os.path.realpath(path)) not in self.draft.texts:
            text = super().read(path)
            with open(real, "rb") as file:
                if file.read(3) == codecs.BOM_UTF8:
                    raise InputError(f"{path} begins with a byte order mark, which Slurm refuses")
            if "\n" not in text and "\r" in text.strip():
                raise InputError(f"{path} ends its lines with CR alone, which Slurm can't read")
            self.draft.texts[real] = text
        return self.draft.texts[real]
