"""Builds the three Debian packages for this machine's Python, architecture and Slurm."""

from __future__ import annotations

import argparse
import email.utils
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import contents
import sources
import wheels

_CHANGELOG = """\
@NODE_NAME@ (@VERSION@-@RELEASE@) unstable; urgency=medium

  * Release @VERSION@. CHANGELOG.md says what has changed.

 -- @MAINTAINER@  @DATE@
"""
_COPYRIGHT = """\
{name}
Copyright 2026 the authors of slurm-gpu-hooks

gpuhooks is under the Apache License, Version 2.0, which you can read in
/usr/share/common-licenses/Apache-2.0.
"""
_BUNDLED = """
The package bundles these libraries. Their copyrights and licences are in
/usr/share/doc/{name}/licenses, and GNU's are also in
/usr/share/common-licenses.

{pins}

All together: {licence}
"""
_SLURM_HEADER = Path("/usr/include/slurm/slurm_version.h")


def _slurm_releases() -> tuple[str, str]:
    """That of the headers, and the least that is above it, such as 22.05 and 22.06."""
    if not _SLURM_HEADER.exists():
        sys.exit("the plugin needs libslurm-dev or slurm-smd-dev: or give DEB_ARGS=--without-spank")
    digits = re.findall(r"define\s+SLURM_VERSION_NUMBER\s+(\w+)", _SLURM_HEADER.read_text())[0]
    year, month, _ = int(digits, 0).to_bytes(3, "big")
    return f"{year}.{month:02}", f"{year}.{month + 1:02}"


def _maintainer() -> str:
    name = os.environ.get("DEBFULLNAME", "Local build")
    return f"{name} <{os.environ.get('DEBEMAIL', 'gpuhooks@example.org')}>"


def _write_debian(tree: Path, values: dict[str, object], found: dict[str, list[Path]]) -> None:
    debian = shutil.copytree(tree / "packaging/deb/debian", tree / "debian")
    (debian / "changelog").write_text(_CHANGELOG)
    for path in debian.iterdir():
        path.write_text(sources.fill_in(path.read_text(), values))
    for part, package in contents.PACKAGES.items():
        pins = ["  {} {}".format(*wheels.name_and_version(wheel)) for wheel in found.get(part, ())]
        text = (_COPYRIGHT + _BUNDLED * bool(pins)).format(
            pins="\n".join(pins), **package._asdict()
        )
        (debian / f"{package.name}.copyright").write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=int, default=1)
    parser.add_argument("--without-spank", action="store_true")
    parser.add_argument("--out", type=Path, default=sources.CHECKOUT / "dist")
    args = parser.parse_args()
    if not shutil.which("dh"):
        sys.exit("debhelper is needed: install it and build-essential")
    os.umask(0o022)

    python = sources.host_python()
    slurm, next_slurm = ("0", "0") if args.without_spank else _slurm_releases()
    values = {
        "RELEASE": args.release,
        "PYTHON": python,
        "SLURM": slurm,
        "NEXT_SLURM": next_slurm,
        "MAINTAINER": _maintainer(),
        "DATE": email.utils.formatdate(),
    }
    found = sources.fetch_wheels(python, platform.machine())
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        sources.copy_checkout(tree := top / contents.NAME)
        for part, archives in found.items():
            (folder := tree / "wheels" / part).mkdir(parents=True)
            for archive in archives:
                shutil.copy(archive, folder)
        _write_debian(tree, values, found)
        command = ["dpkg-buildpackage", "--build=binary", "--no-sign", "--no-pre-clean"]
        if args.without_spank:
            command.append(f"--build-profiles=pkg.{contents.NAME}.nospank")
        done = subprocess.run(
            command, cwd=tree, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if done.returncode:
            sys.exit("\n".join(done.stdout.splitlines()[-40:]))
        args.out.mkdir(parents=True, exist_ok=True)
        for made in sorted(top.glob("*.deb")):
            print(shutil.move(made, args.out / made.name))


if __name__ == "__main__":
    main()
