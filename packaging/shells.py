"""Completion for bash and zsh: shtab's, with file names wherever it knows nothing better."""

from __future__ import annotations

import argparse
import re

import shtab

_BASH_END = """
# bash makes three words of --option=value, and shtab would take the = for the value.
_gpuhooks() {
    local words=() word
    for word in "${COMP_WORDS[@]:0:COMP_CWORD}"; do
        [[ $word == = ]] || words+=("$word")
    done
    word=${COMP_WORDS[COMP_CWORD]#=}
    local COMP_CWORD=${#words[@]} COMP_WORDS=("${words[@]}" "$word")
    _shtab_gpuhooks
}
complete -o default -F _gpuhooks gpuhooks
"""


def bash(parser: argparse.ArgumentParser) -> str:
    return shtab.complete(parser, "bash") + _BASH_END


def zsh(parser: argparse.ArgumentParser) -> str:
    script = shtab.complete(parser, "zsh")
    # An = after an option's name lets its value follow an = as well as a space.
    script = re.sub(r'(?m)^(  "\*?--[\w-]+)(\[.*\]:)', r"\1=\2", script)
    # A specification that ends in a colon takes a value, and offers none.
    return re.sub(r'(?m):"$', ':_files"', script)
