"""gpuhooks disable"""

from __future__ import annotations

import argparse

from gpuhooks.system.errors import Failure

HELP = "not built yet"
EXAMPLE = "gpuhooks disable"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    raise Failure("disable is not built yet")
