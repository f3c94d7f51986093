"""Whichever reading is wild while a hook runs, the GPU is put back once the driver is well."""

import pytest

from gpuhooks.hardware.simulator.faults import Fault

OF_AMD = ["Get:power1_cap_*", "Get:power_dpm*", "Get:pp_*"]
OF_NVIDIA = ["*PowerManagementLimit", "*PowerManagement*", "*Clock*"]


@pytest.mark.parametrize("lied_to", ["prolog", "epilog"])
@pytest.mark.parametrize(
    "call, value",
    # A cap of 1,000 W has the right form, but is above the GPU's maximum.
    [("Get:power1_cap", 10**9)]
    + [(call, 2**32 - 1) for call in ["Get:power1_cap*", *OF_AMD, *OF_NVIDIA]],
)
def test_a_wild_reading_leaves_nothing_set(node, call, value, lied_to):
    if call not in OF_NVIDIA:
        node.use_amd("4xmi250x")
    for hook, *request in (["prolog", "gpu-power=300 gpu-clock=1200 gpu-optional"], ["epilog"]):
        node.sim().set_faults(*[Fault(call, "wild", value=value)] * (hook == lied_to))
        getattr(node, hook)(7, "0,1", *request)
    node.sim().set_faults()
    node.cli("recover")
    node.assert_at_rest()
