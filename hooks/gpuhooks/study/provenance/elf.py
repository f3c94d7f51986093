"""What an ELF file says of itself. Compute nodes often have no readelf."""

from __future__ import annotations

import os
import traceback
from dataclasses import dataclass

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_E_MACHINE, ENUM_E_TYPE
from elftools.elf.sections import NoteSection, Section

from gpuhooks.system.errors import Failure

_MAGIC = b"\x7fELF"
_TYPES = {
    "ET_REL": "relocatable", "ET_EXEC": "executable", "ET_DYN": "shared object or PIE",
    "ET_CORE": "core",
}  # fmt: skip
_MACHINES = {
    "EM_386": "i386", "EM_PPC64": "ppc64", "EM_ARM": "arm", "EM_X86_64": "x86-64",
    "EM_AARCH64": "aarch64", "EM_RISCV": "riscv",
}  # fmt: skip


class DamagedElf(Failure):
    def __init__(self) -> None:
        super().__init__("its ELF headers are damaged")


@dataclass(frozen=True)
class ElfSummary:
    bits: int
    type: str
    machine: str
    # The rest are None if the file has no table of sections.
    interpreter: str | None = None
    build_id: str | None = None
    needed: list[str] | None = None
    run_paths: list[str] | None = None
    compilers: list[str] | None = None
    has_cuda_code: bool | None = None
    stripped: bool | None = None


def summary(path: str) -> ElfSummary | None:
    """None if it is not an ELF file. Raise DamagedElf if it is one that can't be read."""
    with open(path, "rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            return None
        try:
            return _summary(ELFFile(file))
        except Exception as error:
            if not _arose_in_pyelftools(error):
                raise
            raise DamagedElf from None


def _arose_in_pyelftools(error: Exception) -> bool:
    """It trusts a file's offsets and sizes, so a wrong one can end in any built-in error."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals["__name__"].startswith("elftools.") for frame in frames)


def _summary(elf: ELFFile) -> ElfSummary:
    # What we have no name for is given as its number.
    kind, machine = elf["e_type"], elf["e_machine"]
    kind = _TYPES.get(kind) or str(ENUM_E_TYPE.get(kind, kind))
    machine = _MACHINES.get(machine) or str(ENUM_E_MACHINE.get(machine, machine))
    if not (sections := {section.name: section for section in elf.iter_sections()}):
        return ElfSummary(elf.elfclass, kind, machine)
    dynamic = sections.get(".dynamic")
    return ElfSummary(
        bits=elf.elfclass,
        type=kind,
        machine=machine,
        interpreter=next(iter(_strings(sections.get(".interp"))), None),
        build_id=_build_id(sections.get(".note.gnu.build-id")),
        needed=_tags(dynamic, {"DT_NEEDED": "needed"}),
        run_paths=_tags(dynamic, {"DT_RPATH": "rpath", "DT_RUNPATH": "runpath"}),
        compilers=_strings(sections.get(".comment")),
        has_cuda_code=".nv_fatbin" in sections,
        stripped=".symtab" not in sections,
    )


def _tags(section: Section | None, attributes: dict[str, str]) -> list[str]:
    """The texts of some kinds of tag. pyelftools keeps each under an attribute of its own."""
    if not isinstance(section, DynamicSection):
        return []
    wanted = (tag for tag in section.iter_tags() if tag["d_tag"] in attributes)
    return [getattr(tag, attributes[tag["d_tag"]]) for tag in wanted]


def _strings(section: Section | None) -> list[str]:
    if section is None:
        return []
    if section.data_size > os.fstat(section.stream.fileno()).st_size:
        raise DamagedElf  # pyelftools would first take that much memory.
    return [text.decode(errors="replace") for text in section.data().split(b"\0") if text]


def _build_id(section: Section | None) -> str | None:
    if not isinstance(section, NoteSection):
        return None
    ids = (note["n_desc"] for note in section.iter_notes() if note["n_type"] == "NT_GNU_BUILD_ID")
    return next(ids, None) or None
