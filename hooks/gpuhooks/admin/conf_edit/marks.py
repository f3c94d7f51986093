"""The comments that record an edit in the edited file itself.

Any node that reads the file can so redo or undo the edit, whatever else has been changed since.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

RUNS = "#gpuhooks runs: "  # before a line of the site's, whose script our launcher runs
WAS = "#gpuhooks was: "  # before a line of the site's, which the next one replaces
_ADDED = " # gpuhooks enable"
_ENDED = ", which ended the line above"
_OUR_LINE = re.compile(rf"(.*?){_ADDED}(?: added (\w+(?:,\w+)*))?({_ENDED})?[ \t]*(\r?\n|\Z)")

# Is given one of our lines, the words that it added, and the lines that it replaced.
# Returns what the admin has made of it since, or None if it is still ours.
Edited = Callable[[str, str, str], "str | None"]


def split(text: str) -> list[str]:
    """With their ends. Unlike `splitlines`, only at a line feed."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def has_marks(text: str) -> bool:
    return any(line.startswith((RUNS, WAS)) or _OUR_LINE.fullmatch(line) for line in split(text))


def line_end(text: str) -> str:
    return "\r\n" if text.partition("\n")[0].endswith("\r") else "\n"


def set_aside(text: str, span: range, mark: str) -> str:
    return "".join(mark + line if at in span else line for at, line in enumerate(split(text)))


def add(text: str, at: int, new: Sequence[str], words: str = "") -> str:
    """Put lines before the one with this index. `words` are what they add to the site's value."""
    lines, end = split(text), line_end(text)
    before, after = "".join(lines[:at]), "".join(lines[at:])
    for line in new:
        note = f" added {words}" if words else ""
        if before and not before.endswith("\n"):
            before, note = before + end, note + _ENDED
        before += f"{line}{_ADDED}{note}{end}"
    return before + after


def undo(text: str, edited: Edited = lambda *_: None) -> str:
    kept: list[str] = []
    replaced: list[str] = []
    unended = None  # how many lines the file had when it lacked its last line's end, and that end
    for line in split(text):
        if line.startswith(WAS):
            replaced.append(line.removeprefix(WAS))
            continue
        if ours := _OUR_LINE.fullmatch(line):
            admins = edited(ours[1], ours[2] or "", "".join(replaced))
            kept += replaced if admins is None else [admins + ours[4]]
            if ours[3] and admins is None:
                unended = len(kept), ours[4]
        else:
            kept += [*replaced, line.removeprefix(RUNS)]
        replaced = []
    kept += replaced
    return "".join(kept).removesuffix(unended[1] if unended and unended[0] == len(kept) else "")
