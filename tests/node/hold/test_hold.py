"""`gpuhooks hold`, by ordinary users, on the simulator's libcuda."""

import ctypes.util
import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gpuhooks.node.hold.terms import terms_in
from support.installation import Installation
from support.processes import is_alive
from support.site import until

pytestmark = pytest.mark.root

USER, OTHER = "nobody", "daemon"
ASK = ("hold", "--gpu", "3", "--memory", "30G", "--for", "2h")


@pytest.fixture
def workstation(node):
    node.sim()
    return node


def holds(node, *argv, user=USER):
    return json.loads(node.cli(*argv, "--json", user=user).stdout)


def refusal(node, *argv, user=USER):
    done = node.cli("hold", *argv, user=user, check=False)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    return done.returncode, done.stderr


def test_a_hold_from_its_making_to_its_release(workstation):
    node, began = workstation, time.time()
    with ThreadPoolExecutor() as pool:
        first, repeated = pool.map(lambda _: holds(node, *ASK), range(2))
    assert first == repeated
    (hold,) = first
    assert (hold["user"], hold["uuid"], hold["memory_mib"]) == (USER, node.sim().uuids[3], 30720)
    assert began + 7199 < hold["until"] < time.time() + 7201
    (load,) = node.sim().running(3)
    assert (load.pid, load.work, load.memory_mib >= 30720) == (hold["pid"], "hold", True)
    holder = psutil.Process(hold["pid"])
    assert (holder.name(), os.getsid(holder.pid)) == ("gpuhooks-hold", holder.pid)
    holder.send_signal(signal.SIGHUP)

    code, why = refusal(node, "--gpu", "2", "--memory", "30G")
    assert (code, "one GPU" in why) == (1, True)
    code, why = refusal(node, "--gpu", "3", "--memory", "60G", user=OTHER)
    assert (code, "MiB are free" in why) == (1, True)
    assert node.cli("hold", "--release", user=OTHER).stdout == "You have no hold.\n"
    _, listed = node.cli("hold", "--list", user=OTHER).stdout.splitlines()
    assert listed.split()[:3] == ["3", USER, "30720"]
    (row,) = (row for row in holds(node, "ps") if row["pid"] == holder.pid)
    assert (row["kind"], row["nvml_indices"]) == ("hold", [3])
    assert row["command"].startswith("gpuhooks hold: 30,720 MiB until ")

    assert holds(node, "hold", "--release") == first
    assert (is_alive(holder), node.sim().running(3)) == (False, [])


def test_a_hold_expires_and_respects_only_others_jobs(workstation):
    node = workstation
    node.prolog(7, gpus="0", user=OTHER)
    ask = ("--gpu", node.uuid(0), "--memory", "1G", "--for", "1s")
    code, why = refusal(node, *ask)
    assert (code, "claimed by another user's job, 7" in why) == (1, True)

    assert node.cli("hold", *ask, user=OTHER).stdout.startswith("Holding 1,024 MiB of GPU 1 until")
    until(lambda: not node.sim().running(1), "the hold to expire")
    node.epilog(7, gpus="0", user=OTHER)
    node.cli("hold", *ask, user=USER)
    node.assert_at_rest()


@pytest.mark.parametrize(
    ("argv", "code", "words"),
    [
        ("--gpu 3", 2, "say what to hold"),
        ("--gpu 3 --memory 30", 2, "give a unit"),
        ("--gpu 4 --memory 1G", 2, "one of 0, 1, 2, 3"),
        ("--gpu 3 --memory 1T", 1, "has only"),
    ],
)
def test_a_mistake_is_one_line(workstation, argv, code, words):
    status, why = refusal(workstation, *argv.split())
    assert (status, words in why) == (code, True)


def test_gpus_in_mig_mode_and_a_missing_driver_are_refused(node):
    node.configure(simulate="a100:1g.5gb+3g.20gb")
    assert "MIG" in refusal(node, *ASK[1:], user=None)[1]
    if not ctypes.util.find_library("cuda"):
        node.configure(simulate=None)
        assert "no usable NVIDIA driver" in refusal(node, *ASK[1:])[1]


def test_a_crash_of_the_holds_process_reaches_the_command_with_its_traceback(node):
    (folder := node.folder / "broken").mkdir()
    broken = Installation(folder)
    with open(broken.lib / "gpuhooks/node/hold/process.py", "a") as source:
        source.write("main = lambda *_: {}['in the hold']\n")
    env = {**os.environ, **node.env, "SLURMD_NODENAME": "n1"}
    done = subprocess.run([broken.gpuhooks, *ASK], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "KeyError: 'in the hold'" in done.stderr


@pytest.mark.parametrize(
    "arguments", ["", "hold", "hold 0 GPU-1 9", "hold x GPU-1 9 99", "hold 0 GPU-1 9 nan"]
)
def test_a_process_with_a_holds_name_and_other_arguments_is_no_hold(arguments):
    assert terms_in(["python", *arguments.split()]) is None
