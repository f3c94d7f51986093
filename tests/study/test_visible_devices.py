"""gpuhooks run reads CUDA_VISIBLE_DEVICES as CUDA does."""

import json

import pytest

from gpuhooks.hardware.device import Gpu, Inventory, MigDevice
from gpuhooks.hardware.visible_devices import ORDER, VISIBLE, visible_uuids
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure

SLICES = [MigDevice("MIG-x", "3g.20gb", 1, 0)]
NODE = Inventory(
    [
        Gpu(index, index, f"GPU-{name}", "0x20B010DE", "A100", mig_devices=SLICES * (index == 3))
        for index, name in enumerate(("aa", "ab", "c", "d"))
    ],
    {4: "GPU is lost"},
)


def visible(text):
    return " ".join(uuid[4:] for uuid in visible_uuids({VISIBLE: text}, NODE, None, Deadline(1)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,3,-1,2", "ab d"),
        ("2,0,9,1", "c aa"),
        ("2,,1", "c"),
        ("2,two,2", "c"),
        (" 1, +2,-0,003x,", "ab c aa d"),
        ("1," + "9" * 5000, "ab"),
        ("GPU-c,GPU-ab,0", "c ab aa"),
        ("GPU-c,GPU-a,GPU-d", "c"),
        ("MIG-x", "x"),
        ("MIG-GPU-d/1/0", "x"),
    ],
    ids=lambda value: value[:20],
)
def test_the_first_entry_that_names_no_single_gpu_ends_the_list(text, expected):
    assert visible(text) == expected


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("-1", "begins with '-1'"),
        ("NoDevFiles", "names no single GPU"),
        ("0,1,GPU-aa", "twice"),
        ("0,4", "GPU is lost"),
    ],
)
def test_a_list_that_leaves_cuda_no_gpu_is_an_error(text, why):
    with pytest.raises(Failure, match=why):
        visible(text)


def shown(node, *options, **env):
    done = node.cli("run", *options, "printenv", VISIBLE, env=env, check=False)
    return done.returncode, [
        node.sim().uuids.index(u) for u in done.stdout.replace(",", " ").split()
    ]


@pytest.mark.root
def test_a_run_watches_what_cuda_would_show_but_a_wrong_option_is_an_error(node):
    assert shown(node, **{VISIBLE: "1,3,-1,2"}) == (0, [1, 3])
    report = json.loads(node.cli("report", "--json").stdout)
    assert [gpu["uuid"] for gpu in report["gpus"]] == node.sim().uuids[1::2]
    assert shown(node, "--gpus=1,3,-1,2") == shown(node, **{VISIBLE: ""}) == (2, [])


@pytest.mark.root
def test_among_different_models_cudas_numbers_begin_with_the_fastest(node):
    node.configure(simulate="display,h100")
    assert shown(node, **{VISIBLE: "0"}) == (0, [1])
    assert shown(node, **{VISIBLE: "0", ORDER: "PCI_BUS_ID"}) == shown(node, "--gpus=0") == (0, [0])
