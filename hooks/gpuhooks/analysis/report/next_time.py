"""The #SBATCH lines that would have fitted a job, or every element of an array.

Each line has the form in which the job asked, since sbatch refuses --mem beside --mem-per-cpu,
and the like. A line that asks for less is safe alone, and together with the others.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

from gpuhooks.analysis.report import needs
from gpuhooks.analysis.report.evidence import mib
from gpuhooks.analysis.report.formatting import count, known
from gpuhooks.analysis.report.model import JobReport
from gpuhooks.analysis.report.needs import Doubt
from gpuhooks.analysis.report.run import Run
from gpuhooks.analysis.report.use_model import NextTime, Suggestion
from gpuhooks.records.efficiency import host_use
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.system.text import duration

ALL = "all"  # a key of NextTime.withheld
_WORTH_IT = 0.8  # of what it had, at most
_LITTLE_TIME_PCT, _NO_TIME_PCT = 75, 90
_FULL_CPU_PCT = 50  # below this, a `cpu-bound` job has CPUs that it does not use
_GPU_REQUEST = re.compile(r"(?:gres[:/])?gpu(?::([A-Za-z0-9_.-]{1,60}?))?[:=][0-9]+")
_GPU_FIELDS = ("tres-per-node", "tres-per-job", "tres-per-socket", "tres-per-task")


def for_job(run: Run, report: JobReport) -> NextTime:
    if report.job_id.startswith("run-"):  # It ran without Slurm.
        return NextTime()
    if report.array_job_id:
        why = f"the array's elements share one script: see gpuhooks report {report.array_job_id}"
        return NextTime(withheld={ALL: why})
    try:
        needs.check_the_run(report)
    except Doubt as doubt:
        return NextTime(withheld={ALL: str(doubt)})
    return _Adviser([(run, report)]).advise()


def for_array(elements: Sequence[tuple[Run, JobReport]], unrecorded: int) -> NextTime:
    if unrecorded:
        return NextTime(withheld={ALL: "some elements have no record"})
    for _, report in elements:
        try:
            needs.check_the_run(report)
        except Doubt as doubt:
            return NextTime(withheld={ALL: f"as for {report.label}, {doubt}"})
    if len({_request_of(run.slurm or SlurmFacts()) for run, _ in elements}) > 1:
        return NextTime(withheld={ALL: "the elements did not all ask for the same"})
    return _Adviser(elements).advise()


def _request_of(facts: SlurmFacts) -> tuple[object, ...]:
    memory = (facts.memory_per_node_mib, facts.memory_per_cpu_mib)
    return (facts.tasks, facts.cpus_per_task, facts.time_limit_s, *memory, *facts.requested.items())


def _rounded_up(size_mib: float) -> int:
    step_mib = 1024 if size_mib > 4096 else 128 if size_mib > 512 else 16
    return math.ceil(size_mib / step_mib) * step_mib


def _size(size_mib: int) -> str:
    return f"{size_mib // 1024}G" if size_mib % 1024 == 0 else f"{size_mib}M"


class _Adviser:
    """GPUs come first and then CPUs, since what follows may be granted for each of them."""

    def __init__(self, runs: Sequence[tuple[Run, JobReport]]) -> None:
        self._runs = [(run.slurm or SlurmFacts(), report) for run, report in runs]
        self._nodes = [(node, run.slurm or SlurmFacts()) for run, _ in runs for node in run.nodes]
        self._facts, first = self._runs[0]
        self._width = len(first.nodes)
        reports = [report for _, report in runs]
        self._hosts = [host for report in reports for host in report.hosts]
        self._time_pct = max(known(report.efficiency.time_pct for report in reports), default=0)
        self._is_starved = any(f.kind == "cpu-bound" for r in reports for f in r.findings)
        self._has_unused_gpus = any(r.time_split and r.time_split.unused_s for r in reports)
        self._gpus_had = self._gpus_now = max(len(node.gpus) for node, _ in self._nodes)
        self._cpus_part = 1.0  # of those that it had, after the lines so far
        self._is_memory_settled = False

    def advise(self) -> NextTime:
        steps: dict[str, Callable[[], tuple[str, str] | None]] = {
            "gpus": self._gpus, "cpus": self._cpus, "memory": self._memory, "time": self._time,
        }  # fmt: skip
        found = NextTime()
        for resource, step in steps.items():
            try:
                if advice := step():
                    found.lines.append(Suggestion(resource, f"#SBATCH {advice[0]}", advice[1]))
            except Doubt as doubt:
                found.withheld[resource] = str(doubt)
        return found

    def _tasks_a_node(self) -> int:
        if not self._facts.tasks or not self._facts.cpus_per_task:
            raise Doubt("Slurm no longer knew how the job had asked")
        if self._facts.tasks % self._width or len({host.cpus for host in self._hosts}) > 1:
            raise Doubt("its nodes had different numbers of tasks or CPUs")
        return self._facts.tasks // self._width

    @property
    def _has_cpus_by_gpu(self) -> bool:
        """The partition's default shows also where the job's own --cpus-per-task has won."""
        facts = self._facts
        by_task = (facts.tasks or 0) * (facts.cpus_per_task or 0)
        return "cpus-per-tres" in facts.requested and facts.cpus != by_task

    @property
    def _memory_per_gpu_mib(self) -> int:
        """It is 0 if the job's memory does not come with its GPUs."""
        facts, gpus = self._facts, len(self._runs[0][1].gpus)
        told = facts.requested.get("mem-per-tres")
        if facts.memory_per_node_mib or facts.memory_per_cpu_mib or not told:
            return 0
        # The partition's default shows also where the job's own --mem has won.
        each_mib = int(match[1]) if (match := re.search(r"[:=]([0-9]{1,12})$", told)) else 0
        if not math.isclose(each_mib * gpus, facts.memory_mib or 0, rel_tol=0.005):
            raise Doubt("it is not clear how the job asked for its memory")
        return each_mib

    @property
    def _has_memory_by_cpu(self) -> bool:
        return not self._memory_per_gpu_mib and bool(self._facts.memory_per_cpu_mib)

    def _cpus_needed(self) -> int:
        tasks = self._tasks_a_node()
        return max(needs.cpus(node, facts, tasks) for node, facts in self._nodes)

    def _memory_part(self) -> float:
        """How much of its memory the fullest node needs."""
        parts = []
        for node, facts in self._nodes:
            need, use = needs.memory(node, facts), host_use(node, facts)
            # With AllowedRAMSpace under 100, a job may use less than it asks for.
            allowed = node.totals and node.totals.host and node.totals.host.memory_limit_mib
            if (limit_mib := min(use.memory_limit_mib or 0, allowed or math.inf)) <= 0:
                raise Doubt("it is not known how much it was given")
            parts.append(need.mib / limit_mib)
        return max(parts)

    def _least_part_for_memory(self, granted_for: str) -> float:
        try:
            return self._memory_part()
        except Doubt:
            raise Doubt(f"its memory is granted by {granted_for}, and may not be cut") from None

    def _check_the_time_left(self, what: str) -> None:
        if self._time_pct > _LITTLE_TIME_PCT:
            raise Doubt(f"{what} could slow it, and it was near its time limit")

    def _gpus(self) -> tuple[str, str] | None:
        used, had = max(needs.gpus(node, facts) for node, facts in self._nodes), self._gpus_had
        if used >= had:
            return None
        if self._tasks_a_node() > used:
            raise Doubt("some were unused, but each of its tasks may be meant to have one")
        option = self._gpu_option(used)
        if self._has_cpus_by_gpu:
            cpus = self._hosts[0].cpus or 0
            if self._is_starved or self._cpus_needed() > cpus * used / had:
                raise Doubt("some were unused, but it needs the CPUs that come with them")
            if self._has_memory_by_cpu and self._least_part_for_memory("CPU") > used / had:
                raise Doubt("some were unused, but it needs the memory that comes with them")
            self._check_the_time_left("losing their CPUs")
            self._cpus_part = used / had
        reason = f"it used {used} of {had}{' on a node' * (self._width > 1)}"
        if (each_mib := self._memory_per_gpu_mib) and (part := self._part_to_keep()) > used / had:
            # In one line, since fewer GPUs alone would kill the job.
            all_mib = each_mib * had // used
            option += f" --mem-per-gpu={_size(min(_rounded_up(part * all_mib), all_mib))}"
            reason, self._is_memory_settled = f"{reason}, and needs the others' memory", True
        self._gpus_now = used
        return option, reason

    def _part_to_keep(self) -> float:
        try:
            return 1 if self._is_starved else self._memory_part()
        except Doubt:
            return 1

    def _gpu_option(self, used: int) -> str:
        # 26.05 shows --cpus-per-task in tres-per-task too.
        asked = {
            name: text
            for name, text in self._facts.requested.items()
            if name in _GPU_FIELDS and not re.fullmatch(r"cpu[:=][0-9]+", text)
        }
        field, text = next(iter(asked.items()), ("", ""))
        if len(asked) == 1 and (match := _GPU_REQUEST.fullmatch(text)):
            amount = f"{match[1]}:{used}" if match[1] else str(used)
            if field == "tres-per-node":
                return f"--gres=gpu:{amount}"
            if field == "tres-per-job" and self._width == 1:
                return f"--gpus={amount}"
        raise Doubt(f"it used {used} of {self._gpus_had} on a node; one line can't say that here")

    def _cpus(self) -> tuple[str, str] | None:
        tasks, given = self._tasks_a_node(), self._hosts[0].cpus
        if not given:
            raise Doubt("it is not known how many it was given")
        if self._has_cpus_by_gpu:
            option, units, each = "--cpus-per-gpu", self._gpus_now, given // self._gpus_had
        else:
            option, units, each = "--cpus-per-task", tasks, self._facts.cpus_per_task or 1
        # A core's second thread comes with the first.
        if not each or given * self._cpus_part > 2 * units * each:
            raise Doubt("Slurm gave it more than it asked for, as it does with --exclusive")
        if self._is_starved:
            return self._more_cpus(option, each, given)
        new = math.ceil(self._cpus_needed() / units)
        new += new % 2 if new > 1 else 0
        if new <= _WORTH_IT * each and self._has_memory_by_cpu:
            least = self._least_part_for_memory("CPU") / self._cpus_part
            new = max(new, math.ceil(least * given * self._cpus_part / units))
        if new > _WORTH_IT * each:
            return None
        self._check_the_time_left("fewer")
        self._cpus_part = new * units / given
        busy = max(known(host.cpu_pct for host in self._hosts), default=0) * given / 100
        return f"{option}={new}", f"it kept {busy:.1f} of {count(given, 'CPU')} busy on average"

    def _more_cpus(self, option: str, each: int, given: int) -> tuple[str, str]:
        if max(known(host.cpu_pct for host in self._hosts), default=0) < _FULL_CPU_PCT:
            raise Doubt("its GPUs waited for CPU work, so spread that over the CPUs that it has")
        hosts = [node.totals and node.totals.host for node, _ in self._nodes]
        # Slurm may count a node's cores and not their threads, and may keep some back.
        if any(not host or 4 * given >= (host.node_cpus or 0) for host in hosts):
            raise Doubt("it needs more, if the nodes have them")
        if self._has_memory_by_cpu:
            self._cpus_part = 2
        return f"{option}={2 * each}", "its GPUs waited for its CPUs"

    def _memory(self) -> tuple[str, str] | None:
        facts = self._facts
        if self._is_memory_settled:
            return None
        if facts.memory_per_cpu_mib and self._cpus_part > 1:
            each_mib = math.ceil(facts.memory_per_cpu_mib / self._cpus_part)
            return f"--mem-per-cpu={each_mib}M", "the same in all: take it only with the CPUs"
        for node, its_facts in self._nodes:
            needs.close_to_its_memory(node, its_facts)
        found = [needs.memory(node, its_facts) for node, its_facts in self._nodes]
        if facts.tasks is None:
            raise Doubt("Slurm no longer knew how the job had asked")
        if had_mib := self._memory_per_gpu_mib:
            if self._has_unused_gpus and self._gpus_now == self._gpus_had:
                raise Doubt("it comes with the GPUs, and with fewer of those each needs more")
            option = "--mem-per-gpu"
            new_mib = had_mib * self._memory_part() * self._gpus_had / self._gpus_now
        elif facts.memory_per_cpu_mib:
            option, had_mib = "--mem-per-cpu", facts.memory_per_cpu_mib
            new_mib = had_mib * self._memory_part() / self._cpus_part
        else:
            limits = known(host.memory_limit_mib for host in self._hosts)
            option, had_mib = "--mem", round(min(limits, default=0))
            new_mib = max(self._memory_part() * had_mib, *(need.mib for need in found))
        if (new_mib := _rounded_up(new_mib)) > _WORTH_IT * had_mib:
            return None
        if self._is_starved:
            raise Doubt("more loaders would need more of it")
        reason = f"its peak was {mib(max(known(h.memory_peak_mib for h in self._hosts)))}"
        reason += " on the fullest node" * (len(self._nodes) > 1)
        if any(need.has_cache for need in found):
            self._check_the_time_left("less room to cache its files")
            reason += ", without cached files"
        elif any(host.has_a_higher_bound for host in self._hosts):
            reason += f", and at most {mib(max(known(h.memory_upper_mib for h in self._hosts)))}"
        # For a job of one CPU a node, squeue shows --mem and --mem-per-cpu alike.
        reason += "; drop any --mem-per-cpu" * (option == "--mem" and self._hosts[0].cpus == 1)
        return f"{option}={_size(new_mib)}", reason

    def _time(self) -> tuple[str, str] | None:
        if self._time_pct >= _NO_TIME_PCT:
            raise Doubt(
                f"it took {self._time_pct:.0f} % of its limit, so it would be safer with more"
            )
        need_s = max(needs.time_s(report, facts) for facts, report in self._runs)
        limit_s = self._facts.time_limit_s
        if limit_s is None and self._facts.tasks is None:  # It may be the partition's.
            raise Doubt("its limit is not known")
        step = 60 if need_s > 6 * 3600 else 15 if need_s > 3600 else 5
        minutes = math.ceil(need_s / 60 / step) * step
        if limit_s is not None and minutes * 60 > _WORTH_IT * limit_s:
            return None
        days, hours = divmod(minutes // 60, 24)
        text = f"{f'{days}-' * bool(days)}{hours:02}:{minutes % 60:02}:00"
        longest = duration(max(facts.elapsed_s or 0 for facts, _ in self._runs))
        return f"--time={text}", f"{'the longest' if self._runs[1:] else 'it'} took {longest}"
