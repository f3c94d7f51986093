import pytest

from gpuhooks.hardware.device import Gpu
from gpuhooks.policy.config_file import parse_config
from gpuhooks.system.errors import InputError

UUID = "GPU-0000000{}-aaaa-bbbb-cccc-0123456789ab".format
NODE = [
    Gpu(0, 3, UUID(0), "0x233010DE", "NVIDIA H100 80GB HBM3", "0x16C110DE", memory_mib=81559),
    Gpu(1, 2, UUID(1), "0x20B010DE", "NVIDIA A100-SXM4-40GB", "0x134F10DE", memory_mib=40960),
    Gpu(2, 1, UUID(2), "0x20B010DE", "NVIDIA A100-SXM4-40GB", "0x144E10DE", memory_mib=40960),
    Gpu(3, 0, UUID(3), "0x1FB010DE", "NVIDIA DGX Display"),
]


def select(text):
    config = parse_config("site.yaml", lambda _: f"filters:\n  f: {text}\n".encode())
    return [gpu.nvml_index for gpu in NODE if config.filters["f"].matches(gpu)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[{devices: all}]", [0, 1, 2, 3]),
        ("[{devices: [3, 0, 9]}]", [0, 3]),
        ("[{devices: []}]", []),
        ("[{device-filter: '0x20B010DE'}]", [1, 2]),
        ("[{device_filter: 0x20b010de}]", [1, 2]),
        ("[{device-filter: '548409566'}]", [1, 2]),
        ("[{device-filter: [0x233010DE, 0x1FB010DE]}]", [0, 3]),
        ("[{device-filter: '0x20B010DE:0x144E10DE'}]", [2]),
        ("[{device-filter: '0x1FB010DE:0x144E10DE'}]", []),
        ("[{device-filter: 0x20B010DE, devices: [0, 1]}]", [1]),
        ("{name: '*dgx display*'}", [3]),
        ("{name: ['*H100*', '*Display']}", [0, 3]),
        ("{name: H100}", []),
        (f"{{uuid: [{UUID(2).upper()}]}}", [2]),
        ("{min-memory: 80GB}", [0]),
        ("{min_memory: 40GiB}", [0, 1, 2]),
        ("{min-memory: 40961MiB}", [0]),
        ("{name: '*A100*', min-memory: 80GB}", []),
        ("[{name: '*A100*'}, {min-memory: 80GB}]", [0, 1, 2]),
    ],
)
def test_what_a_filter_selects(text, expected):
    assert select(text) == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{device-filter: 20B010DE}", "write 0x, the device and the vendor"),
        ("{device-filter: 0x20B0}", "not a device filter"),
        ("{device-filter: 0x20B010DE0}", "not a device filter"),
        ("{device-filter: '9999999999'}", "not a device filter"),
        ("{device-filter: '0x20B010DE:'}", "not a device filter"),
        ("{device-filter: ['']}", "not a device filter"),
        ("{device-filter: 0x10DE20B0}", "did you mean 0x20B010DE?"),
        ("{devices: 0}", "a list of indices"),
        ("{devices: [0-3]}", "a whole number"),
        ("{devices: [-1]}", "at least 0"),
        ("{uuid: GPU-0000}", "whole UUID"),
        ("{min-memory: 40000}", "needs a unit"),
        ("{name: *A100}", "quote text that starts with *"),
        ("{name: \u201c*A100*\u201d}", "typographic quotes"),
        ("{names: x}", "did you mean name?"),
        ("[]", "empty"),
        ("", "empty"),
    ],
)
def test_a_filter_that_would_silently_select_the_wrong_gpus_is_refused(text, said):
    with pytest.raises(InputError, match=r"^site.yaml, line 2: filters\.f") as error:
        select(text)
    assert said in str(error.value)
