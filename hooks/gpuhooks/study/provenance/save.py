"""Saves a job's provenance. This runs as the job's user; the record learns only the folder."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gpuhooks import __version__
from gpuhooks.analysis.json_form import JsonObject, fields_of
from gpuhooks.records import marks
from gpuhooks.records.sweep import FOLDER_VARIABLE
from gpuhooks.slurm import hostlist
from gpuhooks.study.provenance import elf
from gpuhooks.study.provenance.elf import ElfSummary
from gpuhooks.study.provenance.libraries import Library, libraries
from gpuhooks.study.provenance.secrets import Secrets
from gpuhooks.study.this_job import MarkNotKept, ThisJob, new_mark
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.text import printable

T = TypeVar("T")
Warn = Callable[[str], None]

FORMAT = 1
_MAX_COPY_BYTES = 64 * 2**20


@dataclass(frozen=True)
class HashedFile:
    path: str
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Binary(HashedFile):
    elf: ElfSummary | None
    libraries: list[Library] | None


@dataclass(frozen=True)
class InputFile(HashedFile):
    copy: str | None  # Within the folder. A large file has none.


@dataclass(frozen=True)
class Provenance:
    job_id: str | None
    time: float
    node: str
    nodes: list[str]
    kernel: str
    directory: str
    script: str | None
    binaries: list[Binary]
    files: list[InputFile]
    environment: dict[str, str]
    problems: list[str]  # One for each file that could not be read or copied.

    def to_dict(self) -> JsonObject:
        """What provenance.json holds."""
        return {"format": FORMAT, "gpuhooks": __version__, **fields_of(self)}


def new_folder(given: str | None, job: ThisJob | None) -> Path:
    """It is private, since no masking finds every secret. A requeued job's earlier one is kept."""
    parent = os.environ.get(FOLDER_VARIABLE) or os.environ.get("SLURM_SUBMIT_DIR") or "."
    label = job.id if job else time.strftime("%y%m%d-%H%M%S")
    wanted = Path(os.path.abspath(given or f"{parent}/provenance-{label}"))
    wanted.parent.mkdir(parents=True, exist_ok=True)
    if wanted.is_dir() and given and not any(wanted.iterdir()):
        wanted.chmod(0o700)
        return wanted
    folders = _numbered(wanted)
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := next(folders)).mkdir(0o700)
            return folder


def save(
    folder: Path,
    job: ThisJob | None,
    node: str,
    binaries: Sequence[str],
    files: Sequence[str],
    warn: Warn,
) -> Provenance:
    secrets, problems = Secrets(os.environ), list[str]()
    nodelist = os.environ.get("SLURM_JOB_NODELIST") if job and job.under_slurm else None
    if (script := _script(job) if job else None) is not None:
        (folder / "job-script").write_bytes(os.fsencode(secrets.mask(os.fsdecode(script))))
    provenance = Provenance(
        job_id=job.id if job else None,
        time=round(time.time(), 3),
        node=node,
        nodes=hostlist.expand(nodelist) if nodelist else [node],
        kernel=os.uname().release,
        directory=os.getcwd(),
        script=None if script is None else "job-script",
        binaries=_each(binaries, lambda name: _binary(name, warn), problems),
        files=_each(files, lambda path: _copy(path, folder, warn), problems),
        environment=secrets.environment(),
        problems=problems,
    )
    (folder / "provenance.json").write_text(json.dumps(provenance.to_dict(), indent=2) + "\n")
    if job:
        # The folder is whole even if the job has no record, or the path is too long for a mark.
        with contextlib.suppress(MarkNotKept):
            name = printable(str(folder), marks.MAX_PATH_CHARS - 3)
            job.leave([new_mark(marks.PROVENANCE, name, boot_time())], is_owed=True)
    return provenance


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))


def _script(job: ThisJob) -> bytes | None:
    """None for srun and salloc, which have none, and for a script that is out of reach."""
    if job.under_slurm:
        command = ["scontrol", "write", "batch_script", job.id, "-"]
        try:
            done = subprocess.run(command, capture_output=True, timeout=60, check=True)
        except (OSError, subprocess.SubprocessError):
            return None
        return done.stdout or None
    try:
        return Path(job.script).read_bytes() if job.script else None
    except OSError:
        return None


def _each(paths: Sequence[str], describe: Callable[[str], T], problems: list[str]) -> list[T]:
    """A file that can't be read is added to `problems`, and the others are still saved."""
    entries = []
    for path in dict.fromkeys(paths):
        try:
            entries.append(describe(path))
        except OSError as error:
            problems.append(f"{path}: {error.strerror or error}")
    return entries


def _hashed(path: str) -> HashedFile:
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError("not a plain file")
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
        return HashedFile(os.path.realpath(path), file.tell(), digest.hexdigest())


def _binary(name: str, warn: Warn) -> Binary:
    file = _hashed(shutil.which(name) or name)
    try:
        summary = elf.summary(file.path)
    except elf.DamagedElf as error:
        warn(printable(f"{name}: {error}"))
        summary = None
    loaded = libraries(file.path, summary) if summary else None
    return Binary(file.path, file.bytes, file.sha256, summary, loaded)


def _copy(path: str, folder: Path, warn: Warn) -> InputFile:
    file = _hashed(path)
    if file.bytes > _MAX_COPY_BYTES:
        warn(printable(f"{path} is over 64 MiB, so only its hash is kept"))
        return InputFile(file.path, file.bytes, file.sha256, None)
    (folder / "files").mkdir(exist_ok=True)
    copy = next(p for p in _numbered(folder / "files" / Path(path).name) if not p.exists())
    shutil.copyfile(path, copy)
    return InputFile(file.path, file.bytes, file.sha256, str(copy.relative_to(folder)))
