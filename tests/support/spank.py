"""Builds the SPANK plugin against the installed Slurm."""

from __future__ import annotations

import subprocess
from pathlib import Path

from support.cluster import SLOWNESS

SOURCE = Path(__file__).resolve().parents[2] / "hooks" / "spank"


def build(folder: Path, *make_args: str) -> Path:
    """Return the plugin. Jobs' users load it too, so they must be able to enter the folder."""
    make = ["make", "--silent", "-C", str(SOURCE), f"OUT={folder.resolve()}", *make_args]
    subprocess.run(make, check=True, timeout=60 * SLOWNESS, umask=0o022)
    return folder / "gpuhooks.so"
