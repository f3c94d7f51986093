import pytest

from gpuhooks.policy import values
from gpuhooks.policy.values import Frequencies, Power
from gpuhooks.system.errors import InputError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1320", Frequencies(1320, 1320)),
        ("01320", Frequencies(1320, 1320)),
        ("1320MHz", Frequencies(1320, 1320)),
        ("1320 mhz", Frequencies(1320, 1320)),
        ("1.32GHZ", Frequencies(1320, 1320)),
        ("1.005GHz", Frequencies(1005, 1005)),
        ("900-1320", Frequencies(900, 1320)),
        ("1-1.32GHz", Frequencies(1000, 1320)),
        ("900MHz-1.32GHz", Frequencies(900, 1320)),
        ("1GHz-1320", Frequencies(1000, 1320)),
        ("Medium", "medium"),
    ],
)
def test_clocks_as_people_type_them(text, expected):
    assert values.parse_clock(text) == expected


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (values.parse_power, "300", Power(300)),
        (values.parse_power, "300 w", Power(300)),
        (values.parse_power, "0.3kW", Power(300)),
        (values.parse_power, "70%", Power(70, percent=True)),
        (values.parse_sample, "100ms", 0.1),
        (values.parse_sample, "2.5", 2.5),
        (values.parse_sample, "1M", 60),
        (values.parse_sample, "0.5 min", 30),
        (values.parse_duration, "10", 10),
        (values.parse_duration, "2h", 7200),
        (values.parse_duration, "90d", 7_776_000),
        (values.parse_duration, "1w", 604_800),
        (values.parse_size, "4096", 4096),
        (values.parse_size, "256MiB", 268_435_456),
        (values.parse_size, "1.5 gb", 1_500_000_000),
        (values.parse_size, "2G", 2_147_483_648),
        (values.parse_flag, "YES", True),
        (values.parse_flag, "0", False),
        (values.parse_compute_mode, "Exclusive", "exclusive"),
        (values.parse_name, "All-1g.5gb+me_2", "all-1g.5gb+me_2"),
    ],
)
def test_other_values_as_people_type_them(parse, text, expected):
    assert parse(text) == expected


MALFORMED = {
    values.parse_clock: [
        *("", "fast", "0", "0-900", "-5", "1320-", "1410-900", "900-1.3", "low-high", "1.", ".5"),
        *("1e3", "0x500", "1,320", "1320Hz", "1320  MHz", " 1320", "1320\n", "\uff11\uff13"),
    ],
    values.parse_power: ["0", "0%", "-1", "nan", "inf", "300mW", "100-300", "1\u212aW"],
    values.parse_sample: ["0", "99ms", "61", "1.1m", "1h"],
    values.parse_duration: ["1:30", "-1s", "soon"],
    values.parse_size: ["GiB", "1iB", "-1", "1 000"],
    values.parse_flag: ["", "on", "2"],
    values.parse_compute_mode: ["prohibited"],
    values.parse_name: ["", "a b", "../x", "\u00e9co"],
}


@pytest.mark.parametrize(
    ("parse", "text"), [(parse, text) for parse, texts in MALFORMED.items() for text in texts]
)
def test_a_malformed_value_is_refused_with_advice(parse, text):
    with pytest.raises(InputError, match=r"is not a .*: write "):
        parse(text)


def test_a_value_may_have_64_characters_and_no_more():
    assert values.parse_power("300".zfill(64)) == Power(300)
    with pytest.raises(InputError, match="longer than 64"):
        values.parse_power("300".zfill(65))
