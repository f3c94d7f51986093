"""The config as last parsed, since importing PyYAML is a sixth of a Prolog's time.

It is in the node's private folder, which only the account that runs the hooks can write.
"""

from __future__ import annotations

import _pickle
import contextlib
import os
import sys
from collections.abc import Callable

from gpuhooks import policy
from gpuhooks.policy.config import Config
from gpuhooks.system import files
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
    with contextlib.suppress(Exception):  # a torn pickle can raise anything
        saved = files.read(f"{layout.private}/config", 2**26, owner=os.geteuid())
        key, sources, pickled = _pickle.loads(saved)
        if key == [path, *_code()] and all(read(name) == data for name, data in sources.items()):
            config: Config = _pickle.loads(pickled)
            return config
    return None


def save(layout: Layout, path: str, sources: Sources, config: Config) -> None:
    with contextlib.suppress(OSError), files.replacing(f"{layout.private}/config") as fd:
        os.write(fd, _pickle.dumps(([path, *_code()], sources, _pickle.dumps(config))))
