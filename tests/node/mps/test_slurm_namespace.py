"""MPS for jobs to which a real Slurm gives a namespace, and so perhaps their own /dev/shm."""

import contextlib
import json
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from support.cluster import NODES, Cluster
from support.installation import Installation
from support.mps import EXCLUSIVE, assert_no_mps, client_command, daemons
from support.site import kinds, said
from support.slurm_site import USER, Lab

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-namespace")]

# n2 has the plugin turned off, where Slurm can do that.
TMPFS = "AutoBasePath=true\nNodeName=n1 BasePath={base}/n1\nNodeName=n2 BasePath={n2}\n"
LINUX = """\
defaults:
  auto_base_path: true
  base_path: {base}/%n
  clone_ns_flags: [clone_newpid, clone_newuser]
"""


class ApartCluster(Cluster):
    """Slurm fails to unmount a /dev/shm under which another test has mounted something."""

    def _start_slurmd(self, node):
        script = 'mount -t tmpfs slurmds /dev/shm && exec slurmd -D -N "$0"'
        self._spawn(node, ["unshare", "--mount", "sh", "-c", script, node])


@pytest.fixture(scope="module", params=["tmpfs", "linux"])
def shared_lab(request):
    """Not under /tmp or /dev/shm, which the jobs would not see."""
    with contextlib.ExitStack() as stack:
        top = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gh-", dir="/var/tmp")))
        top.chmod(0o755)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "test", top], check=True)
        stack.callback(subprocess.run, ["umount", "-l", top], check=True)
        (top / "code").mkdir()
        gres = f"Name=gpu File={top}/dev/nvidia[0-3]\nName=mps Count=400"
        conf = "PrologFlags=Contain,DeferBatch\nInclude plugin.conf\n"
        lab = Lab(top, Installation(top / "code"))
        lab.slurm = ApartCluster(top, lab.conf_lines + conf, gres, "gpu:4,mps:400")
        is_new, base = lab.slurm.version >= (25, 11), top / "namespaces"
        if request.param == "linux" and not is_new:
            pytest.skip("namespace/linux came with Slurm 25.11")
        line = "NamespaceType=namespace/" if is_new else "JobContainerType=job_container/"
        (top / "plugin.conf").write_text(f"{line}{request.param}\n")
        lab.is_off_on_n2 = request.param == "tmpfs" and lab.slurm.version >= (23, 2)
        n2 = "none" if lab.is_off_on_n2 else base / "n2"
        (top / "job_container.conf").write_text(TMPFS.format(base=base, n2=n2))
        (top / "namespace.yaml").write_text(LINUX.format(base=base))
        stack.enter_context(lab.running())
        ask = shlex.join(client_command(lab))
        lab.write_command("probe", f'{ask} </dev/null >"$SLURM_JOB_ID.$1" 2>&1')
        yield lab


def probed(lab, job, when):
    text = lab.noted(f"{job}.{when}")
    assert "Traceback" not in text, text
    return json.loads(text)


def test_a_private_daemon_runs_in_the_jobs_namespace_and_is_restarted_there(lab):
    again = "until [ -e $SLURM_JOB_ID.again ]; do sleep 0.1; done; ./probe 2; ./hold"
    job = lab.start("-wn1", "--gres=gpu:1", "--comment=gpu-mps", script=f"srun ./probe 1; {again}")
    (minor,) = lab.minors(job)["n1"]
    assert probed(lab, job, "1")["uuids"] == [lab.uuid(minor)]
    (daemon,) = daemons(lab).values()
    assert (daemon.username(), lab.changed()) == (USER, {minor: EXCLUSIVE})

    daemon.kill()
    lab.until(lambda: "mps_repaired" in lab.logged(), "the restart")
    (lab.work / f"{job}.again").touch()
    assert probed(lab, job, "2")["uuids"] == [lab.uuid(minor)]
    assert (lab.finish(job), lab.slurm.output(job), lab.changed()) == ("COMPLETED", "", {})
    assert_no_mps(lab)
    assert said(lab.report(job), "fault").count("MPS daemon died") == 1


def test_a_job_that_cannot_reach_the_shared_daemon_is_told_and_not_shut_out(lab):
    job = lab.start("-wn1", "--gres=mps:10", script="./probe 1; ./hold")
    assert (probed(lab, job, "1"), lab.changed()) == (None, {})
    assert_no_mps(lab)
    assert lab.finish(job) == "COMPLETED"
    assert "runs without MPS" in lab.slurm.output(job)
    report = lab.report(job)
    assert "its own /dev/shm" in json.dumps(report)
    assert report["gpus"][0]["settings"]["compute_mode"]["applied"] is None
    assert not kinds(report) & {"fault", "drift"}
    found = json.loads(lab.cli("doctor", "--json", check=False).stdout)
    assert [r["level"] for r in found if "/dev/shm" in r["message"]] == ["warn"]


def test_a_job_that_keeps_the_hosts_shm_keeps_the_shared_daemon(lab):
    if not lab.is_off_on_n2:
        pytest.skip("every job has its own /dev/shm here")
    job = lab.start("-wn2", "--gres=mps:10", script="./probe 1; ./hold")
    assert (probed(lab, job, "1")["sms"], [*lab.changed("n2").values()]) == (12, [EXCLUSIVE])
    assert (lab.finish(job), lab.slurm.output(job)) == ("COMPLETED", "")


@pytest.mark.parametrize("optional", ["", "gpu-optional"])
def test_a_daemon_that_fails_in_the_namespace_is_like_one_that_fails_outside(lab, optional):
    """The site's Prolog runs after ours here, and before the namespace is made."""
    prolog, ours = lab.hooks / "prolog", lab.hooks / "ours"
    prolog.rename(ours)
    try:
        text = f"{ours}\necho >{lab.work}/$SLURM_JOB_ID.after\ncd {lab.work}; ./hold"
        lab.write_command("both", f"PATH=/usr/bin:/bin\n{text}").rename(prolog)
        job = lab.submit(
            "-wn1", "--gres=gpu:1", f"--comment=gpu-mps {optional}", script="./probe 1"
        )
        lab.noted(f"{job}.after")
    finally:
        ours.rename(prolog)
    lab.sim().set_faults(Fault("mps", "error"))
    state, output = lab.finish(job), lab.slurm.output(job)
    if optional:
        assert (state, probed(lab, job, "1")) == ("COMPLETED", None)
    assert (state == "COMPLETED") == bool(optional)
    assert f"gpu-mps is {'not applied' if optional else 'refused'}: Slurm gives" in output
    for node in NODES:
        assert_no_mps(lab, node)
