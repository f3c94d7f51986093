import os
import stat
from dataclasses import replace

import pytest

from gpuhooks.hardware.device import Gpu, Inventory, MigDevice
from gpuhooks.hardware.device_files import mig_files
from gpuhooks.slurm.job import Job
from gpuhooks.slurm.mapping import JobMapping, node_slots, resolve
from gpuhooks.system.errors import Failure

# The letter is the place in NVML's order.
A, B, C, D = (
    Gpu(index, minor, f"GPU-{letter}", "0x20B010DE", "NVIDIA A100-SXM4-40GB")
    for index, (letter, minor) in enumerate(zip("abcd", (2, 3, 0, 1)))
)
NODE = Inventory([A, B, C, D])
SLICE = MigDevice("MIG-x", "3g.20gb", 1, 0)
SLICED_A = replace(A, mig_enabled=True, mig_devices=[SLICE, MigDevice("MIG-y", "3g.20gb", 2, 0)])
SLICED = Inventory([SLICED_A, B, C, D])
WITHOUT_B = Inventory([A, C, D], {1: "GPU is lost"})
FILES = "Name=gpu File=/dev/nvidia[0-3]"
NVML = "AutoDetect=nvml"
MIG_GRES = "gpu:a100-sxm4:3,gpu:3g.20gb:2"


@pytest.fixture
def job(tmp_path):
    """Write a node's configuration, and return a job on it. With no Gres= the node is dynamic."""

    def make(gres_conf, gpus, cuda="", gres="gpu:4", types="gpu,mps,shard"):
        node = f"NodeName=n1 Gres={gres}" if gres else ""
        (tmp_path / "slurm.conf").write_text(f"GresTypes={types}\n{node}\n")
        if gres_conf is not None:
            (tmp_path / "gres.conf").write_text(gres_conf)
        conf = str(tmp_path / "slurm.conf")
        return Job("7", "n1", 1, 1, "u", slurm_conf=conf, gpus=gpus, cuda_visible_devices=cuda)

    return make


def uuids(slots):
    return " ".join(slot.uuid[4:] if slot.uuid else "?" for slot in slots)


def test_a_position_goes_through_the_minor_to_the_uuid(job):
    found = resolve(job(FILES, "0,3", "0,3"), NODE)
    assert [(s.position, s.gpu, s.uuid, s.file) for s in found.slots] == [
        (0, C, "GPU-c", "/dev/nvidia0"),
        (3, B, "GPU-b", "/dev/nvidia3"),
    ]
    assert (uuids(found.numbering), found.doubts) == ("c d a b", [])


def test_a_tasks_own_index_is_never_used_on_the_host(job):
    assert uuids(resolve(job(FILES, "1", "0"), NODE).slots) == "d"


def test_a_job_without_gpus_has_no_doubts_whatever_the_files(job):
    found = resolve(job("nonsense", ""), NODE)
    assert (found.slots, found.doubts) == ([], [])


@pytest.mark.parametrize("gres_conf", [None, "nonsense", FILES, NVML])
def test_a_uuid_stands_whatever_the_files_say(job, gres_conf):
    found = resolve(job(gres_conf, "1", "GPU-B"), NODE)
    assert [(s.position, s.gpu, s.uuid) for s in found.slots] == [(1, B, "GPU-b")]
    assert found.doubts == []
    assert uuids(found.numbering) == ("a b c d" if gres_conf == NVML else "? b")


@pytest.mark.parametrize("gres_conf", [None, NVML, "AutoDetect=full"])
def test_slurms_own_pairs_number_a_dynamic_nodes_gpus(job, gres_conf):
    found = resolve(job(gres_conf, "1,3", "GPU-b,GPU-d", gres=None), SLICED)
    assert (uuids(found.numbering), found.positions, found.doubts) == ("? b ? d", [1, 3], [])


@pytest.mark.parametrize(
    ("gres_conf", "cuda", "wanted"),
    [
        (FILES, "2", [(2, 2)]),
        ("Name=gpu File=/dev/nvidia[0-1]\nName=gpu File=/dev/kfd,/dev/nvidia2", "2", []),
        (NVML, "GPU-a", [(2, "GPU-a")]),
        (None, "GPU-a", [(2, "GPU-a")]),
    ],
)
def test_the_gpus_that_are_wanted_are_enough(job, gres_conf, cuda, wanted):
    mapping = JobMapping(job(gres_conf, "2", cuda), {})
    assert mapping.wanted() == wanted
    found = mapping.resolve(Inventory([A], dict.fromkeys(range(1, 16), "not asked")))
    assert (uuids(found.slots), found.doubts) == ("a" * len(wanted), [])
    assert found.numbering[2].uuid == ("GPU-a" if wanted else None)


