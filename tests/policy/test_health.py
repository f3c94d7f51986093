"""The config's `health`."""

import pytest

from gpuhooks.policy.config_file import parse_config
from gpuhooks.policy.health import CHECKS, Health
from gpuhooks.system.errors import InputError
from support.paths import CHECKOUT


def parse(text):
    return parse_config("c.yaml", lambda _: f"version: 1\nhealth: {text}".encode()).health


def test_it_drains_by_default_and_the_site_can_change_all():
    assert parse("") == parse("{checks: , xids: }") == Health(drain=True)
    text = (
        "{drain: no, kernel-log: /a//b, checks: {pcie-width: Sick}, xids: {94: sick, '109': off}}"
    )
    assert parse(text) == Health(False, "/a/b", {"pcie_width": "sick"}, {94: "sick", 109: "ignore"})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{drian: false}", "drain"),
        ("{drain: maybe}", "expected true or false"),
        ("{kernel_log: kmsg}", "expected an absolute path, or off"),
        ("{checks: {pcie_with: sick}}", "pcie_width"),
        ("{checks: {ecc: fatal}}", "unknown value 'fatal'"),
        ("{checks: [ecc]}", "expected keys and values"),
        ("{xids: {sick: [94]}}", "as in 94: sick"),
        ("{xids: {0: sick}}", "from 1 to 999"),
        ("{xids: {94: sick, 094: ignore}}", "Xid 94 is given twice"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, said):
    with pytest.raises(InputError, match=r"c\.yaml, line 2: health\.") as error:
        parse(text)
    assert said in str(error.value)


def test_the_manual_gives_each_check_with_its_level():
    manual = (CHECKOUT / "docs/reference/health.md").read_text()
    assert [name for name, level in CHECKS.items() if f"| `{name}` | {level} |" not in manual] == []
