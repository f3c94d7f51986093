"""Reading slurm.conf and gres.conf. What the lines mean is in test_gres_order.py."""

import os
import time

import pytest

from gpuhooks.slurm.conf import find_slurm_conf, read_slurm_conf
from gpuhooks.slurm.gres import read_gres
from gpuhooks.system.errors import InputError


def slurm_conf(folder, text):
    (folder / "slurm.conf").write_text(text)
    return read_slurm_conf(str(folder / "slurm.conf"))


def gres_conf(folder, data, gres="gpu:2"):
    (folder / "gres.conf").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_gres(slurm_conf(folder, f"ClusterName=Lab\nNodeName=n1 Gres={gres}\n"), "n1")


def test_slurm_conf_keys_ignore_case_and_the_last_wins(tmp_path):
    conf = slurm_conf(
        tmp_path,
        'prolog=/a\nPROLOG = "/b c"  Epilog=/x\\#y # Prolog=/no\nTaskProlog=\n'
        "PrologFlags=Alloc,\\\nDeferBatch\nPartitionName=p OverTimeLimit=5\n",
    )
    assert conf.all("Prolog") == ["/a", "/b c"]
    assert conf.get("Prolog") == "/b c"
    assert conf.get("epilog") == "/x#y"
    assert conf.get("TaskProlog") == ""
    assert conf.prolog_flags == {"alloc", "deferbatch"}
    assert conf.get("OverTimeLimit") is None


def test_a_node_has_the_defaults_that_stand_before_it(tmp_path):
    conf = slurm_conf(
        tmp_path,
        "NodeName=DEFAULT Gres=gpu:4\nNodeName=default CPUs=8\nNodeName=a[1-2]\n"
        "NodeName=b1 Gres=gpu:1\nNodeName=DEFAULT Gres=gpu:8\nNodeName=c1,c2\n",
    )
    assert [conf.node(n)["gres"] for n in ("a2", "b1", "c2")] == ["gpu:4", "gpu:1", "gpu:8"]
    assert conf.node("a3") is None


def test_a_site_of_5000_nodes_is_read_quickly(tmp_path):
    rest = "CPUs=128 RealMemory=1000000 Features=" + "x" * 200
    text = "".join(f"NodeName=n{i} {rest} Gres=gpu:{i % 7}\n" for i in range(5000))
    start = time.process_time()
    assert slurm_conf(tmp_path, text).node("n4999")["gres"] == "gpu:1"
    assert time.process_time() - start < 0.5


def test_a_configless_node_has_its_slurm_conf_elsewhere(tmp_path):
    etc, cache = str(tmp_path / "etc.conf"), str(tmp_path / "cache.conf")
    assert find_slurm_conf({}, (etc, cache)) == etc
    (tmp_path / "cache.conf").touch()
    assert find_slurm_conf({}, (etc, cache)) == cache
    assert find_slurm_conf({"SLURM_CONF": "/x"}, (etc, cache)) == "/x"


@pytest.mark.parametrize("make", [lambda path: None, os.mkdir, os.mkfifo])
def test_a_slurm_conf_that_is_no_file_is_named(tmp_path, make):
    make(tmp_path / "slurm.conf")
    with pytest.raises(InputError, match=r"can't read .*slurm\.conf"):
        read_slurm_conf(str(tmp_path / "slurm.conf"))


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbfName=gpu \\\r\n File=/dev/nvidia[1,0]\r\n",
        b"# caf\xe9\n\n\tName=gpu\tFile=/dev/nvidia[1,0]#x",
        b'Name = gpu Files="/dev/nvidia1, /dev/nvidia0" Count=2',
        b"Name=GPU File=/dev/nvidia[1,0] KeyOfALaterSlurm=1 \\",
    ],
)
def test_untidy_files_read_like_clean_ones(tmp_path, data):
    files = [device.file for device in gres_conf(tmp_path, data).devices]
    assert files == ["/dev/nvidia1", "/dev/nvidia0"]


