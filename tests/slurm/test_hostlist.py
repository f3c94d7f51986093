import os
import subprocess
import time

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from gpuhooks.slurm import hostlist
from gpuhooks.system.errors import InputError


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        ("n1", "n1"),
        ("a b,,c,a", "a b c a"),
        ("gpu[01-03,7],login", "gpu01 gpu02 gpu03 gpu7 login"),
        ("n[3,1-2]", "n3 n1 n2"),
        ("n[08-10]", "n08 n09 n10"),
        ("n[9-011]", "n9 n10 n11"),
        ("r[1-2]n[3-4]", "r1n3 r1n4 r2n3 r2n4"),
        ("[1-2][3-4][5]", "135 235 145 245"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
        ("/dev/nvidia[0,2-3]", "/dev/nvidia0 /dev/nvidia2 /dev/nvidia3"),
    ],
)
def test_a_list_expands_in_slurms_order(text, names):
    assert hostlist.expand(text) == names.split()
    assert hostlist.count(text) == len(names.split())


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("n[01-10]", "n07", True),
        ("n[01-10]", "n7", False),
        ("n[1-10]", "n07", False),
        ("n[1-10]", "n11", False),
        ("n[1-10]", "n", False),
        ("n[1-10]", "N1", False),
        ("n[1-10]", "n1-ib", False),
        ("n1[0-9]", "n15", True),
        ("n[1-12][1-3]", "n111", True),
        ("n[1-12][1-3]", "n14", False),
    ],
)
def test_contains_respects_padding_and_case(text, name, expected):
    assert hostlist.contains(text, name) is expected


@pytest.mark.parametrize("function", [hostlist.expand, hostlist.first, hostlist.count])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n[1", "no partner"),
        ("n1]", "no partner"),
        ("n[[1]]", "no partner"),
        ("n[]", "not a number"),
        ("n[1,]", "not a number"),
        ("n[a-c]", "not a number"),
        ("n[\u0661]", "not a number"),
        ("n1,n[3-1]", "backwards"),
        ("n[0-1000000]", "more than 1,000,000"),
        ("r[0-1000]n[1-1000]", "more than 1,000,000"),
        ("a[1-600000],b[1-600000]", "more than 1,000,000"),
    ],
)
def test_a_bad_list_is_refused_with_the_cause(function, text, cause):
    with pytest.raises(InputError, match=cause):
        function(text)


def test_an_empty_list_has_no_first_name():
    with pytest.raises(InputError, match="empty"):
        hostlist.first(" , ")


def test_looking_into_a_million_names_does_not_expand_them():
    start = time.process_time()
    assert hostlist.contains("r[1-1000]n[1-1000]", "r1000n1000")
    assert hostlist.first("r[1-1000]n[1-1000]") == "r1n1"
    assert time.process_time() - start < 0.1


@st.composite
def ranges(draw):
    low = draw(st.sampled_from([0, 1, 7, 8, 9, 10, 98, 99, 100, 998]))
    text = str(low).zfill(draw(st.integers(1, 4)))
    high = str(low + draw(st.integers(0, 3))).zfill(draw(st.integers(1, 4)))
    return draw(st.sampled_from([text, f"{text}-{high}"]))


brackets = st.lists(ranges(), min_size=1, max_size=2).map(lambda items: f"[{','.join(items)}]")
words = st.sampled_from(["n", "gpu-", "r1c", "n0", "dgx.a", "/dev/nvidia"])
# Slurm 22.05 allows no text after the last bracket.
terms = words | st.lists(st.tuples(words, brackets).map("".join), min_size=1, max_size=3).map(
    "".join
)


@pytest.mark.slurm
@seed(2205)
@settings(
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.lists(terms, min_size=1, max_size=3).map(",".join), terms)
def test_lists_mean_what_they_mean_to_scontrol(tmp_path, text, other):
    conf = tmp_path / "slurm.conf"
    conf.write_text("ClusterName=lab\nSlurmctldHost=localhost(127.0.0.1)\n")
    names = subprocess.run(
        ["scontrol", "show", "hostnames", text],
        env={**os.environ, "SLURM_CONF": str(conf)},
        capture_output=True,
        text=True,
        check=True,
        timeout=30,
    ).stdout.split()

    assert hostlist.expand(text) == names
    assert hostlist.first(text) == names[0]
    for name in names[-10:] + hostlist.expand(other)[:10]:
        assert hostlist.contains(text, name) == (name in names)
