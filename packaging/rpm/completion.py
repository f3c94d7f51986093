"""Completion for bash and zsh, from the parser."""

from __future__ import annotations

import argparse
import shlex

from gpuhooks.cli.parser import Parser

_PATHS = ("FILE", "DIR", "PATH")
_BASH = """\
_gpuhooks() {{
    local word=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD - 1]}}
    local command=gpuhooks options words each
    [[ $word != = ]] || word=
    [[ $before != = ]] || before=${{COMP_WORDS[COMP_CWORD - 2]}}
    COMPREPLY=()
    for each in "${{COMP_WORDS[@]:1:COMP_CWORD-1}}"; do
        [[ $each != -- ]] || return 0
        case "$command $each" in {commands}) command+=" $each" ;; esac
    done
    case $command in
{cases}
    esac
    [[ $word != -* ]] || words=$options
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}}
complete -o default -F _gpuhooks gpuhooks
"""
_ZSH = """\
#compdef gpuhooks
local command=gpuhooks
while (( CURRENT > 2 )); do
    case "$command $words[2]" in
        {commands}) command+=" $words[2]"; shift words; (( CURRENT-- )) ;;
        *) break ;;
    esac
done
case $command in
{cases}
esac
"""


def _options(parser: Parser) -> list[argparse.Action]:
    return [a for a in parser._actions if a.option_strings and a.help != argparse.SUPPRESS]


def _words(parser: Parser) -> str:
    """Nested commands, or the choices of a positional argument."""
    positional = (action for action in parser._actions if not action.option_strings)
    return " ".join(str(word) for action in positional for word in action.choices or ())


def _choices(action: argparse.Action) -> str:
    return " ".join(map(str, action.choices or ()))


def _commands(parser: Parser) -> str:
    return " | ".join(f"'{command.prog}'" for command in list(parser.walk())[1:])


def bash(parser: Parser) -> str:
    cases = []
    for command in parser.walk():
        names = " ".join(name for action in _options(command) for name in action.option_strings)
        cases += [f"    '{command.prog}')", f"        options='{names}' words='{_words(command)}'"]
        valued: dict[str, list[str]] = {}
        for action in _options(command):
            if action.nargs != 0:
                valued.setdefault(_choices(action), []).extend(action.option_strings)
        for choices, options in valued.items():
            cases.append(f"        case $before in {'|'.join(options)}) words='{choices}' ;; esac")
        cases.append("        ;;")
    return _BASH.format(commands=_commands(parser), cases="\n".join(cases))


def zsh(parser: Parser) -> str:
    cases = []
    for command in parser.walk():
        specs = [f"1:command:({_words(command)})"] * bool(_words(command)) + ["*:argument:_files"]
        for action in _options(command):
            said = command._get_formatter()._expand_help(action) if action.help else ""
            said = said.replace("\\", "").replace("[", "(").replace("]", ")")
            path = (action.metavar or action.dest.upper()) in _PATHS
            offer = f"({_choices(action)})" if action.choices else "_files" if path else " "
            for name in action.option_strings:
                joined = "=" if name.startswith("--") else "+"
                valued = f"{name}{joined}[{said}]:{action.dest}:{offer}"
                specs.append(f"{name}[{said}]" if action.nargs == 0 else valued)
        lines = " \\\n        ".join(map(shlex.quote, specs))
        cases.append(f"    '{command.prog}') _arguments -S \\\n        {lines} ;;")
    return _ZSH.format(commands=_commands(parser), cases="\n".join(cases))
