"""gpuhooks prune"""

from __future__ import annotations

import argparse
import time

from gpuhooks.cli import common
from gpuhooks.layout import user_records
from gpuhooks.policy.values import parse_duration, parse_size
from gpuhooks.records import retention

HELP = "remove the spool's oldest records, by age and total size"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-age", metavar="TIME", help="default: retention.max_age")
    parser.add_argument("--max-size", metavar="SIZE", help="default: retention.max_size")
    parser.add_argument("--unarchived", action="store_true", help="also what the archive lacks")
    parser.add_argument("--mine", action="store_true", help="your own `gpuhooks run` records")
    parser.add_argument("-n", "--dry-run", action="store_true")


def run(args: argparse.Namespace) -> int:
    config = common.load_config(args)
    max_age_s = parse_duration(args.max_age) if args.max_age else config.retention.max_age_s
    max_bytes = parse_size(args.max_size) if args.max_size else config.retention.max_bytes
    spool = (
        user_records()
        if args.mine
        else config.paths.spool or common.need_node_owner(args).default_spool
    )
    has_archive = config.paths.archive is not None and not args.mine

    records = retention.stored_in(spool)
    size = sum(record.size for record in records)
    removed, kept = [], 0
    for record in records:
        if record.running or (record.ended_at > time.time() - max_age_s and size <= max_bytes):
            continue
        if has_archive and not record.archived and not args.unarchived:
            kept += 1
            continue
        if not args.dry_run:
            retention.remove(record)
        removed.append(record)
        size -= record.size

    verb, freed = "Would remove" if args.dry_run else "Removed", sum(r.size for r in removed)
    print(f"{verb} {len(removed)} of {len(records)} records in {spool}, {freed / 2**20:.1f} MiB")
    if only_copies := sum(not record.archived for record in removed):
        print(f"{only_copies} of them had no copy in an archive")
    if kept:
        print(f"Kept {kept} that are due but not yet archived; --unarchived would remove them")
    return int(kept > 0)
