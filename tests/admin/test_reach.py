"""Which rules doctor says that no job can reach."""

import pytest
import yaml

from gpuhooks.admin.doctor.reach import outranked_by
from gpuhooks.policy.config_file import parse_config

FILTERS = {
    "any": {"name": "*H100*"},
    "first": {"name": "NVIDIA H100*", "devices": [0]},
    "large": {"min-memory": "80GiB"},
    "amd": {"vendor": "amd"},
}


@pytest.mark.parametrize(
    ("matches", "wanted"),
    [
        ("[{}, {partition: a}]", [1]),
        ("[{partition: a}, {}]", []),
        ("[{partition: '*'}, {}]", [1]),
        ("[{reservation: '*'}, {}]", []),
        ("[{partition: a}, {partition: a, account: x}]", [1]),
        ("[{partition: a, account: x}, {partition: a}]", []),
        ("[{partition: a}, {qos: q}, {partition: b}, {partition: [a, b]}]", [1, 3]),
        ("[{partition: a, qos: x}, {partition: b, qos: y}, {partition: [a, b], qos: [x, y]}]", []),
        ("[{account: 'PHYS*'}, {account: [physics, 'phys-*']}]", [1]),
        ("[{account: 'phys?'}, {account: 'phys*'}]", []),
        ("[{node: 'g[01-08]'}, {node: 'g[09-16]'}, {node: 'g[07-10]'}]", [1, 2]),
        ("[{node: 'g[01-08]'}, {node: 'g[08-09]'}]", []),
        ("[{node: 'g[01-08]'}, {}]", []),
        ("[{devices: all}, {}]", [1]),
        ("[{devices: any}, {devices: first}]", [1]),
        ("[{devices: first}, {devices: any}]", []),
        ("[{devices: any}, {devices: [first, large]}]", []),
        ("[{devices: large}, {}]", []),
        ("[{devices: amd}, {}]", []),
        ("[{devices: amd}, {devices: amd, qos: x}]", [1]),
    ],
)
def test_the_last_rule_is_outranked_only_if_it_gets_no_job_at_all(matches, wanted):
    rules = [{"match": match} for match in yaml.safe_load(matches)]
    text = yaml.safe_dump({"version": 1, "filters": FILTERS, "rules": rules})
    *earlier, last = parse_config("gpuhooks.yaml", lambda _: text.encode()).rules
    assert outranked_by(last, earlier) == wanted
