import fcntl
import os
import signal
import sys

import pytest

from gpuhooks.cli.main import main
from gpuhooks.system import deadline
from support import cluster, depth
from support.installation import Installation
from support.node import SimulatedNode
from support.slurm_site import open_lab


def pytest_configure():
    """A shell starts a background command with Ctrl-C ignored, and its children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if left_out := depth.left_out(items):
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    for item in items:
        if "installation" in item.fixturenames:
            item.add_marker("installed")
    # The long ones first, so that no worker is left with one at the end.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slurm"):
        lacking = cluster.missing()
    elif item.get_closest_marker("root") and os.geteuid() != 0:
        lacking = "this test needs root"
    else:
        return
    if lacking and os.environ.get("CI") == "true":
        pytest.fail(lacking, pytrace=False)
    if lacking:
        pytest.skip(lacking)


def pytest_runtest_logreport(report):
    """Under emulation the summary is most of an hour away."""
    if report.failed and cluster.SLOWNESS > 1 and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n{report.longreprtext}", flush=True)


@pytest.fixture(autouse=True)
def turn(request, tmp_path_factory):
    """A test marked `alone` would starve the hooks of other workers' tests past their deadlines."""
    shared = tmp_path_factory.getbasetemp().parent
    alone = request.node.get_closest_marker("alone")
    with open(shared / "running.lock", "a") as running:
        with open(shared / "queue.lock", "a") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(running, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
        fcntl.flock(running, fcntl.LOCK_UN)  # closing is not enough while a forked child lives


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    """No test sees the machine's config or state, so none can reach a real GPU's setters."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("GPUHOOKS_ROOT", str(tmp_path / "root"))
    visible = (f"{runtime}_VISIBLE_DEVICES" for runtime in ("CUDA", "ROCR", "HIP"))
    for name in ("SLURMD_NODENAME", "GPUHOOKS_SIMULATOR", *visible):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(deadline, "_unfinished", set())  # An earlier test's call may still hang.


@pytest.fixture(autouse=True)
def reported_crashes(monkeypatch):
    """A bug that our code reports and survives, as in a thread, fails the test all the same."""
    reported = []

    def report(*info):
        reported.append(info[1])
        sys.__excepthook__(*info)

    monkeypatch.setattr(sys, "excepthook", report)
    yield reported
    assert reported == []


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and return what it printed."""

    def cli(*arguments, status=0):
        assert main([*map(str, arguments)]) == status
        return capsys.readouterr()

    return cli


@pytest.fixture(scope="session")
def installation():
    with cluster.public_folder() as folder:
        yield Installation(folder)


@pytest.fixture
def node(installation):
    """One node with four simulated H100s and no Slurm: the test calls the launchers."""
    with cluster.public_folder() as folder, SimulatedNode(folder, installation) as node:
        yield node


@pytest.fixture(scope="module")
def shared_lab(installation):
    with open_lab(installation) as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    """Two nodes under a real Slurm, with the hooks and simulated GPUs."""
    with shared_lab.for_one_test():
        yield shared_lab
    shared_lab.assert_no_crash()
