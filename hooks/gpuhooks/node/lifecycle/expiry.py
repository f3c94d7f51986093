"""The process that waits for a cap to expire. It holds no GPU: another does the work."""

from __future__ import annotations

import os
import time

from gpuhooks.node.control import orders
from gpuhooks.node.logs import Log
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline, TimedOut
from gpuhooks.system.layout import Layout

_LOOK_EVERY_S = 1.0  # another cap may have replaced it, or the clock have been set
_HAND_OVER_S = 2.0
_START_S = 10.0
_RETRY_S, _TRIES = 30.0, 10  # for a GPU that failed; after that it is left to `recover`


def _next_expiry(layout: Layout) -> float | None:
    standing = orders.load(layout)
    return standing.caps.next_expiry() if standing else None


def ensure(layout: Layout, log: Log, *, for_new_cap: bool = False) -> None:
    """For a new cap one is always started, since the one that runs may be about to leave."""
    if _next_expiry(layout) is None:
        return
    if not for_new_cap:
        try:
            os.close(files.lock(layout.lock("expiry"), Deadline(0)))
        except TimedOut:
            return
    from gpuhooks.system import spawn

    if refusal := spawn.service("expiry", layout, Deadline(_START_S)):
        log.warning("expiry_outside_systemd", error=refusal)


def run(layout: Layout) -> None:
    from gpuhooks.system import spawn

    spawn.python_command()  # looked up now, since the package may be replaced later
    try:
        files.lock(layout.lock("expiry"), Deadline(_HAND_OVER_S))  # for this process's life
    except (TimedOut, FileNotFoundError):  # another waits already, or the node's state is gone
        return
    while until := _next_expiry(layout):
        if (left_s := until - time.time()) > 0:
            time.sleep(min(left_s, _LOOK_EVERY_S))
            continue
        for _ in range(_TRIES):
            if spawn.detached("follow", layout).wait() == 0 or _wait_to_retry(layout, until):
                break


def _wait_to_retry(layout: Layout, failed: float) -> bool:
    """Return whether there is something else to do first, or the node's state is gone."""

    def has_news() -> bool:
        until = _next_expiry(layout) or failed
        return (until != failed and until <= time.time()) or not os.path.isdir(layout.private)

    return Deadline(_RETRY_S).poll(has_news, every=_LOOK_EVERY_S)