@pytest.mark.parametrize("gres_conf", [NVML, None, "Name=gpu File=/dev/nvidia0", "nonsense"])
def test_a_number_that_the_files_do_not_place_needs_every_gpu(job, gres_conf):
    mapping = JobMapping(job(gres_conf, "2", "2"), {})
    assert (mapping.wanted(), mapping.resolve(Inventory([])).unidentified) == (None, [2])


def test_uuids_need_no_positions(job):
    found = resolve(job(FILES, "", "GPU-b,GPU-c,GPU-b"), NODE)
    assert [(slot.position, slot.gpu) for slot in found.slots] == [(3, B), (0, C)]


def test_a_uuid_that_contradicts_the_files_puts_the_numbers_in_doubt(job):
    found = resolve(job(FILES, "0,1", "GPU-a,1"), NODE)
    assert uuids(found.slots) == "a"
    assert found.doubts == [
        "Slurm's GPU 1 can't be identified: slurmd has GPU-a at position 0, and slurm.conf and "
        "gres.conf do not: they may have changed since slurmd started."
    ]


@pytest.mark.parametrize("name", ["MIG-x", "MIG-GPU-a/1/0"])
def test_a_slice_comes_with_its_parent_beside_whole_gpus(job, name):
    found = resolve(job(NVML, "2,3", f"2,{name}", MIG_GRES), SLICED)
    whole, part = found.slots
    assert (whole.gpu, whole.mig, whole.shareable) == (D, None, False)
    assert (part.gpu, part.mig, part.uuid, part.shareable) == (SLICED_A, SLICE, "MIG-x", True)
    assert part.file == "/dev/nvidia-caps/nvidia-cap283"


@pytest.mark.parametrize(
    ("env", "expected"), [({"SLURM_JOB_START_TIME": "1"}, "d"), ({}, "b"), (None, "")]
)
def test_a_whole_gpu_beside_slices_needs_slurms_version(job, env, expected):
    found = resolve(job(NVML, "2", "2", MIG_GRES), SLICED, env)
    assert uuids(found.slots) == expected
    assert len(found.doubts) == (0 if expected else 1)


def test_a_slurmd_that_ignored_autodetect_is_noticed(job):
    one = job(f"{NVML}\n{FILES}", "0", "0")
    assert uuids(resolve(one, NODE, {}).slots) == "a"
    found = resolve(one, NODE, {"GPU_DEVICE_ORDINAL": "0"})
    assert found.slots == []
    assert "/dev/nvidia0 or /dev/nvidia2" in found.doubts[0]


def test_full_detection_has_the_order_that_the_uuids_show(job):
    full = "AutoDetect=full"
    assert uuids(resolve(job(full, "0", "GPU-a"), NODE).numbering) == "a b c d"
    assert uuids(resolve(job(full, "0", "GPU-c"), NODE).numbering) == "c d a b"


@pytest.mark.parametrize(
    ("gres_conf", "gres", "shareable"),
    [
        (FILES, "gpu:4", []),
        (FILES, "gpu:4,shard:8", [0, 1, 2, 3]),
        (f"{FILES}\nName=mps Count=400", "gpu:4,mps:400", [0, 1, 2, 3]),
        (f"{FILES}\nName=shard Count=8 File=/dev/nvidia[1,3]", "gpu:4,shard:8", [1, 3]),
        (f"{NVML}\nName=mps Count=100 File=/dev/nvidia0", "gpu:4,mps:100", [2]),
        (f"{FILES}\nNodeName=n2 Name=mps Count=400", "gpu:4", []),
        (FILES, None, [0, 1, 2, 3]),
    ],
)
def test_only_gpus_offered_as_mps_or_shard_are_shareable(job, gres_conf, gres, shareable):
    slots = node_slots(job(gres_conf, "", gres=gres).slurm_conf, "n1", NODE)
    assert [slot.position for slot in slots if slot.shareable] == shareable


def test_a_gpu_is_shareable_when_the_files_cannot_be_read(job):
    assert resolve(job("nonsense", "0", "GPU-a"), NODE).slots[0].shareable


def test_an_mps_job_counts_the_gpus_that_are_not_shared(job):
    one = job(f"{FILES}\nName=mps Count=100 File=/dev/nvidia2", "2", "2", "gpu:4,mps:100")
    assert uuids(resolve(replace(one, gres_mps=True), NODE).slots) == "a"


