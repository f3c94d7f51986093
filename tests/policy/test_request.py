import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuhooks.policy.request import MAX_NOTICES, NAMES, Request, Wish, parse_request
from gpuhooks.policy.values import Frequencies, Power

EVERYTHING = {
    "gpu-clock": "1320",
    "gpu-mem-clock": "low",
    "gpu-power": "70%",
    "gpu-compute-mode": "exclusive",
    "gpu-profile": "Eco",
    "gpu-filter": "a100",
    "gpu-sample": "500ms",
    "gpu-mps": "1",
    "gpu-optional": "1",
}


@pytest.mark.parametrize("source", ["comment", "option"])
def test_every_request_can_come_either_way(source):
    comment = " ".join(f"{name}={text}" for name, text in EVERYTHING.items())
    request = parse_request(comment, {}) if source == "comment" else parse_request("", EVERYTHING)
    assert request == Request(
        settings={
            "clock": Wish("1320", Frequencies(1320, 1320), source),
            "mem_clock": Wish("low", "low", source),
            "power": Wish("70%", Power(70, percent=True), source),
            "compute_mode": Wish("exclusive", "exclusive", source),
        },
        profile=Wish("Eco", "eco", source),
        filter=Wish("a100", "a100", source),
        mps=Wish("1", True, source),
        sample=Wish("500ms", 0.5, source),
        optional=True,
    )


@pytest.mark.parametrize(
    "comment",
    [
        "run 7, gpu-clock=1320;gpu-mps project=x",
        "gpu-clock=1320\tgpu-mps=true\r\n",
        "GPU-Clock=1320 GPU-MPS",
        "--gpu-clock=1320 --gpu-mps",
        "'gpu-clock=\"1320\" gpu-mps'",
        "gpu-clock=900 gpu-mps=no gpu-clock=1320 gpu-mps",
    ],
)
def test_requests_are_found_among_other_text(comment):
    request = parse_request(comment, {})
    assert request.settings["clock"].text == "1320"
    assert request.mps
    assert request.notices == request.malformed == []


def test_other_text_is_left_alone():
    assert parse_request("multi-gpu-clock=5 on a gpu, gpu_util clock=1320", {}) == Request()


def test_an_option_beats_the_comment_even_a_malformed_one():
    options = {"gpu-clock": "900", "gpu-mps": "0"}
    request = parse_request("gpu-clock=fast gpu-power=300 gpu-mps", options)
    sources = {name: wish.source for name, wish in request.settings.items()}
    assert sources == {"clock": "option", "power": "comment"}
    assert (request.mps, request.malformed) == (None, [])


@pytest.mark.parametrize(
    ("comment", "required"),
    [
        ("", False),
        ("gpu-clok=1320", False),
        ("gpu-mps=no", False),
        ("gpu-clock=1320 gpu-optional", False),
        ("gpu-clock=fast gpu-optional", False),
        ("gpu-clock=1320 gpu-optional=no", True),
        ("gpu-clock=1320 gpu-optional=perhaps", True),
        ("gpu-clock=fast", True),
        ("gpu-clock=", True),
        ("gpu-mps", True),
        ("gpu-sample=5", True),
        ("gpu-filter=a", True),
        ("gpu-profile=a", True),
    ],
)
def test_required_means_asked_and_not_optional(comment, required):
    assert parse_request(comment, {}).required is required


@pytest.mark.parametrize(
    ("comment", "options", "said"),
    [
        ("gpu-clok=1320", {}, "the nearest is gpu-clock"),
        ("gpu_mem_clock=1215", {}, "the nearest is gpu-mem-clock"),
        ("", {"gpu-powr": "1"}, "the nearest is gpu-power"),
        ("gpu-power 300", {}, "write gpu-power=VALUE"),
    ],
)
def test_a_near_miss_gets_a_notice(comment, options, said):
    request = parse_request(comment, options)
    [notice] = request.notices
    assert said in notice
    assert not request.required


def test_a_forged_option_can_not_add_a_line_to_a_message():
    [message] = parse_request("", {"gpu-clock": "1\nexport A=\x1b\udcff"}).malformed
    assert message.startswith(r"gpu-clock: '1\x0aexport A=\x1b\xff' is not a clock")


def test_a_request_cut_by_the_comment_limit_is_not_half_read():
    whole = "gpu-power=300".rjust(4096)
    assert parse_request(whole + " and more", {}) == parse_request("gpu-power=300", {})
    assert parse_request(" " + whole, {}) == Request(
        notices=["only the first 4096 characters of the comment are read"]
    )


def test_notices_are_bounded():
    comment = " ".join(f"gpu-x{number}" for number in range(100_000))
    assert len(parse_request(comment, {}).notices) == MAX_NOTICES


junk = st.text(st.characters(exclude_categories=()), max_size=80)
names = st.sampled_from(NAMES) | junk.map("gpu-{}".format)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(names, junk), max_size=6))
def test_any_text_gives_short_printable_messages(pairs):
    request = parse_request(" ".join(map("=".join, pairs)), dict(pairs[::2]))
    for message in request.notices + request.malformed:
        assert message.isprintable()
        assert len(message) < 1000


def test_reading_a_request_loads_no_yaml():
    code = "import sys, gpuhooks.policy.request; sys.exit('yaml' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
