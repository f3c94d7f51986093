"""Runs a hook's work in a child that can be abandoned, and tries again if the child dies."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn

from gpuhooks.system import files
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Crashed, is_a_bug, report_crash
from gpuhooks.system.layout import Layout

DEFAULT_DEADLINE_S = 60.0
_GRACE_S = 0.6  # past the deadline, for a child that has given up waiting to write what it knows
_TRIES = 2


@dataclass
class Result:
    done: bool = False
    failed: bool = False  # some step did
    status: int = 0
    said: list[str] = field(default_factory=list)


class Link:
    """The child's line to the watchdog, which may have gone."""

    def __init__(self, fd: int, started: float, seconds: float, retry: bool) -> None:
        self._fd = fd
        self.started = started
        self.deadline = Deadline(seconds, started)
        self.retry = retry

    def _send(self, **message: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._fd, json.dumps(message).encode() + b"\n")

    def set_deadline(self, seconds: float) -> None:
        self.deadline = Deadline(seconds, self.started)
        self._send(seconds=seconds)

    def extend(self, seconds: float) -> None:
        """Set the deadline to `seconds` from now."""
        self.set_deadline(time.monotonic() - self.started + seconds)

    def shorten(self, seconds: float) -> None:
        """Set the deadline to `seconds` from now, if that is sooner."""
        if seconds < self.deadline.left():
            self.extend(seconds)

    def say(self, text: str) -> None:
        self._send(say=text)

    def set_status(self, status: int) -> None:
        self._send(status=status)

    def failed(self) -> None:
        self._send(failed=True)

    def done(self) -> None:
        """Let the hook return. The child may stay to see a stuck driver call through."""
        self._send(done=True)


def remembered_deadline(layout: Layout) -> float:
    """The deadline has to hold even while the config that sets it is being read."""
    with contextlib.suppress(OSError, ValueError):
        seconds = float(files.read(f"{layout.private}/deadline", 100))
        if 1 <= seconds <= 600:
            return seconds
    return DEFAULT_DEADLINE_S


def remember_deadline(layout: Layout, seconds: float) -> None:
    if seconds != remembered_deadline(layout):
        with contextlib.suppress(OSError):
            files.write(f"{layout.private}/deadline", str(seconds))


def supervise(work: Callable[[Link], None], seconds: float, started: float) -> Result:
    """`work` must be safe to repeat from any point at which it was killed."""
    result = Result()
    for attempt in range(_TRIES):
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            os.close(reading)
            _be_child(work, Link(writing, started, seconds, retry=attempt > 0))
        os.close(writing)
        os.waitpid(child, 0)
        with open(reading, "rb", buffering=0) as pipe:
            pending = b""
            while not result.done:
                left = Deadline(seconds + _GRACE_S, started).left()
                if not select.select([pipe], [], [], left)[0]:
                    result.said.append(f"gave up waiting after {seconds:.3g} s")
                    return result
                if not (data := pipe.read(2**16)):
                    break
                *lines, pending = (pending + data).split(b"\n")
                for message in map(json.loads, lines):
                    seconds = message.get("seconds", seconds)
                    _note(result, message)
        if result.done:
            break
        result.said.append("the worker died")
    return result


def _note(result: Result, message: dict[str, Any]) -> None:
    result.done = message.get("done", result.done)
    result.failed = message.get("failed", result.failed)
    result.status = message.get("status", result.status)
    if "say" in message:
        result.said.append(message["say"])


def _be_child(work: Callable[[Link], None], link: Link) -> NoReturn:
    try:
        # Slurm waits for a hook's output to close, then kills its process group.
        os.setsid()
        if os.fork():  # as an orphan it is no zombie later, and no process of a `gpuhooks run` job
            os._exit(0)
        null = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(null, stream)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.umask(0o022)
        work(link)
        link.done()
    except Exception as error:
        import traceback

        cause = error.__cause__ if isinstance(error, Crashed) and error.__cause__ else error
        link.say(traceback.format_exc() if is_a_bug(cause) else str(cause))
        if not isinstance(error, Crashed):
            report_crash(error)
    finally:
        os._exit(0)
