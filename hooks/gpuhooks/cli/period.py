"""What the commands that read the ledger share: their period, and where the ledger is."""

from __future__ import annotations

import argparse
import contextlib
import time
from datetime import datetime

from gpuhooks.analysis.usage import ledgers
from gpuhooks.analysis.usage.ledgers import Period
from gpuhooks.policy.config import Config
from gpuhooks.policy.values import parse_duration
from gpuhooks.records import ledger
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--since",
        metavar="TIME",
        default="30d",
        help="jobs that ended since: 12h, 30d (the default), 2026-03-01 or 2026-03-01T08:00",
    )
    parser.add_argument("--until", metavar="TIME", help="and before this time")
    parser.add_argument(
        "--ledger", metavar="DIR", help="read this shared ledger alone, in place of the config's"
    )


def moment(option: str, text: str) -> float:
    """A Unix time, from a local date or an age."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if text[4:5] == "-":
            return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
    with contextlib.suppress(InputError):
        if not text[-1:].isdigit():  # a bare 30 would be seconds
            return max(0, time.time() - parse_duration(text))
    shown = printable(text, 40)
    raise InputError(f"{option} {shown}: give an age such as 30d, or a date such as 2026-03-01")


def given(args: argparse.Namespace) -> Period:
    since = moment("--since", args.since)
    until = None if args.until is None else moment("--until", args.until)
    if until is not None and until <= since:
        raise InputError(f"--until {args.until} is not after --since {args.since}")
    return Period(since, until)


def describe(period: Period) -> str:
    since, until = (
        time.strftime("%Y-%m-%d %H:%M", time.localtime(at)) for at in (period.since, period.until)
    )
    return f"from {since} to {until}"


def node_folders(args: argparse.Namespace, config: Config) -> list[tuple[str, str]]:
    if args.ledger:
        return ledgers.node_folders(None, args.ledger)
    paths = config.paths
    return ledgers.node_folders(args.root, ledger.shared_folder(paths.archive, paths.ledger))


def scope(args: argparse.Namespace, config: Config) -> list[str]:
    """A line for the reader, if the figures are not the whole cluster's."""
    if args.ledger or config.paths.archive or config.paths.ledger:
        return []
    return ["Only this host's jobs: for the cluster's, set paths.archive or paths.ledger."]
