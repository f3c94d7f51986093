"""gpuhooks enable"""

from __future__ import annotations

import argparse

from gpuhooks.admin.enable.enabling import Place, plan_enable
from gpuhooks.admin.enable.plan import Plan
from gpuhooks.cli import common
from gpuhooks.cli.confirm import ask
from gpuhooks.cli.setup import folder
from gpuhooks.system.text import paint, printable

HELP = "put the hooks into slurm.conf beside the site's own, and turn on the units"
EXAMPLE = """\
gpuhooks enable --dry-run
gpuhooks enable --archive /shared/gpuhooks --yes"""

_COLOURS = {"+": "green", "-": "red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--archive",
        metavar="DIR",
        type=folder,
        help="make this shared folder the archive, so that reports work on login nodes",
    )
    parser.add_argument(
        "--hooks-dir",
        metavar="DIR",
        type=folder,
        help="where the launchers go (default: where they are, else gpuhooks/ beside slurm.conf)",
    )
    parser.add_argument(
        "--no-sacct",
        action="store_true",
        help="don't offer to put jobs' summaries into Slurm's accounting",
    )
    add_plan_options(parser)


def add_plan_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only show what would change")
    parser.add_argument("--yes", action="store_true", help="don't ask")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    return offer(args, plan_enable(place(args), args.hooks_dir, args.archive, not args.no_sacct))


def place(args: argparse.Namespace) -> Place:
    return Place(common.slurm_conf(), common.layout(args), common.named_config(args))


def offer(args: argparse.Namespace, plan: Plan) -> int:
    """Show the plan, ask, and carry it out."""
    diff = "".join(change.diff for change in plan.changes)
    if plan.changes and not args.json:
        for line in diff.split("\n")[:-1]:
            shown = printable(line.removesuffix("\r").expandtabs())
            print(paint(shown, _COLOURS[line[0]]) if line[0] in _COLOURS else shown)
        print("\nThis will:" if diff else "This will:")
        common.print_lines(printable(f"  {change.what}") for change in plan.changes)
    for note in plan.notes:
        common.warn(printable(note))
    if plan.changes and not args.dry_run:
        plan.check_writable()
        ask(args, "Go ahead?")
        plan.carry_out()
    if args.json:
        changes = [change.what for change in plan.changes]
        facts = {"changed": bool(changes), "changes": changes, "diff": diff}
        common.print_json({**facts, "reconfigure": plan.reconfigure, "next": plan.next_steps})
    elif args.dry_run and plan.changes:
        print("This was a dry run.")
    else:
        print("Done." if plan.changes else "Nothing to change.")
        common.print_lines(map(printable, plan.next_steps))
    return int(plan.unfinished)
