"""enroot's mount files. Under pyxis a task fails unless its container has the TaskProlog."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass

from gpuhooks.system import decoding, files

MARK = "# Written by `gpuhooks enable`, and removed by `gpuhooks disable`."
# The first is also the name of the packages' file. Beside that, ours takes the second.
_NAMES = ("50-gpuhooks.fstab", "51-gpuhooks-site.fstab")
_HEAD = f"{MARK}\n# Under pyxis, Slurm runs the TaskProlog inside the container.\n"
# With nofail, a source that has gone, as after an uninstall, fails no container.
_SCRIPT = "x-create=file,bind,ro,nosuid,nodev,nofail,silent"
_STATE = "x-create=dir,rbind,rw,nosuid,nodev,noexec,nofail,silent"
_PREFIXES = ("etc/enroot", "usr/local/etc/enroot")  # of its packages, and of `make install`
_MOVED = re.compile(r'^[ \t]*ENROOT_SYSCONF_PATH[ \t=]+"?(/[^\s"$]*)', re.MULTILINE)
_MAX_BYTES = 2**20


@dataclass(frozen=True)
class Mount:
    source: str
    target: str

    def brings(self, path: str) -> bool:
        """Whether the container has the host's `path` under the same name."""
        if self.source != self.target or not _is_within(path, self.target):
            return False
        return path == self.target or _is_within(
            os.path.realpath(path), os.path.realpath(self.source)
        )


def state_folder(root: str) -> str:
    return os.path.join(root, "run/gpuhooks")


def installed_enroot(root: str) -> str | None:
    """The folder of enroot's config, if enroot is installed under this root."""
    named = os.environ.get("ENROOT_SYSCONF_PATH")
    if named and os.path.isdir(named):
        return os.path.abspath(named)
    folders = [os.path.join(root, prefix) for prefix in _PREFIXES]
    if root == "/" and (program := shutil.which("enroot")):
        # It is a shell script, into which the build has written the place of its config.
        folders[:0] = re.findall(r'"(/[^"\n]*)/enroot\.conf"', _text(program))[:1]
    for folder in folders:
        if os.path.exists(conf := f"{folder}/enroot.conf"):
            for path in (conf, *sorted(glob.glob(f"{glob.escape(conf)}.d/*.conf"))):
                if moved := _MOVED.search(_text(path)):
                    return os.path.normpath(moved[1])
            return folder
    return None


def mounts_folder(root: str) -> str:
    """Without enroot it is where its packages will look, so that they can come later."""
    return os.path.join(installed_enroot(root) or os.path.join(root, _PREFIXES[0]), "mounts.d")


def read_mounts(paths: Iterable[str]) -> list[Mount]:
    """enroot's fstab lines may stop after the source, or have options in the target's place."""
    mounts = []
    for line in (line for path in paths for line in _text(path).splitlines()):
        source, target, *_ = [*map(_unescaped, line.split()), "", ""]
        if source and not source.startswith("#"):
            target = target if target.startswith("/") else source
            mounts.append(Mount(os.path.normpath(source), os.path.normpath(target)))
    return mounts


def mount_files(root: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(mounts_folder(root)), "*.fstab")))


def written_by_enable(root: str) -> list[str]:
    """What `disable` removes: neither the packages' file, nor one that an admin made."""
    folders = {mounts_folder(root), *(os.path.join(root, top, "mounts.d") for top in _PREFIXES)}
    paths = [os.path.join(folder, name) for folder in sorted(folders) for name in _NAMES]
    return [path for path in paths if _text(path).startswith(MARK)]


def wanted_files(root: str, task_scripts: Iterable[str]) -> dict[str, str | None]:
    """The text that each of our files should have, or None if it should go. Nothing is written.

    `task_scripts` is all that runs as the TaskProlog: our launcher and what it chains.
    Each is mounted by itself, since its folder could hide one that the image needs.
    """
    ours = written_by_enable(root)
    others = read_mounts(path for path in mount_files(root) if path not in ours)
    needed = {**dict.fromkeys(task_scripts, _SCRIPT), state_folder(root): _STATE}
    lines = [
        f"{_escaped(path)} {_escaped(path)} none {options}\n"
        for path, options in needed.items()
        if not is_provided(path, others)
    ]
    wanted: dict[str, str | None] = dict.fromkeys(ours)
    paths = [os.path.join(mounts_folder(root), name) for name in _NAMES]
    free = [path for path in paths if path in ours or not os.path.lexists(path)]
    if lines and free:
        wanted[free[0]] = _HEAD + "".join(lines)
    return wanted


def is_provided(path: str, mounts: list[Mount]) -> bool:
    """A site may also give containers a stand-in for its own script, under that script's name."""
    return any(mount.target == path or mount.brings(path) for mount in mounts)


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _text(path: str) -> str:
    with contextlib.suppress(OSError):  # enroot, too, passes over what is not a plain file
        return decoding.decode(files.read(os.path.realpath(path), _MAX_BYTES), "surrogateescape")
    return ""


def _escaped(path: str) -> str:
    """enroot would also replace ${NAME} with a variable of the user's."""
    return re.sub(r"[ \t\n\\]|\$(?=\{)", lambda found: f"\\{ord(found[0]):03o}", path)


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
