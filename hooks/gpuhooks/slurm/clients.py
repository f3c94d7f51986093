"""Runs Slurm's own commands, each with a time-out."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence

from gpuhooks.slurm import programs
from gpuhooks.system.data import dataclass
from gpuhooks.system.errors import Failure

TIMEOUT_S = 20.0
# The commands exit with 1 for any trouble, so only their words tell these apart.
_NO_SUCH_JOB = "Invalid job id"
_SILENCE = ("Unable to contact", "timed out", "Zero Bytes", "Communication", "Connection refused")


class Silent(Failure):
    """The daemon did not answer, so another try may help."""


class Refused(Failure):
    """The command ran, and failed."""


@dataclass(frozen=True)
class Clients:
    slurm_conf: str
    timeout_s: float = TIMEOUT_S
    by_path: bool = False  # for a command that someone has typed, whose PATH is right

    def run(self, name: str, *arguments: str, variables: Mapping[str, str] | None = None) -> str:
        """Return the output, which is empty if Slurm knows no such job."""
        program = name if self.by_path else programs.find(name, self.slurm_conf)
        return self.run_program(name, [program, *arguments], variables)

    def run_program(
        self, name: str, argv: Sequence[str], variables: Mapping[str, str] | None = None
    ) -> str:
        # A clean environment, as SQUEUE_* and SCANCEL_* variables would filter the jobs.
        env = {"PATH": os.environ.get("PATH", os.defpath), "SLURM_CONF": self.slurm_conf}
        if self.by_path and "LD_LIBRARY_PATH" in os.environ:  # as a module file sets it
            env["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
        try:
            done = subprocess.run(
                argv,
                env={**env, **(variables or {})},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=self.timeout_s,
            )
        except subprocess.TimeoutExpired:
            raise Silent(f"{name} had no answer after {self.timeout_s:g} s") from None
        except OSError as error:
            raise Failure(f"can't run {name}: {error.strerror}") from None
        complaint = " ".join(os.fsdecode(done.stderr).split())
        if any(words in complaint for words in _SILENCE) and not done.stdout:
            raise Silent(f"{name} failed: {complaint}")
        if done.returncode and _NO_SUCH_JOB not in complaint:
            raise Refused(f"{name} failed: {complaint}")
        return os.fsdecode(done.stdout)
