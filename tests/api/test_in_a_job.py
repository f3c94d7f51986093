"""The Python API inside a job: the manual's example under Slurm, and other releases of the node."""

import json
import re
import subprocess

import pytest

from gpuhooks.records import marks
from support import cluster
from support.node import SimulatedNode
from support.paths import CHECKOUT
from support.releases import Release

MANUAL = (CHECKOUT / "docs/users/python.md").read_text()
# As much of PyTorch as the example uses. Queued work puts a load on the rank's simulated GPU.
TORCH = """
import os, time
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.physics import Load

class Anything:
    __getattr__ = __call__ = lambda self, *args, **named: self
    __len__ = lambda self: 256

    def backward(self):
        cuda.queued += 1

class cuda:
    queued, uuids = 0, os.environ["GPUHOOKS_GPUS"].split(",")
    device_count = lambda: len(cuda.uuids)

    def set_device(number):
        cuda.uuid = cuda.uuids[number]

    def synchronize():
        if cuda.queued:
            node, now, cuda.queued = Node.at(os.environ["GPUHOOKS_SIMULATOR"]), time.monotonic(), 0
            load = Load(os.getpid(), "matmul", 100, now, now + 0.4, now + 0.4)
            node.save_load(node.uuids.index(cuda.uuid), load)
            time.sleep(0.4)

nn = optim = randn = Anything()
"""
TRACKERS = """
import json, types
logged = []
def log(figures, step):
    logged.append(figures)
wandb, mlflow = types.SimpleNamespace(log=log), types.SimpleNamespace(log_metrics=log)
writer = types.SimpleNamespace(add_scalar=lambda name, value, step: log({name: value}, step))
world_size = 2
"""
END = """
validate(batches)
os.write(1, json.dumps([p.energy_by_gpu, logged[1]]).encode() + b"\\n")
"""


@pytest.mark.slurm
@pytest.mark.slow
def test_the_manuals_example_with_two_ranks(lab):
    train, *others, _ = re.findall(r"(?s)```python\n(.*?)```", MANUAL)
    (lab.work / "train.py").write_text("".join([train, TRACKERS, *others, END]))
    (lab.work / "torch.py").write_text(TORCH)
    lab.write_command(
        "python", f'PYTHONPATH={lab.installation.lib} exec {lab.installation.python} -uS "$@"'
    )
    (srun,) = re.findall(r"(?s)```sh\n(.*?)```", MANUAL)
    script = f"PATH=.:$PATH\n{srun}"
    job, state, output = lab.batch("--nodes=1", "--ntasks=2", "--gres=gpu:2", script=script)
    assert state == "COMPLETED", output
    report = lab.report(job, "--wait")
    epoch, validate = report["phases"]
    assert (report["mark_problems"], "gpuhooks: the" in output) == ([], False)
    assert epoch["metrics"]["images"]["value"] == 2 * 3 * 100 * 256
    assert epoch["metrics"]["images_per_s"]["kind"] == "rate"
    assert validate["metrics"]["batches"]["value"] == 200

    ranks = [json.loads(line) for line in re.findall(r"\[\{.*\}\]", output)]
    assert [set(by_gpu) for by_gpu, _ in ranks] == [{gpu["uuid"] for gpu in report["gpus"]}] * 2
    for by_gpu, logged in ranks:
        assert logged["epoch/energy_j"] == pytest.approx(sum(by_gpu.values()))
    # Rank 0 kept one GPU busy, and its phases lie within the job's.
    joules = [float(text) for text in re.findall(r"epoch \d: ([\d.]+) J", output)]
    assert (len(joules), min(joules) > 0.4 * 500) == (3, True)
    assert sum(joules) <= 1.05 * epoch["energy_j"] + epoch["energy_error_j"]
    assert epoch["energy_j"] <= report["energy_j"]


PROGRAM = """
import gpuhooks, json, os, sys, time
with gpuhooks.phase("outer") as p:
    p.count(**{f"n{number}": number for number in range(10)})
    if child := os.fork():
        os.waitpid(child, 0)
    else:
        p.count(n2=5)
        with gpuhooks.phase("child") as inner:
            for speed in (1, 2, 6):
                inner.rate(speed=speed)
    time.sleep(0.2)
if child:
    p.count(n1=1)
    names = [phase.name for phase in gpuhooks.report().phases]
    print(json.dumps([p.energy_by_gpu, names]))
"""


def run_program(node, installation, job):
    env = {**node.env, "PYTHONPATH": str(installation.lib), "SLURMD_NODENAME": "n1"}
    argv = [installation.python, "-S", "-c", PROGRAM]
    done = subprocess.run(argv, env=env | {"SLURM_JOB_ID": job}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return *json.loads(done.stdout), done.stderr


def test_a_neighbours_joules_are_not_ours(node):
    node.share_gpus()
    node.prolog(7, "0,1")
    node.prolog(8, "1")
    by_gpu, names, said = run_program(node, node.installation, "7")
    assert (by_gpu[node.uuid(0)] > 0, by_gpu[node.uuid(1)], len(by_gpu)) == (True, None, 2)
    assert ("another job has it too" in said, names) == (True, ["outer", "child"])
    node.epilog(8, "1")
    node.epilog(7, "0,1")
    read = {uuid for mark in marks.read(str(node.records(7)[0])) for uuid in mark.counters_mj}
    assert (read, node.report(7)["mark_problems"]) == ({node.uuid(0)}, [])


@pytest.mark.slow
def test_a_node_of_the_release_before_takes_the_marks(installation):
    with cluster.public_folder() as code, cluster.public_folder() as folder:
        release = Release(code, "0.3.0")
        with SimulatedNode(folder, release) as node:
            node.prolog(7)
            by_gpu, names, said = run_program(node, installation, "7")
            node.epilog(7)
            report = node.report(7)
    assert ([joules > 0 for joules in by_gpu.values()], names) == ([True], ["outer", "child"])
    outer, child = report["phases"]
    values = [outer["metrics"][f"n{number}"]["value"] for number in range(10)]
    assert (values, len(outer["spans"])) == ([0, 2, 7, *range(3, 10)], 1)
    assert (child["metrics"]["speed"]["value"], report["mark_problems"], said) == (3, [], "")
