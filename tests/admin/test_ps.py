"""`gpuhooks ps`, on a node with two users' jobs, a job with no GPU and a stray process."""

import json
import os
import pwd
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.slurm.cgroup import memory_in
from support import cluster
from support.node import SimulatedNode
from support.processes import Processes
from support.site import until

pytestmark = [pytest.mark.root, pytest.mark.xdist_group("ps")]

USER, OTHER = "nobody", "daemon"
# Every process on the machine is in view, so no other test's job may have these ids.
OURS, THEIRS, CPU_ONLY, IN_CGROUP = (str(3_000_000_000 + 4 * os.getpid() + n) for n in range(4))
TITLE = "a|b\nc\x1b[2Jé " + "x" * 200
CGROUPS = Path("/sys/fs/cgroup")
UNIFIED = CGROUPS if (CGROUPS / "cgroup.controllers").exists() else CGROUPS / "unified"


@pytest.fixture(scope="module")
def busy(installation):
    with (
        cluster.public_folder() as folder,
        SimulatedNode(folder, installation) as node,
        Processes(node) as processes,
    ):
        node.configure(capture={"interval": "60s"})
        node.prolog(OURS, gpus="0,1", user=USER)
        found = SimpleNamespace(
            node=node,
            worker=processes.in_job(OURS, USER, title=TITLE),
            helper=processes.in_job(OURS, USER),
            theirs=processes.in_job(THEIRS, OTHER),
            cpu_only=processes.in_job(CPU_ONLY, USER),
            stray=processes.outside(OTHER),
        )
        processes.put_on(found.worker, node.index(0), "matmul", 5000)
        processes.put_on(found.worker, node.index(1), "hold", 700)
        processes.put_on(found.stray, node.index(0), "hold", 30)
        processes.put_on(found.theirs, node.index(2))
        yield found


def rows(node, *argv, **options):
    return {
        row["pid"]: row for row in json.loads(node.cli("ps", *argv, "--json", **options).stdout)
    }


def test_the_owner_sees_all_of_a_jobs_processes_and_no_stranger_on_its_gpu(busy):
    found = rows(busy.node, OURS, user=USER)
    assert set(found) == {busy.worker.pid, busy.helper.pid}
    worker, helper = found[busy.worker.pid], found[busy.helper.pid]
    assert worker["gpus"] == [busy.node.uuid(0), busy.node.uuid(1)]
    assert (worker["gpu_memory_mib"], worker["gpu_util_pct"]) == (5700, 50)
    assert (helper["gpus"], helper["gpu_memory_mib"], helper["gpu_util_pct"]) == ([], None, None)
    assert (helper["user"], helper["name"], helper["command"]) == (USER, "sleep", "sleep 600")
    assert (helper["job_id"], helper["step"], helper["simulated"]) == (OURS, "batch", True)

    done = busy.node.cli("ps", OURS, user=USER)
    heading, line, _, total = done.stdout.splitlines()
    assert heading.split()[:3] == ["PID", "Step", "%CPU"]
    assert re.fullmatch(rf" *{busy.worker.pid} +batch .* 1,3 +5700 +50 +a\|b\\x0ac.* 600", line)
    assert total == f"Memory of job {OURS}: unknown, as it has no memory cgroup"
    assert "simulated" in done.stderr


def test_the_piped_form_is_exact_whatever_the_command(busy):
    def expected(process, gpus, command):
        ps = subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])
        return rf"{process.pid}\|\d+\.\d\|{int(ps) / 1024:.2f}\|{gpus}\|{re.escape(command)}\n"

    assert re.fullmatch(
        expected(busy.worker, "1,3", ("a?b?c?[2Jé " + "x" * 200)[:100])
        + expected(busy.helper, "", "sleep 600"),
        busy.node.cli("ps", OURS, "--pipe").stdout,
    )


