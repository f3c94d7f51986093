"""Sets an AdminComment with the call that Slurm 22.05's sacctmgr makes, but keeps its case.

    python -IS libslurm_2205.py LIBRARY CLUSTER JOB VALUE

It is a program of its own, since the library exits on a bad config and may wait for long.
The structures are those of slurmdb.h, which is the same in every 22.05.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_uint32, c_void_p

_JOB_FLAG_NOTSET, _NO_DEFAULT_USAGE = 1, 1 << 7


class JobCondition(ctypes.Structure):
    """slurmdb_job_cond_t. What we leave at zero has no name of Slurm's here."""

    _fields_ = (
        ("_accounts", c_void_p * 2),
        ("cluster_list", c_void_p),
        ("_constraints", c_void_p),
        ("_cpus", c_uint32 * 2),
        ("db_flags", c_uint32),
        ("_exit_code", c_uint32),
        ("flags", c_uint32),
        ("_names", c_void_p * 3),
        ("_nodes", c_uint32 * 2),
        ("_places", c_void_p * 6),
        ("step_list", c_void_p),
        ("_limits", c_uint32 * 2),
        ("_times", ctypes.c_long * 2),
        ("_users", c_void_p * 3),
    )


class JobRecord(ctypes.Structure):
    """The start of slurmdb_job_rec_t, which the library allocates."""

    _fields_ = (("account", c_char_p), ("admin_comment", c_char_p))


def set_comment(library: str, cluster: bytes, job: bytes, value: bytes) -> str | None:
    """Return what went wrong."""
    slurm = ctypes.CDLL(library, ctypes.RTLD_GLOBAL, use_errno=True)  # its plugins need its symbols
    slurm.slurm_strerror.restype = c_char_p
    slurm.slurmdb_create_job_rec.restype = ctypes.POINTER(JobRecord)
    for call in (slurm.slurm_list_create, slurm.slurmdb_connection_get, slurm.slurmdb_job_modify):
        call.restype = c_void_p
    slurm.slurm_init(None)

    clusters, jobs = (c_void_p(slurm.slurm_list_create(None)) for _ in range(2))
    slurm.slurm_list_append(clusters, cluster)
    if slurm.slurm_addto_step_list(jobs, ctypes.create_string_buffer(job)) != 1:
        return "that is not one job"  # with none, every job would be changed
    where = JobCondition(
        cluster_list=clusters, step_list=jobs, db_flags=_JOB_FLAG_NOTSET, flags=_NO_DEFAULT_USAGE
    )
    record = slurm.slurmdb_create_job_rec()
    record.contents.admin_comment = value

    connection = c_void_p(slurm.slurmdb_connection_get(None))
    is_changed = connection and slurm.slurmdb_job_modify(connection, ctypes.byref(where), record)
    if not is_changed or slurm.slurmdb_connection_commit(connection, c_bool(True)):
        return str(slurm.slurm_strerror(ctypes.get_errno()).decode())
    slurm.slurmdb_connection_close(ctypes.byref(connection))
    return None


if __name__ == "__main__":
    sys.exit(set_comment(sys.argv[1], *map(str.encode, sys.argv[2:5])))
