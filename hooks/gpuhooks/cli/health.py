"""gpuhooks health"""

from __future__ import annotations

import argparse

from gpuhooks.system.errors import Failure

HELP = "not built yet"
EXAMPLE = "gpuhooks health"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    raise Failure("health is not built yet")
