"""Writes the four launchers into a folder, and never over a file that is not ours."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from gpuhooks.admin import launchers
from gpuhooks.admin.doctor.access import closed_to_users
from gpuhooks.policy.trust import check_trusted
from gpuhooks.system import files, systemd
from gpuhooks.system.errors import InputError


@dataclass(frozen=True)
class Setup:
    folder: str
    python: str
    root: str
    config: str | None
    chained: Mapping[str, str | None]  # the site's own script, by the launcher's name

    def path_of(self, name: str) -> str:
        return os.path.join(self.folder, name)


def write_launchers(setup: Setup, warn: Callable[[str], None]) -> None:
    """None is written unless all pass their checks."""
    _check_folder(setup.folder)
    _need_program(setup.python)
    texts = {setup.path_of(name): _text(setup, name, warn) for name in launchers.SLURM_KEYS}
    os.umask(0o022)
    files.make_folder(setup.folder)
    for path, text in texts.items():
        files.write(path, text, mode=0o755)


def slurm_conf_lines(setup: Setup) -> dict[str, str]:
    lines = {key: setup.path_of(name) for name, key in launchers.SLURM_KEYS.items()}
    return {**lines, "PrologFlags": "Alloc,DeferBatch"}


def access_faults(setup: Setup) -> Iterator[str]:
    """What keeps users from running the hooks, or lets them change what root runs."""
    for path in (setup.folder, setup.python, os.path.dirname(launchers.__file__)):
        if closed := closed_to_users(path):
            yield f"tasks run as their users, who can't reach {path}: {closed} is closed"
        try:
            check_trusted(path)
        except InputError as error:
            yield f"the hooks run as root, but {error}"


def _check_folder(folder: str) -> None:
    if any(char.isspace() or char in "#*?[\\" for char in folder):
        raise InputError(f"slurm.conf can't name {folder!r}: leave out blanks and # * ? [ \\")
    if os.path.exists(f"{folder}/sampler") and os.path.realpath(folder) == systemd.LAUNCHERS:
        raise InputError(
            f"{folder} is the RPM's, and an upgrade would undo any change there: use the "
            "lines in /usr/share/gpuhooks/slurm.conf, or name another folder"
        )


def _text(setup: Setup, name: str, warn: Callable[[str], None]) -> str:
    path, chained = setup.path_of(name), setup.chained.get(name)
    earlier = launchers.settings_of(path)
    if os.path.lexists(path) and earlier is None:
        raise InputError(f"{path} is not ours: move it, and name it with --chain-{name}")
    if chained:
        _need_program(chained)
        if launchers.settings_of(chained) is not None:
            raise InputError(f"{chained} is one of our launchers: the hook would run twice")
    elif earlier and earlier.chained:
        warn(f"{path} no longer runs {earlier.chained}; --chain-{name} would keep it")
    return launchers.launcher(name, setup.python, setup.root, setup.config, chained)


def _need_program(path: str) -> None:
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        raise InputError(f"{path} is not an executable file")
