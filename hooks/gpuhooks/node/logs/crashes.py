"""Our own bugs. Each is logged with its traceback, and counted for `status` and the metrics."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable

from gpuhooks.node.logs import Event, Log
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.deadline import Deadline, TimedOut
from gpuhooks.system.errors import is_a_bug
from gpuhooks.system.layout import Layout
from gpuhooks.system.text import printable

_KEPT = 10
_RECENT_S = 86400


@dataclass
class Crash:
    time: float
    hook: str
    job_id: str | None
    error: str  # the traceback's last line


@dataclass
class Crashes:
    FORMAT = 1

    format: int = 1
    count: int = 0  # since boot
    latest: list[Crash] = field(default_factory=list)  # that no admin has cleared

    def recent(self) -> list[Crash]:
        return [crash for crash in self.latest if crash.time > time.time() - _RECENT_S]


def send_to(log: Log) -> None:
    """From now on, `log` gets each error that this process reports or dies of."""
    sys.excepthook = lambda _, error, __: log_unhandled(log, error)


def log_unhandled(log: Log, error: BaseException, event: str = "crashed") -> None:
    if is_a_bug(error):
        log.error(event, error=repr(error), exc_info=error)
    else:
        log.error("step_failed", step="finish its work", error=str(error))


def load(layout: Layout) -> Crashes:
    try:
        return schema.read(Crashes, layout.crashes, 2**20)
    except (FileNotFoundError, schema.Unreadable):
        return Crashes()


def note(layout: Layout, event: Event) -> None:
    """For a logged event that has a traceback."""
    error = printable(event["exception"].rpartition("\n")[2], 300)

    def add(crashes: Crashes) -> None:
        crashes.count += 1
        crashes.latest.append(Crash(round(time.time(), 3), event["hook"], event["job"], error))
        del crashes.latest[:-_KEPT]

    with contextlib.suppress(TimedOut, OSError):  # /run is full or gone: the log still gets it
        _change(layout, add)


def clear(layout: Layout) -> None:
    """The count stays, since a metric that is a counter must not go down."""
    if load(layout).latest:
        _change(layout, lambda crashes: crashes.latest.clear())


def _change(layout: Layout, change: Callable[[Crashes], None]) -> None:
    with files.locked(layout.events, Deadline(1), folder=True):
        change(crashes := load(layout))
        files.write(layout.crashes, schema.dumps(crashes))
