"""Checks that the RPM's systemd units are enabled."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator

from gpuhooks.admin.doctor.result import OK, WARN, Result
from gpuhooks.policy.config import Config
from gpuhooks.system import systemd

_UNITS = ("gpuhooks-recover.service", "gpuhooks-recover.timer", "gpuhooks-prune.timer")


def check_units(config: Config) -> Iterator[Result]:
    if not (systemd.from_package() and os.path.isdir("/run/systemd/system")):
        return
    off = [
        name
        for name in _UNITS
        if subprocess.run(["systemctl", "-q", "is-enabled", name]).returncode
    ]
    fix = f"systemctl enable --now {' '.join(off)}"
    if not off:
        yield Result(OK, "units", "enabled")
    elif config.may_enforce:
        yield Result(WARN, "units", f"not enabled: {', '.join(off)}", fix)
    else:
        yield Result(OK, "units", f"not needed for a trial; before you enforce, run `{fix}`")
