"""What the Epilog does about a job's processes that are still on its GPUs."""

import signal
import time

import pytest

from gpuhooks.system.proc import read_stat, send_signal
from support.processes import Processes, is_alive, own_job_ids
from support.site import said, until

pytestmark = pytest.mark.root

JOB, NEIGHBOUR = own_job_ids(2)


@pytest.fixture
def processes(node):
    with Processes(node) as processes:
        yield processes


def next_tick():
    """Start times are in hundredths of a second."""
    time.sleep(0.02)


def test_by_default_a_leftover_is_named_and_left_running(node, processes):
    node.prolog(JOB)
    left = processes.in_job(JOB)
    processes.put_on(left, node.index(0), mib=31000)
    node.epilog(JOB)

    assert is_alive(left)
    (finding,) = (f for f in node.report(JOB)["findings"] if f["kind"] == "leftover")
    assert f"PID {left.pid} (sleep, 31,000 MiB on GPU 1), left running" in finding["message"]
    assert "job script" in finding["advice"]


def test_none_is_killed_once_the_site_has_turned_gpuhooks_off(node, processes):
    node.configure(kill_leftovers=True)
    node.prolog(JOB)
    processes.put_on(left := processes.in_job(JOB), node.index(0))
    node.configure(kill_leftovers=True, mode="off", rules=[{"match": {}, "mode": "enforce"}])
    node.epilog(JOB)
    assert is_alive(left)
    assert "left running" in said(node.report(JOB), "leftover")


def test_only_this_attempts_own_leftovers_are_killed(node, processes):
    node.configure(kill_leftovers=True)
    node.share_gpus()
    of_earlier_attempt = processes.in_job(JOB)
    next_tick()
    node.prolog(JOB)
    node.prolog(NEIGHBOUR)
    spared = [
        of_earlier_attempt,
        processes.in_job(NEIGHBOUR),
        processes.outside(),
    ]
    tracked, escaped, off_the_gpu = (processes.in_job(JOB) for _ in range(3))
    for process in (*spared, tracked, escaped):
        processes.put_on(process, node.index(0))
    until(
        lambda: str(escaped.pid) in {row["pid"] for row in node.rows(JOB, "processes.csv")},
        "the sampler to see the process",
    )
    processes.escape(escaped)
    node.epilog(JOB)

    until(lambda: not (is_alive(tracked) or is_alive(escaped)), "the leftovers to end")
    assert all(map(is_alive, [*spared, off_the_gpu]))
    message = said(node.report(JOB), "leftover")
    assert ("2 processes were" in message, message.count(", killed")) == (True, 2)
    assert all(f"PID {process.pid} " in message for process in (tracked, escaped))


@pytest.mark.parametrize("has_pidfd", [True, False])
def test_a_later_process_with_the_same_number_gets_no_signal(processes, monkeypatch, has_pidfd):
    if not has_pidfd:
        monkeypatch.delattr("os.pidfd_open", raising=False)
    process = processes.outside()
    started = read_stat(process.pid).start_ticks
    assert not send_signal(process.pid, started - 1, signal.SIGKILL)
    assert send_signal(process.pid, started, signal.SIGTERM)
    monkeypatch.undo()
    assert process.wait() == -signal.SIGTERM
