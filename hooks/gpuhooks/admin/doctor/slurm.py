"""Checks of slurm.conf's flags and time-outs, and of the SPANK plugin."""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Iterator

from gpuhooks.admin.conf_edit import flags
from gpuhooks.admin.conf_edit.hook_lines import is_launcher
from gpuhooks.admin.doctor.result import ENABLE, FAIL, OK, WARN, Result
from gpuhooks.admin.launchers import settings_of
from gpuhooks.slurm import programs
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.system import files

_MARGIN_S = 2
_SBIN = "/usr/local/sbin:/usr/sbin"


def check_flags(conf: SlurmConf, deadline_s: float, sets_clocks: bool) -> Iterator[Result]:
    value = conf.get("PrologFlags") or ""
    if "runinjob" in conf.prolog_flags:
        message = "with RunInJob the hooks only observe, and see no exit codes"
        yield Result(FAIL, "PrologFlags", message, "replace RunInJob with Contain")
    elif flags.lacking(value) and (lacking := flags.lacking(value, slurm_release(conf))):
        message = "a job may start before all its nodes' GPUs are set"
        if "Alloc" in lacking:
            message += ", and a heterogeneous job's --gpu-* options may not reach them"
        fix = f"{ENABLE}, or set PrologFlags={','.join([*flags.names(value), *lacking])}"
        yield Result(FAIL, "PrologFlags", message, fix)
    else:
        yield Result(OK, "PrologFlags", value)

    lines = conf.all("PrologFlags")
    earlier = [flag for line in lines for flag in flags.names(line)]
    if lost := [flag for flag in earlier if flag.lower() not in {*conf.prolog_flags, "alloc"}]:
        message = f"Slurm takes only the last line, so {','.join(lost)} does not count"
        ours = [settings_of(path) for path in conf.all("Prolog") if is_launcher(path)]
        if value == flags.OURS and any(not one or one.by != "enable" for one in ours):
            yield Result(FAIL, "PrologFlags", message, f"{ENABLE}, which keeps the site's flags")
        else:
            yield Result(WARN, "PrologFlags", message, "put all the flags on one line")

    if default := conf.get("GpuFreqDef"):
        message = f"GpuFreqDef={default} has Slurm reset the clocks around every step"
        fix = "remove it, and use a baseline or a rule's defaults"
        yield Result(FAIL if sets_clocks else WARN, "GpuFreqDef", message, fix)

    least, short = int(deadline_s + _MARGIN_S), False
    for key in ("PrologEpilogTimeout", "PrologTimeout", "EpilogTimeout"):
        if (text := conf.get(key) or "").isdecimal() and 0 < int(text) < least:
            message = f"{key}={text} would drain the node before the {deadline_s:g} s deadline"
            yield Result(
                FAIL, "time-outs", message, f"set {key}={least} or more, or lower deadline"
            )
            short = True
    if not short:
        yield Result(OK, "time-outs", f"Slurm waits longer than the {deadline_s:g} s deadline")


def check_plugin(conf: SlurmConf) -> Iterator[Result]:
    lines = _plugins(conf)
    ours = [words for words in lines if os.path.basename(words[1]) == "gpuhooks.so"]
    if not ours:
        yield Result(OK, "SPANK", "the plugin is not listed; requests go in --comment")
    for need, path, *_ in ours:
        if need != "optional":
            message = "a required plugin stops slurmd and sbatch after a Slurm upgrade"
            yield Result(FAIL, "SPANK", message, "list it as optional in plugstack.conf")
        places = [os.path.join(top, path) for top in _plugin_folders(conf)]
        built = _built_for(next(filter(os.path.exists, places), path))
        release = slurm_release(conf)
        rebuild = "rebuild its package, or run `make -C hooks/spank`, against this Slurm's spank.h"
        if built is None:
            yield Result(FAIL, "SPANK", f"{path} is missing or is not a plugin", rebuild)
        elif release is None:
            yield Result(WARN, "SPANK", "Slurm's version is unknown", "put slurmd on the PATH")
        elif release != built:
            yield Result(FAIL, "SPANK", f"it is for Slurm {built}, and this is {release}", rebuild)
        else:
            yield Result(OK, "SPANK", f"{path}, built for Slurm {built}")


def _slurmd(conf: SlurmConf) -> str | None:
    """The one on the PATH may be a distribution's, left behind."""
    running = programs.running_slurmd(conf.path)
    return running or shutil.which("slurmd") or shutil.which("slurmd", path=_SBIN)


def slurm_release(conf: SlurmConf) -> str | None:
    """As in 24.05. Unlike scontrol, slurmd says so with no config and no controller."""
    program = _slurmd(conf) or shutil.which("scontrol")
    return programs.release(program, conf.path) if program else None


def is_at_least(conf: SlurmConf, release: str) -> bool:
    """False also if there is no telling."""
    return (slurm_release(conf) or "") >= release


def _plugin_folders(conf: SlurmConf) -> list[str]:
    if named := conf.get("PluginDir"):
        return named.split(":")
    # The default is compiled in: lib/slurm, lib64/slurm, or on Debian lib/ARCH/slurm[-wlm].
    program = os.path.realpath(_slurmd(conf) or "/usr/sbin/slurmd")
    prefix = glob.escape(os.path.dirname(os.path.dirname(program)))
    places = ("lib*/slurm", "lib/*/slurm", "lib/*/slurm-wlm")
    return [folder for place in places for folder in glob.glob(f"{prefix}/{place}")]


def plugin_paths(conf: SlurmConf) -> list[str]:
    return [words[1] for words in _plugins(conf)]


def _plugins(conf: SlurmConf) -> list[list[str]]:
    """The words of each line that lists a plugin."""
    beside = os.path.join(os.path.dirname(conf.path), "plugstack.conf")
    lines = _plugstack(conf.get("PlugStackConfig") or beside)
    return [words for words in lines if words[1:] and words[0] != "include"]


def _plugstack(path: str, depth: int = 0) -> list[list[str]]:
    try:
        with open(path, errors="replace") as file:
            lines = [line.partition("#")[0].split() for line in file]
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return []
    for words in list(lines):
        if words[:1] == ["include"] and words[1:] and depth < 5:
            for included in sorted(glob.glob(os.path.join(os.path.dirname(path), words[1]))):
                lines += _plugstack(included, depth + 1)
    return lines


def _built_for(plugin: str) -> str | None:
    """Read from its bytes: only a Slurm process has the symbols that loading it would need."""
    try:
        data = files.read(os.path.realpath(plugin), 2**24)
    except OSError:  # the caller says that it is missing, or is no plugin
        return None
    found = re.search(rb"gpuhooks built for Slurm 0x([0-9a-f]{2})([0-9a-f]{2})", data)
    return f"{int(found[1], 16)}.{int(found[2], 16):02}" if found else None
