"""gpuhooks provenance. It runs as the job's user; the record learns only where it wrote."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import itertools
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpuhooks import __version__
from gpuhooks.cli import common
from gpuhooks.records import marks
from gpuhooks.records.sweep import FOLDER_VARIABLE
from gpuhooks.slurm import hostlist
from gpuhooks.study import this_job
from gpuhooks.study.provenance import elf
from gpuhooks.study.provenance.secrets import Secrets
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable

HELP = "inside a job: save its script, nodes, binaries, inputs and environment"
EXAMPLE = "gpuhooks provenance --binary ./solver --file params.toml"
FORMAT = 1
_MAX_COPY_BYTES = 64 * 2**20

Entry = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    parser.add_argument(
        "--binary", metavar="APP", help="note its hash, libraries and ELF summary", **many
    )
    parser.add_argument("--file", help="keep a copy; of one over 64 MiB, only the hash", **many)
    parser.add_argument(
        "--output",
        metavar="DIR",
        help="a new folder (default: provenance-JOB, in the sweep's or the submission's folder)",
    )
    parser.add_argument("--json", action="store_true", help="print provenance.json too")


def run(args: argparse.Namespace) -> int:
    job = this_job.find(args)
    if not job and not args.output:
        raise InputError("this is no job: use provenance in a job script, or give --output DIR")
    folder = _new_folder(args.output, job.id if job else "")
    secrets, problems = Secrets(os.environ), list[str]()
    nodelist = os.environ.get("SLURM_JOB_NODELIST") if job and job.under_slurm else None
    if (script := _script(job) if job else None) is not None:
        (folder / "job-script").write_bytes(os.fsencode(secrets.mask(os.fsdecode(script))))
    saved = {
        "format": FORMAT,
        "gpuhooks": __version__,
        "job_id": job and job.id,
        "time": round(time.time(), 3),
        "node": args.node,
        "nodes": hostlist.expand(nodelist) if nodelist else [args.node],
        "kernel": os.uname().release,
        "directory": os.getcwd(),
        "script": None if script is None else "job-script",
        "binaries": _each(args.binary, _binary, problems),
        "files": _each(args.file, lambda path: _copy(path, folder), problems),
        "environment": secrets.environment(),
        "problems": problems,
    }
    (folder / "provenance.json").write_text(json.dumps(saved, indent=2) + "\n")
    if job:
        with contextlib.suppress(Failure, OSError):  # the folder is whole without a record
            job.leave(marks.PROVENANCE, printable(str(folder), marks.MAX_PATH_CHARS - 3), {})
    if args.json:
        common.print_json(saved)
    if problems:
        raise InputError(printable(f"{'; '.join(problems)}. The rest is saved in {folder}"))
    common.warn(printable(f"provenance is saved in {folder}"))
    return 0


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))


def _new_folder(given: str | None, job_id: str) -> Path:
    """Private, since no masking finds every secret. A requeued job's earlier one is kept."""
    parent = os.environ.get(FOLDER_VARIABLE) or os.environ.get("SLURM_SUBMIT_DIR") or "."
    wanted = Path(os.path.abspath(given or f"{parent}/provenance-{job_id}"))
    wanted.parent.mkdir(parents=True, exist_ok=True)
    if wanted.is_dir() and given and not any(wanted.iterdir()):
        wanted.chmod(0o700)
        return wanted
    folders = _numbered(wanted)
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := next(folders)).mkdir(0o700)
            return folder


def _script(job: this_job.ThisJob) -> bytes | None:
    """None for srun and salloc, which have none."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if not job.under_slurm:
            return Path(job.script).read_bytes() if job.script else None
        command = ["scontrol", "write", "batch_script", job.id, "-"]
        done = subprocess.run(command, capture_output=True, timeout=60, check=True)
        return done.stdout or None
    return None


def _each(paths: list[str], describe: Callable[[str], Entry], problems: list[str]) -> list[Entry]:
    entries = []
    for path in dict.fromkeys(paths):
        try:
            entries.append(describe(path))
        except OSError as error:
            problems.append(f"{path}: {error.strerror or error}")
    return entries


def _identify(path: str) -> Entry:
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError("not a plain file")
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
        return {"path": os.path.realpath(path), "bytes": file.tell(), "sha256": digest.hexdigest()}


def _binary(name: str) -> Entry:
    entry = _identify(shutil.which(name) or name)
    try:
        entry["elf"] = elf.summary(entry["path"])
    except ValueError as error:
        common.warn(printable(f"{name}: {error}"))
        entry["elf"] = None
    return entry | {"libraries": elf.libraries(entry["path"]) if entry["elf"] else None}


def _copy(path: str, folder: Path) -> Entry:
    entry = _identify(path)
    if entry["bytes"] > _MAX_COPY_BYTES:
        common.warn(printable(f"{path} is over 64 MiB, so only its hash is kept"))
        return entry | {"copy": None}
    (folder / "files").mkdir(exist_ok=True)
    copy = next(p for p in _numbered(folder / "files" / Path(path).name) if not p.exists())
    shutil.copyfile(path, copy)
    return entry | {"copy": str(copy.relative_to(folder))}
