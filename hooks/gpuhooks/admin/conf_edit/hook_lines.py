"""Takes our lines out of slurm.conf, and puts them in. Enabling is the one and then the other."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath

from gpuhooks.admin.conf_edit import flags, marks
from gpuhooks.admin.conf_edit.draft import Draft, Entry
from gpuhooks.admin.launchers import JOB_HOOKS, SLURM_KEYS, settings_of
from gpuhooks.slurm.conf_file import logical_lines
from gpuhooks.system import systemd

NAMEABLE = re.compile(r'[^\s"#\\]+')  # in slurm.conf, as it is
_NONE = '""'  # Slurm refuses a key with nothing after it
_NAMES = {key: name for name, key in SLURM_KEYS.items()}
# They came with the lines that releases before 0.4.0 had the admin append.
_APPENDED_COMMENTS = re.compile(
    r"# gpuhooks\. These lines may override hooks of your own\..*\n# `gpuhooks setup DIR.*\n"
    r"|^\r?\n# Add these to the flags that you have, on one line\. Contain may.*\n",
    re.MULTILINE,
)


def is_launcher(path: str) -> bool:
    return os.path.dirname(path) == systemd.LAUNCHERS or settings_of(path) is not None


def scripts_of(value: str, name: str) -> list[str]:
    """In the order in which Slurm runs them."""
    return (sorted(glob.glob(value), reverse=True) if name in JOB_HOOKS else []) or [value]


def is_covered(script: str, patterns: Sequence[str]) -> bool:
    return any(script == one or (one and PurePath(script).match(one)) for one in patterns)


def full_path(draft: Draft, value: str) -> str:
    """From 23.11, Slurm looks for a bare name beside slurm.conf."""
    return os.path.join(os.path.dirname(draft.path), value)


def undo_marks(draft: Draft) -> dict[str, str]:
    """Take out what `enable` put in. Return the launchers that were named, by their names."""
    named = {}

    def edited(line: str, words: str, replaced: str) -> str | None:
        key, value = next((pair for pair in _pairs(line)), ("", ""))
        if key == "prologflags":
            own = ",".join(flag for flag in flags.names(value) if flag not in words.split(","))
            before = dict(_pairs(replaced)).get(key, "")
            return (
                None if flags.names(own) == flags.names(before) else f"PrologFlags={own or _NONE}"
            )
        name = next((name for name, known in SLURM_KEYS.items() if known.lower() == key), None)
        is_here = os.path.exists(value)
        if name and (settings_of(value) if is_here else os.path.basename(value) == name):
            named[name] = value
            return None
        return line if key else None

    for file, text in draft.texts.items():
        draft.texts[file] = marks.undo(text, edited)
    return named


def _pairs(text: str) -> list[tuple[str, str]]:
    return [pair for line in logical_lines("a line of ours", text) for pair in line.pairs()]


def undo_by_hand(draft: Draft, note: Callable[[str], None]) -> list[str]:
    """Take out the launchers that an admin has listed, and return them.

    The scripts that they chain take their place, and those that they silenced run again. One stays
    if this Slurm has no way to list all its scripts.
    """
    found = []
    for key in SLURM_KEYS.values():
        listed = [entry.value for entry in draft.entries(key) if is_launcher(entry.value)]
        ran = [entry.value for entry in draft.in_force(key)]
        ran += [path for value in listed for path in _chained_by(value)]
        for value in listed:
            _unlist(draft, key, value)
        for entry in draft.in_force(key):
            if entry.value and entry.value not in ran:
                _check_revived(draft, key, entry)
                note(f"our earlier line had silenced {key}={entry.value}, which will run again")
        found += listed
    if found:
        _unlist_flags(draft, note)
        for file, text in draft.texts.items():
            draft.texts[file] = _APPENDED_COMMENTS.sub("", text)
    return found


def _chained_by(launcher: str) -> tuple[str, ...]:
    return written.chained if (written := settings_of(launcher)) else ()


def _unlist(draft: Draft, key: str, launcher: str) -> None:
    entries, several = draft.entries(key), draft.takes_several(key)
    sites = [entry.value for entry in entries if not is_launcher(entry.value)]
    chained: Sequence[str] = _chained_by(launcher)
    missed = [path for path in chained if not is_covered(path, sites if several else sites[-1:])]
    if several or not missed:
        chained = missed
    if (several or len(chained) < 2) and all(map(NAMEABLE.fullmatch, chained)):
        for entry in [entry for entry in entries if entry.value == launcher][-1:]:
            draft.replace(entry, [f"{key}={path}" for path in chained])


def _check_revived(draft: Draft, key: str, entry: Entry) -> None:
    """Nothing has tried it since, and Slurm would drain the node or fail the task."""
    for script in scripts_of(full_path(draft, entry.value), _NAMES[key]):
        if not (os.path.isfile(script) and os.access(script, os.X_OK)):
            raise entry.line.error(
                f"our later line has silenced this {key}, and {script} is no executable file "
                "here: mend it, or delete this line"
            )


def _unlist_flags(draft: Draft, note: Callable[[str], None]) -> None:
    changed = False
    while (last := draft.in_force("PrologFlags")) and last[0].value == flags.OURS:
        draft.replace(last[0], [])
        changed = True
    if changed and last:
        proctrack = draft.conf().get("ProctrackType") or ""
        if why := flags.why_refused(last[0].value, draft.release, proctrack):
            raise last[0].line.error(f"our later line has hidden a fault in this one: {why}")
        note(f"our earlier line had overridden PrologFlags={last[0].value}, which will count again")


def site_scripts(draft: Draft, name: str) -> list[str]:
    """The scripts and patterns that Slurm would run, once our lines are out."""
    entries = [entry for entry in draft.in_force(SLURM_KEYS[name]) if entry.value]
    return [full_path(draft, entry.value) for entry in entries]


def put_hook(draft: Draft, name: str, launcher: str) -> None:
    key = SLURM_KEYS[name]
    entries = draft.in_force(key)
    for entry in entries:
        if entry.value and not os.path.isabs(entry.value) and draft.is_configless:
            raise entry.line.error(
                f"Slurm would no longer send {entry.value} to configless nodes: "
                "install it on them, and give its full path"
            )
    draft.put(f"{key}={launcher}", entries, marks.RUNS)


def put_flags(draft: Draft) -> None:
    entries = draft.in_force("PrologFlags")
    value = entries[0].value if entries else ""
    if any(char.isspace() for char in value):
        raise entries[0].line.error("Slurm takes no blank among the flags")
    if added := flags.lacking(value):
        line = f"PrologFlags={','.join([*flags.names(value), *added])}"
        draft.put(line, entries, marks.WAS, ",".join(added))
