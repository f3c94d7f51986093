"""What systemd-logind does to a user's processes at logout."""

from __future__ import annotations

import contextlib
import glob
import re

_CONF = "/etc/systemd/logind.conf"


def kills_at_logout() -> bool:
    answers = ["no"]
    for path in [_CONF, *sorted(glob.glob(f"{_CONF}.d/*.conf"))]:
        unreadable = (FileNotFoundError, IsADirectoryError, PermissionError)
        with contextlib.suppress(*unreadable), open(path, errors="replace") as file:
            answers += re.findall(r"(?m)^\s*KillUserProcesses\s*=\s*(\w+)", file.read())
    return answers[-1].lower() in ("yes", "true", "on", "1")
