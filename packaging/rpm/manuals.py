"""Man pages: of the command and the job options from the parser, of the config from docs/."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from gpuhooks import __version__
from gpuhooks.cli import common
from gpuhooks.cli.parser import SITE_GROUP, Parser

_SEE_ALSO = ("gpuhooks.1", "gpuhooks.yaml.5", "gpuhooks-job.7")
_COMMAND_END = """\
## Exit status

| Status | Meaning |
|---|---|
| `0` | Done |
| `1` | Failed, or found a problem |
| `2` | Bad usage or input |
| `130` | Interrupted |

`gpuhooks run` passes on the status of its command.

## Environment

| Name | Effect |
|---|---|
| `NO_COLOR` | No colour, even on a terminal |
| `COLUMNS` | The width for tables on a terminal |
| `SLURM_CONF` | The config is looked for beside this file |

## Files

| Path | Holds |
|---|---|
| `/etc/slurm/gpuhooks.yaml` | The config |
| `/usr/libexec/gpuhooks` | The launchers that slurm.conf names |
| `/usr/share/gpuhooks` | Lines for slurm.conf and plugstack.conf, and other examples |
| `/var/spool/gpuhooks` | The node's records |
"""
_JOB_START = """\
## Synopsis

    #SBATCH --gpu-clock=1320 --gpu-power=300
    #SBATCH --comment="gpu-clock=1320 gpu-power=300"

## Description

These are options of `sbatch`, `srun` and `salloc` where the site has the SPANK plugin. Without
their dashes, they work in `--comment` everywhere. Ask when the allocation is made: options of an
`srun` inside a job are ignored.

All of the job's GPUs have a setting before its first line runs, and lose it however the job ends. A
request that can't be met stops the job at once, with the reason and the allowed values in its
output. `gpuhooks explain` tells you beforehand.

## Options
"""


def _escape(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    text = re.sub(r"[^\x00-\x7f]", lambda char: rf"\[u{ord(char[0]):04X}]", text)
    return r"\&" + text if text.startswith(".") else text


def _inline(text: str) -> str:
    text = _escape(re.sub(r"\[([^]]+)\]\([^) ]+\)", r"\1", " ".join(text.split())))
    return re.sub(r"`([^`]+)`|\*\*(.+?)\*\*", lambda bold: rf"\fB{bold[1] or bold[2]}\fR", text)


def _verbatim(text: str) -> list[str]:
    return [".PP", ".RS 4", ".nf", *map(_escape, text.splitlines()), ".fi", ".RE"]


def _table(block: str) -> Iterator[str]:
    """As a list of terms, which fits any width."""
    heading, _, *rows = (
        [cell.replace(r"\|", "|").strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        for line in block.splitlines()
    )
    for term, *cells in rows:
        labels = [f"{label}: " * (len(cells) > 1 and label != "Meaning") for label in heading[1:]]
        said = [_inline(label + cell) for label, cell in zip(labels, cells) if cell]
        yield from (".TP", _inline(term), "\n.br\n".join(said))


def _from_markdown(text: str) -> Iterator[str]:
    for number, part in enumerate(re.split(r"(?m)^ *```.*\n", text)):
        if number % 2:
            yield from _verbatim(part)
            continue
        for block in filter(str.strip, re.split(r"\n{2,}", part.strip("\n"))):
            if heading := re.fullmatch(r"(#+) (.*)", block):
                title = _escape(heading[2].replace("`", ""))
                yield {1: ".SH DESCRIPTION", 2: f".SH {title.upper()}"}.get(
                    len(heading[1]), f".SS {title}"
                )
            elif block.startswith("|"):
                yield from _table(block)
            elif block.startswith("    "):
                yield from _verbatim(re.sub(r"(?m)^    ", "", block))
            elif block.startswith("- "):
                for item in re.split(r"(?m)^- ", block)[1:]:
                    yield from (r".IP \(bu 2", _inline(item))
            else:
                yield from (".PP", _inline(block))


def _options(parser: Parser, site: bool = False, joint: str = " ") -> Iterator[str]:
    formatter = parser._get_formatter()
    groups = [group for group in parser._action_groups if (group.title == SITE_GROUP) == site]
    for action in (action for group in groups for action in group._group_actions):
        nested = isinstance(action, argparse._SubParsersAction)
        if nested or action.dest == "help" or action.help == argparse.SUPPRESS:
            continue
        names = ", ".join(action.option_strings)
        value = formatter._format_args(action, action.dest.upper()) if action.nargs != 0 else ""
        if action.nargs == argparse.REMAINDER:
            value = action.metavar or value
        term = [rf"\fB{_escape(names)}\fR"] * bool(names) + [rf"\fI{_escape(value)}\fR"] * bool(
            value
        )
        yield from (".TP", joint.join(term))
        yield _inline(formatter._expand_help(action)) if action.help else r"\&"


def _command(parser: Parser) -> Iterator[str]:
    yield from (".SH SYNOPSIS", r"\fBgpuhooks\fR \fICOMMAND\fR [\fIOPTION\fR...]", ".SH COMMANDS")
    commands = list(parser.walk())[1:]
    for command in commands:
        yield f".SS {_escape(command.prog)}"
        yield from (_inline(command.format_usage().removeprefix("usage: ")), ".PP")
        if text := command.description:
            yield _inline(text[0].upper() + text[1:].rstrip(".") + ".")
        yield from _options(command)
        if command.epilog:
            yield from (".PP", _inline(command.epilog))
        yield from (".PP", "For example:", *_verbatim(command.example))
    yield from (".SH OPTIONS", *_options(parser), ".PP", "Every command also takes:")
    yield from _options(commands[0], site=True)
    yield from _from_markdown(_COMMAND_END)


def _page(file: str, summary: str, body: list[str]) -> str:
    name, _, section = file.rpartition(".")
    others = [other.rpartition(".") for other in _SEE_ALSO if other != file]
    lines = [
        f'.TH {_escape(name.upper())} {section} "" "gpuhooks {__version__}"',
        *(".nh", ".ad l", ".SH NAME", rf"{_escape(name)} \- {_escape(summary)}", *body),
        ".SH SEE ALSO",
        ", ".join(rf"\fB{_escape(other)}\fR({number})" for other, _, number in others),
    ]
    return "\n".join(lines) + "\n"


def pages(parser: Parser, docs: Path) -> dict[str, str]:
    requests = Parser(prog="sbatch")
    common.add_request_options(requests)
    config = _from_markdown((docs / "configuration.md").read_text(encoding="utf-8"))
    job = [*_from_markdown(_JOB_START), *_options(requests, joint="=")]
    summaries_and_bodies = (
        ("set, measure, log and restore each Slurm job's GPUs", list(_command(parser))),
        ("who may set what on which GPUs, and what is recorded", list(config)),
        ("GPU settings that a Slurm job can ask for", job),
    )
    return {file: _page(file, *rest) for file, rest in zip(_SEE_ALSO, summaries_and_bodies)}
