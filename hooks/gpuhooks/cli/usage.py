"""gpuhooks usage"""

from __future__ import annotations

import argparse
import csv
import sys
from collections.abc import Iterator, Sequence

from gpuhooks.analysis.convert.table import safe_cell
from gpuhooks.analysis.usage import sums
from gpuhooks.analysis.usage.ledgers import Records, Row
from gpuhooks.cli import common, period
from gpuhooks.policy.config import Usage
from gpuhooks.policy.purpose import Purpose
from gpuhooks.slurm import hostlist
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable, table

HELP = "the cluster's GPU-hours, waste, energy, cost and CO2, from the ledger; for admins"
EXAMPLE = """\
gpuhooks usage --since 30d --by user --sort wasted
gpuhooks usage --by job --account physics --sort wasted -n 10
gpuhooks usage --since 2026-03-01 --until 2026-04-01 --by account,user --csv"""
_TABLE_ROWS = 50
_FILTERS = ("user", "account", "partition")
_NOTABLE_PART = 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    period.add_options(parser)
    parser.add_argument(
        "--by",
        metavar="GROUP",
        default="user",
        help="user (the default), account, partition, node or job; or several, with commas",
    )
    parser.add_argument("--sort", choices=sums.SORTS, default="hours", help="default: hours")
    for name in _FILTERS:
        parser.add_argument(f"--{name}", metavar="NAMES", help=f"only these {name}s, with commas")
    parser.add_argument("--node", dest="nodes", metavar="LIST", help="only these, as in n[1-4]")
    parser.set_defaults(node=None)
    parser.add_argument(
        "-n",
        type=int,
        metavar="COUNT",
        help=f"the first rows only; 0 is all (default: {_TABLE_ROWS} in a table, else all)",
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true", help="the rows, for a spreadsheet")
    formats.add_argument("--json", action="store_true", help="the rows and the total")


def run(args: argparse.Namespace) -> int:
    by, when, config = _groups(args.by), period.given(args), common.config(args, Purpose.READING)
    if (args.n or 0) < 0:
        raise InputError("-n can't be negative; 0 gives all rows")
    named = {name: getattr(args, name) for name in _FILTERS}
    only = {name: text.split(",") for name, text in named.items() if text is not None}
    folders = [
        folder
        for node, folder in period.node_folders(args, config)
        if args.nodes is None or hostlist.contains(args.nodes, node)
    ]
    records = Records("usage", folders, when)
    records.load(sums.columns(by, only), common.warn)
    limit = _TABLE_ROWS if args.n is None and not (args.csv or args.json) else args.n
    site = config.usage
    factors = site.price_per_kwh, site.co2_g_per_kwh
    rows, total = sums.usage(
        records, by, only, sort=args.sort, limit=limit + 1 if limit else None, factors=factors
    )
    cut, rows = bool(limit and rows[limit:]), rows[: limit or None]
    keys = sums.keys_of(by) + ["name"] * ("job" in by)

    if args.json:
        about = {"format": 1, **vars(when), "by": by, **vars(site)}
        about["damaged_lines"] = records.damaged_lines
        common.print_json({**about, "rows": [*map(_rounded, rows)], "total": _rounded(total)})
    elif args.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow([*keys, *total])
        writer.writerows(map(_csv_cell, _rounded(row).values()) for row in rows)
    elif rows:
        print(f"Jobs that ended {period.describe(when)}{' (simulated)' * total['simulated']}")
        common.print_lines(_table(keys, rows, total, site))
        common.print_lines([*_notes(total, len(rows) * cut), *period.scope(args, config)])
    else:
        which = "such " * bool(only or args.nodes)
        print(f"The ledger has no {which}job that ended {period.describe(when)}")
        common.print_lines(period.scope(args, config))
    return 0


def _groups(text: str) -> list[str]:
    for group in (groups := text.split(",")):
        if group not in sums.GROUPS:
            choices = ", ".join(sums.GROUPS)
            raise InputError(f"--by can't be '{printable(group, 40)}': choose from {choices}")
    return groups


def _rounded(row: Row) -> Row:
    return {name: round(v, 9) if isinstance(v, float) else v for name, v in row.items()}


def _csv_cell(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else safe_cell(value)


def _table(keys: Sequence[str], rows: Sequence[Row], total: Row, site: Usage) -> list[str]:
    figures = {"jobs": "Jobs"} if "job_id" not in keys else {}
    figures |= {"gpu_hours": "GPU-hours", "wasted_gpu_hours": "Wasted", "wasted_pct": "Wasted %"}
    figures["energy_kwh"] = "kWh"
    if site.price_per_kwh is not None:
        figures["cost"] = f"Cost {site.currency}".strip()
    if site.co2_g_per_kwh is not None:
        figures["co2_kg"] = "CO2 kg"
    # As many decimals as a trial's few seconds need, and no more than a year's total does.
    places = {name: _places(name, total[name]) for name in figures}
    lines: list[list[object]] = [[key.removesuffix("_id").title() for key in keys]]
    lines[0] += figures.values()
    for row in [*rows, {**dict.fromkeys(keys, ""), keys[0]: "Total", **total}]:
        shown = [None if row[n] is None else f"{row[n]:,.{places[n]}f}" for n in figures]
        lines.append([*(row[key] for key in keys), *shown])
    return table(lines, right=range(len(keys), len(keys) + len(figures)))


def _places(name: str, total: float | None) -> int:
    least = {"jobs": 0, "wasted_pct": 0, "cost": 2}.get(name, 1)
    enough = (places for places in range(least, 6) if not total or total * 10**places >= 100)
    return next(enough, 6) if least else 0


def _notes(total: Row, cut_at: int) -> Iterator[str]:
    if cut_at:
        yield f"These are the first {cut_at} rows; the total has all, and -n 0 shows them."
    hours = total["gpu_hours"] or 0
    if hours and (part := 1 - total["measured_gpu_hours"] / hours) >= _NOTABLE_PART:
        yield f"{100 * part:.0f} % of the GPU-hours were not measured, and don't count as wasted."
    if hours and (part := total["unmetered_gpu_hours"] / hours) >= _NOTABLE_PART:
        yield f"The energy of {100 * part:.0f} % of the GPU-hours is unknown, and is left out."
    if count := total["incomplete_records"]:
        yield f"Records that had no Epilog, and so an estimated end: {count}."