def test_with_no_job_each_caller_sees_what_they_may(busy):
    ours = {busy.worker.pid, busy.helper.pid, busy.cpu_only.pid}
    theirs = {busy.theirs.pid, busy.stray.pid}
    everything = rows(busy.node)
    assert set(everything) >= ours | theirs
    assert (everything[busy.stray.pid]["kind"], everything[busy.stray.pid]["job_id"]) == (
        "stray",
        None,
    )
    assert everything[busy.cpu_only.pid]["job_id"] == CPU_ONLY
    assert set(rows(busy.node, user=USER)) & (ours | theirs) == ours
    assert set(rows(busy.node, user=OTHER)) & (ours | theirs) == theirs

    refused = busy.node.cli("ps", THEIRS, user=USER, check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    admins = busy.node.folder / "admins.yaml"
    admins.write_text(f"version: 1\nadmin_group: '{pwd.getpwnam(USER).pw_gid}'\n")
    as_admin = (THEIRS, "--no-gpu", "--config", admins)
    assert set(rows(busy.node, *as_admin, user=USER)) == {busy.theirs.pid}
    os.chown(admins, pwd.getpwnam(USER).pw_uid, -1)
    assert busy.node.cli("ps", *as_admin, user=USER, check=False).returncode == 1


def test_a_job_with_no_process_is_a_sentence_and_a_wrong_id_an_error(busy):
    assert busy.node.cli("ps", "4000000000").stdout == "Job 4000000000 has no process on n1.\n"
    assert rows(busy.node, "4000000000", "--no-gpu") == {}
    wrong = busy.node.cli("ps", "train", check=False)
    assert (wrong.returncode, "not a job id" in wrong.stderr) == (2, True)


def test_a_hung_driver_costs_only_the_gpu_figures(busy):
    node, pid = busy.node, busy.worker.pid
    try:
        node.sim().set_faults(Fault("nvmlInit*", "hang"))
        done = node.cli("ps", OURS, "--json", "--timeout", "0.2s")
        assert [row["gpus"] for row in json.loads(done.stdout)] == [None, None]
        assert "did not answer" in done.stderr
        assert node.cli("ps", OURS, "--no-gpu").stderr == ""

        node.sim().set_faults(Fault("*RunningProcesses*", "error", gpu=node.index(1)))
        assert rows(node, OURS)[pid]["gpus"] == [node.uuid(0)]
    finally:
        node.sim().set_faults()


def test_from_inside_a_cgroup_gpus_keep_their_numbers_and_unseen_ones_are_named(busy):
    """The driver's view can't be narrowed here, so the Prolog's is changed in its place."""
    (path,) = Path(busy.node.layout().verdicts).glob("public.*")
    text = path.read_text()
    indices = {busy.node.uuid(0): 6, busy.node.uuid(1): 5, "GPU-elsewhere": 7}
    try:
        path.write_text(json.dumps({**json.loads(text), "nvml_indices": indices}))
        done = busy.node.cli("ps", OURS, "--pipe")
    finally:
        path.write_text(text)
    assert ("|5,6|" in done.stdout, "GPU 7 can't be seen" in done.stderr) == (True, True)


def test_watching_shows_the_cpu_since_the_last_look_and_ends_with_the_job(node):
    job = str(int(OURS) - 2**30)
    burn = "i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done; echo >$0; read line"
    burnt = node.folder / "burnt"
    with node.step(job, f"/bin/sh -c '{burn}' {burnt}") as step:
        until(burnt.exists, "the loop")
        argv = [node.installation.gpuhooks, "ps", job, "--json", "--interval", "0.1s"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as watch:
            looks = [json.loads(watch.stdout.readline()) for _ in range(3)]
            step.stdin.close()
            assert watch.stdout.readlines()[-1] == b"[]\n"
    assert looks[0][0]["cpu_pct"] > 0 == looks[-1][0]["cpu_pct"]
    assert watch.returncode == 0


def test_a_users_own_run_is_a_job_on_its_own_gpus(node):
    gpuhooks = node.installation.gpuhooks
    script = f"""
        {gpuhooks} simulate load --gpu 1 --seconds 60 &
        until ls $GPUHOOKS_SIMULATOR/loads | grep -q .; do sleep 0.05; done
        {gpuhooks} ps --json; kill $!"""
    (own := node.folder / "tmp").mkdir()
    done = node.cli("run", "--simulate", "2xh100", "--", "sh", "-c", script, env={"TMPDIR": own})
    (load,) = (row for row in json.loads(done.stdout) if row["gpus"])
    assert (load["job_id"][:4], load["nvml_indices"]) == ("run-", [1])


@pytest.mark.skipif(not os.access(UNIFIED, os.W_OK), reason="no cgroup v2 tree to write to")
def test_a_job_named_by_its_sluid_is_found_with_its_cgroups_memory(node):
    sluid, top = f"s{os.getpid():013d}", UNIFIED / f"gpuhooks-test-{os.urandom(4).hex()}"
    job = top / "slurmstepd.scope" / sluid
    (task := job / "step_3/user").mkdir(parents=True)
    node.prolog(IN_CGROUP, SLURM_JOB_SLUID=sluid)
    try:
        with Processes(node) as processes:
            pid = processes.outside().pid
            (task / "cgroup.procs").write_text(str(pid))
            # The counter is a file of the test's, which only this command sees.
            script = f"""
                mount -t tmpfs test {job} && echo {(1234 << 20) + 99} >{job}/memory.current &&
                exec {node.installation.gpuhooks} ps {IN_CGROUP} --pipe"""
            env = {**os.environ, **node.env}
            said = subprocess.check_output(
                ["unshare", "-m", "sh", "-c", script], env=env, text=True
            )
            assert re.fullmatch(rf"{pid}\|[\d.]+\|[\d.]+\|\|sleep 600\nTotal\|\|1234\|\|\n", said)
    finally:
        for group, _, _ in os.walk(top, topdown=False):
            os.rmdir(group)


@pytest.mark.parametrize(("branch", "below"), [("/", "docker/1/slurm"), ("/docker/1", "slurm")])
def test_the_memory_counter_of_cgroup_v1_is_found_on_a_host_and_in_a_container(
    tmp_path, branch, below
):
    (job := tmp_path / "my memory" / below / "uid_5/job_7").mkdir(parents=True)
    (job / "memory.usage_in_bytes").write_text("4096\n")
    mounts = (
        f"30 25 0:26 / {tmp_path}/freezer rw shared:9 - cgroup cgroup rw,freezer\n"
        f"31 25 0:27 {branch} {tmp_path}/my\\040memory rw - cgroup cgroup rw,memory\n"
    )
    path = "/docker/1/slurm/uid_5/job_7"
    assert memory_in({"freezer": path, "memory": path}, mounts) == 4096
    assert memory_in({"freezer": path}, mounts) is None
