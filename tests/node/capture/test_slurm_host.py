"""A job's CPU time and host memory under a real Slurm, against what the job itself finds."""

import functools
import shutil
import tempfile

import pytest

from gpuhooks.records import store
from gpuhooks.records.efficiency import host_use
from support import cgroups, cluster, loaders
from support.cluster import SLOWNESS
from support.site import until
from support.slurm_site import USER, open_lab

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-host")]

CONF = "SelectTypeParameters=CR_CPU_Memory\nJobAcctGatherType=jobacct_gather/cgroup"


@pytest.fixture(scope="module")
def shared_lab(installation):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "reserve", functools.partial(cgroups.reserve, meters=True))
        with open_lab(installation, extra_conf=CONF, node_gres="gpu:4 RealMemory=8000") as lab:
            if not lab.slurm.cgroups:
                pytest.skip("cgroups can't be had here")
            shutil.copy(loaders.__file__, lab.work)
            yield lab


def test_forked_loaders_that_read_a_large_file_are_measured_and_fit_the_suggested_memory(lab):
    # It must be on a disk. Its holes fill the page cache like any data.
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:
        file.truncate(2**30)
        shutil.chown(file.name, USER)

        def run(memory, cpu_s, seconds):
            command = f"{lab.installation.python} loaders.py 32 600 {cpu_s} {seconds} {file.name}"
            script = f"{command} || exit; times"
            job = lab.submit("-wn1", "--gres=gpu:1", "-c4", "-t60", memory, script=script)
            assert lab.slurm.wait(job, timeout=120)["JobState"] == "COMPLETED"
            return job, lab.slurm.output(job)

        job, output = run("--mem=7G", 0.15 * SLOWNESS, 10 * SLOWNESS**0.5)
        report = lab.report(job)
        found, needs_mib = report["efficiency"], loaders.needs_mib_in(output)
        use = host_use(store.load(str(lab.records(job)[0])))
        assert use.cpu_s == pytest.approx(loaders.cpu_s_in(output), rel=0.02)
        assert found["cpu_s"] == round(use.cpu_s, 1)
        assert found["memory_peak_mib"] == pytest.approx(needs_mib, rel=0.1)
        assert (found["cpus"], found["memory_limit_mib"]) == (4, 7168)
        assert (use.cpu_source, use.memory_source) == ("cgroup", "cgroup")
        assert use.memory_upper_mib > 1.5 * needs_mib  # which is the file in the page cache

        (line,) = [x["line"] for x in report["next_time"]["lines"] if x["resource"] == "memory"]
        again, _ = run(line.removeprefix("#SBATCH "), 0, 0)
    use = host_use(store.load(str(lab.records(again)[0])))
    assert use.memory_limit_mib < 2 * needs_mib + 1024
    assert use.oom_kills == 0


def test_uneven_nodes_whose_cgroups_end_with_each_step_and_outlive_a_sampler(lab):
    """With no batch script and no extern step, nothing keeps a job's cgroup between its steps."""
    python = lab.installation.python
    burn = f"{python} loaders.py 1 3 {0.4 * SLOWNESS**1.5} 0"
    lab.write_command("step", f'{burn}; echo >"$1.began"; until [ -e "$1.go" ]; do sleep 0.1; done')
    lab.write_command("timed", '. ./step; times >"$1.times"')
    lab.write_command("greedy", f"{python} -c 'b\"x\" * 2**30'")
    script = """
        srun -N2 -n3 true
        srun -N1 -n1 -wn1 ./timed first
        srun -N1 -n1 -wn1 ./timed second
        srun -N1 -n1 -wn2 sh -c './timed third; exec ./greedy'
        """
    options = ("-Juneven", "-N2", "-n3", "--gres=gpu:1", "--mem-per-cpu=200")
    with lab.slurm.popen("salloc", *options, "sh", "-c", script, user=USER) as salloc:
        job = lab.job_named("uneven")
        for step, node in (("first", "n1"), ("second", "n1"), ("third", "n2")):
            lab.noted(f"{step}.began")
            lab.wait_for_samples(job, node, ticks=2)
            if step == "second":
                (sampler,) = (p for p in lab.processes("sampler") if "n1" in p.cmdline())
                sampler.kill()
                until(lambda old=sampler: old not in lab.processes("sampler"), "its end")
                lab.cli("recover")
                lab.wait_for_samples(job, node, ticks=2)
            (lab.work / f"{step}.go").touch()
        salloc.communicate(timeout=60 * SLOWNESS)
    lab.slurm.wait(job)
    first, second = (
        store.load(str(path)) for path in sorted(lab.records(job), key=lambda p: p.suffix)
    )
    n1, n2 = host_use(first), host_use(second, first.slurm)

    assert first.totals.sampler_restarts == 1
    truth_s = loaders.cpu_s_in(lab.noted("first.times") + lab.noted("second.times"))
    assert n1.cpu_s == pytest.approx(truth_s, rel=0.2)
    assert (n1.cpus, n1.memory_limit_mib, n1.oom_kills) == (2, 400, 0)
    assert (n2.cpus, n2.memory_limit_mib, n2.oom_kills) == (1, 200, 1)
    assert n2.memory_upper_mib == pytest.approx(200, abs=10)
    assert (first.slurm.tasks, first.slurm.memory_per_cpu_mib) == (3, 200)
