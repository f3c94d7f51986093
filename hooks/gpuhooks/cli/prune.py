"""gpuhooks prune"""

from __future__ import annotations

import argparse
import os
import time
from typing import Any

from gpuhooks.cli import common
from gpuhooks.node.filing import retention
from gpuhooks.policy import loader
from gpuhooks.policy.config import Config, parse_config
from gpuhooks.policy.values import parse_duration, parse_size
from gpuhooks.records import arrays, store
from gpuhooks.system.errors import InputError
from gpuhooks.system.layout import user_records

HELP = "remove the spool's oldest records, by age and total size"
EXAMPLE = """\
gpuhooks prune --dry-run
gpuhooks prune --max-age 30d --max-size 1GiB"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-age", metavar="TIME", help="default: retention.max_age")
    parser.add_argument("--max-size", metavar="SIZE", help="default: retention.max_size")
    parser.add_argument("--unarchived", action="store_true", help="also what the archive lacks")
    parser.add_argument("--mine", action="store_true", help="your own `gpuhooks run` records")
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would go")
    parser.add_argument("--json", action="store_true", help="the counts, for a script")


def run(args: argparse.Namespace) -> int:
    path = common.config_path(args)
    # The config names the folder that root removes from.
    config = parse_config(path, loader.read_trusted) if path else Config()
    max_age_s, max_bytes = config.retention.max_age_s, config.retention.max_bytes
    if args.max_age is not None:
        max_age_s = parse_duration(_with_unit(args.max_age, "90d"))
    if args.max_size is not None:
        max_bytes = parse_size(_with_unit(args.max_size, "10GiB"))
    if args.mine:
        layout, spool, still_open = common.layout(args), user_records(), set()
    else:
        layout = common.need_node_owner(args)
        spool = config.paths.spool or layout.default_spool
        still_open = set(store.Index(layout.open_records).entries().values())
    has_archive = config.paths.archive is not None and not args.mine

    records = retention.stored_in(spool, still_open)
    size = sum(record.size for record in records)
    removed, kept = [], []
    for record in records:
        if record.running or (record.ended_at > time.time() - max_age_s and size <= max_bytes):
            continue
        if has_archive and not record.archived and not args.unarchived:
            kept.append(record)
            continue
        if not args.dry_run:
            retention.remove(record)
        removed.append(record)
        size -= record.size
    if not args.dry_run:
        for owners in {os.path.dirname(os.path.dirname(record.folder)) for record in removed}:
            arrays.drop_stale(owners)
        if kept:
            _queue(store.Index(layout.outbox), kept)

    result = {
        "spool": spool,
        "dry_run": args.dry_run,
        "records": len(records),
        "removed": len(removed),
        "removed_bytes": sum(record.size for record in removed),
        "removed_unarchived": sum(not record.archived for record in removed),
        "kept_unarchived": len(kept),
    }
    if args.json:
        common.print_json(result)
    else:
        _print(result)
    return int(bool(kept))


def _print(result: dict[str, Any]) -> None:
    verb, mib = "Would remove" if result["dry_run"] else "Removed", result["removed_bytes"] / 2**20
    count = f"{result['removed']} of {result['records']}"
    print(f"{verb} {count} records in {result['spool']}, {mib:.1f} MiB")
    if only_copies := result["removed_unarchived"]:
        print(f"{only_copies} of them had no copy in an archive")
    if kept := result["kept_unarchived"]:
        print(f"Kept {kept} that are due but not yet archived; --unarchived would remove them")
        if not result["dry_run"]:
            print("The next hook or `gpuhooks recover` will try to archive them")


def _with_unit(text: str, example: str) -> str:
    if text[-1:].isdigit() and text != "0":  # 90 days read as seconds would prune everything
        raise InputError(f"{text!r} needs a unit, as in {example}")
    return text


def _queue(outbox: store.Index, records: list[retention.Stored]) -> None:
    """Records from before the archive was configured have never been in the outbox."""
    queued = set(outbox.entries().values())
    for record in records:
        if record.folder not in queued:
            outbox.add(".".join(record.folder.split("/")[-2:]), record.folder)
