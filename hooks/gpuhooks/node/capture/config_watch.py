"""Notices an edit of the config while jobs run. What the edit means is for a helper to find."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable

from gpuhooks.node.capture.reader import Every
from gpuhooks.node.control.claims import Claim
from gpuhooks.system import files
from gpuhooks.system.deadline import Call, Deadline

_EVERY_S = 2
_MAX_BYTES = 2**21


class ConfigWatch:
    """It reads in a thread, since the file's mount may hang."""

    def __init__(self) -> None:
        self._every = Every(_EVERY_S)
        self._reading: Call[dict[str, int | None]] | None = None
        self._followed: dict[str, int | None] = {}  # by claim, the CRC of the file as it last was

    def has_news(self, claims: Iterable[Claim], now: float) -> bool:
        if self._reading is None and self._every.due(now):
            watched = [claim for claim in claims if claim.follows_config]
            known = self._followed
            self._followed = {c.id: known.get(c.id, c.site.config_crc32) for c in watched}
            paths = {claim.id: _path(claim) for claim in watched}
            self._reading = Call(lambda: _crcs(paths))
            self._reading.done(Deadline(0.002))
        if not (self._reading and self._reading.done()):
            return False
        found, self._reading = self._reading.result(Deadline(0)), None
        news = {name: crc for name, crc in found.items() if crc not in (None, self._followed[name])}
        self._followed |= news
        return bool(news)


def _path(claim: Claim) -> str:
    return claim.site.config_path or f"{os.path.dirname(claim.job.slurm_conf)}/gpuhooks.yaml"


def _crcs(paths: dict[str, str]) -> dict[str, int | None]:
    by_path = {path: _crc(path) for path in set(paths.values())}
    return {name: by_path[path] for name, path in paths.items()}


def _crc(path: str) -> int | None:
    try:
        return zlib.crc32(files.read(os.path.realpath(path), _MAX_BYTES))
    except OSError:  # there is no config, or an editor is replacing it
        return None
