"""Submits a user's script with GPU requests added, as that user, and follows the jobs."""

from __future__ import annotations

import functools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence

from gpuhooks.system.errors import Failure, InputError

ENDED = frozenset((
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
))  # fmt: skip


def _run(argv: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    # SQUEUE_* variables would filter the jobs.
    usual = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    done = subprocess.run(
        argv,
        env={**usual, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,  # after Ctrl-C we must still learn the id of a new job
    )
    if done.returncode:
        raise Failure(f"{argv[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def directives(script: str) -> list[str]:
    """The words of the #SBATCH lines, which sbatch reads up to the first command."""
    words: list[str] = []
    for number, line in enumerate(script.split("\n"), 1):
        if line.startswith("#SBATCH"):
            lexer = shlex.shlex(line.removeprefix("#SBATCH"), posix=True)
            lexer.whitespace_split, lexer.escapedquotes = True, "\"'"
            try:
                words += lexer
            except ValueError as error:
                raise InputError(f"line {number} of the script: {str(error).lower()}") from None
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    return words


def option(words: Sequence[str], name: str, shortest: str, letter: str = "") -> str | None:
    """An option's last value. sbatch takes any beginning of a name that no other name has."""
    found = None
    for word, following in zip(words, [*words[1:], ""]):
        given, equals, value = word.partition("=")
        if given.startswith(shortest) and name.startswith(given):
            found = value if equals else following
        elif letter and word.startswith(letter):
            found = word[2:] or following
    return found


class Sbatch:
    def __init__(self, command: Sequence[str], script: str, options: Sequence[str]) -> None:
        self._command, self._options = command, options
        words = [*directives(script), *options]
        if option(words, "--array", "--ar", "-a") or {"hetjob", "packjob", ":"} & set(words):
            raise InputError("a run of a sweep is one plain job: not an array, nor heterogeneous")
        if option(words, "--clusters", "--cluster", "-M"):
            raise InputError("a sweep can't follow jobs on another cluster: submit it from there")
        self._comment = option(words, "--comment", "--com")
        self._has_output = option(words, "--output", "--ou", "-o") or os.getenv("SBATCH_OUTPUT")
        if not shutil.which("sbatch"):
            raise InputError("there is no sbatch here: add --local to run on this machine's GPUs")

    @functools.cached_property
    def _help(self) -> str:
        return _run(["sbatch", "--help"])

    def argv(self, requests: Mapping[str, str], output: str, more: Sequence[str]) -> list[str]:
        """With the plugin it must be options, since one in the script would outrank a comment."""
        ours, words = [], []
        for name, value in requests.items():
            if f"--{name}=" in self._help:  # an older plugin lacks some
                ours.append(f"--{name}={value}")
            else:
                words.append(f"{name}={value}")
        if words:  # ours replaces the user's; in a comment, later words win
            ours.append("--comment=" + " ".join(filter(None, [self._comment, *words])))
        if not self._has_output:
            ours.append(f"--output={output}")
        return ["sbatch", "--parsable", *self._options, *ours, *more, *self._command]


def submit(argv: Sequence[str], env: Mapping[str, str]) -> str:
    output = _run(argv, env)
    if not (match := re.search(r"(?m)^(\d+)(;.*)?$", output)):
        raise Failure(f"sbatch gave no job id, but: {' '.join(output.split())}")
    return match[1]


def queue(job_ids: Collection[str]) -> dict[str, tuple[str, str]]:
    """The state and nodes of those of the caller's jobs that the controller still remembers."""
    if not job_ids:
        return {}
    output = _run(["squeue", "-ah", "-tall", f"--user={os.getuid()}", "-o", "%A|%T|%N"])
    rows = (line.split("|") for line in output.splitlines())
    return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3 and row[0] in job_ids}
