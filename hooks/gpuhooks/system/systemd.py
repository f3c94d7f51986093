"""What the RPM installs beside this code: its launchers, and the sampler's systemd unit."""

from __future__ import annotations

import os
import re
import subprocess

import gpuhooks
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout

LAUNCHERS = "/usr/libexec/gpuhooks"


def from_rpm() -> bool:
    """Whether the running code is the RPM's. A checkout beside it must not use its unit."""
    return os.path.exists(f"{os.path.dirname(gpuhooks.__path__[0])}/scriptlet")


def start(role: str, layout: Layout, passed: list[str], deadline: Deadline) -> bool:
    """Return False if no shipped unit is for this helper, or systemd would not start it."""
    shipped = role == "sampler" and layout.root == "/" and from_rpm()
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
