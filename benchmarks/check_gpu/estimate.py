"""The governor's estimate of one GPU's speed: estimate.py ROOT NODE INDEX. It only reads.

It says `ready`. For each line "TICKS SECONDS" it then reads the GPU as the sampler does, and
answers with the mean rates of its pipes and of its memory, and with which of them the governor
would go by. It is a process of its own, so that it shares no NVML with the checks.
"""

import json
import sys
import time

from gpuhooks.hardware.vendors import open_backend, simulation_in
from gpuhooks.node.governor.progress import mean_of, sample_of, telling
from gpuhooks.system.layout import Layout


def main(root, node, index):
    backend = open_backend(simulation_in(Layout(root, node).simulator))
    gpu = backend.describe(int(index))
    if not (gpu.gpm and gpu.sm_clocks_mhz):
        sys.exit(f"gpuhooks finds no GPM, or no list of clocks, on {gpu.name}")
    telemetry = backend.device(gpu.uuid).telemetry()
    telemetry.allow_gpm(True, progress=True)
    print("ready", flush=True)
    for line in sys.stdin:
        count, seconds = line.split()
        telemetry.read(time.monotonic())  # GPM counts from one reading to the next
        ticks = []
        for _ in range(int(count)):
            time.sleep(float(seconds))
            values = telemetry.read(time.monotonic()).values
            ticks.append(sample_of([values], gpu.sm_clocks_mhz[-1], None))
        # The driver now and then has no data for a tick, and the governor too goes on without it.
        if 2 * len(read := [*filter(None, ticks)]) <= len(ticks):
            sys.exit(f"{len(read)} of {count} readings had the counters, the clock and the power")
        rates = mean_of(read).rates
        print(json.dumps([rates, telling(rates)]), flush=True)
    telemetry.close()
    backend.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
