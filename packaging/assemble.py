"""The install step of both builds: lays out every file, and lists those of each package.

assemble.py rpm|deb BUILDROOT PRIVATE PLUGINS RELEASE PYTHON
"""

from __future__ import annotations

import compileall
import gzip
import os
import py_compile
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Iterator
from pathlib import Path

import contents
import wheels
from contents import Entry, Kind

# Test suites, and what only a compiler, a type checker or a shell reads.
_UNUSED = re.compile(
    r"(^|/)(tests|_pyinstaller)/|^numpy/(distutils|f2py)/|\.data/|\.(a|c|cpp|h|pc|pxd|pyi|pyx|sh)$"
    r"|/_(operand_flag|struct_ufunc)_tests\."
)
_LICENCE = re.compile(r"(?i)\.dist-info/(licenses/|licen[cs]e|copying|notice)|/LICENSE_\w+$")
_COMMAND = """\
#!{python} -IS
import sys

sys.path += {folders!r}
from gpuhooks.entry.main import keep_to_this_release

keep_to_this_release()
from gpuhooks.cli.main import main

sys.exit(main())
"""
_SCRIPTLET = """\
#!{python} -IS
import os
import sys

sys.path.append(os.path.dirname(os.path.realpath(__file__)))
from gpuhooks.admin.scriptlets import main

main(sys.argv[1], "/")
"""
_CHECK = """\
import sys

sys.path += sys.argv[1:]
import duckdb, elftools.elf.elffile, jinja2, matplotlib.ft2font, psutil, pynvml, structlog, tqdm
import rich.live, rich.table, yaml
"""
_RPM_MARKS = {
    Kind.FILE: "",
    Kind.CONFIG: "%config(noreplace) ",
    Kind.FOLDER: "%dir ",
    # rpm never removes a file with both marks, not even one that the release before has shipped.
    Kind.PLACED: "%ghost %config(noreplace) %attr(755, root, root) ",
    Kind.DOC: "%doc ",
    Kind.LICENCE: "%license ",
}


def pinned(part: str) -> Iterator[Path]:
    listed = wheels.pins(sysconfig.get_python_version(), part).read_text()
    for archive in sorted(Path("wheels", part).iterdir()):
        if wheels.digest(archive) not in listed:
            sys.exit(f"{archive} is not pinned for Python {sysconfig.get_python_version()}")
        yield archive


def load_build_tools() -> None:
    """They are unpacked in the build folder, from which no package takes them."""
    folder = Path("build-tools").absolute()
    for archive in pinned("build"):
        shutil.unpack_archive(archive, folder, "zip" if archive.suffix == ".whl" else "gztar")
    # A source archive has its package one folder down.
    sys.path += map(str, [folder, *(path.parent for path in folder.glob("*/PKG-INFO"))])
    # The completion scripts are made of shtab's templates, so its licence goes with them.
    (licence,) = folder.glob("shtab-*.dist-info/**/LICENCE")
    write(Path("licenses/node/completion/LICENCE"), licence.read_text())


def unpack(part: str, folder: Path) -> None:
    for wheel in pinned(part):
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
    from gpuhooks.admin import launchers
    from gpuhooks.cli.parser import build
    from gpuhooks.system import spawn

    for name in launchers.SLURM_KEYS:
        text = launchers.launcher(name, python, "/", None, None).replace(buildroot, "")
        write(Path(f"{buildroot}{private}/lib/launchers", name), text, 0o755)
    sampler = shlex.join([*spawn.python_command(python), "sampler", "/"]).replace(buildroot, "")
    text = f'#!/bin/sh\n# For gpuhooks-sampler@NODE.service.\nexec {sampler} "$1"\n'
    write(Path(f"{buildroot}{contents.LAUNCHERS}/sampler"), text, 0o755)

    load_build_tools()  # only now, so that no launcher can name their folder
    import manuals
    import shells

    usr = Path(buildroot, "usr")
    folders = [f"{private}/lib", f"{private}/analysis"]
    write(usr / "bin/gpuhooks", _COMMAND.format(python=python, folders=folders), 0o755)
    write(usr / "share/bash-completion/completions/gpuhooks", shells.bash(build()))
    write(usr / "share/zsh/site-functions/_gpuhooks", shells.zsh(build()))
    for name, text in manuals.pages(Path.cwd()).items():
        write(usr / f"share/man/man{name[-1]}/{name}.gz", text)


def copy_in(buildroot: str, entry: Entry) -> None:
    path = Path(buildroot + entry.path)
    if entry.kind is Kind.FOLDER:
        path.mkdir(parents=True, exist_ok=True)
    elif entry.source:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(entry.source, path)


def list_for_rpm(package: str, entries: list[Entry]) -> None:
    lines = [f"{_RPM_MARKS[entry.kind]}{entry.path}\n" for entry in entries]
    write(Path(f"{package}.files"), "".join(lines))


def list_for_deb(package: str, entries: list[Entry]) -> None:
    """debhelper takes every file in /etc for a config file."""
    docs = f"usr/share/doc/{package}"
    forms = {
        Kind.FILE: ("install", "debian/tmp/{}"),
        Kind.CONFIG: ("install", "debian/tmp/{}"),
        Kind.FOLDER: ("dirs", "{}"),
        Kind.DOC: ("install", f"{{}} {docs}"),
        Kind.LICENCE: ("install", f"{{}} {docs}/licenses"),
    }
    for entry in entries:
        if entry.kind is not Kind.PLACED:
            suffix, line = forms[entry.kind]
            with open(f"debian/{package}.{suffix}", "a") as file:
                print(line.format(entry.path.lstrip("/")), file=file)


def main(
    family: str, buildroot: str, private: str, plugins: str, release: str, python: str
) -> None:
    os.umask(0o022)
    top = Path(buildroot + private)
    # rpm installs in the order of the names, and dpkg takes links last: the folder is whole first.
    assert release < "lib", release
    shutil.copytree("hooks/gpuhooks", top / release / "gpuhooks")
    write(top / release / "scriptlet", _SCRIPTLET.format(python=python), 0o755)
    (top / "lib").symlink_to(release)
    folders = {"node": top / release, "analysis": top / "analysis"}
    for part, folder in folders.items():
        unpack(part, folder)
        byte_compile(folder, buildroot)
    subprocess.run([python, "-ISB", "-c", _CHECK, *folders.values()], check=True)
    generate(buildroot, private, python)
    list_files = {"rpm": list_for_rpm, "deb": list_for_deb}[family]
    for part, entries in contents.entries(private, release, plugins).items():
        for entry in entries:
            copy_in(buildroot, entry)
        list_files(contents.PACKAGES[part].name, entries)


if __name__ == "__main__":
    main(*sys.argv[1:])
