"""The one way to the config: the file if it is trusted and sound, else the last good one."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable

from gpuhooks import __version__
from gpuhooks.policy import cache
from gpuhooks.policy.config import Config
from gpuhooks.policy.document import read_bounded
from gpuhooks.policy.trust import MAX_BYTES, read_trusted
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, replace
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.layout import Layout

_NAME = "gpuhooks.yaml"
_LEAST_PATIENCE_S = 1.0
_COMMANDS_PATIENCE_S = 60.0
_SAYS_OFF = rb"""(?im)^(?:\xef\xbb\xbf)?mode *:[ \t]*["']?(?:off|false)["']?\s*(?:#.*)?$"""


@dataclass(frozen=True)
class Loaded:
    config: Config  # what the hooks go by
    error: Failure | None = None  # why that is not the file

    @property
    def problem(self) -> str | None:
        if self.error is None:
            return None
        if self.config.all_off:
            return f"{self.error}; gpuhooks is in off mode"
        if self.config.path:
            return f"{self.error}; keeping to the last good config"
        return f"{self.error}; with no earlier good config, only observing"


@dataclass
class _LastGood:
    FORMAT = 1

    format: int
    path: str
    files: dict[str, str]  # the config and the files that it names, in base64


def find_config(slurm_conf: str) -> str | None:
    for folder in (os.path.dirname(os.path.abspath(slurm_conf)), "/etc/slurm"):
        if os.path.lexists(path := os.path.join(folder, _NAME)):
            return path
    return None


def load(
    layout: Layout, slurm_conf: str, named: str | None, hooks_patience: Deadline | None = None
) -> Loaded:
    """Load the `named` file, or else the one beside slurm.conf, which may be on a hung mount.

    Only a hook, which gives its patience, uses the cache and keeps the last good config.
    """
    # On a crowded node the hook's time may be nearly gone, and the file may grant more.
    left_s = hooks_patience.left() if hooks_patience else _COMMANDS_PATIENCE_S

    def read() -> Loaded:
        path = named or find_config(slurm_conf)
        if path is None or not os.path.lexists(path):
            return Loaded(Config())
        try:
            config = _read_and_keep(layout, path) if hooks_patience else _parse(path, read_trusted)
        except InputError as mistake:
            if not _says_off(path):
                raise
            return Loaded(replace(last_good(layout) or Config(), mode="off"), mistake)
        return Loaded(config)

    try:
        what = f"the file system that holds {named or _NAME}"
        return Call(read).result(Deadline(max(left_s, _LEAST_PATIENCE_S)), what)
    except Failure as error:
        return Loaded(last_good(layout) or Config(), error)


def _says_off(path: str) -> bool:
    """The switch must work in a file that was edited in a hurry, or that now has `mode` twice."""
    import re

    return bool(re.search(_SAYS_OFF, read_trusted(path)))


def load_untrusted(path: str) -> Config:
    """A file as it is written, for a command that has said that the hooks would not use it."""
    return _parse(path, read_bounded)


def _parse(path: str, read: Callable[[str], bytes]) -> Config:
    from gpuhooks.policy.config_file import parse_config  # most hooks find it in the cache

    return parse_config(path, read)


def _read_and_keep(layout: Layout, path: str) -> Config:
    if cached := cache.load(layout, path, read_trusted):
        return cached
    import base64

    sources: cache.Sources = {}
    config = _parse(path, lambda name: sources.setdefault(name, read_trusted(name)))
    texts = {name: base64.b64encode(data).decode() for name, data in sources.items()}
    with contextlib.suppress(OSError):  # on a full disk, the next hook tries again
        _keep(layout, json.dumps(vars(_LastGood(_LastGood.FORMAT, path, texts))))
        cache.save(layout, path, sources, config)
    return config


def _own_file(layout: Layout) -> str:
    """A helper may outlive an upgrade, and must not be left with only keys that it refuses."""
    return f"{layout.last_good_config}.{'.'.join(__version__.split('.')[:2])}"


def last_good_file(layout: Layout) -> str:
    """Until this release has kept a config, that of the latest other one stands in."""
    if os.path.lexists(own := _own_file(layout)):
        return own
    with contextlib.suppress(OSError):  # the folder is not this account's to read
        paths = (f"{layout.lib}/{name}" for name in files.names_in(layout.lib))
        kept = (path for path in paths if path.startswith(layout.last_good_config))
        return max(kept, key=os.path.getmtime, default=own)
    return own


def _keep(layout: Layout, text: str) -> None:
    with contextlib.suppress(OSError):  # there is none yet, or a longer one
        if files.read(_own_file(layout), len(text)) == text.encode():
            return
    files.make_folder(layout.lib, 0o700)
    files.write(_own_file(layout), text)


def last_good(layout: Layout) -> Config | None:
    """None if there is none, if it is torn, or if it is not this account's to read."""
    import base64
    import binascii

    def read(name: str) -> bytes:
        if name not in saved.files:
            raise InputError(f"{name} was not kept")
        return base64.b64decode(saved.files[name])

    try:
        saved = schema.read(_LastGood, last_good_file(layout), 64 * MAX_BYTES)
        return _parse(saved.path, read)
    except (FileNotFoundError, schema.Unreadable, binascii.Error, InputError):
        return None
