"""Makes the source RPM for one target, with every wheel that its build needs."""

from __future__ import annotations

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import wheels

CHECKOUT = wheels.HERE.parents[1]
NAME = "slurm-gpu-hooks"
TARGETS = {"el8": "3.12", "el9": "3.9", "el10": "3.12"}
CONTENTS = ("CHANGELOG.md", "LICENSE", "README.md", "docs", "etc", "hooks", "packaging")


def host_python() -> str:
    """The system's own, which every user can run, and not that of a venv or of pyenv."""
    code = "import sys; print('%d.%d' % sys.version_info[:2])"
    python = shutil.which("python3", path="/usr/bin") or sys.executable
    version = subprocess.check_output([python, "-c", code], text=True).strip()
    if version not in wheels.PYTHONS:
        sys.exit(f"there are no pins for Python {version}: name a TARGET of {', '.join(TARGETS)}")
    return version


def _plain(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if entry.name.endswith(("__pycache__", ".so")):
        return None
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "root", "root"
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    return entry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=("host", *TARGETS), default="host")
    parser.add_argument("--arch", choices=wheels.ARCHES, default=platform.machine())
    parser.add_argument("--release", type=int, default=1)
    parser.add_argument("--out", type=Path, default=CHECKOUT / "dist")
    args = parser.parse_args()
    if not shutil.which("rpmbuild"):
        sys.exit("rpmbuild is needed: install rpm-build, or Debian's rpm")

    python = TARGETS.get(args.target) or host_python()
    version = re.findall(
        r'__version__ = "(.*)"', (CHECKOUT / "hooks/gpuhooks/__init__.py").read_text()
    )[0]
    values = {"VERSION": version, "RELEASE": args.release, "PYTHON": python, "ARCH": args.arch}

    def fetch(part: str) -> list[Path]:
        cache = CHECKOUT / f"build/wheels/{python}-{args.arch}/{part}"
        return wheels.fetch(wheels.pins(python, part), python, args.arch, cache)

    with tempfile.TemporaryDirectory() as name:
        sources = Path(name)
        with tarfile.open(sources / f"{NAME}-{version}.tar.gz", "w:gz", compresslevel=6) as tar:
            for part in CONTENTS:
                tar.add(CHECKOUT / part, f"{NAME}-{version}/{part}", filter=_plain)
        with tarfile.open(sources / "wheels.tar", "w") as tar, ThreadPoolExecutor() as pool:
            for part, found in zip(wheels.PARTS, pool.map(fetch, wheels.PARTS)):
                for wheel in found:
                    tar.add(wheel, f"wheels/{part}/{wheel.name}", filter=_plain)
                values[f"BUNDLED_{part.upper()}"] = "\n".join(
                    "Provides:       bundled(python3dist({})) = {}".format(*pin)
                    for pin in map(wheels.name_and_version, found)
                )
        template = (wheels.HERE / f"{NAME}.spec.in").read_text()
        spec = sources / f"{NAME}.spec"
        spec.write_text(re.sub(r"@([A-Z_]+)@", lambda key: str(values[key[1]]), template))
        spec.chmod(0o644)
        for path in sources.glob("*.tar*"):
            path.chmod(0o644)

        macros = {"_topdir": sources, "_sourcedir": sources, "_srcrpmdir": sources}
        if args.target in TARGETS:
            macros["dist"] = f".{args.target}"
        defines = [f"--define={key} {value}" for key, value in macros.items()]
        command = ["rpmbuild", "-bs", "--quiet", "--nodeps", f"--target={args.arch}", *defines]
        if subprocess.run([*command, spec], stdout=subprocess.DEVNULL).returncode:
            sys.exit("rpmbuild could not make the source RPM")
        (made,) = sources.glob("*.src.rpm")
        args.out.mkdir(parents=True, exist_ok=True)
        print(shutil.move(made, args.out / made.name))


if __name__ == "__main__":
    main()
