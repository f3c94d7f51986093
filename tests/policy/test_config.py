import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuhooks.hardware.device import Gpu
from gpuhooks.policy.config import Capture, Config, Paths, Retention, Simulate
from gpuhooks.policy.config_file import parse_config
from gpuhooks.system.errors import InputError
from support.paths import CHECKOUT

SHIPPED = (CHECKOUT / "etc/slurm/gpuhooks.yaml").read_text()
UNCOMMENTED = re.sub(r"(?m)^#(?=\w|  \w|  -|    \w)", "", SHIPPED)
MIG = b"""\
version: v1
mig-configs:
  all-1g.5gb: [{devices: [1], mig-enabled: true, mig-devices: {1g.5gb: 7}}]
  whole: [{devices: [0], mig-enabled: false}]
"""


def load(text):
    data = text if isinstance(text, bytes) else text.encode()
    return parse_config("/etc/site.yaml", lambda path: data if path == "/etc/site.yaml" else MIG)


def test_the_shipped_config_changes_nothing():
    assert replace(load(SHIPPED), path=None) == Config()


def test_the_shipped_comments_hold_the_true_defaults_and_a_valid_example():
    config = load(UNCOMMENTED)
    assert len(config.rules) == 3
    assert replace(config, path=None, filters={}, profiles={}, baseline=(), rules=()) == Config()


def test_every_example_in_the_reference_loads():
    reference = (CHECKOUT / "docs/reference/configuration.md").read_text()
    examples = re.findall(r"```yaml\n(.*?)```", reference, re.DOTALL)
    assert examples
    for example in examples:
        assert load(example).rules


def test_no_file_observes_but_a_file_enforces():
    assert (Config().mode, load("version: 1").mode) == ("observe", "enforce")


def test_every_general_key():
    assert load("""
        mode: off
        deadline: 2 min
        drain-unrestored: yes
        summary: Findings
        admin_group: hpc
        paths: {archive: /shared/gpu/, spool: /s, log: /l}
        capture: {interval: 500ms, min-interval: 0.2, command_lines: true, max_processes: 010,
                  max_bytes: 4KiB, orphan_check: 1s}
        retention: {max-age: 1w, max_size: 1GB}
        simulate: {gpus: "2xa100,display", minors: [2, 0, 1]}
    """) == Config(
        path="/etc/site.yaml",
        mode="off",
        deadline_s=120,
        drain_unrestored=True,
        summary="findings",
        admin_group="hpc",
        paths=Paths("/shared/gpu", "/s", "/l"),
        capture=Capture(
            0.5, 0.2, command_lines=True, max_processes=10, max_bytes=4096, orphan_check_s=1
        ),
        retention=Retention(604_800, 10**9),
        simulate=Simulate("2xa100,display", [2, 0, 1]),
    )
    assert load("simulate: 4xh100").simulate == Simulate("4xh100")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mode: off", (True, False)),
        ("mode: off\nrules: [{match: {qos: a}, mode: off}]", (True, False)),
        ("mode: off\nrules: [{match: {group: a}, mode: enforce}]", (True, True)),
        ("mode: false", (True, False)),  # as Ansible writes a bare off
        ("rules: [{match: {}, mode: off}]", (False, False)),
    ],
)
def test_what_the_hooks_may_skip(text, expected):
    config = load(text)
    assert (config.all_off, config.matches_groups) == expected


def test_named_files_are_read_once_through_the_reader_from_the_config_folder():
    text = b"filters: {a: {file: m/f.yaml, config: whole}, b: {file: m/f.yaml, config: all-1g.5gb}}"
    files = {"/etc/site.yaml": text, "/etc/m/f.yaml": MIG}
    filters = parse_config("/etc/site.yaml", files.pop).filters
    gpu = Gpu(1, 0, "GPU-a", "0x20B010DE", "A100")
    assert (filters["a"].matches(gpu), filters["b"].matches(gpu)) == (False, True)


