"""Makes the source RPM for one target, with every wheel that its build needs."""

from __future__ import annotations

import argparse
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import sources
import wheels
from contents import NAME

TARGETS = {"el8": "3.12", "el9": "3.9", "el10": "3.12"}


def _plain(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "root", "root"
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    return entry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=("host", *TARGETS), default="host")
    parser.add_argument("--arch", choices=wheels.ARCHES, default=platform.machine())
    parser.add_argument("--release", type=int, default=1)
    parser.add_argument("--out", type=Path, default=sources.CHECKOUT / "dist")
    args = parser.parse_args()
    if not shutil.which("rpmbuild"):
        sys.exit("rpmbuild is needed: install rpm-build, or Debian's rpm")

    python = TARGETS.get(args.target) or sources.host_python()
    values = {"RELEASE": args.release, "PYTHON": python, "ARCH": args.arch}

    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        sources.copy_checkout(tree := top / f"{NAME}-{sources.VERSION}")
        with tarfile.open(f"{tree}.tar.gz", "w:gz", compresslevel=6) as tar:
            tar.add(tree, tree.name, filter=_plain)
        with tarfile.open(top / "wheels.tar", "w") as tar:
            for part, found in sources.fetch_wheels(python, args.arch).items():
                for wheel in found:
                    tar.add(wheel, f"wheels/{part}/{wheel.name}", filter=_plain)
                values[f"BUNDLED_{part.upper()}"] = "\n".join(
                    "Provides:       bundled(python3dist({})) = {}".format(*pin)
                    for pin in map(wheels.name_and_version, found)
                )
        spec = top / f"{NAME}.spec"
        spec.write_text(sources.fill_in((wheels.HERE / f"rpm/{NAME}.spec.in").read_text(), values))
        for path in (spec, *top.glob("*.tar*")):
            path.chmod(0o644)

        macros = {"_topdir": top, "_sourcedir": top, "_srcrpmdir": top}
        if args.target in TARGETS:
            macros["dist"] = f".{args.target}"
        defines = [f"--define={key} {value}" for key, value in macros.items()]
        command = ["rpmbuild", "-bs", "--quiet", "--nodeps", f"--target={args.arch}", *defines]
        if subprocess.run([*command, spec], stdout=subprocess.DEVNULL).returncode:
            sys.exit("rpmbuild could not make the source RPM")
        (made,) = top.glob("*.src.rpm")
        args.out.mkdir(parents=True, exist_ok=True)
        print(shutil.move(made, args.out / made.name))


if __name__ == "__main__":
    main()
