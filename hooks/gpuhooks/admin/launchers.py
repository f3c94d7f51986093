"""The four shell scripts that slurm.conf names."""

from __future__ import annotations

import ast
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil

from gpuhooks.admin import task_launchers
from gpuhooks.entry.main import STOP
from gpuhooks.slurm.programs import SYSTEM_PATH
from gpuhooks.system import files, systemd
from gpuhooks.system.spawn import libraries, python_command
from gpuhooks.system.watchdog import DEFAULT_DEADLINE_S

SLURM_KEYS = {
    "prolog": "Prolog",
    "epilog": "Epilog",
    "task-prolog": "TaskProlog",
    "task-epilog": "TaskEpilog",
}
JOB_HOOKS = ("prolog", "epilog")  # only these may be patterns
_MARK = "# Written by `gpuhooks {}`. To change it, run that again."
_HEAD = re.compile(_MARK.format("(setup|enable)") + "(.*?)\nstate=", re.DOTALL)
_OURS = "\nours() {\n"
_DISABLED = "    return 0 # by `gpuhooks disable`\n"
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
# Sourced, since the task hooks look at their parent. An upgrade so reaches it, and an erase leaves
# only the site's scripts.
_PACKAGED = """\
    [ -r "$packaged" ] || return 0
    (. "$packaged")
    [ $? != 1 ] || return {stop}
"""
_SITE = """\
# As Slurm runs a pattern: in reverse order, up to the first failure. No match is a failure too.
site() {
    pattern=$1 IFS=
    set --
    for script in $pattern; do set -- "$script" "$@"; done
    unset IFS
    for script; do "$script" || exit; done
}

"""


@dataclass(frozen=True)
class Written:
    """What a launcher was written with."""

    name: str
    python: str
    root: str
    config: str
    chained: tuple[str, ...]  # the site's own scripts and patterns
    libraries: list[str]
    path: str = ""  # the hook's PATH
    packaged: str = ""  # the package's launcher, if this one leaves our part to that
    by: str = "setup"
    disabled: bool = False


def launcher(
    name: str,
    python: str,
    root: str,
    config: str | None,
    chained: Sequence[str] | None,
    by: str = "setup",
) -> str:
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
    values = {"python": python, "root": root, "config": config or ""}
    return _script(name, by, values, chained or (), body, bounded)


def thin_launcher(name: str, chained: Sequence[str]) -> str:
    """It is the same on every node, whichever package that node has, or none."""
    values = {"packaged": f"{systemd.LAUNCHERS}/{name}"}
    return _script(name, "enable", values, chained, _PACKAGED.format(stop=STOP))


def _script(
    name: str, by: str, values: dict[str, str], chained: Sequence[str], body: str, helpers: str = ""
) -> str:
    scripts = {f"chained{at if at > 1 else ''}": path for at, path in enumerate(chained, 1)}
    if name in JOB_HOOKS:
        call, helpers = 'site "${}"\n', helpers + (_SITE if scripts else "")
    else:  # a TaskProlog's last line may lack its end
        call = '"${}" "$@" || exit\n' + ("echo\n" if name == "task-prolog" else "")
    sites = "".join(map(call.format, scripts))
    # A site's prolog goes first, since it may reset the GPUs. Its epilog goes last, so that it
    # finds them put back, and can't keep us from doing that.
    before, after = (sites, "") if name.endswith("prolog") else ("", sites)
    values = {**values, "chained": "", **scripts}
    return (
        f"#!/bin/sh\n{_MARK.format(by)}\n"
        + "".join(f"{key}={shlex.quote(value)}\n" for key, value in values.items())
        + "state=${root%/}/run/gpuhooks/$SLURMD_NODENAME\n"
        + "set +efu # where sh is bash, a job's SHELLOPTS reaches us\n\n"
        + f"{helpers}ours() {{\n{body}}}\n\n{before}ours\nstatus=$?\n{after}"
        + f"# Only {STOP} is deliberate. A crash or a missing file must not fail the hook.\n"
        + f'[ "$status" != {STOP} ]\n'
    )


def disabled(text: str) -> str:
    """The launcher, changed to run only the site's scripts."""
    return text if _DISABLED in text else text.replace(_OURS, _OURS + _DISABLED, 1)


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
    if not (head := _HEAD.search(text)):
        return None
    try:
        values = dict(word.split("=", 1) for word in shlex.split(head[2]))
        if packaged := values.get("packaged"):
            absent = Written(os.path.basename(packaged), "", "/", "", (), [])
            found = replace(settings_of(packaged) or absent, packaged=packaged)
        else:
            found = _whole(values, text[head.end() :])
    except (ValueError, SyntaxError, KeyError):  # somebody has edited it
        return None
    chained = tuple(value for key, value in values.items() if key.startswith("chained") and value)
    return replace(found, chained=chained, by=head[1], disabled=_DISABLED in text)


def _whole(values: dict[str, str], body: str) -> Written:
    command = body[body.index('"$python" -IS -c ') :].partition("\n")[0]
    code, role = shlex.split(command)[3:5]
    folders = ast.literal_eval(code[code.index("[") : code.rindex("]") + 1])
    named = re.search(r'\bPATH=(.*?) (?:bounded )?"', body)
    path = "".join(shlex.split(named[1])) if named else os.defpath
    name = role.replace("_", "-")
    return Written(name, values["python"], values["root"], values["config"], (), folders, path)
