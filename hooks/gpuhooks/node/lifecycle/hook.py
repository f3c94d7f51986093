"""One run of the Prolog or the Epilog."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpuhooks.node.control.claims import claim_id
from gpuhooks.node.site import Site
from gpuhooks.slurm.job import Job
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import read_stat
from gpuhooks.system.watchdog import Result

if TYPE_CHECKING:
    from gpuhooks.policy.config import Config


@dataclass(frozen=True)
class Hook:
    layout: Layout
    job: Job
    born: int  # when the launcher started, in clock ticks since boot
    env: Mapping[str, str]
    config_path: str | None = None
    given: tuple[Config, Site] | None = None  # by `gpuhooks run`, in place of the node's
    started_at: float = field(default_factory=time.time)
    started: float | None = None  # on the monotonic clock; None: the hook starts when it is run

    @classmethod
    def from_launcher(cls, root: str, launcher_pid: str, config_path: str) -> Hook:
        job = Job.from_env(os.environ)
        born = read_stat(int(launcher_pid)).start_ticks
        # Python's own start counts against the deadline. A chained script's time does not.
        age_s = boot_time() - read_stat(os.getpid()).start_ticks / os.sysconf("SC_CLK_TCK")
        layout, started = Layout(root, job.node), time.monotonic() - age_s
        return cls(layout, job, born, os.environ, config_path or None, started=started)

    @property
    def claim_id(self) -> str:
        return claim_id(self.job.id, self.born)

    def print(self, result: Result) -> None:
        """slurmd logs this if the hook fails, or at debug2."""
        for line in result.said:
            print(f"gpuhooks: job {self.job.id}: {line}", file=sys.stderr, flush=True)
