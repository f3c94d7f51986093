"""Times the launchers on simulated GPUs, at rest and while the driver hangs."""

import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from gpuhooks.gpu.sim.node import Fault
from support.cluster import public_folder
from support.installation import Installation
from support.node import SimulatedNode

REQUEST = "gpu-clock=1320 gpu-power=300"
GPUS = "0,1"
ROUNDS = 21
DEADLINE_S = 3


def timed(hook, *args, **variables):
    start = time.perf_counter()
    hook(*args, **variables)
    return (time.perf_counter() - start) * 1000


def at_rest(node):
    times = {}
    for job in range(100, 100 + 2 * ROUNDS, 2):
        for name, hook, *args in (
            ("Prolog, no GPU", node.prolog, job, None),
            ("TaskProlog, no GPU", node.task_prolog, job, None),
            ("Epilog, no GPU", node.epilog, job, None),
            ("Prolog, starting the sampler", node.prolog, job + 1, "3"),
            ("Prolog, two GPUs set", node.prolog, job, GPUS, REQUEST),
            ("TaskProlog", node.task_prolog, job, GPUS),
            ("Epilog, two GPUs restored", node.epilog, job, GPUS),
        ):
            times.setdefault(name, []).append(timed(hook, *args))
        node.epilog(job + 1, "3")
        node.assert_at_rest()
    for name, values in times.items():
        print(f"{name:32}{statistics.median(values):7.0f} ms, median of {ROUNDS}")


def hanging(node):
    node.configure(deadline=f"{DEADLINE_S}s")
    slowest = 0
    for job, call in enumerate(["nvmlInit*", "*GetHandle*", "*TotalEnergy*", "*et*Locked*", "*"]):
        node.prolog(200 + job, GPUS, REQUEST)
        node.sim().set_faults(Fault(call, "hang"))
        times = timed(node.prolog, 300 + job, "2", REQUEST), timed(node.epilog, 200 + job, GPUS)
        slowest = max(slowest, *times)
        node.sim().set_faults()
        node.epilog(300 + job, "2")
        node.assert_at_rest()
    print(f"{'Any hook, driver hung':32}{slowest:7.0f} ms at most, deadline {DEADLINE_S} s")
    return slowest <= (DEADLINE_S + 1) * 1000


with (
    public_folder() as installed,
    public_folder() as folder,
    SimulatedNode(folder, Installation(installed)) as simulated,
):
    simulated.configure(capture={"interval": "1s"})
    at_rest(simulated)
    sys.exit(0 if hanging(simulated) else 1)
