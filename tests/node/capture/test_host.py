"""A job's CPU time and host memory with no Slurm: from its processes, and from odd cgroups."""

import json
import os

import psutil
import pytest

from gpuhooks.records import store
from gpuhooks.records.efficiency import host_use
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import FORMAT, Summary
from gpuhooks.records.totals import HostTotals, Totals
from gpuhooks.slurm import cgroup
from gpuhooks.slurm.cpus import cpus_on_node
from gpuhooks.slurm.job import Job
from support import loaders
from support.replay import Replay
from support.site import until

MIB = 2**20


def test_a_run_counts_shared_pages_once_and_the_time_of_children_that_it_never_saw(node):
    node.configure(capture={"interval": "0.1s"})
    python = node.installation.python
    short = f"for n in $(seq 40); do {python} -IS -c 'sum(range(10**5))'; done"
    script = f"{python} {loaders.__file__} 8 120 0.05 1.5; {short}; times"
    done = node.cli(
        "run", "--config", node.config_path, "--simulate=h100", "--json", "sh", "-c", script
    )

    found = json.loads(done.stdout)["efficiency"]
    assert found["cpu_s"] == pytest.approx(loaders.cpu_s_in(done.stderr), abs=0.15)
    assert found["memory_peak_mib"] == pytest.approx(loaders.needs_mib_in(done.stderr), rel=0.1)
    assert (found["cpus"], found["memory_limit_mib"]) == (len(os.sched_getaffinity(0)), None)


def test_ended_processes_over_the_limit_are_summed_by_name_and_are_no_gap(node):
    node.configure(capture={"interval": "0.1s", "max_processes": 12})
    script = "for epoch in 1 2 3 4; do for n in 1 2 3 4 5 6; do sleep 0.5 & done; wait; done"
    options = ("--config", node.config_path, "--simulate=h100", "--json")
    report = json.loads(node.cli("run", *options, "sh", "-c", script).stdout)
    node.spool = node.folder / "xdg/gpuhooks"

    totals = store.load(str(node.records(report["job_id"])[0])).totals
    seen = {row["pid"] for row in node.rows(report["job_id"], "processes.csv")}
    assert len(totals.processes) == 12 < len(seen)
    assert sum(folded.count for folded in totals.folded.values()) == len(seen) - 12
    assert "more processes" not in json.dumps(report["findings"])


def test_a_new_sampler_goes_on_from_the_last_ones_count_and_an_ended_child_counts_once(tmp_path):
    def spent_s():
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in node.pids[7])

    def work(seconds):
        wanted = spent_s() + seconds
        for worker in workers:
            worker.resume()
        until(lambda: spent_s() >= wanted, "the work")
        for worker in workers:
            worker.suspend()
            until(lambda worker=worker: worker.status() == "stopped", "it to stop")

    with Replay(tmp_path) as node:
        claim = node.start(7, processes=2, command="yes")
        workers = [psutil.Process(pid) for pid in node.pids[7]]
        work(0.1)
        node.run(3)
        node.kill_sampler()
        work(0.1)
        node.run(100)
        node.restart_sampler()
        node.run(3)
        truth_s = spent_s()
        workers[0].kill()
        until(lambda: not workers[0].is_running(), "its parent to wait for it")
        node.run(3)
        use = host_use(node.end(claim))

    assert use.cpu_s == pytest.approx(truth_s, abs=0.04)
    assert use.unmeasured_s == pytest.approx(101, abs=1)


class Cgroup:
    """Files like those of cgroup v2, for what a real one can't be made to do in a test's time."""

    def __init__(self, folder):
        self.folder, self._gone = folder, []

    def begin(self, cpu_s, anon_mib):
        (self.folder / "step_0/slurm").mkdir(parents=True, exist_ok=True)
        (self.folder / "step_0/slurm/cpu.stat").write_text(f"usage_usec {cpu_s * 10**5}")
        stat = f"anon {anon_mib * MIB}\nfile {900 * MIB}\nshmem {MIB}\nanon_thp 0\n"
        texts = {"cpu.stat": f"usage_usec {cpu_s * 11 * 10**5}\nuser_usec 0", "memory.stat": stat}
        texts |= {"memory.max": "max", "memory.current": "1000", "memory.events": "oom_kill 1"}
        for name, text in texts.items():
            (self.folder / name).write_text(text)

    def end(self):
        self._gone.append(self.folder.rename(f"{self.folder}.{len(self._gone)}"))


