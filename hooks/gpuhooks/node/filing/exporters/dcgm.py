"""dcgm-exporter's job mapping: a file for each GPU or MIG instance, with a job id on each line."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from gpuhooks.node.control.claims import Claim, split_id
from gpuhooks.system import files


def write_mapping(folder: str, claims: Mapping[str, Claim | None]) -> None:
    """Make the folder say what the live claims do. A torn claim keeps the GPUs that it had."""
    files.make_folder(folder)
    present = {
        name: _read(f"{folder}/{name}")
        for name in files.names_in(folder)
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", name)
    }
    wanted: dict[str, set[str]] = {}
    for claim_id, claim in claims.items():
        job_id = split_id(claim_id)[0]
        kept = (name for name, text in present.items() if job_id in text.split())
        for name in _names(claim) if claim else kept:
            wanted.setdefault(name, set()).add(job_id)
    for name in present.keys() - wanted.keys():
        files.remove(f"{folder}/{name}")
    for name, jobs in wanted.items():
        text = "".join(f"{job}\n" for job in sorted(jobs, key=lambda job: (len(job), job)))
        if text != present.get(name):
            files.write(f"{folder}/{name}", text, mode=0o644)
    for name in os.listdir(folder):
        if re.fullmatch(r"\.[0-9]+(\.[0-9]+){1,2}", name):  # what a killed writer left
            files.remove(f"{folder}/{name}")


def _names(claim: Claim) -> Iterator[str]:
    if claim.job.runner_pid:  # `gpuhooks run` is no job of Slurm's
        return
    for gpu in claim.gpus:
        if gpu.gpu_instance_ids:
            yield from (f"{gpu.nvml_index}.{instance}" for instance in gpu.gpu_instance_ids)
        elif gpu.nvml_index is not None:
            yield str(gpu.nvml_index)


def _read(path: str) -> str:
    try:
        return os.fsdecode(files.read(path, 2**20))
    except OSError:  # it is no file of ours, and is about to be replaced or removed
        return ""
