"""Writes the four launchers into a folder, and never over a file that is not ours."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from gpuhooks.admin import launchers
from gpuhooks.admin.doctor.access import closed_to_users, nearest_existing
from gpuhooks.policy.trust import check_trusted
from gpuhooks.system import files, systemd
from gpuhooks.system.errors import InputError


@dataclass(frozen=True)
class Setup:
    folder: str
    python: str
    root: str
    config: str | None
    chained: Mapping[str, Sequence[str]]  # the site's own scripts, by the launcher's name

    def path_of(self, name: str) -> str:
        return os.path.join(self.folder, name)


def write_launchers(setup: Setup, warn: Callable[[str], None]) -> None:
    """None is written unless all pass their checks."""
    check_folder(setup.folder)
    _need_program(setup.python)
    texts = {setup.path_of(name): _text(setup, name, warn) for name in launchers.SLURM_KEYS}
    os.umask(0o022)
    files.make_folder(setup.folder)
    for path, text in texts.items():
        with files.replacing(path, mode=0o755) as fd:
            os.write(fd, os.fsencode(text))


def slurm_conf_lines(setup: Setup) -> dict[str, str]:
    lines = {key: setup.path_of(name) for name, key in launchers.SLURM_KEYS.items()}
    return {**lines, "PrologFlags": "Alloc,DeferBatch"}


def access_faults(setup: Setup) -> Iterator[str]:
    """What keeps users from running the hooks, or lets them change what root runs."""
    for path in (setup.folder, setup.python, os.path.dirname(launchers.__file__)):
        if closed := closed_to_users(path):
            yield f"tasks run as their users, who can't reach {path}: {closed} is closed"
        try:
            check_trusted(nearest_existing(path))
        except InputError as error:
            yield f"the hooks run as root, but {error}"


def check_folder(folder: str) -> None:
    if any(char.isspace() or char in "#*?[\\" for char in folder):
        raise InputError(f"slurm.conf can't name {folder!r}: leave out blanks and # * ? [ \\")
    if os.path.exists(f"{folder}/sampler") and os.path.realpath(folder) == systemd.LAUNCHERS:
        raise InputError(
            f"{folder} is the package's, and an upgrade would undo any change there: "
            "name another folder"
        )


def _text(setup: Setup, name: str, warn: Callable[[str], None]) -> str:
    path, chained = setup.path_of(name), list(dict.fromkeys(setup.chained.get(name, ())))
    earlier = launchers.settings_of(path)
    if os.path.lexists(path) and earlier is None:
        raise InputError(f"{path} is not ours: move it, and name it with --chain-{name}")
    for pattern in chained:
        matches = glob.glob(pattern) if name in launchers.JOB_HOOKS else []
        for script in matches or [pattern]:
            _need_program(script)
            if launchers.settings_of(script) is not None:
                raise InputError(f"{script} is one of our launchers: the hook would run twice")
        check_apart(pattern, setup.folder)
    for script in earlier.chained if earlier else ():
        if script not in chained and earlier and earlier.by == "enable":
            raise InputError(f"{path} runs the site's {script}: change it with `gpuhooks enable`")
        if script not in chained:
            warn(f"{path} no longer runs {script}; --chain-{name} would keep it")
    return launchers.launcher(name, setup.python, setup.root, setup.config, chained)


def check_apart(pattern: str, folder: str) -> None:
    """A launcher that its own pattern matched would run itself without end."""
    for made in (folder, *(os.path.join(folder, name) for name in launchers.SLURM_KEYS)):
        if PurePath(made).match(pattern):
            raise InputError(f"the site's {pattern} would match {made}: name another folder")


def _need_program(path: str) -> None:
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        raise InputError(f"{path} is not an executable file")
