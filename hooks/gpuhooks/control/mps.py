"""A job's private MPS daemon. Its folder is made first and removed last, so it is the journal."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
from collections.abc import Sequence

from gpuhooks import files
from gpuhooks.control.claims import Claim, Claims, Site
from gpuhooks.deadline import Deadline
from gpuhooks.errors import Failure
from gpuhooks.gpu.mps import Daemon
from gpuhooks.slurm.membership import is_running, read_stat


def start(claims: Claims, claim: Claim, uuids: Sequence[str], deadline: Deadline) -> dict[str, str]:
    """Return the variables that the job's tasks need."""
    stop(claims, claim.id, claim.site, deadline.part(0.3))  # one that a killed worker started
    folder = files.make_folder(f"{claims.layout.mps}/{claim.id}", 0o700)
    try:
        pid = Daemon(folder, claim.site.simulation).start(uuids, deadline)
        # The daemon's own PID file is world-writable, so it is believed only until this point.
        files.write(f"{claims.folder(claim.id)}/mps.pid", f"{pid} {read_stat(pid).start_ticks}")
        # So is its socket: the folder has to keep other users out.
        files.set_acl(folder, files.Readers(claim.job.uid), 0o5)
        if not claims.is_live(claim.id):
            raise Failure("the job has ended")
    except (Failure, OSError):
        stop(claims, claim.id, claim.site, Deadline(0.5))
        raise
    return {"CUDA_MPS_PIPE_DIRECTORY": folder}


def stop(claims: Claims, claim_id: str, site: Site, deadline: Deadline) -> None:
    folder = f"{claims.layout.mps}/{claim_id}"
    if not os.path.isdir(folder):
        return
    with contextlib.suppress(Failure):
        Daemon(folder, site.simulation).quit(deadline.part(0.6))
    with contextlib.suppress(OSError, ValueError):
        pid, ticks = map(int, files.read(f"{claims.folder(claim_id)}/mps.pid", 100).split())
        if not deadline.part(0.5).poll(lambda: not is_running(pid, ticks)):
            os.killpg(os.getpgid(pid), signal.SIGKILL)  # it was given a session, servers and all
    shutil.rmtree(folder)
