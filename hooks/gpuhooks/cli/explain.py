"""gpuhooks explain"""

from __future__ import annotations

import argparse
import sys

from gpuhooks.admin.explain.dry_run import Submission, dry_run
from gpuhooks.admin.explain.page import describe
from gpuhooks.admin.inventory import read_inventory, read_saved
from gpuhooks.cli import common
from gpuhooks.policy.purpose import Purpose
from gpuhooks.system import schema
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import paint, printable

HELP = "dry run: the rule and the plan, or the refusal, that a job would get"
EXAMPLE = """\
gpuhooks explain --partition gpu --gpu-clock 1320
gpuhooks explain --partition gpu --gpu-clock auto --gpu-slowdown 10%
gpuhooks explain --config new.yaml --simulate 4xh100 --comment gpu-power=70%"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job = parser.add_argument_group("the job")
    job.add_argument("-u", "--user", help="a name or uid (default: you)")
    job.add_argument("-p", "--partition", help="as for sbatch")
    job.add_argument("-A", "--account", help="as for sbatch")
    job.add_argument("-q", "--qos", help="as for sbatch")
    job.add_argument("--reservation", help="as for sbatch")
    job.add_argument("--group", action="append", help="may be repeated (default: the user's)")
    job.add_argument("--comment", default="", help="as for sbatch")
    job.add_argument("--gpus", metavar="LIST", help="indices or UUIDs (default: all)")
    job.add_argument("--shared", action="store_true", help="it shares them, as with gres/mps")
    common.add_request_options(parser)
    parser.add_argument(
        "--devices", metavar="FILE", help="saved `gpuhooks devices --json`, or - for standard input"
    )
    common.add_simulate_option(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> int:
    config = common.config(args, Purpose.DECIDING)
    if args.devices is None:
        inventory = read_inventory(config, common.layout(args), args.simulate)
    elif args.simulate:
        raise InputError("give --devices or --simulate, not both")
    else:
        inventory = read_saved(args.devices)
    outcome = dry_run(config, inventory, _submission(args), common.warn)
    if args.json:
        sys.stdout.write(schema.dumps(outcome.to_dict()))
    else:
        for line in map(printable, describe(config, outcome)):
            print(paint(line, "red") if line.startswith("Refusal:") else line)
    return 1 if outcome.plan.refusals else 0


def _submission(args: argparse.Namespace) -> Submission:
    return Submission(
        node=args.node,
        user=args.user,
        groups=[name for names in args.group or [] for name in names.split(",")],
        partition=args.partition,
        account=args.account,
        qos=args.qos,
        reservation=args.reservation,
        comment=args.comment,
        options=common.request_options(args),
        gpus=args.gpus,
        shares_gpus=args.shared,
    )
