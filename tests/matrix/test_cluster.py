"""What the other tests take for granted of the test cluster, on each kind of machine."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

import psutil
import pytest

from support.cluster import SLOWNESS, Cluster, public_folder

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module")
def lab():
    with public_folder() as folder, Cluster(folder) as cluster:
        yield cluster


def start_sleeper(cluster: Cluster) -> tuple[str, psutil.Process]:
    job_id = cluster.sbatch("-wn1", script="echo $$; exec sleep 600", user="nobody")
    return job_id, psutil.Process(int(cluster.until(lambda: cluster.output(job_id), "its pid")))


def test_the_controller_and_the_nodes_run_the_slurm_that_was_asked_for(lab):
    """tests/matrix/run names its leg's release. Elsewhere it is that of the installed slurmd."""
    wanted = os.environ.get("GPUHOOKS_TEST_SLURM") or "{}.{:02}".format(*lab.version)
    said = "".join(
        lab.run("scontrol", "show", what, check=True).stdout for what in ("config", "nodes")
    )
    assert re.findall(r"(?:SLURM_VERSION += | Version=)(\d+\.\d+)", said) == [wanted] * 3


def test_the_daemons_and_srun_listen_on_loopback_only(lab):
    job_id = lab.sbatch(script="srun sh -c 'echo up; exec sleep 600'")
    lab.until(lambda: lab.output(job_id), "the step")
    addresses = set()
    for link in psutil.net_connections("tcp"):
        if link.status == psutil.CONN_LISTEN and link.pid:
            try:
                process = psutil.Process(link.pid)
                if process.environ().get("SLURM_CONF") == str(lab.conf):
                    addresses.add((process.name(), link.laddr.ip.partition(".")[0]))
            except psutil.Error:
                continue
    lab.run("scancel", job_id)

    assert addresses == {("slurmctld", "127"), ("slurmd", "127"), ("srun", "127")}


def test_a_job_is_confined_to_its_gpus(lab):
    if not lab.cgroups or os.statvfs(lab.folder).f_flag & os.ST_NODEV:
        pytest.skip("needs cgroups, and a temporary folder that allows device files")
    # dd reads nothing, so this is harmless where the numbers are those of a real GPU.
    opens = f"dd count=0 if={lab.folder}/dev/nvidia"
    script = f"cat /proc/self/cgroup; {opens}0; {opens}1"
    job_id = lab.sbatch("-wn2", "--gres=gpu:1", script=script, user="nobody")
    lab.wait(job_id)

    assert f"/job_{job_id}/step_batch" in lab.output(job_id)
    assert "nvidia0': Operation not permitted" not in lab.output(job_id)
    assert "nvidia1': Operation not permitted" in lab.output(job_id)


def test_a_job_outlives_its_slurmd_and_times_out_on_demand(lab):
    job_id, sleeper = start_sleeper(lab)
    lab.restart_slurmd("n1")
    assert sleeper.is_running()

    started = time.monotonic()
    lab.time_out(job_id)

    assert time.monotonic() - started < 10 * SLOWNESS
    assert lab.wait(job_id)["JobState"] == "TIMEOUT"


@pytest.mark.parametrize("cgroups", [True, False])
def test_a_second_cluster_leaves_nothing_behind_and_spares_the_first(lab, cgroups):
    spared_id, spared = start_sleeper(lab)
    before = set(psutil.Process().children())
    with public_folder() as folder, Cluster(folder, cgroups=cgroups) as second:
        job_id, sleeper = start_sleeper(second)
        started = [sleeper, sleeper.parent(), *(set(psutil.Process().children()) - before)]
        groups = Path(f"/proc/{sleeper.pid}/cgroup").read_text()

    assert psutil.wait_procs(started, timeout=10 * SLOWNESS)[1] == []
    own = {f"job_{job_id}", *re.findall(r"gpuhooks-test-\w+", groups)}
    assert [top for top, names, _ in os.walk("/sys/fs/cgroup") if own & set(names)] == []
    assert spared.is_running()
    lab.run("scancel", spared_id)
    assert lab.wait(spared_id)["JobState"] == "CANCELLED"
