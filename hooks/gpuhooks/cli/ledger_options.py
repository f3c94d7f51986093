"""The options of the commands that read the ledger: their period, and where the ledger is."""

from __future__ import annotations

import argparse
import time
from dataclasses import replace
from datetime import datetime

from gpuhooks.analysis.usage import ledgers
from gpuhooks.analysis.usage.period import Period
from gpuhooks.cli import common
from gpuhooks.policy.config import Config
from gpuhooks.policy.values import parse_duration
from gpuhooks.records import ledger_folders
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    parser.add_argument("--no-cache", action="store_true", help="neither use nor write the cache")


def moment(option: str, text: str) -> float:
    """A Unix time, from a local date or an age."""
    shown = printable(text, 40)
    wrong = InputError(f"{option} {shown}: give an age such as 30d, or a date such as 2026-03-01")
    if text[4:5] == "-":
        try:
            return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
        except (ValueError, OverflowError, OSError):  # The last two are for a year out of range.
            raise wrong from None
    if text[-1:].isdigit():  # A bare 30 would be seconds.
        raise wrong
    try:
        return max(0, time.time() - parse_duration(text))
    except InputError:
        raise wrong from None


def period(args: argparse.Namespace) -> Period:
    since = moment("--since", args.since)
    until = None if args.until is None else moment("--until", args.until)
    if until is not None and until <= since:
        raise InputError(f"--until {args.until} is not after --since {args.since}")
    if until is None and since > time.time():
        raise InputError(f"--since {args.since} is in the future")
    return Period(since, until)


def find_ledgers(args: argparse.Namespace, config: Config) -> ledgers.Ledgers:
    if args.ledger:
        found = ledgers.find(None, args.ledger, common.warn)
    else:
        shared = ledger_folders.shared_folder(config.paths.archive, config.paths.ledger)
        found = ledgers.find(args.root, shared, common.warn)
    return replace(found, may_cache=not args.no_cache)
