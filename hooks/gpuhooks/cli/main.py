"""Parses the command line, and turns errors into one line and an exit code."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from gpuhooks import __version__
from gpuhooks.errors import Failure
from gpuhooks.layout import slurmds_node
from gpuhooks.slurm.job import node_name

COMMANDS = (
    "report", "jobs", "ps", "run", "hold", "mark", "provenance", "sweep", "export", "import",
    "usage", "node", "devices", "explain",
    "setup", "doctor", "status", "recover", "prune", "simulate",
)  # fmt: skip


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuhooks", description="Set, measure, log and restore each Slurm job's GPUs."
    )
    parser.add_argument("--version", action="version", version=f"gpuhooks {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in names:
        if not os.path.exists(f"{os.path.dirname(__file__)}/{name}.py") and name != "import":
            continue
        module = importlib.import_module(f"gpuhooks.cli.{name.replace('import', 'import_dmon')}")
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
        site = command.add_argument_group("where things are")
        site.add_argument(
            "--config",
            metavar="FILE",
            help="default: gpuhooks.yaml beside $SLURM_CONF, else in /etc/slurm",
        )
        site.add_argument(
            "--root",
            metavar="DIR",
            type=os.path.abspath,
            default=os.environ.get("GPUHOOKS_ROOT") or "/",
            help="keep run/ and var/ under DIR, for a trial (default: $GPUHOOKS_ROOT, else /)",
        )
        site.add_argument(
            "--node",
            metavar="NAME",
            default=os.environ.get("SLURMD_NODENAME"),
            help="the node's name in Slurm (default: the one that slurmd uses, else the host's)",
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # A command imports only its own module: some are run once for every task.
    args = _parser(argv[:1] if argv and argv[0] in COMMANDS else COMMANDS).parse_args(argv)
    # Under another name than slurmd's, a command would take running jobs' GPUs for unclaimed.
    args.node = args.node or slurmds_node(args.root) or node_name(os.environ)
    try:
        code = int(args.run(args))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Failure, OSError) as error:
        print(f"gpuhooks: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, Failure) else 1
    except KeyboardInterrupt:
        return 130
    return code
