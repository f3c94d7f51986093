"""The host's energy through the hooks, with the simulator's own meters."""

import json
import time

import pytest

from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.records import store
from support.site import CONFIG, until

pytestmark = [pytest.mark.slow, pytest.mark.root]


def with_meter(node, meter, **config):
    node.configure(simulate={**CONFIG["simulate"], "meter": meter}, **config)


def measured(node, job, seconds):
    def totals():
        found = store.load_totals(str(node.records(job)[-1]))
        return found and found.meter and found.meter.until_s - found.meter.from_s >= seconds

    until(totals, "the meter")


def test_two_jobs_get_their_share_of_the_cpus_that_slurm_counts(node):
    conf = node.folder / "slurm.conf"
    conf.write_text(
        conf.read_text().replace("NodeName=n1", "NodeName=n1 Sockets=2 CoresPerSocket=32")
    )
    with_meter(node, "cray", summary="always", usage={"price_per_kwh": 3600, "currency": "EUR"})
    node.prolog(7, "0", SLURM_JOB_CPUS_PER_NODE=16)
    node.prolog(8, "1", SLURM_JOB_CPUS_PER_NODE=32)
    measured(node, 8, 2)
    lines = node.task_epilog(7)
    node.epilog(7, "0")
    node.epilog(8, "1")
    node.assert_at_rest()

    reports = [node.report(job) for job in (7, 8)]
    for report, watts in zip(reports, (100, 200)):
        assert report["host_energy_j"] == pytest.approx(watts * report["duration_s"], rel=0.1)
        assert report["cost"]["host_amount"] == pytest.approx(report["host_energy_j"] / 1000)
        assert report["cost"]["amount"] == pytest.approx(report["energy_j"] / 1000)
    assert "its share of the host's energy: about" in lines
    assert (
        "Cray's counters (simulated); an estimate, as the job's 25 %"
        in node.cli("report", 7).stdout
    )
    entries = [
        json.loads(x) for p in node.folder.glob("var/lib/*/n1/ledger/*.jsonl") for x in p.open()
    ]
    billed = {entry["job_id"]: entry["host_energy_j"] for entry in entries}
    assert billed == {report["job_id"]: report["host_energy_j"] for report in reports}
    assert "by Cray's counters (simulated)" in node.cli("doctor", check=False).stdout


@pytest.mark.long
def test_a_vouched_meter_loses_a_busy_gpu_of_no_job(node):
    with_meter(node, "acpi", host_energy={"acpi_with_gpus": "n[1-2]"})
    node.sim().save_load(node.index(3), Load(1, "matmul", 100, time.monotonic()))
    node.prolog(7, "0", SLURM_JOB_CPUS_PER_NODE=4096)
    measured(node, 7, 8)
    node.epilog(7)
    report = node.report(7)
    assert report["host_energy_j"] == pytest.approx(400 * report["duration_s"], rel=0.15)


@pytest.mark.long
def test_under_rapl_a_user_can_read_no_raw_value(node):
    with_meter(node, "rapl")
    node.prolog(7, "0", "gpu-sample=100ms", user="nobody", SLURM_JOB_CPUS_PER_NODE=4096)
    measured(node, 7, 10)
    raw = [*node.folder.rglob("energy_uj"), *node.folder.rglob("meter.json")]
    assert {path.stat().st_mode & 0o077 for path in raw} == {0}
    node.epilog(7, user="nobody")
    report = node.report(7, user="nobody")
    assert report["host_energy_j"] == pytest.approx(240 * report["duration_s"], rel=0.01)
