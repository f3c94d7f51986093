"""Starts the processes that do for the sampler whatever might make it miss a tick."""

from __future__ import annotations

import contextlib
import subprocess

from gpuhooks.system import spawn
from gpuhooks.system.layout import Layout


class Helpers:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._running: list[tuple[str, subprocess.Popen[bytes]]] = []
        spawn.python_command()  # looked up now, since the package may be replaced later

    def start(self, role: str, *arguments: str) -> None:
        """One of each role at a time, but one for each idle job, new clock and edited config."""
        self._running = [(its, helper) for its, helper in self._running if helper.poll() is None]
        if role in ("idle", "follow", "govern") or all(its != role for its, _ in self._running):
            with contextlib.suppress(OSError):  # in mid-upgrade, say; it is tried again later
                self._running.append((role, spawn.detached(role, self._layout, *arguments)))
