"""Starts the sampler, and lends it the helpers that live above it."""

from __future__ import annotations

import contextlib
import subprocess

from gpuhooks.capture.sampler import Sampler
from gpuhooks.entry import spawn
from gpuhooks.layout import Layout


def main(root: str, node: str) -> int:
    layout = Layout(root, node)
    helpers: dict[str, subprocess.Popen[bytes]] = {}
    spawn.python_command()  # looked up now, since the package may be replaced later

    def start(role: str, *arguments: str) -> None:
        if role not in helpers or helpers[role].poll() is not None:
            with contextlib.suppress(OSError):  # in mid-upgrade, say; it is tried again later
                helpers[role] = spawn.detached(role, layout, *arguments)

    Sampler(layout, start).run()
    return 0
