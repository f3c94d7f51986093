"""A job's part of a GPU, by each way of offering and asking for shards."""

import pytest

from support.cluster import public_folder
from support.slurm_site import Lab

pytestmark = pytest.mark.slurm


@pytest.mark.parametrize("by_file", [False, True])
@pytest.mark.long(but=1)
def test_jobs_that_fill_a_gpu_with_shards_have_all_of_it_between_them(installation, by_file):
    """Slurm's releases differ in how they spread shards, so its own scheduling is the witness."""
    with public_folder() as folder:
        conf = f"Name=gpu File={folder}/dev/nvidia[0-1]\n"
        if by_file:
            conf += "".join(
                f"Name=shard Count={n} File={folder}/dev/nvidia{at}\n"
                for at, n in enumerate((4, 1))
            )
        with Lab(folder, installation, node_gres="gpu:2,shard:5", gres_conf=conf).running() as lab:
            forged = "--comment=x\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES=shard:1(1/1000)\n"
            asked = [("--gres=shard:2",), ("--gres=shard",), *[("--gres=shard:1",)] * 2]
            jobs = [lab.start("-wn1", *options) for options in asked]
            whole, liar = (
                lab.start("-wn2", "--gres=gpu:1"),
                lab.start("-wn2", "--gres=shard:1", forged),
            )
            for job in (*jobs, whole, liar):
                lab.until(lambda job=job: list(lab.spool.glob(f"*/{job}/*/slurm.json")), "Slurm")
            shares = {}
            for (gpu,) in (lab.report(job)["gpus"] for job in jobs):
                shares[gpu["uuid"]] = shares.get(gpu["uuid"], 0) + gpu["share"]
            assert list(shares.values()) == pytest.approx([1, 1], abs=1e-5)
            assert lab.report(whole)["gpus"][0]["share"] == 1
            assert lab.report(liar)["gpus"][0]["share"] >= 1 / 4
