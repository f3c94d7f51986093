"""A task whose container has nothing but /bin/sh is told what a task on the host is."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.system.watchdog import remember_deadline
from support.cluster import public_folder
from support.container import SHELLS, Container, find_shell
from support.node import SimulatedNode
from support.releases import RELEASES, Release
from support.site import ALLOW, MINORS, until

pytestmark = pytest.mark.root
USER = "nobody"
STOPPING = "print gpuhooks: stopping the job on n1: "


def hide(site, minor):
    allow = {"match": {}, "allow": {**ALLOW, "mps": True}}
    rules = [{"match": {"devices": "it"}, "hide": True}, allow]
    site.configure(filters={"it": [{"devices": [MINORS.index(minor)]}]}, rules=rules)


def verdict_of(node, job):
    return until(lambda: list(Path(node.layout().verdicts).glob(f"{job}.*")), "a verdict")[0]


def test_filters_notices_refusals_and_mps(node):
    containers = [Container(node, shell) for shell in SHELLS]
    assert [container.task_prolog(6, None) for container in containers] == [""] * 3

    hide(node, 2)
    node.prolog(7, "1,2", "gpu-optional gpu-power=9999", user=USER)
    node.prolog(8, "0", "gpu-power=9999", user=USER)
    node.prolog(9, "3", "gpu-mps", user=USER)
    jobs = ((7, "1,2", 0), (8, "0", 1), (9, "3", 0))

    def told(task_prolog, **more):
        for mark in Path(node.layout().drop).glob("*/told-*"):
            mark.unlink()
        return [task_prolog(*job, **more) for job in jobs * 2]

    on_host = told(node.task_prolog, user=USER)
    filtered, refused, served, filtered_again, refused_again, _ = on_host
    assert f"export CUDA_VISIBLE_DEVICES={node.uuid(1)}\n" in filtered_again
    assert ("gpu-power=9999 is not applied" in filtered, "print" in filtered_again) == (True, False)
    assert (refused.startswith(f"{STOPPING}gpu-power=9999 is refused"), refused_again) == (True, "")
    assert f"export CUDA_MPS_PIPE_DIRECTORY={node.layout().mps}/" in served
    for container in containers:
        assert told(container.task_prolog) == on_host


def test_a_refusal_of_any_component_stops_a_heterogeneous_jobs_task(node):
    node.prolog(7, "0", user=USER)
    node.prolog(8, "1", "gpu-power=9999", user=USER, SLURM_HET_JOB_ID=7)
    assert Container(node).task_prolog(7, status=1).startswith(f"{STOPPING}gpu-power=9999")


def test_an_earlier_releases_refusal_and_mps_daemon_still_count(node):
    node.prolog(8, "0", "gpu-power=9999", user=USER)
    node.prolog(9, "3", "gpu-mps", user=USER)
    for path in (verdict_of(node, job) for job in (8, 9)):
        path.write_text(path.read_text().partition(',"task":[')[0] + "}\n")
    container = Container(node)
    assert "request is refused" in container.task_prolog(8, status=1)
    output = container.task_prolog(9, "3")
    assert output.startswith("export CUDA_MPS_PIPE_DIRECTORY=")
    assert output in node.task_prolog(9, "3", user=USER)


def test_a_task_waits_for_a_prolog_that_is_still_at_work(node):
    containers = [Container(node, shell) for shell in SHELLS]
    hide(node, 2)
    node.sim().set_faults(Fault("nvmlInit*", "hang"))
    with node.start("prolog", node.variables(7, "1,2", "gpu-power=300", USER)):
        verdict = verdict_of(node, 7)
        tasks = [each.start(7, "1,2", also=["/proc"]) for each in containers]
        for task in tasks:
            argv = Path(f"/proc/{task.pid}/cmdline")
            until(lambda argv=argv: argv.read_text().startswith("/bin/sh"), "the launcher")
        assert '"state":"pending"' in verdict.read_text()
        node.sim().set_faults()
    for task in tasks:
        assert f"export CUDA_VISIBLE_DEVICES={node.uuid(1)}\n" in task.communicate()[0]
        assert task.returncode == 0


def test_a_task_lets_the_prolog_know_that_its_jobs_namespace_is_ready(node):
    """The Prolog's worker would otherwise keep an MPS job waiting for an hour."""
    node.set_gres(extra_conf="JobContainerType=job_container/tmpfs")
    node.waits_for_workers = False
    node.prolog(7, "0", "gpu-mps", user=USER)
    assert '"state":"pending"' in verdict_of(node, 7).read_text()
    output = Container(node).task_prolog(7, also=["/proc"])
    assert ("export CUDA_MPS_PIPE_DIRECTORY=" in output, "print" in output) == (True, False)
    node.epilog(7, user=USER)
    node.assert_at_rest()


@pytest.mark.slow
@pytest.mark.installed
@pytest.mark.parametrize("version", RELEASES)
@pytest.mark.long(but=1)
def test_an_earlier_releases_launcher_reads_todays_verdicts(version):
    with public_folder() as home, public_folder() as folder:
        release = Release(home, version)
        with SimulatedNode(folder, release) as node:
            release.upgrade()
            hide(node, 2)
            node.prolog(7, "1,2", user=USER)
            node.prolog(8, "0", "gpu-power=9999", user=USER)
            shown = f"export CUDA_VISIBLE_DEVICES={node.uuid(1)}\n"
            assert shown in node.task_prolog(7, "1,2", user=USER)
            container = Container(node)
            assert container.task_prolog(7, "1,2") == ""
            assert "is refused" in container.task_prolog(8, status=1)


@pytest.mark.parametrize("also", [[], ["/proc"]])
@pytest.mark.long(but=1)
def test_a_request_that_is_never_settled_stops_the_task_and_no_other_does(node, also):
    node.configure(deadline="2s")
    node.layout().create()
    remember_deadline(node.layout(), 2)
    node.sim().set_faults(Fault("nvmlInit*", "hang"))
    for job, comment in ((7, "gpu-power=300"), (8, None)):
        env = node.variables(job, "0", comment, USER)
        with node.start("prolog", env) as prolog:
            verdict_of(node, job)
            prolog.kill()
            for process in node.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGSTOP)
    node.end_processes()
    container = Container(node)
    tasks = [container.start(job, also=also) for job in (7, 8)]
    assert [(task.communicate()[0], task.returncode) for task in tasks] == [
        (f"{STOPPING}the request is refused: the Prolog did not finish its work on the GPUs\n", 1),
        ("", 0),
    ]


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.parametrize("shell", ["bash", "busybox"])
def test_each_task_under_slurm_is_shown_its_own_gpu(lab, shell):
    """Slurm tells each that it has GPU 0. Only the cgroup knows, which BusyBox must ask by open."""
    launcher, aside = lab.hooks / "task-prolog", lab.hooks / "aside"
    (sh := lab.folder / "sh").unlink(missing_ok=True)
    sh.symlink_to(find_shell(shell))
    shutil.copy(launcher, aside)
    launcher.write_text(launcher.read_text().replace("#!/bin/sh", f"#!{sh}", 1))
    try:
        hide(lab, 1)
        show = "srun sh -c 'echo task $SLURM_LOCALID:$CUDA_VISIBLE_DEVICES'"
        _, state, output = lab.batch("-wn1", "-n4", "--gpus-per-task=1", script=show)
    finally:
        os.rename(aside, launcher)
    shown = sorted(line.partition(":")[2] for line in output.splitlines() if line[:4] == "task")
    assert (state, shown) == ("COMPLETED", sorted(["", *map(lab.uuid, (0, 2, 3))])), output
