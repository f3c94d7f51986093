"""An object like one that has passed is checked in fewer steps, and as strictly."""

import json

import pytest

from gpuhooks.records.snapshot import GpuNow, JobOnNode
from gpuhooks.system import schema

JOB = JobOnNode("1", 0, "n1", 1, "ada", "r", 1.0, 1.0, 1.0, gpus=[GpuNow(0, "GPU-0", "H100", 1)])


def test_a_known_shape_is_not_built_key_by_key(monkeypatch):
    schema.loads(JobOnNode, text := schema.dumps(JOB))
    monkeypatch.setattr(JobOnNode, "__init__", None)
    assert schema.loads(JobOnNode, text) == JOB


@pytest.mark.parametrize(
    "change",
    [{"age_s": float("nan")}, {"age_s": float("inf")}, {"uid": 2**64}, {"uid": 10**400},
     {"uid": True}, {"uid": 1.0}, {"user": None}, {"gpus": [1]}],
)  # fmt: skip
def test_a_bad_value_is_refused_after_a_good_one(change):
    schema.loads(JobOnNode, text := schema.dumps(JOB))
    with pytest.raises(ValueError, match="wrong type"):
        schema.loads(JobOnNode, json.dumps({**json.loads(text), **change}))
