"""Whether the sampler runs, for the commands that would call its absence a fault."""

from __future__ import annotations

from gpuhooks.node.capture import wake
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import is_running

_PATIENCE_S = 10.0


def comes_up(layout: Layout) -> bool:
    """A Prolog's worker starts it after the hook has returned, so wait while one is at work."""

    def a_worker_runs() -> bool:
        names = (name.split(".") for name in files.names_in(layout.events))
        return any(is_running(int(pid), int(ticks)) for pid, ticks, *_ in names)

    Deadline(_PATIENCE_S).poll(lambda: wake.poke(layout) or not a_worker_runs(), every=0.05)
    return wake.poke(layout)
