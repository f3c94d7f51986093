"""The textfile for node_exporter, and the job mapping for dcgm-exporter."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import yaml

from gpuhooks.hardware.simulator.faults import Fault
from support import prometheus
from support.paths import CHECKOUT
from support.site import until
from support.slurm_site import USER, open_lab

pytestmark = pytest.mark.slow
RULES = CHECKOUT / "etc/prometheus/gpuhooks.rules.yml"
DOCS = CHECKOUT / "docs/admins/monitoring.md"
ACCOUNT = 'a"b\\c\nd'


def metrics(path):
    """By name, without the prefix: each series' labels and value."""
    found = {}
    for name, labels, value in re.findall(r"(?m)^gpuhooks_(\w+){(.*)} (\S+)$", path.read_text()):
        pairs = re.findall(r'(\w+)=("(?:[^"\\]|\\.)*")', labels)
        found.setdefault(name, []).append(({k: json.loads(v) for k, v in pairs}, float(value)))
    return found


def values(path, name):
    return [value for _, value in metrics(path).get(name, [])]


def mapping(folder):
    return {path.name: path.read_text() for path in folder.glob("[0-9]*")}


def test_the_textfile_follows_jobs_refusals_and_dirty_gpus(node):
    node.configure(paths={"textfile": str(path := node.folder / "collector/gpuhooks.prom")})
    node.prolog(7, "0", "gpu-power=300", SLURM_JOB_ACCOUNT=ACCOUNT)
    node.wait_for_rows(7, 2)
    node.prolog(8, "1", "gpu-clock=fast")
    node.epilog(8, "1")
    until(lambda: values(path, "job_gpu_power_watts"), "a reading")
    ((labels, _),) = metrics(path)["job_gpu_info"]
    assert (labels["job_id"], labels["uuid"]) == ("7", node.uuid(0))
    assert (labels["account"], labels["simulated"]) == ('a"b\\c\\x0ad', "true")
    assert values(path, "hook_duration_seconds_count") == [2, 1]
    assert values(path, "refusals_total") == values(path, "sampled_jobs") == [1]
    assert path.stat().st_mode & 0o777 == 0o644
    running = path.read_text()

    node.sim().set_faults(Fault("*SetPower*", "error"))
    node.epilog(7)
    assert (values(path, "dirty_gpus"), values(path, "job_gpu_info")) == ([1], [])
    node.sim().set_faults()
    node.cli("recover")
    node.assert_at_rest()
    assert values(path, "dirty_gpus") == values(path, "sampled_jobs") == [0]

    for name in set(re.findall(r"gpuhooks_\w+", RULES.read_text())) - {"gpuhooks_gpu_ailment_info"}:
        assert f"\n{name}{{" in running
    for text in (running, path.read_text()):
        prometheus.promtool("check", "metrics", input=text)


def test_an_idle_node_does_not_go_on_saying_that_records_wait(node):
    path, archive = node.folder / "gpuhooks.prom", node.folder / "archive"
    node.configure(paths={"textfile": str(path), "archive": str(archive)})
    for job, waiting in ((7, [1]), (8, [0])):
        node.prolog(job)
        node.epilog(job)
        until(lambda: not node.processes(), "the filing step to end")
        assert values(path, "unarchived_records") == values(path, "ledger_unsent") == waiting
        archive.mkdir(exist_ok=True)


def test_a_path_that_cannot_be_written_harms_no_job(node):
    (blocked := node.folder / "file").touch()
    node.configure(paths={"dcgm_mapping": f"{blocked}/x", "textfile": str(node.folder / "prom")})
    node.prolog(7)
    node.epilog(7)
    node.assert_at_rest()
    assert node.report(7)["complete"]
    assert any(str(blocked) in event.get("error", "") for event in node.events())
    assert values(node.folder / "prom/gpuhooks-n1.prom", "hook_duration_seconds_count") == [1, 1]


def test_the_mapping_is_right_on_shared_gpus_and_after_a_crash(node):
    node.share_gpus()
    node.prolog(6, "3")  # from before the key was set: its Epilog would not take it out
    node.configure(paths={"dcgm_mapping": str(folder := node.folder / "mapping")})
    first, second = str(node.index(0)), str(node.index(1))
    node.prolog(9, "0")
    node.prolog(10, "0,1")
    assert mapping(folder) == {first: "9\n10\n", second: "10\n"}
    (folder / "README").touch()

    (claim,) = Path(node.layout().claims).glob("9.*/claim.json")
    claim.write_text("{")
    node.epilog(10, "0,1")
    assert mapping(folder) == {first: "9\n"}

    node.end_processes()
    shutil.rmtree(node.layout().run)
    node.cli("recover")
    assert os.listdir(folder) == ["README"]


