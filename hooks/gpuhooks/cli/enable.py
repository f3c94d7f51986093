"""gpuhooks enable"""

from __future__ import annotations

import argparse

from gpuhooks.system.errors import Failure

HELP = "not built yet"
EXAMPLE = "gpuhooks enable"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    raise Failure("enable is not built yet")
