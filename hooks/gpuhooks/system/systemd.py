"""What the packages install beside this code: the launchers, and the systemd units."""

from __future__ import annotations

import os
import re
import subprocess

import gpuhooks
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout

LAUNCHERS = "/usr/libexec/gpuhooks"
UNITS = ("gpuhooks-recover.service", "gpuhooks-recover.timer", "gpuhooks-prune.timer")


def from_package() -> bool:
    """Whether the running code is the .deb's or the RPM's. A checkout must not use their units."""
    return os.path.exists(f"{os.path.dirname(gpuhooks.__path__[0])}/scriptlet")


def is_running(root: str) -> bool:
    """A trial under another root leaves the machine's systemd alone."""
    return root == "/" and os.path.isdir("/run/systemd/system")


def start(role: str, layout: Layout, passed: list[str], deadline: Deadline) -> bool:
    """Return False if no shipped unit is for this helper, or systemd would not start it."""
    shipped = role == "sampler" and layout.root == "/" and from_package()
    if not shipped or not re.fullmatch(r"[\w.:-]+", layout.node, re.ASCII):
        return False
    values = {name: re.sub(r'(["\\$`])', r"\\\1", os.environ[name]) for name in passed}
    try:
        lines = "".join(f'{name}="{value}"\n' for name, value in values.items())
        files.write(f"{layout.private}/sampler.env", lines)
        # Not `start`, which does nothing while the one before is still on its way out.
        command = ["systemctl", "restart", f"gpuhooks-sampler@{layout.node}.service"]
        subprocess.run(command, capture_output=True, timeout=deadline.left(), check=True)
    except subprocess.TimeoutExpired:
        return True  # systemd has the request
    except (OSError, subprocess.CalledProcessError):
        return False
    return True