def test_a_cgroup_that_ends_in_a_gap_takes_that_time_out_of_what_the_job_was_given(tmp_path):
    group = Cgroup(tmp_path / "job_7")
    group.begin(cpu_s=10, anon_mib=50)
    paths = {"cpu": f"{group.folder}/cpu.stat", "memory": f"{group.folder}/memory.current"}
    with Replay(tmp_path) as node:
        claim = node.start(7)
        node.kill_sampler()
        store.save_totals(claim.record, Totals(1, host=HostTotals(4, cgroups=paths)), claim.readers)
        node.restart_sampler()
        node.run(10)
        group.end()
        group.begin(cpu_s=20, anon_mib=99)  # more than the last one had, within one tick
        node.run(10)
        node.kill_sampler()
        group.end()
        group.begin(cpu_s=300, anon_mib=20)
        node.run(99)
        node.restart_sampler()
        node.run(1)
        group.begin(cpu_s=310, anon_mib=20)
        node.run(20)
        use = host_use(node.end(claim))

    assert (use.cpu_s, use.oom_kills) == (40, 3)
    assert use.cpu_pct == pytest.approx(25, abs=0.5)
    assert (use.memory_peak_mib, use.memory_limit_mib, use.memory_upper_mib) == (100, None, None)


def test_a_v1_job_may_have_no_limit_and_no_cpuacct_group(tmp_path):
    (folder := tmp_path / "memory/slurm/uid_5/job_7").mkdir(parents=True)
    stat = "rss 1\ntotal_cache 900\ntotal_rss 70\ntotal_inactive_file 800\ntotal_active_file 70\n"
    (folder / "memory.stat").write_text(stat)
    (folder / "memory.usage_in_bytes").write_text("970\n")
    (folder / "memory.limit_in_bytes").write_text("9223372036854771712\n")
    mounts = "".join(
        f"31 25 0:27 / {tmp_path}/{name} rw - cgroup cgroup rw,{name}\n"
        for name in ("memory", "cpuacct")
    )
    found = cgroup.files_in(dict.fromkeys(("memory", "cpuacct"), "/slurm/uid_5/job_7"), mounts)

    assert list(found) == ["memory"]
    assert (cgroup.needed_bytes(found["memory"]), cgroup.limit_bytes(found["memory"])) == (
        100,
        None,
    )


@pytest.mark.parametrize(
    ("counts", "nodelist", "cpus"),
    [
        ("8(x2),4,2(x2)", "n[1-5]", 4),
        ("6(x4)", "n3", 6),
        ("8(x2),4", "n[2-3]", None),  # the nodes of a step
        ("8(x2),4", "n3,n1,n3", None),
        ("8,many", "n[2-3]", None),
        (None, "n3", None),
    ],
)
def test_a_nodes_cpus_are_known_or_unknown(counts, nodelist, cpus):
    job = Job("7", "n3", 0, 0, "root", nodelist=nodelist, cpus_per_node=counts)
    assert cpus_on_node(job) == cpus


@pytest.mark.parametrize(
    ("nodes", "facts", "given"),
    [
        (1, SlurmFacts(cpus=6, memory_mib=900, node_count=1), (6, 900)),
        (1, SlurmFacts(cpus=6, memory_mib=900, node_count=2), (None, None)),
        (2, SlurmFacts(cpus=6, memory_mib=900, node_count=1), (None, None)),  # it has shrunk
        (2, SlurmFacts(cpus=6, memory_mib=900, memory_per_node_mib=450), (None, 450)),
        (2, SlurmFacts(cpus=6, memory_mib=900, memory_per_cpu_mib=150), (None, None)),
    ],
)
def test_a_jobs_totals_are_never_spread_evenly_over_its_nodes(nodes, facts, given):
    use = host_use(Summary(FORMAT, "7", 0, "n1", 0, 0, "root", 0, 0, node_count=nodes), facts)
    assert (use.cpus, use.memory_limit_mib) == given
    assert (use.cpu_s, use.cpu_pct, use.memory_pct) == (None, None, None)


@pytest.mark.parametrize(("step", "cpu_s"), [("step_0", 20), ("step_batch", 220)])
def test_a_job_that_began_under_0_3_is_judged_on_the_time_that_is_counted(tmp_path, step, cpu_s):
    """It keeps 2 of 4 CPUs busy. Its cgroup has all its time only if no step has ended that."""
    (group := Cgroup(tmp_path / "job_7")).begin(cpu_s=(before_s := min(cpu_s, 200)), anon_mib=50)
    (group.folder / step).mkdir(exist_ok=True)
    paths = {"cpu": f"{group.folder}/cpu.stat", "memory": f"{group.folder}/memory.current"}
    with Replay(tmp_path) as node:
        claim = node.start(7)
        node.kill_sampler()
        store.save_totals(claim.record, Totals(1, host=HostTotals(4, cgroups=paths)), claim.readers)
        node.now += 99
        node.restart_sampler()
        node.run(1)
        group.begin(cpu_s=before_s + 20, anon_mib=50)
        node.run(10)
        use = host_use(node.end(claim))

    assert (use.cpu_s, use.cpu_pct) == (cpu_s, pytest.approx(50, abs=3))


def test_processes_that_are_first_seen_late_count_from_then(tmp_path):
    """Steps may have ended meanwhile, and have taken their time with them."""
    with Replay(tmp_path) as node:
        claim = node.start(7)
        node.now += 99
        node.run(11)
        use = host_use(node.end(claim))

    assert use.given_cpu_s == pytest.approx(10 * use.cpus)
