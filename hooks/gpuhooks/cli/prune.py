"""gpuhooks prune"""

from __future__ import annotations

import argparse
from dataclasses import replace

from gpuhooks.cli import common
from gpuhooks.node.filing.retention import Pruned, prune
from gpuhooks.policy.purpose import Purpose
from gpuhooks.policy.values import parse_duration, parse_size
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
    common.collect_seldom()
    config = common.config(args, Purpose.REMOVING)
    limits = config.retention
    if args.max_age is not None:
        limits = replace(limits, max_age_s=parse_duration(_with_unit(args.max_age, "90d")))
    if args.max_size is not None:
        limits = replace(limits, max_bytes=parse_size(_with_unit(args.max_size, "10GiB")))
    node = None if args.mine else common.need_node_owner(args)
    spool = (config.paths.spool or node.default_spool) if node else user_records()
    archive = config.paths.archive if node and not args.unarchived else None
    pruned = prune(spool, limits, node, archive, dry_run=args.dry_run)
    if node and pruned.removed and not args.dry_run:
        from gpuhooks.node.logs import structured

        log = structured.logger(node, config.paths.log or node.default_log, "prune")
        log.info("records_pruned", records=pruned.removed, unarchived=pruned.removed_unarchived)
    if args.json:
        common.print_json(pruned)
    else:
        _print(pruned)
    return int(bool(pruned.kept_unarchived))


def _print(pruned: Pruned) -> None:
    verb, mib = "Would remove" if pruned.dry_run else "Removed", pruned.removed_bytes / 2**20
    print(f"{verb} {pruned.removed} of {pruned.records} records in {pruned.spool}, {mib:.1f} MiB")
    if pruned.removed_unarchived:
        print(f"{pruned.removed_unarchived} of them had no copy in an archive")
    if kept := pruned.kept_unarchived:
        print(f"Kept {kept} that are due but not yet archived; --unarchived would remove them")
        if not pruned.dry_run:
            print("The next hook or `gpuhooks recover` will try to archive them")


def _with_unit(text: str, example: str) -> str:
    if text[-1:].isdigit() and text != "0":  # 90 days read as seconds would prune everything
        raise InputError(f"{text!r} needs a unit, as in {example}")
    return text
