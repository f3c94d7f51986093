"""gpuhooks disable"""

from __future__ import annotations

import argparse

from gpuhooks.admin.enable.disabling import plan_disable
from gpuhooks.cli import common, enable
from gpuhooks.system.text import printable

HELP = "take the hooks out of slurm.conf, put every GPU back, and turn off the units"
EXAMPLE = """\
gpuhooks disable --dry-run
gpuhooks disable --yes"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    enable.add_plan_options(parser)


def run(args: argparse.Namespace) -> int:
    common.need_node_owner(args)
    plan = plan_disable(enable.place(args), lambda line: common.warn(printable(line)))
    return enable.offer(args, plan)
