"""One config under a real Slurm, with H100s on one node and MI250X dies on the other."""

import pytest

from support.site import AMD_ALLOW, CONFIG, kinds
from support.slurm_site import REQUEST, SET, open_lab

pytestmark = pytest.mark.slurm
# In PCI order. Slurm's first two are the dies of the second card, and ROCm's first two the first's.
MINORS = [129, 128, 133, 131]
GRES_CONF = """\
NodeName=n1 Name=gpu File=@/nvidia[0-3]
NodeName=n2 Name=gpu File=@/renderD[133,131,129,128]"""
SETTINGS = {
    "filters": {"amd": {"vendor": "amd"}, "odd": {"vendor": "amd", "devices": [0, 2]}},
    "rules": [{"match": {"devices": "amd"}, "allow": AMD_ALLOW}, *CONFIG["rules"]],
}


@pytest.fixture(scope="module")
def shared_lab(installation):
    with open_lab(installation, gres_conf=GRES_CONF) as lab:
        lab.simulate = {**lab.simulate, "nodes": {"n2": {"gpus": "4xmi250x", "minors": MINORS}}}
        lab.configure()
        yield lab


def test_each_vendors_job_gets_its_settings_and_a_record_and_leaves_them_restored(lab):
    lab.configure(**SETTINGS)
    nvidia = lab.start("-w", "n1", "--gres=gpu:1", REQUEST, script="srun ./work")
    amd = lab.start("-w", "n2", "--gres=gpu:2", REQUEST, script="srun ./work")
    assert lab.changed("n1") == {lab.minors(nvidia)["n1"][0]: SET}
    assert lab.minors(amd) == {"n2": [0, 1]}
    ceiling = {"clock": [500, 1320]}
    assert lab.changed("n2") == {133: ceiling | {"power": 300}, 131: ceiling}
    pid = lab.worker(amd, "n2")
    lab.wait_for_samples(amd, "n2")
    assert str(pid) in lab.cli("ps", amd, node="n2").stdout
    assert amd in lab.cli("status", node="n2").stdout
    assert [lab.finish(job) for job in (nvidia, amd)] == ["COMPLETED"] * 2
    assert lab.changed("n1") == lab.changed("n2") == {}

    assert "300 W for the 2 dies of each AMD Instinct MI250X together" in lab.slurm.output(amd)
    assert "ceiling" not in lab.slurm.output(nvidia)
    for job, vendors in ((nvidia, ["nvidia"]), (amd, ["amd"] * 2)):
        report = lab.report(job)
        assert report["complete"] and not kinds(report) & {"fault", "drift", "gap", "foreign"}
        assert [gpu["vendor"] for gpu in report["gpus"]] == vendors
        assert all(gpu["energy_j"] > 0 for gpu in report["gpus"])
    assert [gpu["uuid"] for gpu in report["gpus"]] == [lab.uuid(m, "n2") for m in (133, 131)]


def test_a_filter_counts_in_rocms_order_among_the_gpus_that_the_task_can_open(lab):
    lab.configure(**SETTINGS)
    show = "echo shown $ROCR_VISIBLE_DEVICES/$CUDA_VISIBLE_DEVICES/$GPU_DEVICE_ORDINAL"
    options = ("-w", "n2", "--gres=gpu:3", "--comment=gpu-filter=odd")
    _, state, output = lab.batch(*options, script=f"{show}\nsrun sh -c '{show}'")
    # The job has 133, 131 and 129, of which the filter passes the first and the last.
    numbers = "2,0" if lab.slurm.cgroups else "3,1"
    assert (state, output) == ("COMPLETED", f"shown {numbers}/0,1/0,1\n" * 2)
