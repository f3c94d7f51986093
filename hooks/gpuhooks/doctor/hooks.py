"""Checks of slurm.conf, the launchers that it names, and the SPANK plugin."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import subprocess
from collections.abc import Iterator

from gpuhooks import files
from gpuhooks.doctor.result import FAIL, OK, WARN, Result
from gpuhooks.entry import launchers
from gpuhooks.entry.site_config import check_trusted
from gpuhooks.errors import InputError
from gpuhooks.slurm.conf import SlurmConf

_MARGIN_S = 2


def unreachable_by_users(path: str) -> str | None:
    """The first part of `path` that is closed to other users, if any is."""
    step = os.path.realpath(path)
    while step != "/":
        if os.path.exists(step) and not os.stat(step).st_mode & 0o001:
            return step
        step = os.path.dirname(step)
    return None


def our_launchers(conf: SlurmConf, key: str) -> dict[str, dict[str, str]]:
    paths = [path for line in conf.all(key) for path in glob.glob(line)]
    return {path: settings for path in paths if (settings := launchers.settings_of(path))}


def check_launchers(conf: SlurmConf, root: str) -> Iterator[Result]:
    for name, key in launchers.SLURM_KEYS.items():
        ours, theirs = our_launchers(conf, key), conf.get(key)
        if not ours:
            chain = f" --chain-{name} {theirs}" if theirs and os.path.exists(theirs) else ""
            message = f"{theirs} is not a launcher of ours" if theirs else "it is not in slurm.conf"
            fix = f"run `gpuhooks setup DIR{chain}` and put its {key} line in {conf.path}"
            yield Result(WARN if name == "task-epilog" else FAIL, key, message, fix)
        for path, settings in ours.items():
            problems = [Result(FAIL, key, *found) for found in _faults(name, path, settings, root)]
            yield from problems or [Result(OK, key, path)]
        if key == "Epilog" and ours and not _runs_first(conf, key, ours):
            message = "another epilog runs before ours; if it fails, Slurm skips ours"
            yield Result(WARN, key, message, "list ours alone, with --chain-epilog for the other")


def _runs_first(conf: SlurmConf, key: str, ours: dict[str, dict[str, str]]) -> bool:
    order = [path for line in conf.all(key) for path in sorted(glob.glob(line), reverse=True)]
    return order[0] in ours


def _faults(name: str, path: str, settings: dict[str, str], root: str) -> Iterator[tuple[str, str]]:
    again = f"run `gpuhooks setup {os.path.dirname(path)}` again"
    with open(path) as file:
        text = file.read()
    if not re.search(rf"main\(\)' {name.replace('-', '_')} ", text):
        yield f"{path} is the launcher of another hook", f"name the file called {name}"
    if settings["root"] != root:
        yield f"it keeps its state under {settings['root']}", f"add --root {settings['root']}"
    code = re.findall(r"'(/[^'\"]*)'", text.partition("sys.path += ")[2].partition("]")[0])
    programs = [program for program in (path, settings["python"], settings["chained"]) if program]
    for needed in programs + code:
        if not os.access(needed, os.X_OK):
            yield f"{needed} is missing or not executable", again
        elif name.startswith("task") and (closed := unreachable_by_users(needed)):
            yield f"users can't reach {needed}", f"chmod o+rx {closed}, or install elsewhere"
        elif not name.startswith("task"):
            try:
                check_trusted(needed)
            except InputError as error:
                yield f"root runs it, but {error}", "chown root and chmod go-w that path"


def check_flags(conf: SlurmConf, deadline_s: float, sets_clocks: bool) -> Iterator[Result]:
    flags = conf.prolog_flags
    at_allocation = flags & {"alloc", "contain", "x11", "nohold", "forcerequeueonfail", "runinjob"}
    if "runinjob" in flags:
        message = "with RunInJob the hooks only observe, and see no exit codes"
        yield Result(FAIL, "PrologFlags", message, "replace RunInJob with Contain")
    elif at_allocation and "deferbatch" in flags:
        yield Result(OK, "PrologFlags", conf.get("PrologFlags") or "")
    else:
        wanted = [conf.get("PrologFlags"), not at_allocation and "Alloc"]
        wanted.append("deferbatch" not in flags and "DeferBatch")
        message = "a job may start before all its nodes' GPUs are set"
        fix = f"set PrologFlags={','.join(flag for flag in wanted if isinstance(flag, str))}"
        yield Result(FAIL, "PrologFlags", message, fix)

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
    folder = os.path.dirname(conf.path)
    lines = _plugstack(conf.get("PlugStackConfig") or os.path.join(folder, "plugstack.conf"))
    ours = [words for words in lines if words[1:] and os.path.basename(words[1]) == "gpuhooks.so"]
    if not ours:
        yield Result(OK, "SPANK", "the plugin is not listed; requests go in --comment")
    for need, path, *_ in ours:
        if need != "optional":
            message = "a required plugin stops slurmd and sbatch after a Slurm upgrade"
            yield Result(FAIL, "SPANK", message, "list it as optional in plugstack.conf")
        places = [os.path.join(top, path) for top in (conf.get("PluginDir") or "").split(":")]
        built = _built_for(next(filter(os.path.exists, places), path))
        running = _output("scontrol", "--version") or _output("slurmd", "-V")
        release = re.search(r"\d+\.\d+", running)
        rebuild = "rebuild it with `make -C hooks/spank`, against this Slurm's spank.h"
        if built is None:
            yield Result(FAIL, "SPANK", f"{path} is missing or is not a plugin", rebuild)
        elif release is None:
            yield Result(WARN, "SPANK", "Slurm's version is unknown", "put scontrol on the PATH")
        elif release[0] != built:
            yield Result(
                FAIL, "SPANK", f"it is for Slurm {built}, and this is {release[0]}", rebuild
            )
        else:
            yield Result(OK, "SPANK", f"{path}, built for Slurm {built}")


def _plugstack(path: str, depth: int = 0) -> list[list[str]]:
    try:
        with open(path, errors="replace") as file:
            lines = [line.partition("#")[0].split() for line in file]
    except OSError:
        return []
    for words in list(lines):
        if words[:1] == ["include"] and words[1:] and depth < 5:
            for included in sorted(glob.glob(os.path.join(os.path.dirname(path), words[1]))):
                lines += _plugstack(included, depth + 1)
    return lines


def _built_for(plugin: str) -> str | None:
    """Read from its bytes: only a Slurm process has the symbols that loading it would need."""
    with contextlib.suppress(OSError):
        data = files.read(os.path.realpath(plugin), 2**24)
        if found := re.search(rb"gpuhooks built for Slurm 0x([0-9a-f]{2})([0-9a-f]{2})", data):
            return f"{int(found[1], 16)}.{int(found[2], 16):02}"
    return None


def _output(*argv: str) -> str:
    try:
        return subprocess.run(argv, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
