"""Starts our Python, isolated from the environment, in the hooks or in the background."""

from __future__ import annotations

import functools
import importlib.util
import os
import subprocess
import sys

import gpuhooks
from gpuhooks.system import systemd
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import LINKS, Layout

_NEEDED = ("pynvml", "psutil", "yaml", "structlog", "typing_extensions")  # on a node


@functools.cache
def libraries() -> list[str]:
    folders = [os.path.dirname(gpuhooks.__path__[0])]
    for name in _NEEDED:
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            package = spec.submodule_search_locations is not None
            folders.append(
                os.path.dirname(os.path.dirname(spec.origin) if package else spec.origin)
            )
    return list(dict.fromkeys(os.path.abspath(LINKS.get(path, path)) for path in folders))


def python_command(python: str = sys.executable) -> list[str]:
    """-IS leaves out PYTHON* variables, the working folder and site-packages, so ours are named."""
    code = f"import sys; sys.path += {libraries()!r}; from gpuhooks.entry.main import main; main()"
    return [python, "-IS", "-c", code]


def detached(
    role: str, layout: Layout, *arguments: str, piped: bool = False
) -> subprocess.Popen[bytes]:
    """Slurm waits for a hook's output to close and then kills its process group: leave both."""
    return subprocess.Popen(
        [*python_command(), role, layout.root, layout.node, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if piped else subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        cwd="/",
        start_new_session=True,
    )


def service(role: str, layout: Layout, deadline: Deadline) -> str | None:
    """Start a long-lived helper outside slurmd's cgroup where systemd runs, else detached.

    If systemd runs and would not start it, return why.
    """
    refusal = None
    if os.geteuid() == 0 and os.path.isdir("/run/systemd/system"):
        passed = [name for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ]
        if systemd.start(role, layout, passed, deadline):
            return None
        command = [
            "systemd-run",
            "--quiet",
            "--collect",
            # The one before may still be on its way out, so the name is never the same.
            f"--unit=gpuhooks-{role}-{layout.node}-{os.urandom(4).hex()}",
            f"--description=gpuhooks {role}",
            "--property=KillMode=process",
            *(f"--setenv={name}={os.environ[name]}" for name in passed),
            *python_command(),
            *(role, layout.root, layout.node),
        ]
        try:
            subprocess.run(command, capture_output=True, timeout=deadline.left(), check=True)
        except subprocess.CalledProcessError as error:
            refusal = os.fsdecode(error.stderr).strip() or f"exit status {error.returncode}"
        except (OSError, subprocess.TimeoutExpired) as error:
            refusal = str(error)
        else:
            return None
    detached(role, layout)
    return refusal
