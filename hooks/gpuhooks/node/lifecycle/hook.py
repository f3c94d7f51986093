"""One run of the Prolog or the Epilog."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpuhooks.node.control.claims import claim_id
from gpuhooks.node.site import CONFIG_S, Site, site_for
from gpuhooks.slurm.job import Job
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout
from gpuhooks.system.watchdog import Result

if TYPE_CHECKING:
    from gpuhooks.policy.config import Config
    from gpuhooks.policy.loader import Loaded

NO_DRIVER = 3  # a Prolog's status under `gpuhooks run`, beside the exit codes of errors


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

    @property
    def claim_id(self) -> str:
        return claim_id(self.job.id, self.born)

    @property
    def positions(self) -> list[int]:
        """Of the job's GPUs in slurmd's list, for when nothing more can be learnt of them."""
        numbers = self.job.gpus.split(",")
        return list(dict.fromkeys(int(n) for n in numbers if n.isascii() and n.isdecimal()))

    def load_config(self, deadline: Deadline) -> Loaded:
        from gpuhooks.policy.loader import Loaded, load  # an Epilog mostly does without

        if self.given:
            return Loaded(self.given[0])
        return load(self.layout, self.job.slurm_conf, self.config_path, deadline.within(CONFIG_S))

    def site_for(self, config: Config) -> Site:
        if self.given:
            return self.given[1]
        site = site_for(config, self.layout, for_hook=True)
        site.slurm_conf = self.job.slurm_conf
        return site

    def print(self, result: Result) -> None:
        """slurmd logs this if the hook fails, or at debug2."""
        for line in result.said:
            print(f"gpuhooks: job {self.job.id}: {line}", file=sys.stderr, flush=True)
