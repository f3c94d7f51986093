"""Whether a job's GPUs on a node can have `gpu-clock=auto`, and on which terms."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhooks.hardware.device import Gpu
from gpuhooks.policy.config import Config
from gpuhooks.policy.limits import Unmet, allowed_clocks
from gpuhooks.policy.plan import Governing
from gpuhooks.policy.rules import Limit
from gpuhooks.slurm import hostlist
from gpuhooks.slurm.job import Job
from gpuhooks.system.errors import InputError

DEFAULT_SLOWDOWN = 0.05
_LOWEST = 0.4  # of the top clock. Below it, the voltage has long stopped falling.
_SWEEP = "find the best fixed clock with `gpuhooks sweep`"


def terms_for(
    config: Config, job: Job, gpus: Sequence[tuple[Gpu, Limit]], slowdown: float
) -> Governing:
    """Raise Unmet."""
    first = gpus[0][0]
    for gpu, _ in gpus:
        if gpu.gpm is None:
            raise Unmet(f"the saved list does not say if {gpu.name} has GPM counters: save it anew")
        if not gpu.gpm:
            raise Unmet(f"{gpu.name} has no GPM counters to tell a job's speed by: {_SWEEP}")
        if not (config.capture.gpm and config.capture.devices.matches(gpu)):
            raise Unmet(f"the site does not sample the GPM counters of {gpu.name}: {_SWEEP}")
        if not gpu.sm_clocks_mhz:
            raise Unmet(f"{gpu.name} does not list its clocks")
        if gpu.sm_clocks_mhz != first.sm_clocks_mhz:
            raise Unmet("the job's GPUs on a node get one clock, but they are of different models")
        if job.runner_pid and job.uid and not gpu.simulated:
            raise Unmet("only root can change a GPU's settings")
    allowed = [allowed_clocks(gpu.sm_clocks_mhz, gpu.name, limit) for gpu, limit in gpus]
    if not (clocks := sorted({*allowed[0]}.intersection(*allowed))):
        raise Unmet("the site's rules allow no one clock for all the job's GPUs on a node")
    clocks = [mhz for mhz in clocks if mhz >= _LOWEST * first.sm_clocks_mhz[-1]] or clocks[-1:]
    uuids, top = [gpu.uuid for gpu, _ in gpus], first.sm_clocks_mhz[-1]
    return Governing(uuids, clocks, top, slowdown, config.governor_window_s, _has_other_nodes(job))


def _has_other_nodes(job: Job) -> bool:
    if job.runner_pid:
        return False
    try:
        return bool(job.het_leader) or hostlist.count(job.nodelist or "") != 1
    except InputError:
        return True
