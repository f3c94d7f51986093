"""Times the Python API inside a job, on simulated GPUs at the recorded prices."""

import json
import subprocess
import sys

from measuring import Row, interleaved, print_rows, simulated_node

IMPORT_S, MARK_S = 0.010, 0.005  # the second is for each GPU
PROGRAM = """
import json, os, statistics, time
began = time.perf_counter()
import gpuhooks
gpuhooks.phase
times = {"import": time.perf_counter() - began}
began = time.perf_counter()
with gpuhooks.phase("first") as p:
    times["first"] = time.perf_counter() - began
marks = []
for step in range(20):
    time.sleep(0.05)
    began = time.perf_counter()
    with gpuhooks.phase("step") as p:
        p.count(images=256)
    marks.append((time.perf_counter() - began) / 2)
assert p.energy_j and not p.energy_partial
print(json.dumps({**times, "mark": statistics.median(marks) / len(p.energy_by_gpu)}))
"""


def in_a_job(node, job, gpus):
    node.prolog(job, gpus)
    env = {"PYTHONPATH": str(node.installation.lib), "SLURMD_NODENAME": "n1"}
    env |= {**node.env, "SLURM_JOB_ID": str(job)}
    said = subprocess.check_output([node.installation.python, "-S", "-c", PROGRAM], env=env)
    node.epilog(job, gpus)
    return json.loads(said)


def measure():
    with simulated_node() as node:
        node.configure(simulate={"gpus": "8xh100", "timing": "recorded"})
        node.set_gres(count=8)
        one = interleaved(lambda job: in_a_job(node, job, "0"), 3)
        eight = interleaved(lambda job: in_a_job(node, 100 + job, "0,1,2,3,4,5,6,7"), 3)
    yield Row("import gpuhooks, and gpuhooks.phase, against 10 ms", one["import"], IMPORT_S, 1)
    yield Row("A mark on one GPU, against 5 ms", one["mark"], MARK_S, 1)
    yield Row("A mark for each of eight GPUs, against 5 ms", eight["mark"], MARK_S, 1)
    print(
        f"A program's first start, which loads the driver's library: {one['first'] * 1000:.0f} ms"
    )


if __name__ == "__main__":
    sys.exit(print_rows(measure()))
