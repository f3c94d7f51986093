"""What a job used of one node's CPUs and host memory, against what it was given there."""

from __future__ import annotations

from gpuhooks.records import suspension
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import Summary
from gpuhooks.records.totals import HostTotals
from gpuhooks.system.data import dataclass


@dataclass(frozen=True)
class HostUse:
    """None means unknown."""

    cpus: int | None
    cpu_s: float | None
    given_cpu_s: float | None  # its CPUs, times the seconds that `cpu_s` covers
    cpu_source: str | None  # cgroup | processes
    memory_limit_mib: int | None
    memory_peak_mib: int | None  # sampled, and without page cache: it needed at least this
    memory_upper_mib: int | None  # the kernel's peak, with page cache: it needed at most this
    memory_source: str | None  # cgroup | processes
    memory_readings: int
    oom_kills: int
    unmeasured_s: float  # of the job's time, in which a peak may have been missed

    @property
    def cpu_pct(self) -> float | None:
        """It passes 100 where Slurm does not confine a job to its CPUs. So can the next."""
        return _pct(self.cpu_s, self.given_cpu_s)

    @property
    def memory_pct(self) -> float | None:
        return _pct(self.memory_peak_mib, self.memory_limit_mib)


def host_use(summary: Summary, facts: SlurmFacts | None = None) -> HostUse:
    """Only a job's first node has Slurm's facts, so pass them for its other nodes."""
    facts = facts or summary.slurm
    host = (summary.totals and summary.totals.host) or HostTotals()
    cpus = host.cpus or (facts.cpus if facts and _has_one_node(summary, facts) else None)
    seconds = _measured_s(summary, host, facts)
    return HostUse(
        cpus=cpus,
        cpu_s=host.cpu_s,
        given_cpu_s=cpus * seconds if cpus and host.cpu_s is not None else None,
        cpu_source=host.cpu_source,
        memory_limit_mib=_memory_given_mib(summary, host, facts) or host.memory_limit_mib,
        memory_peak_mib=host.memory_peak_mib,
        memory_upper_mib=host.memory_upper_mib,
        memory_source=host.memory_source,
        memory_readings=host.memory_readings,
        oom_kills=host.oom_kills,
        unmeasured_s=host.unmeasured_s + _unwatched_end_s(summary, host),
    )


def _measured_s(summary: Summary, host: HostTotals, facts: SlurmFacts | None) -> float:
    seconds = host.last_s - (suspension.suspended_s(summary, facts) or 0)
    if (billed_s := suspension.billed_s(summary, facts)) is not None:
        seconds = min(seconds, billed_s)
    return max(0, seconds - host.cpu_lost_s)


def _unwatched_end_s(summary: Summary, host: HostTotals) -> float:
    seconds = (summary.duration_s or 0) - host.last_s
    return seconds if host.last_s and seconds > host_gap_limit_s(summary.interval_s) else 0


def host_gap_limit_s(interval_s: float) -> float:
    """Readings further apart than this have a gap between them. Many processes are read seldom."""
    return max(2.5 * interval_s, 15)


def _memory_given_mib(summary: Summary, host: HostTotals, facts: SlurmFacts | None) -> int | None:
    """The cgroup's limit comes second: AllowedRAMSpace scales it, and a site may set none."""
    if facts is None:
        return None
    if _has_one_node(summary, facts):
        return facts.memory_mib
    if facts.memory_per_cpu_mib and host.cpus:
        # A cpuset also counts the hardware threads that a job leaves unused, and has no memory for.
        mib = facts.memory_per_cpu_mib * host.cpus
        return min(mib, host.memory_limit_mib or mib)
    return facts.memory_per_node_mib


def _has_one_node(summary: Summary, facts: SlurmFacts) -> bool:
    """A Prolog may know only of a step's nodes, and Slurm only of those that a job has kept."""
    return summary.node_count == 1 and facts.node_count in (None, 1)


def _pct(part: float | None, whole: float | None) -> float | None:
    return 100 * part / whole if part is not None and whole else None