@pytest.mark.parametrize(
    ("gres_conf", "expected"),
    [
        ("Name=gpu File=/dev/dri/renderD128,/dev/nvidia1,/dev/kfd,/dev/null", "d"),
        ("AutoDetect=rsmi", ""),
    ],
)
def test_other_vendors_devices_are_left_out_without_a_doubt(job, gres_conf, expected):
    found = resolve(job(gres_conf, "0,1,2,3"), NODE)
    assert (uuids(found.slots), found.doubts, len(found.numbering)) == (expected, [], 4)


@pytest.mark.skipif(os.geteuid() != 0, reason="mknod needs root")
def test_a_device_number_beats_the_files_name(job, tmp_path):
    for name, minor in ("nvidia0", 3), ("card7", 2), ("nvidia1", 255):
        os.mknod(tmp_path / name, stat.S_IFCHR, os.makedev(195, minor))
    files = f"Name=gpu File={tmp_path}/nvidia0,{tmp_path}/card7,{tmp_path}/nvidia1"
    assert uuids(resolve(job(files, "0", gres="gpu:3"), NODE).numbering) == "b a ?"


@pytest.mark.parametrize(
    ("gres_conf", "gres", "inventory", "expected"),
    [
        (FILES, "gpu:4", WITHOUT_B, "c d a ?"),
        (FILES, "gpu:4", Inventory([A, C, D]), "c d a ?"),
        (FILES, "gpu:4", Inventory([A, replace(B, minor=None), C, D]), "c d a ?"),
        (NVML, "gpu:4", WITHOUT_B, "a ? c d"),
        (NVML, "gpu:a100:4", WITHOUT_B, "a ? c d"),
        (f"{NVML}\n{FILES} Type=a100", "gpu:a100:4", WITHOUT_B, "a ? c d"),
        ("AutoDetect=nvidia", "gpu:4", WITHOUT_B, "c d a ?"),
        (NVML, "gpu:4", Inventory([A, D], {1: "lost", 2: "lost"}), "a ? ? d"),
        # Either lost GPU may be the one with minor 0, which comes before or after C.
        (NVML, "gpu:2", Inventory([A, replace(C, minor=1)], {1: "lost", 3: "lost"}), "? ?"),
        (NVML, MIG_GRES, Inventory([B, C, D], {0: "lost"}), "b c d ? ?"),
    ],
)
def test_a_lost_gpu_spoils_only_what_it_must(job, gres_conf, gres, inventory, expected):
    positions = ",".join(map(str, range(len(expected.split()))))
    found = resolve(job(gres_conf, positions, gres=gres), inventory, {"SLURM_JOB_START_TIME": "1"})
    assert uuids(found.numbering) == expected
    assert uuids(found.slots).split() == expected.replace("?", "").split()
    assert len(found.doubts) == expected.count("?")
    assert found.unidentified == [n for n, name in enumerate(expected.split()) if name == "?"]


@pytest.mark.parametrize(
    ("gres_conf", "expected"),
    [(FILES, "c d a b"), ("AutoDetect=nvidia", "c d a b"), (NVML, "? ? ? d")],
)
def test_a_dynamic_node_has_the_positions_that_hold_for_any_count(job, gres_conf, expected):
    slots = node_slots(job(gres_conf, "", gres=None).slurm_conf, "n1", NODE)
    assert uuids(slots) == expected


