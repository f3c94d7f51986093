"""The config as the hooks load it: only from trusted files, else the last good one."""

from __future__ import annotations

import contextlib
import errno
import grp
import json
import os
import stat
from collections.abc import Iterator

from gpuhooks.policy import cache
from gpuhooks.policy.config import Config, parse_config
from gpuhooks.system import files
from gpuhooks.system.data import dataclass
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.layout import Layout

_NAME = "gpuhooks.yaml"
_MAX_BYTES = 2**20
_MAX_LINKS = 40
_LEAST_PATIENCE_S = 1.0


@dataclass(frozen=True)
class Loaded:
    config: Config
    problem: str | None = None  # why the file was not used, and what is used in its place


def find_config(slurm_conf: str) -> str | None:
    for folder in (os.path.dirname(os.path.abspath(slurm_conf)), "/etc/slurm"):
        if os.path.lexists(path := os.path.join(folder, _NAME)):
            return path
    return None


def check_trusted(path: str) -> None:
    """Raise InputError if anyone but root, or our own account, could change what is at `path`."""
    for step, status, is_last in _steps_to(path):
        # In a sticky folder, such as /tmp, others can't replace our entries.
        sticky = not is_last and status.st_mode & stat.S_ISVTX
        writable = status.st_mode & 0o022 and not sticky and not stat.S_ISLNK(status.st_mode)
        if status.st_uid not in (0, os.geteuid()):
            raise InputError(f"{path} is not trusted: {step} belongs to uid {status.st_uid}")
        if writable:
            raise InputError(f"{path} is not trusted: its group or others can write {step}")


def _steps_to(path: str) -> Iterator[tuple[str, os.stat_result, bool]]:
    """Every folder and link that the kernel passes, also between one link and the next."""
    here, links = "/", 0
    ahead = _names(path if os.path.isabs(path) else f"{os.getcwd()}/{path}")
    while ahead:
        step = os.path.normpath(os.path.join(here, ahead.pop(0)))
        status = os.lstat(step)
        yield step, status, not ahead
        if not stat.S_ISLNK(status.st_mode):
            here = step
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        else:
            ahead[:0] = _names(target := os.readlink(step))
            here = "/" if os.path.isabs(target) else here


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def read_trusted(path: str) -> bytes:
    try:
        check_trusted(path)
        return files.read(os.path.realpath(path), _MAX_BYTES)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def load(layout: Layout, slurm_conf: str, named: str | None, patience: Deadline) -> Loaded:
    """Load the `named` file, or else the one beside slurm.conf, which may be on a hung mount."""
    # On a crowded node the hook's time may be nearly gone, and the file may grant more.
    patience = Deadline(max(patience.left(), _LEAST_PATIENCE_S))
    try:
        return Call(lambda: _load(layout, named or find_config(slurm_conf))).result(
            patience, f"the file system that holds {named or _NAME}"
        )
    except Failure as error:
        if earlier := last_good(layout):
            return Loaded(earlier, f"{error}; keeping to the last good config")
        return Loaded(Config(), f"{error}; with no earlier good config, only observing")


def admin_gid(config: Config) -> int | None:
    """None also if the group is unknown, or its directory service is slow: records stay closed."""
    if (name := config.admin_group) is None:
        return None
    if name.isdecimal():
        return int(name)
    with contextlib.suppress(KeyError, Failure):
        return Call(lambda: grp.getgrnam(name).gr_gid).result(Deadline(config.deadline_s / 10))
    return None


def _load(layout: Layout, path: str | None) -> Loaded:
    if path is None or not os.path.lexists(path):
        return Loaded(Config())
    if cached := cache.load(layout, path, read_trusted):
        return Loaded(cached)
    import base64

    sources: cache.Sources = {}
    config = parse_config(path, lambda name: sources.setdefault(name, read_trusted(name)))
    texts = {name: base64.b64encode(data).decode() for name, data in sources.items()}
    if _remember(layout, json.dumps({"format": 1, "path": path, "files": texts})):
        cache.save(layout, path, sources, config)
    return Loaded(config)


def _remember(layout: Layout, text: str) -> bool:
    with contextlib.suppress(OSError):
        if files.read(layout.last_good_config, len(text)) == text.encode():
            return True
    with contextlib.suppress(OSError):
        files.make_folder(layout.lib, 0o700)
        files.write(layout.last_good_config, text)
        return True
    return False


def last_good(layout: Layout) -> Config | None:
    import base64

    try:
        saved = json.loads(files.read(layout.last_good_config, 64 * _MAX_BYTES))
        return parse_config(saved["path"], lambda name: base64.b64decode(saved["files"][name]))
    except (OSError, ValueError, KeyError, TypeError, InputError):
        return None
