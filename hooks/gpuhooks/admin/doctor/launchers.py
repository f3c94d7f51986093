"""Checks of the launchers that slurm.conf names, and of all that they run."""

from __future__ import annotations

import functools
import os
import stat
import subprocess
from collections.abc import Iterable, Iterator

from gpuhooks.admin.conf_edit import hook_lines
from gpuhooks.admin.conf_edit.draft import Draft
from gpuhooks.admin.conf_edit.hook_lines import is_launcher, scripts_of
from gpuhooks.admin.doctor.access import closed_to_users, hidden_from_caller
from gpuhooks.admin.doctor.containers import why_no_task_prolog
from gpuhooks.admin.doctor.result import AS_ROOT, ENABLE, FAIL, MAKE_TRUSTED, OK, WARN, Result
from gpuhooks.admin.doctor.slurm import plugin_paths, slurm_release
from gpuhooks.admin.launchers import JOB_HOOKS, SLURM_KEYS, Written, settings_of
from gpuhooks.policy.trust import check_trusted
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.system.errors import InputError

_KEEPS = f"{ENABLE}, which keeps the site's scripts"
_IMPORTS = "gpuhooks.node.lifecycle.start, gpuhooks.node.lifecycle.end, gpuhooks.node.filing.step"


def _lines_in_use(conf: SlurmConf, key: str) -> list[str]:
    lines = conf.all(key)
    if lines[1:] and (key.startswith("Task") or (slurm_release(conf) or "99") < "24.05"):
        return lines[-1:]
    return lines


def _expanded(conf: SlurmConf, name: str, lines: Iterable[str]) -> list[str]:
    """In the order in which Slurm runs them."""
    beside = os.path.dirname(conf.path)
    return [path for line in lines if line for path in scripts_of(os.path.join(beside, line), name)]


def _scripts(conf: SlurmConf, key: str) -> list[str]:
    return _expanded(conf, key.lower(), _lines_in_use(conf, key))


def our_launchers(conf: SlurmConf, key: str) -> dict[str, Written]:
    return {path: written for path in _scripts(conf, key) if (written := settings_of(path))}


def check_launchers(conf: SlurmConf, root: str) -> Iterator[Result]:
    try:
        due = _without_us(conf)
    except InputError as error:
        due = {}
        yield Result(FAIL, "slurm.conf", str(error), f"correct that line, and {ENABLE}")
    for name, key in SLURM_KEYS.items():
        scripts, ours = _scripts(conf, key), our_launchers(conf, key)
        chained = [path for written in ours.values() for path in written.chained]
        running = [*scripts, *_expanded(conf, name, chained)]
        yield from _check_kept(conf, name, running, due.get(name, []))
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
            yield Result(WARN, key, message, f"{ENABLE}, which runs ours first")


def _without_us(conf: SlurmConf) -> dict[str, list[str]]:
    """By hook, the site's scripts and patterns that Slurm would run if our lines were out."""
    draft = Draft(conf.path, slurm_release(conf))
    hook_lines.undo_marks(draft)
    hook_lines.undo_by_hand(draft, lambda _: None)
    return {name: hook_lines.site_scripts(draft, name) for name in SLURM_KEYS}


def _check_kept(conf: SlurmConf, name: str, running: list[str], due: list[str]) -> Iterator[Result]:
    """It is a failure if one of the site's scripts has stopped because of us."""
    key = SLURM_KEYS[name]
    listed = [os.path.join(os.path.dirname(conf.path), line) for line in conf.all(key) if line]
    for line in dict.fromkeys([*listed, *due]):
        lost = [path for path in scripts_of(line, name) if path not in running]
        if not lost or is_launcher(line):
            continue
        why = f"Slurm takes only the last {key} line" if line in listed else "no launcher has it"
        message = f"{', '.join(lost)} {'do' if lost[1:] else 'does'} not run: {why}"
        if line in due:
            yield Result(FAIL, key, message, _KEEPS)
        else:
            yield Result(WARN, key, message, "delete its line, or call it from the last script")


def _not_listed(conf: SlurmConf, name: str, scripts: list[str]) -> Result:
    key, level = SLURM_KEYS[name], WARN if name == "task-epilog" else FAIL
    for path in scripts:
        if hidden_from_caller(path) or (os.path.exists(path) and not os.access(path, os.R_OK)):
            return Result(WARN, key, f"you may not read {path}", AS_ROOT)
    if (
        name == "task-prolog"
        and not scripts
        and (why := why_no_task_prolog(conf, plugin_paths(conf)))
    ):
        return Result(WARN, key, f"it is left out, since {why}", f"upgrade Slurm, and {ENABLE}")
    if not scripts:
        return Result(level, key, "it is not in slurm.conf", ENABLE)
    if not os.path.exists(scripts[-1]):
        fix = f"if it is ours, {ENABLE}; else put it back, or delete its line"
        return Result(FAIL, key, f"{scripts[-1]} does not exist", fix)
    message = f"{', '.join(_lines_in_use(conf, key))} is not a launcher of ours"
    return Result(level, key, message, _KEEPS)


def _faults(name: str, path: str, written: Written) -> Iterator[tuple[str, str, str]]:
    by_users = name not in JOB_HOOKS
    if written.name != name:
        yield FAIL, f"{path} is the launcher of another hook", f"name the file called {name}"
    if written.disabled:
        yield FAIL, f"{path} runs only the site's scripts, since `gpuhooks disable`", ENABLE
    if written.packaged and not written.python:
        yield FAIL, f"{written.packaged} is not there to run", f"install the package, or {ENABLE}"
    for script in (script for line in written.chained for script in scripts_of(line, name)):
        if fault := _unusable(script, by_users, "take it out of the site's hooks"):
            yield fault
    sound = bool(written.python)
    for needed in filter(None, (path, written.python, *written.libraries)):
        if fault := _unusable(needed, by_users, ENABLE):
            sound = False
            yield fault
    # Only what is trusted is run. The launchers hide this failure, to keep the node up.
    if sound and (why := _why_no_start(written.python, tuple(written.libraries))):
        yield FAIL, f"its Python can't load the hooks: {why}", f"reinstall gpuhooks, and {ENABLE}"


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
