"""What each of the three packages holds, as an RPM and as a .deb."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import NamedTuple

NAME = "slurm-gpu-hooks"
LAUNCHERS = "/usr/libexec/gpuhooks"


class Package(NamedTuple):
    name: str
    summary: str
    description: str
    licence: str


PACKAGES = {
    "node": Package(
        NAME,
        "Slurm hooks that set, measure, log and restore each job's GPUs",
        "A Prolog and an Epilog for Slurm that give each job the GPU clocks and power\n"
        "limit that it asks for, record what it used, and put its GPUs back afterwards.\n"
        "Installing changes nothing in Slurm until you run gpuhooks enable.",
        "Apache-2.0 AND BSD-3-Clause AND MIT AND MPL-2.0 AND PSF-2.0 AND Unlicense",
    ),
    "analysis": Package(
        f"{NAME}-analysis",
        "Libraries for the HTML reports, sweeps and usage of gpuhooks",
        "DuckDB, matplotlib and the other libraries that gpuhooks uses on login nodes.\n"
        "The hooks never load them.",
        "0BSD AND Apache-2.0 AND BSD-2-Clause AND BSD-3-Clause AND Bitstream-Vera AND CC0-1.0 AND "
        "FTL AND GPL-3.0-or-later WITH GCC-exception-3.1 AND IJG AND LGPL-2.1-or-later AND MIT AND "
        "MIT-CMU AND MPL-2.0 AND OFL-1.1 AND PSF-2.0 AND Zlib AND libpng-2.0 AND libtiff",
    ),
    "spank": Package(
        f"{NAME}-spank",
        "Slurm plugin that adds the GPU options of gpuhooks",
        "Adds --gpu-clock and the other requests to sbatch, srun and salloc. It is for\n"
        "one release of Slurm, and does nothing until plugstack.conf lists it.",
        "Apache-2.0",
    ),
}


class Kind(enum.Enum):
    FILE = enum.auto()  # or a folder with all that it holds
    CONFIG = enum.auto()  # an upgrade keeps the admin's edits
    FOLDER = enum.auto()  # without what it holds
    PLACED = enum.auto()  # written and removed by the scriptlets, so that it can outlast an erase
    DOC = enum.auto()  # this and the next are paths in the sources
    LICENCE = enum.auto()


class Entry(NamedTuple):
    kind: Kind
    path: str
    source: Path | None = None  # None if assemble.py generates it


def _copies(kind: Kind, folder: str, *patterns: str) -> list[Entry]:
    sources = [path for pattern in patterns for path in sorted(Path().glob(pattern))]
    return [Entry(kind, f"{folder}/{source.name}", source) for source in sources]


def _texts(kind: Kind, *patterns: str) -> list[Entry]:
    return [Entry(kind, str(path)) for pattern in patterns for path in sorted(Path().glob(pattern))]


def entries(private: str, release: str, plugins: str) -> dict[str, list[Entry]]:
    """By package. Call it in the sources' folder, once the wheels' licences are unpacked."""
    generated = (
        "/usr/bin/gpuhooks",
        f"{private}/{release}",
        f"{private}/lib",
        f"{LAUNCHERS}/sampler",
        "/usr/share/bash-completion/completions/gpuhooks",
        "/usr/share/zsh/site-functions/_gpuhooks",
        "/usr/share/man/man1/gpuhooks.1.gz",
        "/usr/share/man/man5/gpuhooks.yaml.5.gz",
        "/usr/share/man/man7/gpuhooks-job.7.gz",
    )
    state = [f"/var/{top}/gpuhooks" for top in ("lib", "log", "spool")]
    folders = (
        private,
        LAUNCHERS,
        "/usr/share/gpuhooks",
        "/etc/enroot",
        "/etc/enroot/mounts.d",
        *state,
    )
    hooks = ("prolog", "epilog", "task-prolog", "task-epilog")
    examples = ("etc/slurm/*.conf", "etc/enroot/mounts.d/*", "etc/prometheus/*")
    node = [
        *(Entry(Kind.FILE, path) for path in generated),
        *(Entry(Kind.FOLDER, path) for path in folders),
        *(Entry(Kind.PLACED, f"{LAUNCHERS}/{name}") for name in hooks),
        *_copies(Kind.CONFIG, "/etc/slurm", "etc/slurm/gpuhooks.yaml"),
        *_copies(Kind.CONFIG, "/etc/logrotate.d", "etc/logrotate.d/*"),
        *_copies(Kind.CONFIG, "/etc/enroot/mounts.d", "etc/enroot/mounts.d/*"),
        *_copies(Kind.FILE, "/usr/lib/systemd/system", "hooks/gpuhooks/admin/units/*"),
        *_copies(Kind.FILE, "/usr/lib/tmpfiles.d", "packaging/tmpfiles.d/*"),
        *_copies(Kind.FILE, "/usr/share/gpuhooks", *examples),
        *_texts(Kind.DOC, "README.md", "CHANGELOG.md", "docs/*"),
        *_texts(Kind.LICENCE, "licenses/node/*"),
    ]
    return {
        "node": node,
        "analysis": [
            Entry(Kind.FILE, f"{private}/analysis"),
            *_texts(Kind.LICENCE, "licenses/analysis/*"),
        ],
        "spank": _copies(Kind.FILE, plugins, "hooks/spank/*.so"),
    }
