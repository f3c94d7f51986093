"""Prints what ROCm SMI makes of /sys as JSON, and then has it set a cap and a clock range.

Its arguments are the library's path, watts, and the two ends of the range in MHz.
"""

import ctypes
import json
import sys
from ctypes import byref, c_float, c_int, c_uint16, c_uint32, c_uint64

library, (watts, low_mhz, high_mhz) = ctypes.CDLL(sys.argv[1]), map(int, sys.argv[2:])
AUTO = 0


def call(name, *arguments):
    if status := getattr(library, f"rsmi_{name}")(*arguments):
        sys.exit(f"rsmi_{name} gave status {status}")


def get(name, *arguments, kind=c_uint64, more=()):
    call(name, *arguments, byref(value := kind()), *map(byref, more))
    return value.value


def describe(index):
    return {
        "bdf": get("dev_pci_id_get", index),
        "unique_id": get("dev_unique_id_get", index),
        "device_id": get("dev_id_get", index, kind=c_uint16),
        "minor": get("dev_drm_render_minor_get", index, kind=c_uint32),
        "energy_uj": get("dev_energy_count_get", index, more=(unit := c_float(), c_uint64()))
        * unit.value,
        "cap_uw": get("dev_power_cap_get", index, 0),
        "memory_total": get("dev_memory_total_get", index, 0),
        "memory_used": get("dev_memory_usage_get", index, 0),
        "busy_pct": get("dev_busy_percent_get", index, kind=c_uint32),
    }


call("init", c_uint64(0))
gpus = [describe(index) for index in range(get("num_monitor_devices", kind=c_uint32))]
for index, gpu in enumerate(gpus):
    gpu["power_uw"] = get("dev_power_get", index, more=[c_int()]) if gpu["cap_uw"] else None
print(json.dumps(gpus))
call("dev_power_cap_set", 0, 0, c_uint64(watts * 10**6))
call("dev_clk_range_set", 0, c_uint64(low_mhz), c_uint64(high_mhz), 0)
call("dev_perf_level_set_v1", 0, AUTO)
