"""`gpuhooks ps` under MIG, under MPS and for an array's task, and a requeued job's leftovers."""

import json
import os
import time
from pathlib import Path

import psutil
import pytest

from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.slurm.cgroup import memory_in
from gpuhooks.system.proc import read_stat
from support.odd import mps_server
from support.processes import Processes, is_alive
from support.records import tell

pytestmark = pytest.mark.root

# Every process on the machine is in view, so no other test's job may have these ids.
JOB, ARRAY = (3_500_000_000 + 2 * os.getpid() + n for n in range(2))


@pytest.fixture
def processes(node):
    with Processes(node) as processes:
        yield processes


def figures(node, *argv, **options):
    rows = json.loads(node.cli("ps", *argv, "--json", **options).stdout)
    return {row["pid"]: (row["kind"], row["gpu_memory_mib"], row["gpu_util_pct"]) for row in rows}


def test_an_arrays_task_on_a_mig_slice_has_memory_and_no_utilisation(node, processes):
    node.configure(simulate="a100:1g.5gb+3g.20gb")
    given = {"user": "nobody", "CUDA_VISIBLE_DEVICES": node.sim().uuid("MIG", 0, 2)}
    node.prolog(JOB, "1", **given)
    (record,) = node.records(JOB)
    tell(record, array_job_id=str(ARRAY), array_task_id="7")
    pid = processes.in_job(JOB, "nobody").pid
    node.sim().save_load(0, Load(pid, "matmul", 3000, time.monotonic(), mig=2))
    assert figures(node, f"{ARRAY}_7", user="nobody") == {pid: ("job", 3000, None)}


def test_an_mps_client_has_its_memory_once_and_the_server_its_work(node, processes):
    node.prolog(JOB)
    client = processes.in_job(JOB)
    with mps_server(node.sim()) as server:
        processes.put_on(psutil.Process(server), node.index(0), mib=66)
        load = Load(client.pid, "matmul", 440, time.monotonic() - 60, mps_server=server)
        node.sim().save_load(node.index(0), load)
        found = figures(node)
    assert (found[client.pid], found[server]) == (("job", 440, None), ("mps", 66, 100))


def test_the_memory_counter_of_a_real_cgroup_is_read():
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    ours = {name: path for _, names, path in lines for name in names.split(",")}
    counters = [
        Path(f"/sys/fs/cgroup/memory{ours.get('memory')}/memory.usage_in_bytes"),
        Path(f"/sys/fs/cgroup{ours.get('')}/memory.current"),
    ]
    if not any(counter.exists() for counter in counters):
        pytest.skip("no memory cgroup")
    assert memory_in(ours, Path("/proc/self/mountinfo").read_text()) > 2**20


def test_an_epilog_spares_the_processes_of_the_next_attempt(node, processes):
    node.configure(kill_leftovers=True)
    node.prolog(JOB, "0")
    earlier = processes.in_job(JOB)
    time.sleep(0.02)  # start times are in hundredths of a second
    later = processes.in_job(JOB)
    # A Prolog that came while this Epilog ran. An earlier one would have evicted its claim.
    Path(node.layout().ended, f"{JOB}.{read_stat(later.pid).start_ticks}").mkdir()
    for process in (earlier, later):
        processes.put_on(process, node.index(0))
    node.epilog(JOB, "0")
    assert (is_alive(earlier), is_alive(later)) == (False, True)