@pytest.mark.parametrize(
    "data",
    [
        UNCOMMENTED.replace("\n", "\r\n").encode("utf-8-sig"),
        UNCOMMENTED.encode("utf-16"),
        re.sub(r'"(0x\w+)"', r"\1", UNCOMMENTED),
        UNCOMMENTED + "---\n",
    ],
    ids=["bom-crlf", "utf-16", "bare-hex", "empty-document"],
)
def test_other_spellings_of_a_file_read_the_same(data):
    assert load(data) == load(UNCOMMENTED)


def test_anchors_and_merge_keys():
    first, second = load("""
        rules:
          - {match: {user: a}, allow: &usual {mps: true, clock: true}}
          - {match: {user: b}, allow: {mps: false, <<: *usual}}
    """).rules
    assert first.allow.mps
    assert second.allow == replace(first.allow, mps=False)


def rule(text):
    return f"rules:\n  - match: {{}}\n    {text}"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("version: 1\nrule: []", "line 2: rule: unknown key: did you mean rules?"),
        ("future: 1\nversion: 2", "line 2: version: this release reads version 1"),
        ("mode: enforced", "mode: unknown value 'enforced': did you mean enforce?"),
        ("mode: on", "choose from enforce, observe, off"),
        ("mode:", "mode: expected a single value, but there is no value"),
        ("mode: off\n\nmode: off", "line 3: mode: duplicate key, first on line 1"),
        ("admin_group: a\nadmin-group: b", "line 2: admin-group: duplicate key"),
        ("deadline: 1:30", "'1:30' is not a duration"),
        ("deadline: 999ms", "from 1s to 10m"),
        ("deadline: 601", "from 1s to 10m"),
        ("paths:\n  spool: spool", "line 2: paths.spool: 'spool' is not an absolute path"),
        ('paths: {log: "/a\\0"}', "control character"),
        ("capture: {interval: 50ms}", "0.1s to 60s"),
        ("capture: {max_bytes: 4095}", "at least 4KiB"),
        ("capture: {max_processes: 0}", "at least 1"),
        ("capture: {orphan_check: 0.5}", "at least 1s"),
        ("capture: {devices: a100}", "no filter is named 'a100'"),
        ("capture: 1s", "expected keys and values, not '1s'"),
        ("retention: {max_age: 90}", "needs a unit"),
        ("retention: {max_size: 10}", "needs a unit"),
        ("simulate: 4xh1000", "line 1: simulate: can't simulate"),
        ("simulate: {gpus: 2xh100, minors: [1, 1]}", "2 different numbers"),
        ("simulate: {gpus: h100, timing: fast}", "simulate.timing"),
        ("simulate: {gpus: h100, init: 2h}", "at most 1h"),
        ("simulate: {gpus: 2xh100, minors: [1]}", "2 different numbers"),
        ("profiles: {eco: {}, ECO: {}}", "duplicate name"),
        ("profiles: {a b: {}}", "is not a name"),
        ("profiles: {eco: {clock: fast}}", "profiles.eco.clock: 'fast' is not a clock"),
        ("profiles: {eco: {}}\nbaseline: [{profile: ecco}]", "did you mean eco?"),
        ("filters: {a: {file: m}}", "filters.a: /etc/m has several configs"),
        ("filters: {a: {file: m, config: hole}}", "did you mean whole?"),
        ("filters: {a: {config: whole}}", "the key file is missing"),
        ("rules: {match: {}}", "expected a list"),
        ("rules: [{hide: true}]", "rules[1]: the key match is missing"),
        ("rules:\n  - match:\n    hide: true", "to match everything write {}"),
        ("rules: [{match: {partiton: a}}]", "did you mean partition?"),
        ("rules: [{match: {user: []}}]", "the list is empty"),
        ("rules: [{match: {user: 'a,'}}]", "a name is empty"),
        ("rules: [{match: {node: 'n[1-'}}]", "rules[1].match.node: bad host list"),
        ("rules: [{match: {node: 'n*'}}]", "expected a host list"),
        ("rules: [{match: {node: 'n[0-9999]x[0-9999]'}}]", "more than 1,000,000"),
        (rule("allow: {clock: [1410, 210]}"), "line 3: rules[1].allow.clock: the least value"),
        (rule("allow: {power: [90%, 50%]}"), "the least value must come first"),
        (rule("allow: {clock: [low, high]}"), "[LEAST, GREATEST]"),
        (rule("allow: {power: 300}"), "[LEAST, GREATEST]"),
        (rule("allow: {profiles: [eco]}"), "no profile is named 'eco'"),
        ("- mode: off", "expected keys and values, not a list"),
        ("mode: off\n---\nmode: enforce", "line 3: a second YAML document"),
        ("paths:\n\tlog: /l", "indent with blanks, not tabs"),
        ("mode: off\npaths: {log: /l\nsummary: never", "from line 2"),
        ("rules: [{match: {user: !root }}]", "unknown tag '!root'"),
        (b"mode: off\n# caf\xe9 au lait\n", "line 2: not UTF-8 text"),
        ("version:\u00a01\nmode: off", "replace the no-break space"),
        ("", "the file has no keys"),
        ("a: &a [*a]", "no anchor 'a'"),
    ],
)
def test_an_error_names_the_file_line_and_key(text, said):
    with pytest.raises(InputError, match=r"^/etc/site\.yaml, line \d+: ") as error:
        load(text)
    assert said in str(error.value)


