"""Checks of the launchers that slurm.conf names, and of all that they run."""

from __future__ import annotations

import functools
import glob
import os
import stat
import subprocess
from collections.abc import Iterator

from gpuhooks.admin.doctor.access import closed_to_users, hidden_from_caller
from gpuhooks.admin.doctor.result import AS_ROOT, FAIL, MAKE_TRUSTED, OK, WARN, Result
from gpuhooks.admin.doctor.slurm import slurm_release
from gpuhooks.admin.launchers import SLURM_KEYS, Written, settings_of
from gpuhooks.policy.trust import check_trusted
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.system.errors import InputError

_IMPORTS = "gpuhooks.node.lifecycle.start, gpuhooks.node.lifecycle.end, gpuhooks.node.filing.step"


def _lines_in_use(conf: SlurmConf, key: str) -> list[str]:
    lines = conf.all(key)
    if lines[1:] and (key.startswith("Task") or (slurm_release(conf) or "99") < "24.05"):
        return lines[-1:]
    return lines


def _scripts(conf: SlurmConf, key: str) -> list[str]:
    """In the order in which Slurm runs them."""
    lines = _lines_in_use(conf, key)
    return [path for line in lines for path in sorted(glob.glob(line), reverse=True) or [line]]


def our_launchers(conf: SlurmConf, key: str) -> dict[str, Written]:
    return {path: written for path in _scripts(conf, key) if (written := settings_of(path))}


def check_launchers(conf: SlurmConf, root: str) -> Iterator[Result]:
    for name, key in SLURM_KEYS.items():
        scripts, ours = _scripts(conf, key), our_launchers(conf, key)
        for lost in sorted(set(conf.all(key)) - set(_lines_in_use(conf, key))):
            message = f"Slurm takes only the last {key} line, so {lost} does not run"
            yield Result(WARN, key, message, f"keep ours alone, with --chain-{name} for the other")
        if not ours:
            yield _not_listed(conf, name, scripts)
        for path, written in ours.items():
            problems = [Result(level, key, *rest) for level, *rest in _faults(name, path, written)]
            if written.root != root:
                message = f"it keeps its state under {written.root}, and not {root}"
                problems.append(Result(FAIL, key, message, f"add --root {written.root}"))
            yield from problems or [Result(OK, key, path)]
        if key == "Epilog" and ours and scripts[0] not in ours:
            message = "another epilog runs before ours; if it fails, Slurm skips ours"
            yield Result(WARN, key, message, "list ours alone, with --chain-epilog for the other")


def _not_listed(conf: SlurmConf, name: str, scripts: list[str]) -> Result:
    key, chain = SLURM_KEYS[name], ""
    for path in scripts:
        if hidden_from_caller(path) or (os.path.exists(path) and not os.access(path, os.R_OK)):
            return Result(WARN, key, f"you may not read {path}", AS_ROOT)
    if not scripts:
        level, message = WARN if name == "task-epilog" else FAIL, "it is not in slurm.conf"
    elif not os.path.exists(scripts[-1]):
        level, message = FAIL, f"{scripts[-1]} does not exist"
    else:
        level = WARN if name == "task-epilog" else FAIL
        message, chain = (
            f"{scripts[-1]} is not a launcher of ours",
            f" --chain-{name} {scripts[-1]}",
        )
    fix = f"run `gpuhooks setup DIR{chain}` and put its {key} line in {conf.path}"
    return Result(level, key, message, fix)


def _faults(name: str, path: str, written: Written) -> Iterator[tuple[str, str, str]]:
    again = f"run `gpuhooks setup {os.path.dirname(path)}` again, with the same options"
    if written.name != name:
        yield FAIL, f"{path} is the launcher of another hook", f"name the file called {name}"
    sound = True
    for needed in filter(None, (path, *written.chained, written.python, *written.libraries)):
        if fault := _unusable(needed, by_users=name.startswith("task"), again=again):
            sound = False
            yield fault
    # Only what is trusted is run. The launchers hide this failure, to keep the node up.
    if sound and (why := _why_no_start(written.python, tuple(written.libraries))):
        yield FAIL, f"its Python can't load the hooks: {why}", f"reinstall gpuhooks, and {again}"


def _unusable(path: str, by_users: bool, again: str) -> tuple[str, str, str] | None:
    if hidden_from_caller(path) and not by_users:
        return WARN, f"you may not read {path}", AS_ROOT
    if by_users and (closed := closed_to_users(path, stat.S_IROTH | stat.S_IXOTH)):
        return FAIL, f"users can't reach {path}", f"chmod o+rx {closed}, or install elsewhere"
    if not os.path.exists(path):
        return FAIL, f"{path} is missing", f"put it back, or {again}"
    if not os.stat(path).st_mode & 0o111:
        return FAIL, f"{path} is not executable", f"chmod +x {path}"
    try:
        check_trusted(path)
    except InputError as error:
        return FAIL, f"{'every user' if by_users else 'root'} runs it, but {error}", MAKE_TRUSTED
    return None


@functools.cache
def _why_no_start(python: str, libraries: tuple[str, ...]) -> str | None:
    code = f"import sys; sys.path += sys.argv[1:]; import {_IMPORTS}"
    try:
        argv = [python, "-ISB", "-c", code, *libraries]
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if not done.returncode:
        return None
    return done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
