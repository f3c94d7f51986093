"""The four shell scripts that slurm.conf names."""

from __future__ import annotations

import os
import shlex
import shutil

from gpuhooks import files
from gpuhooks.entry.main import STOP
from gpuhooks.entry.spawn import python_command

SLURM_KEYS = {
    "prolog": "Prolog",
    "epilog": "Epilog",
    "task-prolog": "TaskProlog",
    "task-epilog": "TaskEpilog",
}
MARK = "# Written by `gpuhooks setup`. To change it, run that again."
_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")

_NODE_HOOK = """\
    {test} || return 0
    PATH={path} {command} "$root" $$ "$config"
"""
_HAS_GPUS = '[ -n "$SLURM_JOB_GPUS$CUDA_VISIBLE_DEVICES" ]'
_HAS_CLAIM = """\
set -- "$state"/private/claims/"$SLURM_JOB_ID".* "$state"/private/ended/"$SLURM_JOB_ID".*
    for claim; do [ -e "$claim" ] && break; done
    [ -e "$claim" ]"""
_TASK_PROLOG = """\
    set -- "$state"/verdicts/"$SLURM_JOB_ID".*
    [ -r "$1" ] || return 0
    {command} "$root" "$SLURMD_NODENAME" 2>/dev/null
    case $? in 0) return 0 ;; {stop}) return {stop} ;; esac
    # No Python here, as in a container. A refusal still counts.
    read -r verdict <"$1"
    case $verdict in '{{"format":1,"state":"refused"'*)
        echo "print gpuhooks: the job's request is refused: see gpuhooks report"
        return {stop}
    esac
"""
_TASK_EPILOG = """\
    [ -z "$SLURM_STEP_ID" ] || return 0
    set -- "$state"/verdicts/"$SLURM_JOB_ID".*
    [ -r "$1" ] && [ -x "$python" ] || return 0
    {command} "$root" "$SLURMD_NODENAME" 2>&1 | while IFS= read -r line; do
        case $line in gpuhooks:*) printf '%s\\n' "$line" >&2 ;; esac
    done
"""
# A site's prolog goes first, since it may reset the GPUs. Its epilog goes last, so that it finds
# them put back, and can't keep us from doing that.
_CHAINS = {
    "prolog": ('"$chained" "$@" || exit\n', ""),
    "task-prolog": ('"$chained" "$@" || exit\necho\n', ""),
    "epilog": ("", '"$chained" "$@" || exit\n'),
    "task-epilog": ("", '"$chained" "$@" || exit\n'),
}


def launcher(name: str, python: str, root: str, config: str | None, chained: str | None) -> str:
    command = '"$python" ' + shlex.join([*python_command()[1:], name.replace("-", "_")])
    slurm = shutil.which("scancel")
    path = shlex.quote(":".join(dict.fromkeys([*_SYSTEM_PATH, os.path.dirname(slurm or "/bin/")])))
    body = {
        "prolog": _NODE_HOOK.format(test=_HAS_GPUS, path=path, command=command),
        "epilog": _NODE_HOOK.format(test=_HAS_CLAIM, path=path, command=command),
        "task-prolog": _TASK_PROLOG.format(command=command, stop=STOP),
        "task-epilog": _TASK_EPILOG.format(command=command),
    }[name]
    values = {"python": python, "root": root, "config": config or "", "chained": chained or ""}
    before, after = _CHAINS[name] if chained else ("", "")
    return (
        f"#!/bin/sh\n{MARK}\n"
        + "".join(f"{key}={shlex.quote(value)}\n" for key, value in values.items())
        + "state=${root%/}/run/gpuhooks/$SLURMD_NODENAME\n\n"
        + f"ours() {{\n{body}}}\n\n{before}ours\nstatus=$?\n{after}"
        + f"# Only {STOP} is deliberate. A crash or a missing file must not fail the hook.\n"
        + f'[ "$status" != {STOP} ]\n'
    )


def settings_of(path: str) -> dict[str, str] | None:
    """What a launcher was written with, or None if there is none of ours at `path`."""
    try:
        text = os.fsdecode(files.read(os.path.realpath(path), 2**16))
        words = shlex.split(text.partition(MARK)[2].partition("\nstate=")[0])
    except (OSError, ValueError):
        return None
    return {key: value for key, _, value in (word.partition("=") for word in words)} or None
