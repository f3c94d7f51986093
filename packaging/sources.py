"""What a package is built from: the checkout's files, the wheels, and the values of a template."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import contents
import wheels

CHECKOUT = wheels.HERE.parent
VERSION = re.findall(
    r'__version__ = "(.*)"', (CHECKOUT / "hooks/gpuhooks/__init__.py").read_text()
)[0]
_TOPS = ("CHANGELOG.md", "LICENSE", "README.md", "docs", "etc", "hooks", "packaging")


def host_python() -> str:
    """The system's own, which every user can run, and not that of a venv or of pyenv."""
    code = "import sys; print('%d.%d' % sys.version_info[:2])"
    python = shutil.which("python3", path="/usr/bin") or sys.executable
    version = subprocess.check_output([python, "-c", code], text=True).strip()
    if version not in wheels.PYTHONS:
        sys.exit(
            f"this system has Python {version}; there are pins for {', '.join(wheels.PYTHONS)}"
        )
    return version


def copy_checkout(folder: Path) -> None:
    """Without what a build has left in it, and with modes that no umask has shaped."""
    folder.mkdir()
    for top in (CHECKOUT / name for name in _TOPS):
        if top.is_dir():
            shutil.copytree(
                top, folder / top.name, ignore=shutil.ignore_patterns("__pycache__", "*.so")
            )
        else:
            shutil.copy2(top, folder)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


def fetch_wheels(python: str, arch: str) -> dict[str, list[Path]]:
    def fetch(part: str) -> list[Path]:
        cache = CHECKOUT / f"build/wheels/{python}-{arch}/{part}"
        return wheels.fetch(wheels.pins(python, part), python, arch, cache)

    with ThreadPoolExecutor() as pool:
        return dict(zip(wheels.PARTS, pool.map(fetch, wheels.PARTS)))


def fill_in(template: str, values: Mapping[str, object]) -> str:
    """Replaces each @KEY@. Every package's own words are there too, as in @NODE_SUMMARY@."""
    known = {"VERSION": VERSION, **values}
    for part, package in contents.PACKAGES.items():
        known.update({f"{part}_{key}".upper(): text for key, text in package._asdict().items()})
    # A value of several lines keeps the indent of its first.
    return re.sub(
        r"(?m)(^ *)?@([A-Z_]+)@",
        lambda key: re.sub(r"(?m)^", key[1] or "", str(known[key[2]])),
        template,
    )
