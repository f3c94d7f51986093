"""The four shell scripts that slurm.conf names."""

from __future__ import annotations

import ast
import os
import re
import shlex
import shutil
from dataclasses import dataclass

import psutil

from gpuhooks.admin import task_launchers
from gpuhooks.entry.main import STOP
from gpuhooks.slurm.programs import SYSTEM_PATH
from gpuhooks.system import files
from gpuhooks.system.spawn import libraries, python_command
from gpuhooks.system.watchdog import DEFAULT_DEADLINE_S

SLURM_KEYS = {
    "prolog": "Prolog",
    "epilog": "Epilog",
    "task-prolog": "TaskProlog",
    "task-epilog": "TaskEpilog",
}
MARK = "# Written by `gpuhooks setup`. To change it, run that again."
_LOCAL = ("btrfs", "ext3", "ext4", "overlay", "rootfs", "squashfs", "tmpfs", "xfs", "zfs")

_EPILOG = """\
    {test} || return 0
    PATH={path} {command} "$root" $$ "$config"
"""
_PROLOG = """\
    {test} || return 0
    # Killed before it has left a verdict, it would let the job run unrecorded and unchecked.
    for try in 1 2 3 4 5; do
        PATH={path} {command} "$root" $$ "$config"
        [ $? -gt 128 ] || return 0
        set -- "$state"/verdicts/"$SLURM_JOB_ID".*
        [ ! -e "$1" ] || return 0
    done
"""
_HAS_GPUS = '[ -n "$SLURM_JOB_GPUS$CUDA_VISIBLE_DEVICES" ]'
_HAS_CLAIM = """\
set -- "$state"/private/claims/"$SLURM_JOB_ID".* "$state"/private/ended/"$SLURM_JOB_ID".*
    for claim; do [ -e "$claim" ] && break; done
    [ -e "$claim" ]"""
# Python keeps the deadline once it runs, but it can't while its own files are on a mount that
# hangs. No signal may end it then, so we wait for its output and not for it.
_BOUNDED = """\
bounded() {{
    [ -x /usr/bin/timeout ] || {{ "$@"; return; }}
    seconds=
    for file in {deadline}; do read -r seconds 2>/dev/null <"$file"; done
    seconds=${{seconds#*'"deadline_s":'}}
    seconds=${{seconds%%[!0-9]*}}
    seconds=$((${{seconds:-{default:.0f}}} + 1))
    said=$(
        ( {{ /usr/bin/timeout -s KILL $((seconds + 1)) "$@"; echo " $?"; }} </dev/null 2>&1 & ) |
            /usr/bin/timeout $seconds /bin/cat
    ) || return 124
    printf %s "${{said% *}}"
    case ${{said##* }} in '' | *[!0-9]*) return 124 ;; *) return "${{said##* }}" ;; esac
}}

"""
# A site's prolog goes first, since it may reset the GPUs. Its epilog goes last, so that it finds
# them put back, and can't keep us from doing that.
_CHAINS = {
    "prolog": ('"$chained" "$@" || exit\n', ""),
    "task-prolog": ('"$chained" "$@" || exit\necho\n', ""),
    "epilog": ("", '"$chained" "$@" || exit\n'),
    "task-epilog": ("", '"$chained" "$@" || exit\n'),
}


@dataclass(frozen=True)
class Written:
    """What a launcher was written with."""

    name: str
    python: str
    root: str
    config: str
    chained: str
    libraries: list[str]


def launcher(name: str, python: str, root: str, config: str | None, chained: str | None) -> str:
    command = '"$python" ' + shlex.join([*python_command()[1:], name.replace("-", "_")])
    bounded = ""
    if _is_on_a_mount_that_can_hang(python):
        is_task = name.startswith("task-")
        where = '/verdicts/"$SLURM_JOB_ID".*' if is_task else "/private/deadline"
        bounded = _BOUNDED.format(deadline=f'"$state"{where}', default=DEFAULT_DEADLINE_S)
        command = f"bounded {command}"
    slurm = shutil.which("scancel")
    path = shlex.quote(":".join(dict.fromkeys([*SYSTEM_PATH, os.path.dirname(slurm or "/bin/")])))
    body = {
        "prolog": _PROLOG.format(test=_HAS_GPUS, path=path, command=command),
        "epilog": _EPILOG.format(test=_HAS_CLAIM, path=path, command=command),
        "task-prolog": task_launchers.task_prolog(command),
        "task-epilog": task_launchers.task_epilog(command),
    }[name]
    values = {"python": python, "root": root, "config": config or "", "chained": chained or ""}
    before, after = _CHAINS[name] if chained else ("", "")
    return (
        f"#!/bin/sh\n{MARK}\n"
        + "".join(f"{key}={shlex.quote(value)}\n" for key, value in values.items())
        + "state=${root%/}/run/gpuhooks/$SLURMD_NODENAME\n"
        + "set +efu # where sh is bash, a job's SHELLOPTS reaches us\n\n"
        + f"{bounded}ours() {{\n{body}}}\n\n{before}ours\nstatus=$?\n{after}"
        + f"# Only {STOP} is deliberate. A crash or a missing file must not fail the hook.\n"
        + f'[ "$status" != {STOP} ]\n'
    )


def _is_on_a_mount_that_can_hang(python: str) -> bool:
    """Python or our libraries. The bound doubles a task hook's time, so local disks go without."""
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}

    def kind_of(path: str) -> str:
        while path not in kinds and path != "/":
            path = os.path.dirname(path)
        return kinds.get(path, "rootfs")  # a chroot shows no mount of its own root

    paths = [os.path.dirname(python), python, *libraries()]
    harmless = {*_LOCAL, kind_of(os.path.realpath("/bin/sh"))}  # if that hangs, so does a launcher
    return any(kind_of(os.path.realpath(path)) not in harmless for path in paths)


def settings_of(path: str) -> Written | None:
    """None if there is no launcher of ours at `path`."""
    try:
        text = os.fsdecode(files.read(os.path.realpath(path), 2**16))
    except OSError:  # it is missing, closed to us, too large for one of ours, or no plain file
        return None
    head, _, body = text.partition(MARK)[2].partition("\nstate=")
    if not (command := re.search(r'"\$python" -IS -c .*', body)):
        return None
    try:
        values = dict(word.split("=", 1) for word in shlex.split(head))
        code, role = shlex.split(command[0])[3:5]
        folders = ast.literal_eval(code[code.index("[") : code.rindex("]") + 1])
    except (ValueError, SyntaxError):  # somebody has edited it
        return None
    if values.keys() != {"python", "root", "config", "chained"}:
        return None
    return Written(role.replace("_", "-"), libraries=folders, **values)
