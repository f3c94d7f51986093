"""gpuhooks run"""

from __future__ import annotations

import argparse
import sys

from gpuhooks.analysis.report.cost import with_cost
from gpuhooks.analysis.tariff import Tariff
from gpuhooks.cli import common
from gpuhooks.policy.config import Config, permissive
from gpuhooks.policy.purpose import Purpose
from gpuhooks.policy.request import parse_request
from gpuhooks.study.run.job import Launch, run_as_job
from gpuhooks.system.errors import InputError

HELP = "put the hooks around one command, without Slurm"
EXAMPLE = """\
gpuhooks run --gpu-power 300 -- python train.py
gpuhooks run --gpu-clock auto --gpu-slowdown 5% -- python train.py
gpuhooks run --simulate 4xh100 --gpu-clock 1320 -- gpuhooks simulate load"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_simulate_option(parser)
    parser.add_argument(
        "--gpus",
        metavar="LIST",
        help="indices or UUIDs (default: $CUDA_VISIBLE_DEVICES or $ROCR_VISIBLE_DEVICES, else all)",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="the report as JSON; the command's own output then goes to standard error",
    )
    common.add_request_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- CMD...")


def run(args: argparse.Namespace) -> int:
    argv = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not argv:
        raise InputError("give a command, as in: gpuhooks run -- python train.py")
    options = common.request_options(args)
    if malformed := parse_request("", options).malformed:
        raise InputError(malformed[0])
    launch = Launch(argv, options, args.gpus, args.simulate, keep_stdout=not args.json)
    config = _config(args)
    ended = run_as_job(launch, common.layout(args), config, common.warn)
    report = ended.report and with_cost(ended.report, Tariff(**vars(config.usage)))
    if report and args.json:
        common.print_json(report.to_dict())
    elif report:
        print(file=sys.stderr)
        common.print_page(report, sys.stderr)
    return ended.status


def _config(args: argparse.Namespace) -> Config:
    # A site's rules are about its real GPUs, so only a config named by hand is simulated.
    if args.simulate and not args.config:
        return permissive()
    config = common.config(args, Purpose.DECIDING)
    return config if config.path else permissive()
