"""Turns the systemd units on and off. Without a package it also installs them."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from gpuhooks.admin.enable.plan import Change, Plan, read
from gpuhooks.slurm.conf import find_slurm_conf
from gpuhooks.system import systemd
from gpuhooks.system.errors import Failure

_MARK = "# Written by `gpuhooks enable`, and removed by `gpuhooks disable`.\n"
_SHIPPED = Path(__file__).parent.with_name("units")
_SERVICES = ("gpuhooks-recover.service", "gpuhooks-prune.service")
_FILES = sorted({*systemd.UNITS, *_SERVICES})
_TIMERS = [name for name in systemd.UNITS if name.endswith(".timer")]
_TIMEOUT_S = 120


def turn_on(plan: Plan, root: str, slurm_conf: str) -> None:
    if not shutil.which("systemctl"):
        plan.notes.append(
            "there is no systemd here: have cron run `gpuhooks recover` at boot and every ten "
            "minutes, and `gpuhooks prune` daily"
        )
        return
    before = len(plan.changes)
    for path, text in _wanted_files(root, slurm_conf).items():
        if text is not None and (_is_ours(path) or not os.path.lexists(path)):
            plan.write(path, _MARK + text)
        elif _is_ours(path):
            plan.remove(path)
    _reload_if(len(plan.changes) > before, plan, root)
    states = {name: _ask(root, "is-enabled", name) for name in systemd.UNITS}
    if masked := [name for name, state in states.items() if state.startswith("masked")]:
        plan.notes.append(f"masked, and so left off: {', '.join(masked)}")
    off = [name for name, state in states.items() if state != "enabled" and name not in masked]
    _order(plan, root, "enable", off)
    if systemd.is_running(root):
        timers = [name for name in _TIMERS if name not in masked]
        _order(plan, root, "start", [t for t in timers if _ask(root, "is-active", t) != "active"])


def turn_off(plan: Plan, root: str) -> None:
    if not shutil.which("systemctl"):
        return
    if systemd.is_running(root):
        active = [name for name in systemd.UNITS if _ask(root, "is-active", name).startswith("act")]
        _order(plan, root, "stop", active)
    on = [name for name in systemd.UNITS if _ask(root, "is-enabled", name) == "enabled"]
    _order(plan, root, "disable", on)
    ours = list(filter(_is_ours, _wanted_files(root, "")))
    for path in ours:
        plan.remove(path)
    _reload_if(bool(ours), plan, root)


def _wanted_files(root: str, slurm_conf: str) -> dict[str, str | None]:
    """None for a file that this installation does without."""
    folder = os.path.join(root, "etc/systemd/system")
    wanted: dict[str, str | None] = dict.fromkeys(f"{folder}/{name}" for name in _FILES)
    if not (systemd.from_package() and root == "/"):
        for path in wanted:
            text = (_SHIPPED / os.path.basename(path)).read_text()
            wanted[path] = text.replace("/usr/bin/gpuhooks", _command())
    variables = [f"SLURM_CONF={slurm_conf}"] if slurm_conf != find_slurm_conf({}) else []
    variables += [f"GPUHOOKS_ROOT={root}"] if root != "/" else []
    text = f"[Service]\nEnvironment={' '.join(map(_quoted, variables))}\n"
    for name in _SERVICES:
        wanted[f"{folder}/{name}.d/enable.conf"] = text if variables else None
    return wanted


def _command() -> str:
    """Ours, with no PATH to find it by."""
    program = os.path.realpath(sys.argv[0])
    if os.path.basename(program) == "gpuhooks":
        return _quoted(program)
    return f"{_quoted(sys.executable)} -m gpuhooks"


def _quoted(word: str) -> str:
    escaped = re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%").replace("\n", "\\n")
    return escaped if re.fullmatch(r"[\w/.=+-]+", word, re.ASCII) else f'"{escaped}"'


def _is_ours(path: str) -> bool:
    """A masked unit is a link to /dev/null."""
    return os.path.isfile(path) and (read(path) or "").startswith(_MARK)


def _reload_if(changed: bool, plan: Plan, root: str) -> None:
    if changed and systemd.is_running(root):
        plan.changes.append(Change("reload systemd's units", lambda: _do(root, "daemon-reload")))


def _order(plan: Plan, root: str, verb: str, names: list[str]) -> None:
    if names:
        plan.changes.append(Change(f"{verb} {', '.join(names)}", lambda: _do(root, verb, *names)))


def _ask(root: str, *words: str) -> str:
    return _systemctl(root, *words).stdout.strip()


def _do(root: str, *words: str) -> None:
    if (done := _systemctl(root, *words)).returncode:
        raise Failure(f"`systemctl {words[0]}` failed: {' '.join(done.stderr.split())}")


def _systemctl(root: str, *words: str) -> subprocess.CompletedProcess[str]:
    """Under another root it only edits the links there."""
    argv = ["systemctl", *([] if root == "/" else [f"--root={root}"]), *words]
    try:
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"`systemctl {words[0]}` had no answer after {_TIMEOUT_S} s") from None
