"""A bug of ours reaches the log with its traceback, and shows in `status` and the metrics."""

import json
from pathlib import Path

import pytest

from gpuhooks.cli import jobs
from support.site import until

pytestmark = pytest.mark.slow
REQUEST = "gpu-clock=1320"
BUG = "lambda *_, **__: {}['planted']"


@pytest.fixture
def node(node):
    node.configure(paths={"textfile": str(node.folder / "gpus.prom")})
    node.crashes_are_expected = True
    return node


def assert_told(node, hook):
    until(node.crashes, "the crash to be logged")
    until(lambda: not node.processes("filing"), "the metrics")
    event = next(event for event in node.events() if "exception" in event)
    assert (event["hook"], event["level"]) == (hook, "error")
    assert event["exception"].startswith("Traceback")
    assert event["exception"].endswith("KeyError: 'planted'")
    done = node.cli("status", check=False)
    assert (done.returncode, "KeyError: 'planted'" in done.stdout) == (1, True)
    assert (
        json.loads(node.cli("status", "--json", check=False).stdout)["crashes"][0]["hook"] == hook
    )
    until(lambda: counted(node), "the metrics to count it")


def counted(node):
    path = node.folder / "gpus.prom"
    lines = path.read_text().splitlines() if path.exists() else []
    return sum(int(line.split()[1]) for line in lines if line.startswith("gpuhooks_crashes_total"))


def ledger_jobs(node):
    paths = Path(node.layout().ledger).glob("*.jsonl")
    return [json.loads(line)["job_id"] for path in paths for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("hook", "module", "name"),
    [
        ("prolog", "node/lifecycle/claiming.py", "add"),  # the worker's own thread
        ("prolog", "node/control/target.py", "target_for"),  # a GPU's thread
        ("prolog", "node/capture/service.py", "ensure"),  # after the hook's return
        ("epilog", "node/lifecycle/leftovers.py", "handle"),
        ("epilog", "node/lifecycle/unfinished.py", "finish"),  # after its record is closed
        ("sampler", "node/capture/tally.py", "add_reading"),
        ("sampler", "hardware/readings.py", "forget_impossible"),  # a reader's thread
        ("filing", "records/rows.py", "compress"),
    ],
)
@pytest.mark.long(but=3)
def test_a_bug_is_told_and_the_job_is_still_put_back_and_billed(node, hook, module, name):
    bug, at_the_start = f"{name} = {BUG}", hook in ("prolog", "sampler")
    node.add_to_module(module, bug if at_the_start else "")
    node.prolog(7, "0", REQUEST)
    if at_the_start:
        assert_told(node, hook)
    node.add_to_module(module, "" if at_the_start else bug)
    node.epilog(7)
    assert_told(node, hook)
    assert node.changed() == {}
    until(lambda: ledger_jobs(node) == ["7"], "the ledger's line")


def test_a_package_so_broken_that_no_worker_starts(node):
    node.prolog(6, "1")
    node.epilog(6, "1")
    node.assert_at_rest()
    node.add_to_module("node/lifecycle/worker.py", "{}['planted']")
    node.prolog(7)
    assert_told(node, "prolog")


def test_a_bug_in_the_first_hook_after_a_boot(node):
    node.add_to_module("policy/request.py", f"parse_request = {BUG}")
    node.prolog(7)
    done = node.cli("status", check=False)
    assert (done.returncode, "KeyError: 'planted'" in done.stdout) == (1, True)


@pytest.mark.parametrize("error", ["TimedOut('planted')", "OSError(5, 'planted')"])
def test_a_slow_lock_or_a_failing_disk_is_logged_and_is_no_crash(node, error):
    node.crashes_are_expected = False
    code = f"from gpuhooks.system.deadline import TimedOut\ndef add(*_): raise {error}"
    node.add_to_module("node/lifecycle/claiming.py", code)
    assert "Traceback" not in node.prolog(7)
    assert any("planted" in event.get("error", "") for event in node.events())
    node.epilog(7)
    node.cli("status")


def test_clearing_ends_the_alarm_and_keeps_the_count(node):
    node.add_to_module("node/lifecycle/leftovers.py", f"handle = {BUG}")
    node.prolog(7)
    node.epilog(7)
    assert_told(node, "epilog")
    assert "CRASHED" not in node.cli("status", "--clear-crashes").stdout
    node.cli("recover")
    assert counted(node) == 1


def test_a_task_hook_leaves_its_traceback_for_the_epilog_and_raises_no_alarm(node):
    """A user could forge it, so it must not fail `status`."""
    node.prolog(7)
    node.add_to_module("entry/task_epilog.py", f"Deadline = {BUG}")
    node.task_epilog(7)
    node.epilog(7)
    (event,) = (event for event in node.events() if event["event"] == "task_hook_crashed")
    assert "KeyError: 'planted'" in event["said"]
    node.cli("status")


def test_a_bug_in_a_command(node, cli, monkeypatch, reported_crashes):
    node.layout().create()
    monkeypatch.setattr(jobs, "run", eval(BUG))
    said = cli("jobs", "--root", node.folder, "--node", "n1", status=1).err
    assert said.startswith("Traceback")
    assert said.endswith("gpuhooks: internal error: KeyError('planted')\n")
    assert [(event["hook"], event["event"]) for event in node.events()] == [("jobs", "crashed")]
    assert isinstance(reported_crashes.pop(), KeyError)


def test_a_test_in_which_a_hook_crashes_fails(node):
    node.crashes_are_expected = False
    node.add_to_module("node/capture/service.py", f"ensure = {BUG}")
    node.prolog(7)
    with pytest.raises(AssertionError):
        node.assert_no_crash()
    node.crashes_are_expected = True
