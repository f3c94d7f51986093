"""Finds the processes of an ended job that are still on its GPUs, and may kill them."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from typing import TYPE_CHECKING

from gpuhooks.node.control.claims import Claim, split_id
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.site import config_now
from gpuhooks.records import store
from gpuhooks.records.summary import Note, Summary
from gpuhooks.slurm.membership import Snapshot
from gpuhooks.system.data import dataclass
from gpuhooks.system.deadline import Call, Deadline, TimedOut, calls_for, wait_for_most
from gpuhooks.system.errors import Failure
from gpuhooks.system.proc import GONE, Stat, is_running
from gpuhooks.system.text import printable

if TYPE_CHECKING:  # an Epilog whose GPUs are idle must not pay for importing it
    import psutil

_GRACE_S = 0.3  # for those that are on their way out already
_DYING_S = 5.0  # The driver takes seconds to free a large process's memory.
_SAMPLER_S, _SPOOL_S = 3.0, 1.0  # Healthy ones need milliseconds.
_MAX_NAMED = 5

_OnGpus = dict[int, dict[str, "int | None"]]  # MiB by PID and UUID


@dataclass
class _Leftover:
    process: psutil.Process
    stat: Stat
    memory_mib: dict[str, int | None]
    fate: str = "left running"

    def runs(self) -> bool:
        """psutil's `is_running` is also true of a zombie, which has let go of the GPU."""
        return is_running(self.process.pid, self.stat.start_ticks)


def handle(worker: Worker, claim: Claim, draft: Summary, deadline: Deadline) -> None:
    """For a claim that its own Epilog has just ended. With idle GPUs it only asks the driver."""
    if not (on_gpus := _on_gpus(worker, claim, deadline)):
        return
    found = _of_job(worker, claim, on_gpus, deadline)
    deadline.within(_GRACE_S).poll(lambda: not any(p.runs() for p in found))
    if not (found := [leftover for leftover in found if leftover.runs()]):
        return
    if claim.policing.kill_leftovers and config_now(worker.layout, claim.site).may_enforce_for(
        claim.job
    ):
        _kill(found, deadline.within(_DYING_S))
    worker.log.warning("leftovers", processes={str(p.process.pid): p.fate for p in found})
    if not any(note.kind == "leftover" for note in draft.notes):
        draft.notes.append(Note(time.time(), "leftover", _evidence(claim, found)))
        worker.claims.drafts.save(claim.id, draft)


def _on_gpus(worker: Worker, claim: Claim, deadline: Deadline) -> _OnGpus:
    def read(uuid: str) -> dict[int, int | None]:
        return worker.backend.device(uuid).processes() or {}

    found: _OnGpus = {}
    calls = calls_for(read, claim.recorded_gpus)
    wait_for_most(calls.values(), deadline)
    for uuid, call in calls.items():
        with contextlib.suppress(Failure):  # a failing GPU is reported by the steps around this
            for pid, mib in call.result(Deadline(0)).items():
                found.setdefault(pid, {})[uuid] = mib
    return found


def _of_job(worker: Worker, claim: Claim, on_gpus: _OnGpus, deadline: Deadline) -> list[_Leftover]:
    import psutil

    from gpuhooks.node.capture.mps_servers import is_server

    job, born = claim.job, split_id(claim.id)[1]
    # A requeue reuses the id, and so the cgroup's name: only the time tells the attempts apart.
    attempts = map(split_id, worker.claims.live_ids() + worker.claims.ended_ids())
    next_born = min((at for of, at in attempts if of == job.id and at > born), default=math.inf)
    snapshot = Snapshot({job.runner_pid: job.id} if job.runner_pid else {})

    @functools.cache
    def sampled() -> set[str]:
        """Slurm has lost track of these by now, but the sampler saw them in the job."""
        worker.claims.wait_for_sampler(claim.id, deadline.within(_SAMPLER_S))
        with contextlib.suppress(TimedOut):
            reading = Call(lambda: store.load_totals(claim.record))
            if totals := reading.result(deadline.within(_SPOOL_S)):
                return set(totals.processes)
        return set()

    def is_ours(pid: int, stat: Stat) -> bool:
        if not born <= stat.start_ticks < next_born:
            return False
        if is_server(pid, [worker.layout], simulated=bool(claim.site.simulation)):
            return False
        if owner := snapshot.owner(pid):
            return owner.is_job(job)
        family = (pid, *snapshot.ancestors(pid))
        return any(f"{one}.{snapshot.stat(one).start_ticks}" in sampled() for one in family)

    found = []
    for pid, memory_mib in sorted(on_gpus.items()):
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied, *GONE):
            process, stat = psutil.Process(pid), snapshot.stat(pid)
            if is_ours(pid, stat):
                found.append(_Leftover(process, stat, memory_mib))
    return found


def _kill(found: list[_Leftover], deadline: Deadline) -> None:
    import psutil

    for leftover in found:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # its fate will tell
            leftover.process.kill()
    deadline.poll(lambda: not any(leftover.runs() for leftover in found))
    for leftover in found:
        leftover.fate = "still there after SIGKILL" if leftover.runs() else "killed"


def _evidence(claim: Claim, found: list[_Leftover]) -> str:
    def described(leftover: _Leftover) -> str:
        places = " and ".join(
            f"{'' if mib is None else f'{mib:,} MiB on '}GPU {claim.recorded_gpus[uuid].nvml_index}"
            for uuid, mib in leftover.memory_mib.items()
        )
        name = printable(leftover.stat.name)
        return f"PID {leftover.process.pid} ({name}, {places}), {leftover.fate}"

    named = [described(leftover) for leftover in found[:_MAX_NAMED]]
    if len(found) > _MAX_NAMED:
        named.append(f"and {len(found) - _MAX_NAMED} more")
    count = "1 process was" if len(found) == 1 else f"{len(found)} processes were"
    return f"{count} still on the job's GPUs after its end: {'; '.join(named)}"
