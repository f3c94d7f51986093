"""A job as the Prolog's and Epilog's variables describe it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from gpuhooks.system.data import dataclass, field
from gpuhooks.system.errors import InputError

OPTION_PREFIX = "SPANK_GPUHOOKS_"
DEFAULT_SLURM_CONF = "/etc/slurm/slurm.conf"


@dataclass(frozen=True)
class Job:
    id: str
    node: str
    uid: int
    gid: int
    user: str
    attempt: int = 0
    cluster: str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None  # Slurm passes it to hooks from 26.05
    reservation: str | None = None
    nodelist: str | None = None
    cpus_per_node: str | None = None
    het_leader: str | None = None
    sluid: str | None = None
    slurm_conf: str = DEFAULT_SLURM_CONF
    gpus: str = ""  # SLURM_JOB_GPUS: positions in slurmd's list, not minors or NVML indices
    cuda_visible_devices: str = ""
    gres_mps: bool = False
    mps_pct: int | None = None
    # Both are the user's text.
    comment: str = ""
    options: dict[str, str] = field(default_factory=dict)  # {"gpu-clock": "1320"}
    # `gpuhooks run` has no controller: its job lives as long as this process.
    runner_pid: int | None = None
    name: str | None = None  # of its command. Slurm does not tell a hook the name of a job

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Job:
        uid = _number(env, "SLURM_JOB_UID")
        leader = env.get("SLURM_HET_JOB_ID")
        mps_pct = env.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
        return cls(
            id=str(_number(env, "SLURM_JOB_ID")),
            node=node_name(env),
            uid=uid,
            gid=_number(env, "SLURM_JOB_GID"),
            user=env.get("SLURM_JOB_USER", str(uid)),
            attempt=_number(env, "SLURM_JOB_RESTART_COUNT", "0"),
            cluster=env.get("SLURM_CLUSTER_NAME"),
            partition=env.get("SLURM_JOB_PARTITION"),
            account=env.get("SLURM_JOB_ACCOUNT"),
            qos=env.get("SLURM_JOB_QOS"),
            reservation=env.get("SLURM_JOB_RESERVATION"),
            nodelist=env.get("SLURM_JOB_NODELIST", env.get("SLURM_NODELIST")),
            cpus_per_node=env.get("SLURM_JOB_CPUS_PER_NODE"),
            het_leader=leader and str(_number(env, "SLURM_HET_JOB_ID")),
            sluid=env.get("SLURM_JOB_SLUID"),
            slurm_conf=env.get("SLURM_CONF", DEFAULT_SLURM_CONF),
            gpus=env.get("SLURM_JOB_GPUS", ""),
            cuda_visible_devices=env.get("CUDA_VISIBLE_DEVICES", ""),
            gres_mps=mps_pct is not None,
            mps_pct=int(mps_pct) if mps_pct and re.fullmatch(r"[0-9]{1,3}", mps_pct) else None,
            comment=env.get("SLURM_JOB_COMMENT", ""),
            options={
                name[len(OPTION_PREFIX) :].lower().replace("_", "-"): value
                for name, value in env.items()
                if name.startswith(OPTION_PREFIX)
            },
        )


def node_name(env: Mapping[str, str]) -> str:
    return env.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]


def exit_status(env: Mapping[str, str]) -> tuple[int | None, int | None]:
    """The job's exit code or fatal signal, where the status that the Epilog is given tells it.

    A job that timed out or was cancelled has 0 there, and one whose node failed has 1.
    """
    raw = env.get("SLURM_JOB_EXIT_CODE", "")
    if not raw.isdecimal() or not 1 < int(raw) <= 0xFFFF:  # above is NO_VAL: there was no status
        return None, None
    return split_wait_status(int(raw))


def split_wait_status(status: int) -> tuple[int | None, int | None]:
    signal = status & 0x7F
    return (None, signal) if signal else (status >> 8, None)


def _number(env: Mapping[str, str], name: str, default: str = "") -> int:
    text = env.get(name, default)
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise InputError(f"{name} is {text!r}, not a number: was this hook started by slurmd?")
    return int(text)
