"""What an ELF file says of itself. Compute nodes often have no readelf."""

from __future__ import annotations

import os
import re
import struct
import subprocess
from typing import Any, BinaryIO

_TYPES = {1: "relocatable", 2: "executable", 3: "shared object or PIE", 4: "core"}
_MACHINES = {3: "i386", 21: "ppc64", 40: "arm", 62: "x86-64", 183: "aarch64", 243: "riscv"}
_NEEDED, _RPATH, _RUNPATH = 1, 15, 29
_MAX_SECTION_BYTES = 2**26


def summary(path: str) -> dict[str, Any] | None:
    """None if it is not an ELF file. Raise ValueError if it is a damaged one."""
    with open(path, "rb") as file:
        if (head := file.read(64))[:4] != b"\x7fELF":
            return None
        try:
            return _summary(file, head)
        except (IndexError, OverflowError, OSError, struct.error):
            raise ValueError("its ELF headers are damaged") from None


def _summary(file: BinaryIO, head: bytes) -> dict[str, Any]:
    order, word = "<" if head[5] == 1 else ">", "Q" if head[4] == 2 else "I"
    header = struct.unpack_from(f"{order}HHI3{word}I6H", head, 16)
    kind, machine, table_at, (entry_bytes, count, names_at) = *header[:2], header[5], header[-3:]

    def read(offset: int, size: int) -> bytes:
        file.seek(offset)
        return file.read(min(size, _MAX_SECTION_BYTES))

    table = read(table_at, entry_bytes * count)
    rows = [struct.unpack_from(f"{order}II4{word}", table, n * entry_bytes) for n in range(count)]
    names = read(*rows[names_at][4:]) if rows else b""
    sections = {_string(names, row[0]): row[4:] for row in rows}

    def section(name: str) -> bytes:
        return read(*sections[name]) if name in sections else b""

    strings = section(".dynstr")
    dynamic = list(struct.iter_unpack(f"{order}2{word}", section(".dynamic")))
    found = {
        "bits": 64 if word == "Q" else 32,
        "type": _TYPES.get(kind, str(kind)),
        "machine": _MACHINES.get(machine, str(machine)),
    }
    details = {
        "interpreter": _string(section(".interp"), 0) or None,
        "build_id": section(".note.gnu.build-id")[16:].hex() or None,
        "needed": [_string(strings, at) for tag, at in dynamic if tag == _NEEDED],
        "run_paths": [_string(strings, at) for tag, at in dynamic if tag in (_RPATH, _RUNPATH)],
        "compilers": [_string(text, 0) for text in section(".comment").split(b"\0") if text],
        "has_cuda_code": ".nv_fatbin" in sections,
        "stripped": ".symtab" not in sections,
    }
    return found | (details if sections else dict.fromkeys(details))


def _string(table: bytes, at: int) -> str:
    return table[at : at + 4096].partition(b"\0")[0].decode(errors="replace")


def libraries(path: str) -> list[dict[str, Any]] | None:
    """Those that the loader finds in this environment, or None if ldd can't tell."""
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
    if done.returncode:
        return [] if "not a dynamic executable" in done.stdout + done.stderr else None
    listed = re.findall(r"(?m)^\t(?:(.+?) => )?(?:(/.*) \(0x\w+\)|not found)$", done.stdout)
    return [_library(name or os.path.basename(found), found) for name, found in listed]


def _library(name: str, path: str) -> dict[str, Any]:
    """A build id tells one build from another, and costs far less than hashing a CUDA library."""
    try:
        build_id, size = (summary(path) or {}).get("build_id"), os.path.getsize(path)
    except (OSError, ValueError):
        return {"name": name, "path": path or None, "bytes": None, "build_id": None}
    return {"name": name, "path": os.path.realpath(path), "bytes": size, "build_id": build_id}
