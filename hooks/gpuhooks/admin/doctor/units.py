"""Checks that the systemd units are enabled."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator

from gpuhooks.admin.doctor.result import ENABLE, OK, WARN, Result
from gpuhooks.system import systemd


def check_units(root: str) -> Iterator[Result]:
    if not systemd.is_running(root):
        return
    off = [
        name
        for name in systemd.UNITS
        if subprocess.run(["systemctl", "is-enabled", name], capture_output=True).returncode
    ]
    if off:
        message = f"not enabled, so GPUs may stay unrepaired or the spool fill: {', '.join(off)}"
        yield Result(WARN, "units", message, ENABLE)
    else:
        yield Result(OK, "units", "enabled")
