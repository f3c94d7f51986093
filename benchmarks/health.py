"""Times what the health checks add to a hook, on eight simulated GPUs at the recorded prices."""

import sys
import tempfile
import time

from measuring import Row, interleaved, print_rows

from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.vendors import open_backend
from gpuhooks.node.health.checkup import Checkup
from gpuhooks.node.logs.queued import QueuedLog
from gpuhooks.policy.health import Health
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout

BUDGET_S = 0.005  # for each GPU


def one_round(_):
    with tempfile.TemporaryDirectory() as folder:
        layout = Layout(folder, "n1")
        layout.create()
        backend = open_backend(Simulation(layout.simulator, "n1", "8xh100"))
        gpus = backend.inventory(Deadline(30)).gpus
        times = {}
        for look in ("first", "later"):
            began = time.perf_counter()
            checkup = Checkup(layout, Health(), backend, QueuedLog(print, {}))
            checkup.read_kernel_log(Deadline(30))
            for gpu in gpus:
                chart = checkup.examine(gpu.uuid, gpu.nvml_index, gpu.pci_bus_id, gpu.minor)
                assert chart.state == "healthy"
            times[look] = (time.perf_counter() - began) / len(gpus)
        backend.close()
    return times


def measure():
    got = interleaved(one_round, 21)
    yield Row("Health checks for each GPU, against 5 ms", got["later"], BUDGET_S, 1)
    yield Row("The same at its first look of a boot", got["first"], BUDGET_S, 1)


if __name__ == "__main__":
    sys.exit(print_rows(measure()))
