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

_QUIT_S = 3.0  # a running Epilog keeps new jobs off the whole node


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
    daemon = Daemon(folder, site.simulation)
    process = _process(claims, claim_id, daemon)
    with contextlib.suppress(Failure, OSError):
        daemon.quit(deadline.part(0.6))

    def gone() -> bool:
        return process is None or not is_running(*process)

    if process and not Deadline(min(_QUIT_S, deadline.left() / 2)).poll(gone):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(os.getpgid(process[0]), signal.SIGKILL)  # its own session, servers and all
        deadline.poll(gone)
    with contextlib.suppress(FileNotFoundError):  # an eviction and a late Epilog may both be here
        shutil.rmtree(folder)


def _process(claims: Claims, claim_id: str, daemon: Daemon) -> tuple[int, int] | None:
    """The daemon's PID and start time."""
    with contextlib.suppress(OSError, ValueError):
        pid, ticks = map(int, files.read(f"{claims.folder(claim_id)}/mps.pid", 100).split())
        return pid, ticks
    # It never answered, or its starter was killed: the folder was not yet opened to the user.
    with contextlib.suppress(OSError):
        if (found := daemon.pid()) and daemon.is_process(found):
            return found, read_stat(found).start_ticks
    return None
