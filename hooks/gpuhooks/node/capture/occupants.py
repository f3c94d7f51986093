"""The processes on one GPU that belong to none of its jobs."""

from __future__ import annotations

from collections.abc import Callable, Collection

from gpuhooks.hardware.readings import Memory
from gpuhooks.node.capture import foreign
from gpuhooks.node.capture.job_gpu import JobGpu
from gpuhooks.node.capture.owners import Owners
from gpuhooks.node.control.claims import split_id
from gpuhooks.records.gpu_totals import ForeignProcess


class Occupants:
    def __init__(self, is_mps_server: Callable[[int], bool]) -> None:
        self._is_mps_server = is_mps_server
        self.foreign: dict[int, ForeignProcess] = {}
        self.servers: set[int] = set()  # of MPS
        self.absent: set[int] = set()  # from /proc, for as long as the driver has listed them
        self._of_jobs: set[int] = set()

    def sort(self, listed: Collection[int], of_jobs: set[int], owners: Owners) -> None:
        """The driver may go on listing a process that has ended, which then stays what it was."""
        earlier, servers, were_of_jobs = self.foreign, self.servers, self._of_jobs
        self.foreign, self.servers, self.absent, self._of_jobs = {}, set(), set(), set(of_jobs)
        for pid in set(listed) - of_jobs:
            found = foreign.identify(pid, owners)
            if found and not found.is_zombie:
                if self._is_mps_server(pid):
                    self.servers.add(pid)
                else:
                    self.foreign[pid] = found
            elif pid in were_of_jobs:
                self._of_jobs.add(pid)
            elif pid in servers:
                self.servers.add(pid)
            elif found := found or earlier.get(pid):
                self.foreign[pid] = found
            else:
                self.absent.add(pid)

    def may_work(self) -> bool:
        """Whether some process that we can't place in a job could be at work."""
        return bool(self.absent) or any(not found.is_zombie for found in self.foreign.values())

    def strangers(self, job_gpu: JobGpu, pids: Collection[int]) -> list[ForeignProcess]:
        """Those among `pids` that are not this job's. Call it once for each sample."""
        absent, born = self.absent.intersection(pids), split_id(job_gpu.claim.id)[1]
        # Once may be a process that has just ended.
        job_gpu.seen.unseen_pids |= bool(absent & job_gpu.missing)
        job_gpu.missing = absent
        job_gpu.inherited = absent & job_gpu.inherited if job_gpu.seen.samples else absent
        found = [
            ForeignProcess(pid, 0, None, "unknown", is_older=True) for pid in job_gpu.inherited
        ]
        for pid, process in self.foreign.items():
            is_older = process.start_ticks < born
            # A zombie has left its cgroup, so a younger one may have been the job's.
            if pid in pids and pid not in job_gpu.pids and (is_older or not process.is_zombie):
                found.append(ForeignProcess(**{**vars(process), "is_older": is_older}))
        return found


def held_mib(memory: Memory, used_mib: float, strangers: Collection[int]) -> float:
    """What a job holds of all that is used. The rest can be a leak, or pages that the OS keeps."""
    own = [mib for pid, mib in memory.items() if pid not in strangers]
    if None in own:
        return used_mib - sum(memory[pid] or 0 for pid in strangers)
    return sum(filter(None, own))
