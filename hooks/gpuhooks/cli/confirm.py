"""Asking before a change."""

from __future__ import annotations

import argparse
import select
import sys

from gpuhooks.system.errors import Failure, InputError

_PIPE_S = 5


def ask(args: argparse.Namespace, question: str) -> None:
    """Return only on a yes."""
    if args.yes:
        return
    sys.stdout.flush()
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    # Under ssh or clush there may be an open pipe with nobody behind it.
    can_read = sys.stdin.isatty() or select.select([sys.stdin], [], [], _PIPE_S)[0]
    answer = sys.stdin.readline(100) if can_read else ""
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    if not answer:
        raise InputError("no answer came, so nothing was changed; --yes answers in advance")
    if answer.strip().lower() not in ("y", "yes"):
        raise Failure("nothing was changed")
