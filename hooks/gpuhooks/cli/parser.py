"""The command line. The man pages and the shell completion are generated from it."""

from __future__ import annotations

import argparse
import importlib
import os
import re

from gpuhooks import __version__
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable, terminal_width

TYPE_CHECKING = False  # importing typing would cost every command some milliseconds
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence
    from typing import Any, NoReturn

COMMANDS = (
    "report", "jobs", "top", "ps", "run", "hold", "mark", "provenance", "sweep", "export", "import",
    "usage", "node", "devices", "explain",
    "enable", "disable", "setup", "doctor", "status", "health", "cap", "recover", "prune",
    "simulate",
)  # fmt: skip
EXAMPLE = """\
gpuhooks report 4242
gpuhooks run --simulate 4xh100 --gpu-clock 1320 -- gpuhooks simulate load
gpuhooks report --help"""
SITE_GROUP = "where things are"


class _Formatter(argparse.HelpFormatter):
    def __init__(self, prog: str) -> None:
        # Left to find the width, argparse imports shutil and three compression libraries.
        super().__init__(prog, width=min(terminal_width() or 80, 100) - 2)


class Parser(argparse.ArgumentParser):
    """Its help ends with an example, and its errors are one line. Subcommands inherit both."""

    example = ""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"formatter_class": _Formatter, **options})
        self._subcommands: Mapping[str, Parser] = {}

    def add_subparsers(self, **options: Any) -> Any:
        action = super().add_subparsers(**options)
        self._subcommands = action.choices  # add_parser() fills it
        return action

    def format_help(self) -> str:
        lines = self.example.splitlines()
        heading = "examples" if self.example.count("gpuhooks ") > 1 else "example"
        shown = "".join(f"  {line}".rstrip() + "\n" for line in lines)
        return super().format_help() + (f"\n{heading}:\n{shown}" if lines else "")

    def error(self, message: str) -> NoReturn:
        if wrong := re.match(
            r"argument (\S+): invalid choice: '(.*)' \(choose from (.*)\)", message
        ):
            what, choices = wrong[1], re.findall(r"[^', ]+", wrong[3])
            if near := _nearest(wrong[2], choices):
                message = f"{what} can't be '{wrong[2]}': did you mean {near}?"
            elif len(choices) > 10:
                message = f"{what} can't be '{wrong[2]}'"
        message = re.sub(r"invalid int value: (.*)", r"\1 is not a whole number", message)
        message = re.sub(r"invalid float value: (.*)", r"\1 is not a number", message)
        remedy = "" if message.endswith("?") else f"; see `{self.prog} --help`"
        raise InputError(printable(message.removeprefix("argument "), 400) + remedy)

    def reject(self, words: Sequence[str]) -> NoReturn:
        if near := _nearest(words[0].partition("=")[0], self._option_names()):
            self.error(f"there is no option {words[0]}: did you mean {near}?")
        self.error(f"unrecognized arguments: {' '.join(words)}")

    def _option_names(self) -> list[str]:
        """From the help's left column, since argparse has no public list of them."""
        terms = re.findall(r"(?m)^  (-.*?)(?:  |$)", super().format_help())
        return [name for term in terms for name in re.findall(r"(?:^|, )(--?\w[\w-]*)", term)]

    def walk(self) -> Iterator[Parser]:
        yield self
        for parser in self._subcommands.values():
            yield from parser.walk()


def _nearest(word: str, known: Sequence[str]) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word, known, 1, 0.7)), None)


def build(names: Sequence[str] = COMMANDS) -> Parser:
    parser = Parser(
        prog="gpuhooks", description="Set, measure, log and restore each Slurm job's GPUs."
    )
    parser.example = EXAMPLE
    parser.add_argument("--version", action="version", version=f"gpuhooks {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True, prog="gpuhooks")
    for name in names:
        module = importlib.import_module(f"gpuhooks.cli.{name.replace('import', 'import_dmon')}")
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
        example = module.EXAMPLE.strip("\n")
        for each in command.walk():
            each.example = example if each is command else _lines_about(each.prog, example)
            each.set_defaults(parser=each)
            _add_site_options(each, nested=each is not command)
    return parser


def _lines_about(prog: str, example: str) -> str:
    commands = re.split(r"(?<!\\)\n", example)
    return "\n".join(command for command in commands if prog in command)


def _add_site_options(parser: Parser, nested: bool) -> None:
    site = parser.add_argument_group(SITE_GROUP)

    def add(option: str, default: str | None, **rest: Any) -> None:
        try:  # noqa: SIM105 (contextlib is slow to import)
            # A nested command's default would overwrite what was given before its name.
            site.add_argument(option, default=argparse.SUPPRESS if nested else default, **rest)
        except argparse.ArgumentError:
            pass  # The command has its own option of this name, as `usage` has --node.

    add(
        "--config",
        None,
        metavar="FILE",
        help="default: gpuhooks.yaml beside $SLURM_CONF, else in /etc/slurm",
    )
    add(
        "--root",
        os.environ.get("GPUHOOKS_ROOT") or "/",
        metavar="DIR",
        type=_root,
        help="keep run/ and var/ under DIR, for a trial (default: $GPUHOOKS_ROOT, else /)",
    )
    add(
        "--node",
        os.environ.get("SLURMD_NODENAME"),
        metavar="NAME",
        type=_node,
        help="the node's name in Slurm (default: the one that slurmd uses, else the host's)",
    )


def _root(path: str) -> str:
    if os.path.exists(path) and not os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{path} is not a folder")
    return os.path.abspath(path)


def _node(name: str) -> str:
    if "/" in name or name in (".", ".."):  # it names the node's folders
        raise argparse.ArgumentTypeError(f"'{name}' is not a node's name")
    return name


def parse(argv: Sequence[str]) -> argparse.Namespace:
    # A command imports only its own module: some are run once for every task.
    parser = build(argv[:1] if argv and argv[0] in COMMANDS else COMMANDS)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        args.parser.reject(unknown)
    return args
