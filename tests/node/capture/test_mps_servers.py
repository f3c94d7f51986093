"""Only a real MPS server is spared, by the sampler, the Epilog and `ps`."""

import json
import shutil

import psutil
import pytest

from support.odd import mps_server
from support.processes import Processes, is_alive, own_job_ids
from support.site import said, until

pytestmark = pytest.mark.root

JOB, OTHER = own_job_ids(2)
SERVER, CONTROL = "nvidia-cuda-mps-server", "nvidia-cuda-mps-control"


@pytest.fixture
def processes(node):
    with Processes(node) as processes:
        yield processes


def install(folder, owner):
    folder.mkdir(0o755)
    for name in (SERVER, CONTROL):
        shutil.chown(shutil.copy("/bin/sleep", folder / name), owner)
    return folder / SERVER


def test_the_name_alone_spares_no_process(node, processes):
    node.configure(kill_leftovers=True)
    installed = install(node.folder / "usr", "root")
    copied = install(node.folder / "home", "nobody")
    lone = shutil.copy("/bin/sleep", node.folder / SERVER)
    outside = [processes.in_job(OTHER, "nobody", program=p) for p in (installed, copied, lone)]
    for process in outside:
        processes.escape(process)
    node.prolog(JOB)
    inside = [processes.in_job(JOB, "nobody", program=p) for p in (installed, copied)]
    with mps_server(node.sim()) as pid:
        everyone = [psutil.Process(pid), *outside, *inside]
        for process in everyone:
            processes.put_on(process, node.index(0))
        node.wait_for_rows(JOB, 3)
        kinds = {row["pid"]: row["kind"] for row in json.loads(node.cli("ps", "--json").stdout)}
        node.epilog(JOB)
    assert [kinds[p.pid] for p in everyone] == ["mps", "mps", "stray", "stray", "mps", "job"]
    report = node.report(JOB)
    foreign = {found["pid"] for found in report["findings"] if found["kind"] == "foreign"}
    assert foreign == {process.pid for process in outside[1:]}
    until(lambda: not is_alive(inside[1]), "the impostor to be killed")
    assert is_alive(inside[0])
    assert "1 process was" in said(report, "leftover")
