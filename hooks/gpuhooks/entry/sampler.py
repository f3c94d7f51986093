"""Starts the sampler, and lends it the helpers that live above it."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from gpuhooks.node.capture.sampler import Sampler
from gpuhooks.system import spawn
from gpuhooks.system.layout import Layout

if TYPE_CHECKING:
    import subprocess


def main(root: str, node: str) -> int:
    layout = Layout(root, node)
    helpers: list[tuple[str, subprocess.Popen[bytes]]] = []
    spawn.python_command()  # looked up now, since the package may be replaced later

    def start(role: str, *arguments: str) -> None:
        helpers[:] = [(its, helper) for its, helper in helpers if helper.poll() is None]
        # An idle job has one of its own, and a lock keeps it from having two.
        if role == "idle" or all(its != role for its, _ in helpers):
            with contextlib.suppress(OSError):  # in mid-upgrade, say; it is tried again later
                helpers.append((role, spawn.detached(role, layout, *arguments)))

    Sampler(layout, start).run()
    return 0
