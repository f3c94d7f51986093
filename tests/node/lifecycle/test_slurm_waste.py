"""Under a real Slurm: shards that add up, and what becomes of a job whose GPUs sit idle."""

import itertools
import json

import pytest

from support.cluster import NODES, SLOWNESS, public_folder
from support.site import said
from support.slurm_site import Lab

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-waste")]


@pytest.fixture(scope="module")
def shared_lab(installation):
    with public_folder() as folder:
        gres = f"Name=gpu File={folder}/dev/nvidia[0-3]\nName=shard Count=16"
        with Lab(folder, installation, node_gres="gpu:4,shard:16", gres_conf=gres).running() as lab:
            yield lab


@pytest.fixture
def lab(shared_lab):
    with shared_lab.for_one_test():
        yield shared_lab


def test_four_overlapping_shard_jobs_and_the_idle_part_sum_to_the_meter(lab):
    def start(work):
        load = f"{lab.installation.gpuhooks} simulate load --work {work} --seconds 3600"
        script = f'{load} & echo $! >"$SLURM_JOB_ID.n1.0.pid"; ./hold; kill $!'
        job = lab.start("-wn1", "--gres=shard:1", script=script if work else "./hold")
        lab.worker(job, "n1") if work else lab.wait_for_samples(job)
        return job

    jobs = [start(work) for work in (None, "hold", "matmul", "membw")]
    for job in (jobs[2], jobs[0], jobs[3], jobs[1]):
        lab.wait_for_samples(job)
        lab.finish(job)

    gpus = [lab.report(job)["gpus"][0] for job in jobs]
    assert len({gpu["uuid"] for gpu in gpus}) == 1
    stored = [json.loads((lab.records(job)[0] / "summary.json").read_text()) for job in jobs]
    meter_j = (
        stored[1]["gpus"][0]["energy_end_mj"] - stored[0]["gpus"][0]["energy_start_mj"]
    ) / 1e3
    shares, idle_j = [gpu["energy_j"] for gpu in gpus], sum(gpu["energy_idle_j"] for gpu in gpus)
    assert sum(shares) + idle_j == pytest.approx(meter_j, rel=0.001)
    assert min(idle_j, *shares[2:]) > 0
    assert {gpu["energy_scope"] for gpu in gpus} == {"share"}
    assert [said(lab.report(job), "foreign") for job in jobs] == [""] * 4


def test_idle_jobs_are_warned_then_cancelled_and_no_other_is(lab):
    (archive := lab.folder / "archive").mkdir(exist_ok=True)
    archive.chmod(0o1777)
    idle = {"warn_after": f"{SLOWNESS:g}s", "cancel_after": f"{2 * SLOWNESS:g}s"}
    idle["exempt"] = [{"user": "daemon"}]
    lab.configure(idle=idle, paths={"archive": str(archive)})

    def keep_busy(gpus):
        for node, minor in itertools.product(NODES, range(4)):
            with lab.sim(node).changing(lab.index(minor, node)) as state:
                state.pinned = {"gpu_util": "100"} if (node, minor) in gpus else None

    keep_busy(set(itertools.product(NODES, range(4))))  # until all have begun, however slowly
    half_idle, both_idle = (lab.start("-N2", "--gres=gpu:1") for _ in range(2))
    exempt = lab.start("-wn2", "--gres=gpu:1", user="daemon")
    alone = lab.start("-wn1", "--gres=gpu:1")
    lab.slurm.run("scontrol", "suspend", alone, check=True)
    keep_busy({("n1", lab.minors(half_idle)["n1"][0])})

    for job in (both_idle, alone):
        if job == alone:  # which has been idle for as long
            assert "gpuhooks" not in lab.slurm.output(alone)
            lab.slurm.run("scontrol", "resume", alone, check=True)
        assert lab.slurm.wait(job)["JobState"] == "CANCELLED"
        output = lab.slurm.output(job)
        assert output.index("it will be cancelled in") < output.index(
            "is cancelled, since its GPUs"
        )
        assert "cancelled, since its GPUs were idle for" in said(lab.report(job), "idle")
    lab.until(lambda: "GPUs on n2 have been idle" in lab.slurm.output(half_idle), "its warning")
    assert [lab.finish(job) for job in (half_idle, exempt)] == ["COMPLETED"] * 2
    assert "gpuhooks" not in lab.slurm.output(exempt)
    keep_busy(set())


def test_off_spares_a_job_that_has_been_warned_and_enforce_warns_it_anew(lab):
    idle = {"warn_after": f"{SLOWNESS:g}s", "cancel_after": f"{5 * SLOWNESS:g}s"}
    rules = [{"match": {}, "mode": "enforce"}]
    lab.configure(idle=idle, rules=rules)
    job = lab.start("-wn1", "--gres=gpu:1")
    lab.until(lambda: "will be cancelled" in lab.slurm.output(job), "its warning")
    lab.configure(idle=idle, rules=rules, mode="off")
    due_s = float(lab.rows(job)[-1]["elapsed_s"]) + 6 * SLOWNESS
    lab.until(lambda: float(lab.rows(job)[-1]["elapsed_s"]) > due_s, "its time to be up")
    assert "is cancelled" not in lab.slurm.output(job)

    lab.configure(idle=idle, rules=rules)
    lab.until(lambda: lab.slurm.output(job).count("will be cancelled") == 2, "a new warning")
    assert lab.finish(job) == "COMPLETED"


def test_a_job_that_uses_one_gpu_of_four_is_warned_only_in_enforce_mode(lab):
    rules, idle = [{"match": {}, "mode": "enforce"}], {"warn_unused_after": f"{2 * SLOWNESS:g}s"}

    def keep_busy(count):
        for index in range(4):
            with lab.sim("n1").changing(index) as state:
                state.pinned = {"gpu_util": "100"} if index < count else None

    lab.configure(idle=idle, rules=rules)
    keep_busy(4)
    job = lab.start("-wn1", "--gres=gpu:4")
    lab.wait_for_samples(job)
    lab.configure(idle=idle, rules=rules, mode="off")
    keep_busy(1)
    due_s = float(lab.rows(job)[-1]["elapsed_s"]) + 3 * SLOWNESS
    lab.until(lambda: float(lab.rows(job)[-1]["elapsed_s"]) > due_s, "its time to be up")
    assert "has left" not in lab.slurm.output(job)

    lab.configure(idle=idle, rules=rules)
    lab.until(lambda: "has left 3 of its 4 GPUs on n1" in lab.slurm.output(job), "its warning")
    assert lab.finish(job) == "COMPLETED"
    assert "warned that most of its GPUs had been unused" in said(lab.report(job), "idle")
    keep_busy(0)
