"""Which part of its GPUs a job has, on a node that offers them as gres/shard."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gpuhooks.records.summary import GpuRecord
from gpuhooks.slurm import hostlist
from gpuhooks.slurm.clients import Clients
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.slurm.gres import NodeGres, read_gres
from gpuhooks.slurm.job_rows import JobRow
from gpuhooks.system.data import dataclass, field

# As in gres:shard:4, gres/shard:a100=4 or shard:4(IDX:0). With no count, it is one.
_SHARDS = re.compile(r"(?:^|[,:/])shard(?::[^,:=(]*[^0-9,:=(][^,:=(]*)?(?:[:=]([0-9]+))?(?=$|[,(])")
_OF_NODES = re.compile(r"(?m)^ +Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)$")


@dataclass
class Given:
    count: int  # 0: the job has whole GPUs
    offered: list[int] = field(default_factory=list)  # by each GPU that it has a part of
    is_spread: bool = False  # Slurm 22.05 spreads them evenly, whatever gres.conf says


def are_offered(conf: SlurmConf, node: str) -> bool:
    entry = conf.node(node)  # a dynamic node may offer any of GresTypes
    offer = conf.get("GresTypes") if entry is None else entry.get("gres")
    return "shard" in (offer or "").lower()


def given(clients: Clients, row: JobRow, node: str) -> Given | None:
    """None if Slurm no longer says. Only while the job runs does it tell each node's number."""
    named = [row.allocated, *(row.requested or {}).values()]
    if not any(map(_SHARDS.search, named)):
        return Given(0) if row.requested is not None or "gres/gpu" in row.allocated else None
    if row.state in ("RUNNING", "SUSPENDED") and (found := _on_node(clients, row.job_id, node)):
        return found
    requested = row.requested or {}
    per_job = row.node_count == 1 and (
        _count(row.allocated) or _count(requested.get("tres-per-job", ""))
    )
    count = per_job or _count(requested.get("tres-per-node", ""))
    return Given(count) if count else None


def shares(its: Given, gpus: Sequence[GpuRecord], conf: SlurmConf, node: str) -> dict[str, float]:
    """By UUID. Empty if there is no telling how many shards the GPUs have."""
    part = 1.0
    if its.count:
        offered = its.offered or [
            _offered_by(gpu, read_gres(conf, node), its.is_spread) for gpu in gpus
        ]
        if not all(offered) or not offered:
            return {}
        part = min(1, its.count / sum(offered))
    return {gpu.uuid: part * (gpu.mig_share or 1) for gpu in gpus}


def _count(tres: str) -> int:
    """The accounting lists typed shards twice: with their type, and without."""
    return max((int(number or 1) for number in _SHARDS.findall(tres)), default=0)


def _on_node(clients: Clients, job_id: str, node: str) -> Given | None:
    """A job's name or comment can forge such a line, so there must be only one."""
    text = clients.run("scontrol", "--details", "show", "job", job_id)
    # An array's own id, or a heterogeneous job's, shows all its parts.
    starts = [match.start() for match in re.finditer(r"(?m)^JobId=", text)]
    parts = [text[start:end] for start, end in zip(starts, [*starts[1:], None])]
    own = [part for part in parts if part.startswith(f"JobId={job_id} ")]
    found = [
        # A newer Slurm shows each GPU's part, as in shard:3(0/4,3/4), and an older one (IDX:1).
        Given(
            _count(gres),
            [int(n) for n in re.findall(r"[(,][1-9][0-9]*/([0-9]+)", gres)],
            "(IDX:" in gres,
        )
        for nodes, gres in _OF_NODES.findall("".join(own))
        if _count(gres) and hostlist.contains(nodes, node)
    ]
    return found[0] if len(found) == len(own) == 1 else None


def _offered_by(gpu: GpuRecord, gres: NodeGres, is_spread: bool) -> int:
    """0 if the files don't say for certain."""
    devices = sum(gres.counts.values()) if gres.counts else len(gres.devices)
    is_even = gres.shards_a_file in ([], gres.shards_a_file[:1] * devices)
    if not (devices and gpu.slurm_positions and (is_even or is_spread)):
        return 0
    # What is left over goes to the last ones.
    each, left_over = divmod(gres.shards, devices)
    return each + (gpu.slurm_positions[0] >= devices - left_over)
