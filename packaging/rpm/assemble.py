"""The spec's %install: lays out the private folder, and generates what runs from it.

assemble.py BUILDROOT PRIVATE RELEASE PYTHON
"""

from __future__ import annotations

import compileall
import gzip
import os
import py_compile
import re
import shlex
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import wheels

# Test suites, and what only a compiler or a type checker reads.
_UNUSED = re.compile(
    r"(^|/)(tests|_pyinstaller)/|^numpy/(distutils|f2py)/|\.data/|\.(a|c|cpp|h|pc|pxd|pyi|pyx)$"
)
_LICENCE = re.compile(r"(?i)\.dist-info/(licenses/|licen[cs]e|copying|notice)|/LICENSE_\w+$")
_COMMAND = """\
#!{python} -IS
import sys

sys.path += {folders!r}
from gpuhooks.cli.main import main

sys.exit(main())
"""
_SCRIPTLET = """\
import os
import sys

sys.path.append(os.path.dirname(__file__))
from gpuhooks.admin.scriptlets import main

main(sys.argv[1], "/")
"""


def unpack(part: str, folder: Path) -> None:
    listed = wheels.pins(sysconfig.get_python_version(), part).read_text()
    for wheel in sorted(Path("wheels", part).iterdir()):
        if wheels.digest(wheel) not in listed:
            sys.exit(f"{wheel} is not pinned for Python {sysconfig.get_python_version()}")
        licences = Path("licenses", part, wheels.name_and_version(wheel)[0])
        with zipfile.ZipFile(wheel) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/")]
            archive.extractall(folder, [name for name in names if not _UNUSED.search(name)])
            texts = [name for name in names if _LICENCE.search(name)]
            # nvidia-ml-py has its licence only at the head of its module.
            for name in texts or [name for name in names if name == "pynvml.py"]:
                text = archive.read(name).decode(errors="replace").replace("\r\n", "\n")
                short = re.sub(r".*\.dist-info/(licenses/)?", "", name).replace("/", "-")
                if not texts:
                    short, text = "LICENSE", re.match(r"(#.*\n)+", text)[0]
                write(licences / short, text)
        if not licences.exists():
            sys.exit(f"{wheel} has no licence file")
    (folder / "example.py").unlink(missing_ok=True)  # of nvidia-ml-py
    for library in folder.rglob("*.so*"):
        library.chmod(0o755)


def byte_compile(folder: Path, buildroot: str) -> None:
    # Node images are often copied without their time stamps, which would outdate every file.
    mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
    options = {"quiet": 1, "workers": 0, "stripdir": buildroot, "prependdir": "/"}
    if not compileall.compile_dir(folder, invalidation_mode=mode, **options):
        sys.exit(f"could not compile {folder}")


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        gzip.compress(text.encode(), mtime=0) if path.suffix == ".gz" else text.encode()
    )
    path.chmod(mode)


def generate(buildroot: str, private: str, python: str) -> None:
    """With the code that is being packaged, imported through the link as it will be on a node."""
    sys.path.append(f"{buildroot}{private}/lib")
    os.environ["PATH"] = "/usr/bin"  # a launcher also names the folder in which it finds Slurm
    import completion
    import manuals

    from gpuhooks.admin import launchers
    from gpuhooks.cli.parser import build
    from gpuhooks.system import spawn, systemd

    programs = {
        name: launchers.launcher(name, python, "/", None, None) for name in launchers.SLURM_KEYS
    }
    sampler = shlex.join([*spawn.python_command(python), "sampler", "/"])
    programs["sampler"] = f'#!/bin/sh\n# For gpuhooks-sampler@NODE.service.\nexec {sampler} "$1"\n'
    for name, text in programs.items():
        write(Path(f"{buildroot}{systemd.LAUNCHERS}", name), text.replace(buildroot, ""), 0o755)

    usr, parser = Path(buildroot, "usr"), build()
    folders = [f"{private}/lib", f"{private}/analysis"]
    write(usr / "bin/gpuhooks", _COMMAND.format(python=python, folders=folders), 0o755)
    write(usr / "share/bash-completion/completions/gpuhooks", completion.bash(parser))
    write(usr / "share/zsh/site-functions/_gpuhooks", completion.zsh(parser))
    for name, text in manuals.pages(parser, Path("docs")).items():
        write(usr / f"share/man/man{name[-1]}/{name}.gz", text)


def main(buildroot: str, private: str, release: str, python: str) -> None:
    os.umask(0o022)
    top = Path(buildroot + private)
    # rpm installs in the order of the names, so the link and the launchers come after the folder.
    assert release < "lib" and private < "/usr/libexec", (release, private)
    shutil.copytree("hooks/gpuhooks", top / release / "gpuhooks")
    write(top / release / "scriptlet", _SCRIPTLET)
    (top / "lib").symlink_to(release)
    for part, folder in (("node", top / release), ("analysis", top / "analysis")):
        unpack(part, folder)
        byte_compile(folder, buildroot)
    generate(buildroot, private, python)


if __name__ == "__main__":
    main(*sys.argv[1:])