def test_a_mig_slice_is_named_by_its_gpu_instance(node):
    paths = {"dcgm_mapping": str(folder := node.folder / "mapping")}
    node.configure(simulate="a100:1g.5gb+3g.20gb", paths=paths)
    (gpu,) = json.loads(node.cli("devices", "--json").stdout)
    large = gpu["mig_devices"][1]
    node.prolog(7, "1", CUDA_VISIBLE_DEVICES=large["uuid"])
    assert mapping(folder) == {f"0.{large['gpu_instance_id']}": "7\n"}


def test_each_example_alert_fires_on_its_fault_alone(tmp_path):
    def series(name, healthy, faulty, labels=""):
        return [
            {"series": f'gpuhooks_{name}{{node="{node}"{labels}}}', "values": f"{start}x130"}
            for node, start in (("good", healthy), ("bad", faulty))
        ]

    inputs = [
        *series("dirty_gpus", "0", "1"),
        *series("gpu_ailment_info", "_", "1", ',level="sick"'),
        *series("gpu_ailment_info", "1x20 _", "1", ',level="degraded"'),
        *series("sampled_jobs", "1", "1"),
        *series("sampler_last_tick_timestamp_seconds", "0+60", "0+60"),
        *series("hook_duration_seconds_sum", "0+0.2", "0+9", ',hook="prolog"'),
        *series("hook_duration_seconds_count", "0+1", "0+1", ',hook="prolog"'),
        *series("refusals_total", "0+0.1", "0+1"),
        *series("crashes_total", "2", "0+0.1"),
        *series("ledger_unsent", "0", "1"),
        *series("job_gpu_utilization_ratio", "0.9", "0", ',job_id="7"'),
        {"series": 'gpuhooks_sampled_jobs{node="stalled"}', "values": "1x130"},
    ]
    alerts = [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]
    nodes = dict.fromkeys(alerts, "bad") | {"GpuhooksSamplerStalled": "stalled"}
    check = {
        "expr": 'count by (alertname, node) (ALERTS{alertstate="firing"})',
        "eval_time": "125m",
        "exp_samples": [
            {"labels": f'{{alertname="{alert}",node="{node}"}}', "value": 1}
            for alert, node in nodes.items()
        ],
    }
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(
        yaml.safe_dump({"rule_files": [str(RULES)], "tests": [case]})
    )
    prometheus.promtool("test", "rules", tmp_path / "test.yml")


@pytest.mark.slurm
def test_prometheus_scrapes_a_running_job(installation):
    with open_lab(installation) as lab:
        (collector := lab.folder / "collector").mkdir()
        lab.configure(paths={"textfile": str(collector)})
        with prometheus.running(lab.folder, collector, RULES) as query:
            job = lab.start("-N2", "--gres=gpu:1", script="srun ./work")

            def by_node(expression):
                return {found["node"]: value for found, value in query(expression)}

            busy = f'gpuhooks_job_gpu_utilization_ratio{{job_id="{job}"}} > 0.5'
            until(lambda: by_node(busy).keys() == {"n1", "n2"}, "the job's load to be scraped")
            mine = f'* on (node, job_id, uuid) gpuhooks_job_gpu_info{{user="{USER}"}}'
            assert (
                5190 <= by_node(f"gpuhooks_job_gpu_memory_used_bytes {mine}")["n1"] / 2**20 < 6000
            )
            assert 50 < by_node("gpuhooks_job_gpu_power_watts")["n1"] <= 700
            joules = by_node("gpuhooks_job_gpu_energy_joules_total")
            (example,) = re.findall(r"(?s)```promql(.*?)```", DOCS.read_text())
            until(lambda: query(example), "the manual's query to have an answer")
            assert [value for _, value in query("node_textfile_scrape_error")] == [0]

            lab.finish(job)
            until(lambda: not query("gpuhooks_job_gpu_info"), "the job's series to end")
        lab.assert_at_rest("n1", "n2")
        assert 0 < sum(joules.values()) < lab.report(job)["energy_j"]
