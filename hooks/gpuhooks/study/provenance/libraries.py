"""The shared libraries that the loader finds for a program, in this environment."""

from __future__ import annotations

import os
import re
import subprocess
from dataclasses import dataclass

from gpuhooks.study.provenance import elf

_LDD_LINE = re.compile(r"(?m)^\t(?:(.+?) => )?(?:(/.*) \(0x\w+\)|not found)$")


@dataclass(frozen=True)
class Library:
    name: str
    path: str | None  # None if the loader does not find it.
    bytes: int | None = None
    # This tells one build from another, and costs far less than the hash of a CUDA library.
    build_id: str | None = None


def libraries(path: str, summary: elf.ElfSummary) -> list[Library] | None:
    """None if ldd can't tell."""
    try:
        done = subprocess.run(
            ["ldd", path],
            env={**os.environ, "LC_ALL": "C"},
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=60,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    if done.returncode:  # ldd also fails for a static program, which needs no library.
        return [] if summary.needed == [] else None
    listed = _LDD_LINE.findall(done.stdout)
    return [_library(name or os.path.basename(found), found) for name, found in listed]


def _library(name: str, path: str) -> Library:
    if not path:
        return Library(name, None)
    try:
        summary, size = elf.summary(path), os.path.getsize(path)
    except (OSError, elf.DamagedElf):
        return Library(name, path)
    return Library(name, os.path.realpath(path), size, summary.build_id if summary else None)
