"""gpuhooks sweep"""

from __future__ import annotations

import argparse

from gpuhooks.cli import sweep_report, sweep_submit

HELP = "an energy study: run a job at many clocks or power limits, and find the best"
EXAMPLE = """\
gpuhooks sweep submit --gpu-clock 705:1410:105,default --repeat 3 --warm-up --same-nodes job.sh
gpuhooks sweep submit --simulate a100 --gpu-power 150,250,400 \\
    -- gpuhooks simulate load --amount 1
gpuhooks sweep report sweep-job --phase solve --max-slowdown 5% --plot energy.pdf
gpuhooks sweep report results.csv --node-watts 400"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(metavar="VERB", required=True)
    for name, module in (("submit", sweep_submit), ("report", sweep_report)):
        verb = verbs.add_parser(name, help=module.HELP, description=module.HELP)
        verb.set_defaults(verb=module.run)
        module.add_arguments(verb)


def run(args: argparse.Namespace) -> int:
    return int(args.verb(args))
