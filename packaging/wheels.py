"""The pinned wheels that the packages are built from. `make pins` runs this file to renew them."""

from __future__ import annotations

import hashlib
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYTHONS = ("3.9", "3.10", "3.11", "3.12", "3.13")
ARCHES = ("x86_64", "aarch64")
# Each part but the first is an extra of pyproject.toml. No package bundles `build`.
PARTS = ("node", "analysis", "build")
# argparse-manpage publishes no wheel. It is pure Python, so its source archive serves as it is.
_FORMATS = ("--only-binary=:all:", "--no-binary=argparse-manpage")
_GLIBC = range(28, 4, -1)  # EL8 has 2.28


def pins(python: str, part: str) -> Path:
    return HERE / "pins" / f"{part}-{python}.txt"


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def name_and_version(wheel: Path) -> tuple[str, str]:
    name, version = wheel.name.removesuffix(".tar.gz").split("-")[:2]
    return re.sub(r"[_.]+", "-", name).lower(), version


def fetch(listing: Path, python: str, arch: str, folder: Path) -> list[Path]:
    """The listed wheels for a target. pip is asked only if `folder` does not hold them yet."""
    text = listing.read_text()

    def found() -> list[Path]:
        return [wheel for wheel in sorted(folder.glob("*")) if digest(wheel) in text]

    if len(found()) != text.count("=="):
        tags = [*(f"manylinux_2_{minor}" for minor in _GLIBC), "manylinux2014"]
        command = [
            *(sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(folder)),
            *("--no-deps", *_FORMATS, "--require-hashes", "-r", str(listing)),
            *("--implementation=cp", f"--python-version={python}"),
            *(f"--platform={tag}_{arch}" for tag in tags),
        ]
        if subprocess.run(command).returncode:
            sys.exit(f"pip could not fetch the wheels of {listing} for {arch}")
    return found()


def _renew(python: str, scratch: Path) -> None:
    """uv resolves for another Python than its own, which pip can't. Only used hashes are kept."""
    on_nodes: set[str] = set()
    for part in PARTS:
        hashes = defaultdict(set)
        for arch in ARCHES:
            listing = scratch / f"{part}-{arch}.txt"
            command = [
                *("uv", "pip", "compile", "--quiet", "--generate-hashes", *_FORMATS),
                *(f"--python-version={python}", f"--python-platform={arch}-manylinux_2_28"),
                *("--no-header", "--no-annotate", *([] if part == "node" else [f"--extra={part}"])),
                str(HERE.parent / "pyproject.toml"),
            ]
            listing.write_bytes(subprocess.check_output(command))
            for wheel in fetch(listing, python, arch, scratch / arch):
                hashes["==".join(name_and_version(wheel))].add(digest(wheel))
        lines = [
            " \\\n    --hash=sha256:".join([pin, *sorted(hashes[pin])]) + "\n"
            for pin in sorted(hashes.keys() - on_nodes)
        ]
        pins(python, part).write_text("# Written by `make pins`.\n" + "".join(lines))
        if part == "node":
            on_nodes.update(hashes)


if __name__ == "__main__":
    for version in PYTHONS:
        with tempfile.TemporaryDirectory() as name:
            _renew(version, Path(name))