def test_includes_are_found_beside_slurm_conf_and_may_name_the_cluster(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/lab.conf").write_text("include inner.conf\n")
    (tmp_path / "inner.conf").write_text("Name=gpu File=/dev/nvidia5\n")
    assert gres_conf(tmp_path, "Include d/%c.conf\n").devices[0].file == "/dev/nvidia5"
    assert slurm_conf(tmp_path, "ClusterName=LAB\nInclude d/%c.conf\n").get("Name") == "gpu"


@pytest.mark.parametrize(
    ("text", "method"),
    [
        ("AutoDetect=NVML", "nvml"),
        ("NodeName=n[1-2] AutoDetect=nvidia\nAutoDetect=nvml", "nvidia"),
        ("AutoDetect=nvml\nNodeName=n1 AutoDetect=off Name=gpu File=/dev/nvidia0", None),
        ("AutoDetect=nvml\nNodeName=n2 AutoDetect=off", "nvml"),
        ("Name=gpu File=/dev/nvidia0 AutoDetect=nvml", None),
    ],
)
def test_a_nodes_autodetect_beats_the_global_one(tmp_path, text, method):
    assert gres_conf(tmp_path, text).autodetect == method


@pytest.mark.parametrize(
    ("gres", "counts"),
    [
        ("gpu", {None: 1}),
        ("gpu:a100", {"a100": 1}),
        ("gpu:1k,bandwidth:4G", {None: 1024}),
        ("gpu:no_consume:2", {None: 2}),
        ("gpu:a100:2(S:0,1),gpu:1g.5gb:7,gpu:a100:1", {"a100": 3, "1g.5gb": 7}),
    ],
)
def test_gres_counts_are_summed_by_type(tmp_path, gres, counts):
    assert gres_conf(tmp_path, "", gres).counts == counts


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Name=gpu /dev/nvidia0", "expected Key=Value"),
        ("Type=a100 Name=gpu", "starts with NodeName"),
        ("Name=gpu NodeName=n2", "starts with NodeName"),
        ("NodeName=n[1- Name=gpu", "bad host list"),
        ("NodeName=n[1-2000000] Name=gpu", "more than 1,000,000"),
        ("Name=gpu File=/dev/nvidia[0-99999]", "more than 1024"),
        ("Name=gpu Count=1P", "more than 1024"),
        ("Name=gpu Count=two", "not a number"),
        ("Name=gpu File=/dev/nvidia[0-1] Count=3", "Count is 3"),
        ("Name=gpu File=/a MultipleFiles=/b,/c", "exclude each other"),
        ("Name=GPU File=/dev/nvidia0", "lower case"),
        ("AutoDetect=cuda", "none of"),
        ("NodeName=n1 AutoDetect=nvml", "another AutoDetect"),
        ("Include gres.conf", "includes itself"),
        ("Include gone.conf", "can't read .*gone.conf"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    text = f"NodeName=n1 AutoDetect=off\nName=gpu \\\n File=/dev/nvidia9\n{line}\n"
    with pytest.raises(InputError, match=rf"gres\.conf, line 4: .*{cause}"):
        gres_conf(tmp_path, text)


@pytest.mark.parametrize("gres", ["gpu:2x", "gpu:1P", "gpu:1,gpu:a100:1"])
def test_a_bad_gres_names_the_node(tmp_path, gres):
    with pytest.raises(InputError, match=r"slurm\.conf: Gres= of node n1"):
        gres_conf(tmp_path, "", gres)


def test_utf16_is_refused(tmp_path):
    with pytest.raises(InputError, match="UTF-16"):
        gres_conf(tmp_path, "AutoDetect=nvml".encode("utf-16"))
    with pytest.raises(InputError, match="UTF-16"):
        gres_conf(tmp_path, b"\xff\xfeAutoDetect=nvml")


def test_gres_conf_and_its_includes_may_not_pass_one_mib(tmp_path):
    (tmp_path / "half.conf").write_text("#" * 600_000)
    assert gres_conf(tmp_path, "Include half.conf\nAutoDetect=nvml").autodetect == "nvml"
    with pytest.raises(InputError, match="over 1 MiB"):
        gres_conf(tmp_path, "Include half.conf\n" * 2)
    with pytest.raises(InputError, match="over 1 MiB"):
        gres_conf(tmp_path, "#" * (2**20 + 1))
