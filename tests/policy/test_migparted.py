import json
import textwrap

import pytest
import yaml

from gpuhooks.hardware.device import Gpu, MigDevice
from gpuhooks.policy import migparted
from gpuhooks.system.errors import InputError

SPEC = """\
version: v1
mig-configs:
  plain:
    - {devices: all, mig-enabled: false}
  second-card:
    - device-filter: ["0x20B010DE", "0x20B210DE"]
      devices: [-1, 0, 2, 2, 40]
      mig-enabled: true
      mig-devices: {"1g.5gb": 2, "3c.3g.20gb": 1, "2g.10gb": 0}
  overlapping:
    - {device-filter: "", devices: all, mig-enabled: false}
    - {device-filter: [], devices: [2], mig-enabled: true, mig-devices: {"1g.5gb+me,gfx": 1}}
  bare:
    - {devices: all, mig-enabled: true, mig-devices: {}}
"""
CONFIG_MAP = "apiVersion: v1\nkind: ConfigMap\ndata:\n  config.yaml: |\n"
HELM = "driver: {version: '580'}\nmigManager:\n  config:\n    data:\n      config.yaml: |-\n"


def load(text):
    return migparted.load("mig.yaml", lambda _: text.encode())


def a100(index, *profiles, enabled=True):
    slices = [MigDevice(f"MIG-{n}", profile, n, 0) for n, profile in enumerate(profiles)]
    return Gpu(index, 0, "GPU-a", "0x20B010DE", "A100", mig_enabled=enabled, mig_devices=slices)


def test_indices_count_all_gpus_and_not_only_the_filtered():
    node = [Gpu(0, 0, "GPU-h", "0x233010DE", "H100"), a100(1), a100(2), a100(3)]
    chosen = load(SPEC)["second-card"].filter
    assert [gpu.nvml_index for gpu in node if chosen.matches(gpu)] == [2]


@pytest.mark.parametrize(
    "text",
    [
        CONFIG_MAP + textwrap.indent(SPEC, "    "),
        "kind: Namespace\n---\n" + CONFIG_MAP + textwrap.indent(SPEC, "    ") + "---\n",
        HELM + textwrap.indent(SPEC, " " * 8),
        "migManager:\n  config:\n" + textwrap.indent(SPEC, "    "),
        json.dumps(yaml.safe_load(SPEC)),
        json.dumps(
            {
                "metadata": {"annotations": {"last-applied": json.dumps(yaml.safe_load(SPEC))}},
                "data": {"config.yaml": SPEC},
            }
        ),
        "\ufeff" + SPEC.replace("\n", "\r\n"),
        SPEC.replace('"0x20B010DE"', "0x20B010DE"),
    ],
    ids=["configmap", "manifests", "helm", "helm-inline", "json", "kubectl", "windows", "bare-hex"],
)
def test_a_spec_reads_the_same_however_it_is_kept(text):
    assert load(text) == load(SPEC)


def test_the_last_of_a_repeated_name_wins_as_in_mig_parted():
    assert load(SPEC.replace("  bare:", "  plain:"))["plain"].entries == load(SPEC)["bare"].entries


def test_an_error_inside_a_config_map_has_the_outer_line():
    text = CONFIG_MAP + textwrap.indent(SPEC.replace("0x20B210DE", "A100"), "    ")
    with pytest.raises(InputError, match=r"line 10: mig-configs.second-card\[1\].device-filter"):
        load(text)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("v1", "v2", "line 1: version: only mig-parted's version v1"),
        ("version: v1\n", "", "the key version is missing"),
        ("mig-configs", "mig-config", "did you mean mig-configs?"),
        ("- {devices: all, mig-enabled: false}", "[]", "has no entries"),
        ("{devices: all, mig-enabled: false}", "{mig-enabled: false}", "devices is missing"),
        ("devices: [2]", "devices: 2", "a list of indices"),
        ("mig-enabled: false", "mig-enabled: 0", "expected true or false"),
        (", mig-devices: {}", "", "mig-devices is required"),
        ("      mig-enabled: true", "      mig-enabled: false", "must be empty"),
        ('"1g.5gb": 2', '"1g.5gb": -2', "at least 0"),
        ('"1g.5gb": 2', '"1g 5gb": 2', "not a MIG profile"),
        ("+me,gfx", "+me,me", "not a MIG profile"),
        ("+me,gfx", "+me-gfx", "not a MIG profile"),
        ('gfx": 1', 'gfx": 0', "every count is 0"),
        (SPEC, "", "is it a mig-parted file?"),
        (SPEC, "just words", "is it a mig-parted file?"),
        (SPEC, "version: v1\nmig-configs: {}", "there are no configs"),
        (SPEC, SPEC + "---\n" + SPEC, "line 16: a second mig-parted spec"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_file_is_refused(old, new, said):
    with pytest.raises(InputError, match=r"^mig\.yaml") as error:
        load(SPEC.replace(old, new))
    assert said in str(error.value)


def test_only_a_sole_config_needs_no_name():
    configs = load(SPEC)
    assert migparted.choose({"bare": configs["bare"]}, None, "f").name == "bare"
    with pytest.raises(InputError, match="plain, second-card, overlapping, bare"):
        migparted.choose(configs, None, "f")
    with pytest.raises(InputError, match=r"did you mean plain\?.*second-card"):
        migparted.choose(configs, "plane", "f")


@pytest.mark.parametrize(
    ("name", "gpu", "expected"),
    [
        ("plain", a100(0, enabled=False), None),
        ("plain", a100(0, enabled=None), None),
        ("plain", a100(0), "expected MIG off, found MIG on with no slices"),
        ("bare", a100(0), None),
        ("bare", a100(0, enabled=False), "expected MIG on with no slices, found MIG off"),
        ("bare", a100(0, enabled=None), "but it does not support MIG"),
        ("second-card", a100(2, "1g.5gb", "3g.20gb", "1g.5gb"), None),
        ("second-card", a100(2, "1g.5gb", "3g.20gb"), "found 1 x 1g.5gb, 1 x 3g.20gb"),
        ("second-card", a100(1), "no entry of the config covers it"),
        ("overlapping", a100(2, "1g.5gb+gfx,me"), None),
        ("overlapping", a100(2, "1g.5gb"), "found 1 x 1g.5gb"),
    ],
)
def test_a_layout_is_compared_with_the_last_entry_that_matches(name, gpu, expected):
    why = load(SPEC)[name].mismatch(gpu)
    assert why is None if expected is None else why.endswith(expected)
