"""What any user may know of a claim: whose it is, and on which GPUs. For `ps` and `hold`."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import is_running

if TYPE_CHECKING:
    from gpuhooks.node.control.claims import Claim

# The file lies among the verdicts and is named like one, so it is removed with them.
_PREFIX = "public."


@dataclass
class PublicClaim:
    FORMAT = 1

    format: int
    uid: int
    claimed: list[str] = field(default_factory=list)  # UUIDs, but not of GPUs that it only watches
    nvml_indices: dict[str, int] = field(default_factory=dict)  # as seen from outside any job
    sluid: str | None = None
    runner_pid: int | None = None
    simulated: bool = False
    admin_gid: int | None = None  # as the Prolog knew it


def write(layout: Layout, claim: Claim) -> None:
    """With the claims lock held, and the claim live."""
    public = PublicClaim(
        format=1,
        uid=claim.job.uid,
        claimed=[gpu.uuid for gpu in claim.gpus if not gpu.passive],
        nvml_indices={
            uuid: gpu.nvml_index
            for uuid, gpu in claim.recorded_gpus.items()
            if gpu.nvml_index is not None
        },
        sluid=claim.job.sluid,
        runner_pid=claim.job.runner_pid,
        admin_gid=claim.site.admin_gid,
        simulated=claim.site.simulation is not None,
    )
    with contextlib.suppress(OSError):  # no reason to stop a job
        files.write(f"{layout.verdicts}/{_PREFIX}{claim.id}", schema.dumps(public), mode=0o644)


def read(layout: Layout) -> dict[str, PublicClaim]:
    """By job id."""
    found = {}
    try:
        names = [name for name in files.names_in(layout.verdicts) if name.startswith(_PREFIX)]
    except PermissionError:  # the state is another user's own
        return {}
    for name in names:
        try:
            claim = schema.read(PublicClaim, f"{layout.verdicts}/{name}", 2**16)
        except (FileNotFoundError, schema.Unreadable):
            continue
        job_id, _, born = name.removeprefix(_PREFIX).rpartition(".")
        # A killed `gpuhooks run` leaves its claim behind, and its PID to another.
        if claim.runner_pid is None or is_running(claim.runner_pid, int(born)):
            found[job_id] = claim
    return found
