"""Reads and sets the AdminComment of jobs in the accounting database."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence

from gpuhooks.records.admin_comment import JobFigures
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import FORMAT, Summary
from gpuhooks.slurm import job_rows, programs
from gpuhooks.slurm.clients import Clients
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.slurm.job_rows import JobRow
from gpuhooks.system.data import dataclass
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_COLUMNS = ("User", "Account", "Partition", "AdminComment")
_LOWER_CASING = "22.05"
_LIBRARY_CALL = os.path.join(os.path.dirname(__file__), "libslurm_2205.py")


@dataclass
class Commented:
    row: JobRow
    user: str
    account: str
    partition: str
    comment: str


def has_slurmdbd(conf: SlurmConf) -> bool:
    return "slurmdbd" in (conf.get("AccountingStorageType") or "").lower()


def read(clients: Clients, selection: Sequence[str]) -> list[Commented]:
    """The rows that these options of sacct select, the oldest first."""
    found = job_rows.accounted_with(clients, selection, _COLUMNS)
    return [Commented(row, *(fields[name] for name in _COLUMNS)) for row, fields in found]


def label(row: JobRow) -> str:
    """The own id of an array or a heterogeneous job would select all its parts."""
    if row.array_job_id:
        return f"{row.array_job_id}_{row.array_task_id}"
    return f"{row.het_job_id}+{row.het_job_offset}" if row.het_job_id else row.job_id


def as_summary(found: Commented, figures: JobFigures) -> Summary:
    """What the row says of the job, as a record with no node and no figures."""
    row = found.row
    shared = {name: value for name, value in vars(row).items() if name in vars(SlurmFacts())}
    facts = SlurmFacts(**{name: value for name, value in shared.items() if value is not None})
    facts.memory_mib = row.memory_mib
    if figures.is_ours:  # each size of a resized job has a row
        facts.elapsed_s = figures.elapsed_s
    summary = Summary(
        format=FORMAT,
        job_id=row.job_id,
        attempt=figures.attempt,
        node="",
        uid=row.uid or 0,
        gid=0,
        user=printable(found.user),
        started_at=figures.started_at or row.started_at or 0,
        started_boot_s=0,
        cluster=row.cluster,
        partition=printable(found.partition) or None,
        account=printable(found.account) or None,
        node_count=row.node_count or 1,
    )
    summary.learn(facts)
    return summary


def write(clients: Clients, row: JobRow, value: str) -> None:
    """It lands on the job's newest row, whichever attempt that is. It must hold no quotes."""
    if library := library_instead_of_sacctmgr(clients):
        call = [sys.executable, "-IS", _LIBRARY_CALL, library, row.cluster, label(row), value]
        clients.run_program("Slurm's library", call)
    else:
        where = ("where", f"cluster={row.cluster}", f"jobid={label(row)}")
        clients.run("sacctmgr", "-i", "modify", "job", *where, "set", f"AdminComment={value}")


def library_instead_of_sacctmgr(clients: Clients) -> str | None:
    """The library of a sacctmgr that would turn the value to lower case, which destroys it."""
    sacctmgr = programs.find("sacctmgr", clients.slurm_conf)
    if not (release := programs.release(sacctmgr, clients.slurm_conf)):
        raise Failure(f"`{sacctmgr} -V` fails")
    if release != _LOWER_CASING:
        return None
    # With this variable the loader lists a program's libraries, and does not start it.
    listed = clients.run("sacctmgr", variables={"LD_TRACE_LOADED_OBJECTS": "1"})
    if not (found := re.search(r"\blibslurm(?:full)?\.so\S* => (/.+) \(0x", listed)):
        raise Failure(f"{sacctmgr} turns values to lower case, and has no shared libslurm")
    return found[1]
