"""Where the launchers and the background helpers enter: ROLE ROOT [ARGUMENT...]."""

from __future__ import annotations

import importlib
import os
import sys

# The launchers treat every other status as success, so that no crash can drain a node.
STOP = 75
_ROLES = (
    "prolog", "epilog", "task_prolog", "task_epilog",
    "sampler", "cancel", "ship", "recover", "idle", "hold",
)  # fmt: skip


def main() -> None:
    role, *arguments = sys.argv[1:]
    if role not in _ROLES:
        sys.exit(f"gpuhooks: no such hook: {role}")
    os.umask(0o022)
    # structlog imports rich where it finds it, which takes longer than all the rest.
    sys.modules["rich"] = None  # type: ignore[assignment]
    status = importlib.import_module(f"gpuhooks.entry.{role}").main(*arguments)
    sys.stdout.flush()
    os._exit(status)  # don't wait for a thread that is stuck in the driver
