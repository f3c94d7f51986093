"""The hooks' baseline: the driver's calls that no Prolog or Epilog could do without, and no more.

It leaves out all that a hook could be spared by keeping notes, or by taking more on trust: the
GPUs' descriptions and ranges, the reading back of a setting, and the search for leftover processes.
"""

import ctypes
import sys
import time

import pynvml

_NO_ATTACH, _RECOVERY_ACTION, _LINK_COUNT, _LINK_STATE = 2, 230, 91, 165


def load_simulator(folder):
    """Print how long it took, which a real driver's client would be spared."""
    began = time.perf_counter()
    from gpuhooks.hardware.device import Simulation
    from gpuhooks.hardware.simulator import library

    library.install(Simulation(folder, "n1", "8xh100"))
    print(time.perf_counter() - began)


def _examine(gpu):
    _, links = pynvml.nvmlDeviceGetFieldValues(gpu, [_RECOVERY_ACTION, _LINK_COUNT])
    pynvml.nvmlDeviceGetFieldValues(gpu, [(_LINK_STATE, n) for n in range(links.value.uiVal)])
    pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)
    pynvml.nvmlDeviceGetRemappedRows(gpu)
    pynvml.nvmlDeviceGetTotalEccErrors(gpu, 1, 0)
    pynvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(pynvml.c_nvmlGpuFabricInfo_v3_t()))
    pynvml.nvmlDeviceGetCurrPcieLinkWidth(gpu)


def main():
    hook, folder = sys.argv[1:]
    load_simulator(folder)
    pynvml.nvmlInitWithFlags(_NO_ATTACH)
    for index in range(8):
        gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
        pynvml.nvmlDeviceGetUUID(gpu)  # An index may mean another GPU by now.
        pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
        pynvml.nvmlDeviceGetPowerManagementLimit(gpu)  # to put back; or it is an admin's by now
        if hook == "prolog":
            pynvml.nvmlDeviceGetPersistenceMode(gpu)  # Without it, no setting would last.
            pynvml.nvmlDeviceSetGpuLockedClocks(gpu, 1320, 1320)
            pynvml.nvmlDeviceSetPowerManagementLimit(gpu, 300_000)
        else:
            pynvml.nvmlDeviceResetGpuLockedClocks(gpu)
            pynvml.nvmlDeviceSetPowerManagementLimit(gpu, 700_000)
        _examine(gpu)
