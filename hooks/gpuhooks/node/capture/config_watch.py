"""Notices an edit of the config while jobs run. What the edit means is for a helper to find."""

from __future__ import annotations

import os
import threading
import zlib
from collections.abc import Iterable

from gpuhooks.node.capture.reader import Every
from gpuhooks.node.control.claims import Claim
from gpuhooks.system import files

_EVERY_S = 2
_MAX_BYTES = 2**21


class ConfigWatch:
    """It reads in a thread of its own, since the file's mount may hang."""

    def __init__(self) -> None:
        # A bare lock as the signal, since an event takes several times the CPU.
        self._every, self._asked = Every(_EVERY_S), threading.Lock()
        self._asked.acquire()
        self._paths: dict[str, str] = {}  # by claim, like the two below
        self._found: dict[str, int | None] = {}
        self._followed: dict[str, int | None] = {}  # the CRC of the file as it last was
        threading.Thread(target=self._read_when_asked, daemon=True).start()

    def has_news(self, claims: Iterable[Claim], now: float) -> bool:
        if self._every.due(now):
            watched, known = [claim for claim in claims if claim.follows_config], self._followed
            self._followed = {c.id: known.get(c.id, c.site.config_crc32) for c in watched}
            self._paths = {claim.id: _path(claim) for claim in watched}
            if self._asked.locked():
                self._asked.release()
        found = self._found
        news = {n: found[n] for n, crc in self._followed.items() if found.get(n) not in (None, crc)}
        self._followed |= news
        return bool(news)

    def _read_when_asked(self) -> None:
        while self._asked.acquire():
            paths = self._paths
            by_path = {path: _crc(path) for path in set(paths.values())}
            self._found = {name: by_path[path] for name, path in paths.items()}


def _path(claim: Claim) -> str:
    return claim.site.config_path or f"{os.path.dirname(claim.job.slurm_conf)}/gpuhooks.yaml"


def _crc(path: str) -> int | None:
    try:
        return zlib.crc32(files.read(os.path.realpath(path), _MAX_BYTES))
    except OSError:  # there is no config, or an editor is replacing it
        return None