def test_a_file_that_can_not_be_read_is_named_with_the_key_that_names_it(tmp_path):
    (tmp_path / "site.yaml").write_text("filters:\n  a: {file: gone.yaml}")
    with pytest.raises(InputError, match=r"line 2: filters.a.file: can't read .*gone.yaml: No "):
        parse_config(str(tmp_path / "site.yaml"))


def test_a_file_may_have_one_mebibyte_and_no_more(tmp_path):
    path = tmp_path / "site.yaml"
    path.write_text("mode: off #".ljust(1 << 20))
    assert parse_config(str(path)).mode == "off"
    path.write_text("mode: off #".ljust((1 << 20) + 1))
    with pytest.raises(InputError, match="1 MiB"):
        parse_config(str(path))


def test_an_alias_bomb_is_refused():
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(20)]
    with pytest.raises(InputError, match="more than 50,000 values"):
        load("\n".join(["a0: &a0 x", *levels]))
    with pytest.raises(InputError, match="aliases expand to more than 1 MiB"):
        load(f"rules: [{{match: {{node: [&n {'n' * 100_000}{', *n' * 11}]}}}}]")


def test_deep_nesting_is_refused():
    with pytest.raises(InputError, match="nested more than 32 deep"):
        load("[" * 34 + "]" * 34)
    with pytest.raises(InputError, match="nest"):  # some builds of libyaml refuse it first
        load("[" * 500_000)


scraps = st.sampled_from(["", "[]", "{}", "~", "[[a]]", "{a: b}", "-1", "off", "'\n'", "*x", "\0"])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.data(), scraps)
def test_a_damaged_config_loads_or_gives_one_line(data, scrap):
    text = re.sub(r" *#.*", "", UNCOMMENTED)
    parts = re.finditer(r'(?<=: )(?=(\[.*?\]|\{.*?\}|"[^"]*"|[\w.%]+))', text)
    start, end = data.draw(st.sampled_from([part.span(1) for part in parts]))
    try:
        load(text[:start] + scrap + text[end:])
    except InputError as error:
        assert str(error).startswith("/etc/site.yaml, line ")
        assert str(error).isprintable()


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("ceiling: 800%", "line 1: ceiling: '800%' is not a ceiling"),
        ("ceiling: 80", "line 1: ceiling: '80' is ambiguous: write 80% or 80W"),
        ("ceiling: off", "line 1: ceiling: 'off' is not a power limit"),
        ("ceiling: [{node: n1}]", "the key power is missing"),
        ("ceiling: {power: 80%, clock: 900}", "ceiling.clock: unknown key"),
    ],
)
def test_a_bad_ceiling_is_named(text, why):
    with pytest.raises(InputError, match=why):
        load(text)
