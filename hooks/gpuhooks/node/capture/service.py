"""Keeps one sampler running while any job needs one."""

from __future__ import annotations

import contextlib
import os
import signal

from gpuhooks import __version__
from gpuhooks.node.control import wake
from gpuhooks.node.control.claims import FORMAT, Claims
from gpuhooks.node.logs import Log
from gpuhooks.node.logs.queued import a_worker_is_at_work
from gpuhooks.system import files, spawn
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import GONE, is_running, read_stat, send_signal

_COMES_UP_S, _ENDS_S = 10.0, 5.0
_RELEASE = [FORMAT, *map(int, __version__.split(".")[:3])]  # after the claims that it can read


def ensure(claims: Claims, log: Log, deadline: Deadline) -> None:
    """Tell the sampler that the claims have changed, starting one if a job needs it."""
    layout = claims.layout

    def is_served() -> bool:
        if wake.poke(layout) and not _is_of_earlier_release(layout):
            return True
        return not any(claim.sampled for claim in claims.live())

    if is_served():
        return
    with files.locked(layout.lock("sampler-start"), deadline):
        if is_served():
            return
        if wake.poke(layout):
            _end_earlier_release(claims, deadline.within(_ENDS_S))
            log.info("sampler_replaced")
        if refusal := spawn.service("sampler", layout, deadline.within(_COMES_UP_S)):
            log.warning("sampler_outside_systemd", error=refusal)
        log.info("sampler_started")
        deadline.within(_COMES_UP_S).poll(is_served, every=0.02)  # it may have died meanwhile


def comes_up(layout: Layout) -> bool:
    """A Prolog's worker starts it after the hook has returned, so wait while one is at work."""
    Deadline(_COMES_UP_S).poll(lambda: wake.poke(layout) or not a_worker_is_at_work(layout), 0.05)
    return wake.poke(layout)


def announce(layout: Layout) -> None:
    """For the sampler, which holds the file's lock: its PID, and its release."""
    # A full /run must not keep it from sampling.
    with contextlib.suppress(OSError), open(layout.sampler_pid, "w") as file:
        file.write(" ".join(map(str, [os.getpid(), *_RELEASE])))


def announced_pid(layout: Layout) -> int | None:
    """That of the latest sampler, which may have ended."""
    return next(iter(_announced(layout)), None)


def _is_of_earlier_release(layout: Layout) -> bool:
    """The sampler of version 0.1 gave its PID alone, and that of 0.2 no version."""
    numbers = _announced(layout)
    return bool(numbers) and numbers[1:] < _RELEASE


def _announced(layout: Layout) -> list[int]:
    try:
        return [int(word) for word in files.read(layout.sampler_pid, 100).split()]
    except (OSError, ValueError):
        return []


def _end_earlier_release(claims: Claims, deadline: Deadline) -> None:
    """An upgrade in place leaves the old sampler running, on a busy node for weeks."""
    with contextlib.suppress(*GONE):
        if pid := announced_pid(claims.layout):
            start_ticks = read_stat(pid).start_ticks
            send_signal(pid, start_ticks, signal.SIGTERM)
            deadline.poll(lambda: not is_running(pid, start_ticks))
    expect_successor(claims)


def expect_successor(claims: Claims) -> None:
    """After ending the sampler on purpose. The next would take these files for a crash's marks."""
    for name in claims.live_ids():
        files.remove(claims.capture_lock(name))
