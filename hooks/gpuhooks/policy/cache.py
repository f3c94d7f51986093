"""The config as last parsed, since importing PyYAML is a sixth of a Prolog's time.

It is in the node's private folder, which only the account that runs the hooks can write.
"""

from __future__ import annotations

import _pickle
import os
import sys
import zlib
from collections.abc import Callable

from gpuhooks import policy
from gpuhooks.policy.config import Config
from gpuhooks.system import files
from gpuhooks.system.errors import InputError
from gpuhooks.system.layout import Layout

Sources = dict[str, bytes]  # the config and the files that it names


def _code() -> list[object]:
    """What an upgrade changes."""
    with os.scandir(policy.__path__[0]) as entries:
        stats = sorted(
            (entry.path, entry.stat().st_ctime_ns) for entry in entries if entry.is_file()
        )
    return [sys.version, *stats]


def load(layout: Layout, path: str, read: Callable[[str], bytes]) -> Config | None:
    """None unless every file, read again through `read`, is as it was."""
    try:
        digest, _, saved = files.read(_path(layout), 2**26, owner=os.geteuid()).partition(b" ")
        if digest != b"%d" % zlib.crc32(saved):  # a torn pickle could raise anything
            return None
        key, sources, pickled = _pickle.loads(saved)
        if key != [path, *_code()] or any(read(name) != data for name, data in sources.items()):
            return None
    except (OSError, InputError):  # there is no copy, or a file is gone: parsing will say which
        return None
    config: Config = _pickle.loads(pickled)
    return config


def save(layout: Layout, path: str, sources: Sources, config: Config) -> None:
    saved = _pickle.dumps(([path, *_code()], sources, _pickle.dumps(config)))
    with files.replacing(_path(layout)) as fd:
        os.write(fd, b"%d %b" % (zlib.crc32(saved), saved))


def _path(layout: Layout) -> str:
    return f"{layout.private}/config"
