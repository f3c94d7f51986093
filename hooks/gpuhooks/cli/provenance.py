"""gpuhooks provenance"""

from __future__ import annotations

import argparse
from typing import Any

from gpuhooks.cli import common
from gpuhooks.study import this_job
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

HELP = "save a job's script, nodes, binaries, inputs and environment"
EXAMPLE = "gpuhooks provenance --binary ./solver --file params.toml"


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
    # pyelftools is slow to import, and `gpuhooks --help` loads every command.
    from gpuhooks.study.provenance.save import new_folder, save

    job = this_job.find(args.root, args.node)
    folder = new_folder(args.output, job)
    saved = save(folder, job, args.node, args.binary, args.file, common.warn)
    if args.json:
        common.print_json(saved.to_dict())
    if saved.problems:
        raise InputError(printable(f"{'; '.join(saved.problems)}. The rest is saved in {folder}"))
    common.warn(printable(f"provenance is saved in {folder}"))
    return 0