@pytest.mark.parametrize(
    ("gres_conf", "gres", "gpus", "cuda", "inventory", "cause"),
    [
        (None, "gpu:4", "0", "", NODE, "neither AutoDetect nor a File"),
        ("Name=gpu File=/dev/nvidia[0", "gpu:4", "0,1", "", NODE, "line 1"),
        (f"{FILES}\n{FILES}", "gpu:8", "0", "", NODE, "more than once"),
        (FILES, "gpu:4", "0,4", "", NODE, "no number 4"),
        (FILES, "nic:1", "0", "", NODE, "no number 0"),
        (FILES, "gpu:4", "0,\n1", "", NODE, "not a list of numbers"),
        (FILES, "gpu:4", "0,1", "GPU-c", NODE, "does not line up"),
        (FILES, "gpu:4", "", "0", NODE, "does not line up"),
        (FILES, "gpu:4", "3", "3", WITHOUT_B, "GPU is lost"),
        (NVML, "gpu:4", "1", "GPU-b", WITHOUT_B, "no GPU-b"),
        (NVML, "gpu:4", "0", "", Inventory([A, C, D]), "may have shifted"),
        (f"{NVML}\n{FILES}", "gpu:4", "0", "", Inventory([A, C, D]), "may have shifted"),
        (NVML, "gpu:8", "0", "", Inventory([], dict.fromkeys(range(8), "lost")), "too many"),
        (NVML, None, "0", "", SLICED, "does not list this node"),
        (f"AutoDetect=rsmi\n{FILES}", "gpu:4", "0", "", NODE, "AutoDetect=rsmi"),
        ("Name=gpu File=/dev/gpu0", "gpu:1", "0", "", NODE, "not the device file"),
        ("Name=gpu MultipleFiles=/dev/nvidia[0-1]", "gpu:1", "0", "", NODE, "of one NVIDIA GPU"),
        ("Name=gpu MultipleFiles=/dev/nvidia2,/nvidia-cap13", "gpu:1", "0", "", SLICED, "MIG"),
        (FILES, "gpu:4", "2", "", Inventory([A, replace(B, minor=2)]), "2 GPUs with the minor"),
    ],
)
def test_what_is_in_doubt_is_left_out_and_explained(
    job, gres_conf, gres, gpus, cuda, inventory, cause
):
    found = resolve(job(gres_conf, gpus, cuda, gres), inventory)
    (doubt,) = found.doubts
    assert found.slots == []
    assert cause in doubt
    assert doubt.isprintable()


def test_a_missing_slurm_conf_is_a_doubt_for_a_job_and_an_error_for_the_node(job, tmp_path):
    gone = str(tmp_path / "gone.conf")
    assert gone in resolve(replace(job(FILES, "0"), slurm_conf=gone), NODE).doubts[0]
    with pytest.raises(Failure, match=r"gone\.conf"):
        node_slots(gone, "n1", NODE)


def test_a_slices_files_come_from_the_drivers_table_or_its_known_layout(tmp_path):
    (tmp_path / "table").write_text("config 1\ngpu0/gi1/access 40\ngpu0/gi1/ci0/access 50\n")
    assert mig_files(0, SLICE, str(tmp_path / "table")) == [
        "/dev/nvidia0",
        "/dev/nvidia-caps/nvidia-cap40",
        "/dev/nvidia-caps/nvidia-cap50",
    ]
    # The last row of the table in NVIDIA's MIG User Guide.
    last = mig_files(31, MigDevice("MIG-z", "1g.5gb", 14, 7), str(tmp_path / "none"))
    assert last[-1] == "/dev/nvidia-caps/nvidia-cap4322"


DIES = [
    Gpu(index, minor, f"GPU-{letter}", None, "MI250X", device_file=f"/dev/dri/renderD{minor}")
    for index, (letter, minor) in enumerate(zip("abcd", (128, 130, 129, 136)))
]
RENDER_NODES = "Name=gpu Type=mi250 File=/dev/dri/renderD[136,128-130]"


@pytest.mark.parametrize(
    ("gres_conf", "lost", "order", "doubt"),
    [
        (RENDER_NODES, None, "d a c b", None),
        (RENDER_NODES, 3, "? a c b", "the driver's GPU 3 can't be read"),
        ("Name=gpu Type=mi250 File=/dev/dri/card[0-3]", None, "? ? ? ?", "not the render node"),
        ("AutoDetect=rsmi", 1, "a ? c d", "the driver's GPU 1 can't be read"),
        (f"AutoDetect=rsmi\n{RENDER_NODES}", None, "a ? ? d", "it may be"),
        (f"AutoDetect=rsmi\n{RENDER_NODES}", 1, "? ? ? ?", "one that can't be read"),
        (f"{NVML}\n{RENDER_NODES.replace('136,128-130', '128-130,136')}", None, "a c b d", None),
        ("AutoDetect=nvml", None, "? ? ? ?", "it needs AutoDetect=rsmi"),
    ],
)  # fmt: skip
def test_render_nodes_lead_to_amds_gpus_or_to_a_doubt(job, gres_conf, lost, order, doubt):
    gpus = [gpu for gpu in DIES if gpu.nvml_index != lost]
    inventory = Inventory(gpus, {lost: "in a reset"} if lost else {}, "amd")
    found = resolve(job(gres_conf, "0,1,2,3", gres="gpu:mi250:4"), inventory)
    assert uuids(found.numbering) == order
    assert doubt in found.doubts[0] if doubt else not found.doubts
