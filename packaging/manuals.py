"""Man pages: of the command and the job options from the parser, of the config from docs/."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from argparse_manpage.manpage import Manpage

from gpuhooks import __version__
from gpuhooks.cli import common
from gpuhooks.cli.parser import SITE_GROUP, Parser, build

CONFIG_PAGE = "docs/reference/configuration.md"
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
    #SBATCH --gpu-clock=auto --gpu-slowdown=5%

## Description

These are options of `sbatch`, `srun` and `salloc` where the site has the SPANK plugin. Without
their dashes, they work in `--comment` everywhere. Ask when the allocation is made: options of an
`srun` inside a job are ignored.

All of the job's GPUs have a setting before its first line runs, and lose it however the job ends. A
request that can't be met stops the job at once, with the reason and the allowed values in its
output. `gpuhooks explain` tells you beforehand.

## Options
"""


def _glyphs(text: str) -> str:
    text = text.replace("'", r"\(aq")
    return re.sub(r"[^\x00-\x7f]", lambda char: rf"\[u{ord(char[0]):04X}]", text)


def _bold(text: str) -> str:
    return re.sub(r"`([^`]+)`|\*\*(.+?)\*\*", lambda bold: rf"\fB{bold[1] or bold[2]}\fR", text)


def _escape(text: str) -> str:
    text = _glyphs(text.replace("\\", r"\e").replace("-", r"\-"))
    return r"\&" + text if text.startswith(".") else text


def _inline(text: str) -> str:
    return _bold(_escape(re.sub(r"\[([^]]+)\]\([^) ]+\)", r"\1", " ".join(text.split()))))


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
                level, title = len(heading[1]), heading[2].replace("`", "")
                if level <= 2:  # in capitals before it is escaped, as roff's escapes have a case
                    yield f".SH {_escape(title.upper()) if level == 2 else 'DESCRIPTION'}"
                else:
                    yield f".SS {_escape(title)}"
            elif block.startswith("|"):
                yield from _table(block)
            elif block.startswith("    "):
                yield from _verbatim(re.sub(r"(?m)^    ", "", block))
            elif block.startswith("- "):
                for item in re.split(r"(?m)^- ", block)[1:]:
                    yield from (r".IP \(bu 2", _inline(item))
            else:
                yield from (".PP", _inline(block))


def _sections(parser: Parser) -> dict[str, str]:
    """argparse-manpage's page for one command, by heading.

    Its page for a whole program has no place for a command's examples, and would repeat the
    options that all commands share.
    """
    # argparse would wrap at hyphens, and man would then put a space inside an option's name.
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    page = _bold(_glyphs(str(Manpage(parser, format="single-commands-section"))))
    # It leaves a help text that begins with a full stop to be taken for a macro.
    page = re.sub(r"(?m)^\.(?!(B|RE|RS|SH|SS|TH|TP)\b)", r"\\&.", page)
    _, *parts = re.split(r"(?m)^\.SH\s(.*)\n", re.sub(r"\n{2,}", "\n", page))
    return {heading: text.strip() for heading, text in zip(parts[::2], parts[1::2])}


def _subsection(command: Parser) -> Iterator[str]:
    if text := command.description:
        command.description = text[0].upper() + text[1:].rstrip(".") + "."
    yield f".SS {_escape(command.prog)}"
    yield _inline(command.format_usage().removeprefix("usage: "))
    for heading, text in _sections(command).items():
        if heading in ("DESCRIPTION", "COMMENTS"):
            yield from (".PP", text)
        elif heading == "OPTIONS":
            yield text
        # Only nested commands are headed "positional arguments", and each has its own subsection.
        elif heading not in ("NAME", "SYNOPSIS", "POSITIONAL ARGUMENTS", SITE_GROUP.upper()):
            title = re.search(rf"(?im)^{re.escape(heading)}:$", command.format_help())
            yield from (".PP", title[0][0].upper() + title[0][1:], text)
    yield from (".PP", "For example:", *_verbatim(command.example))


def _command() -> Iterator[str]:
    yield from (".SH SYNOPSIS", r"\fBgpuhooks\fR \fICOMMAND\fR [\fIOPTION\fR...]", ".SH COMMANDS")
    program, *commands = build().walk()
    for command in commands:
        yield from _subsection(command)
    yield from (".SH OPTIONS", _sections(program)["OPTIONS"])
    yield from (".PP", "Every command also takes:", _sections(commands[0])[SITE_GROUP.upper()])
    yield from _from_markdown(_COMMAND_END)


def _job() -> Iterator[str]:
    requests = Parser(prog="sbatch")
    common.add_request_options(requests)
    *_, options = _sections(requests).values()
    yield from _from_markdown(_JOB_START)
    yield options.replace(r"\fR \fI", r"\fR=\fI")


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


def pages(checkout: Path) -> dict[str, str]:
    config = _from_markdown((checkout / CONFIG_PAGE).read_text(encoding="utf-8"))
    summaries_and_bodies = (
        ("set, measure, log and restore each Slurm job's GPUs", list(_command())),
        ("who may set what on which GPUs, and what is recorded", list(config)),
        ("GPU settings that a Slurm job can ask for", list(_job())),
    )
    return {file: _page(file, *rest) for file, rest in zip(_SEE_ALSO, summaries_and_bodies)}
