"""Which nodes' ACPI meters a config vouches for."""

import pytest

from gpuhooks.policy.config_file import parse_config
from gpuhooks.system.errors import InputError


def parsed(text):
    return parse_config("gpuhooks.yaml", lambda _: f"host_energy: {text}".encode()).host_energy


def test_a_node_in_both_lists_or_in_neither_is_not_vouched_for():
    found = parsed('{acpi_with_gpus: "n[1-2]", acpi_without_gpus: [n2, n3]}')
    assert [found.acpi_meter_of(f"n{n}") for n in (1, 2, 3, 4)] == [
        "with_gpus",
        None,
        "without_gpus",
        None,
    ]
    assert parsed("{acpi_with_gpus: all}").acpi_meter_of("n4") == "with_gpus"


@pytest.mark.parametrize("value", ["gpu*", "true", "[]"])
def test_anything_but_host_lists_is_refused(value):
    with pytest.raises(InputError, match=r"host_energy\.acpi_with_gpus"):
        parsed(f"{{acpi_with_gpus: {value}}}")
