"""gpuhooks cap"""

from __future__ import annotations

import argparse

from gpuhooks.system.errors import Failure

HELP = "not built yet"
EXAMPLE = "gpuhooks cap"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    raise Failure("cap is not built yet")
