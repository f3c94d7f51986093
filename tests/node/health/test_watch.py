"""The checks while jobs run, what they cost a hook, and who is told."""

import collections

import pynvml
import pytest

from gpuhooks.analysis.report.findings import findings
from gpuhooks.hardware.simulator import timing
from gpuhooks.hardware.vendors import open_backend
from gpuhooks.node.filing.exporters.publish import publish
from gpuhooks.node.health import register
from gpuhooks.node.health.checkup import Checkup
from gpuhooks.node.logs.queued import QueuedLog
from gpuhooks.policy.health import Health
from gpuhooks.system import files
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Deadline
from support import prometheus
from support.replay import Replay


@pytest.fixture
def replay(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuhooks.node.capture.health_watch._PATIENCE_S", 60)
    with Replay(tmp_path, "2xh100") as replay:
        yield replay


def checkup_of(replay):
    backend = open_backend(replay.sim.simulation)
    return Checkup(replay.layout, Health(), backend, QueuedLog(lambda _: None, {}))


def start(replay, job, index):
    """With the look that a Prolog has."""
    claim = replay.start(job, gpus=[index])
    checkup = checkup_of(replay)
    checkup.read_kernel_log()
    checkup.examine(replay.sim.uuids[index], index, f"0000:0{index}:06.0")
    checkup.backend.close()
    return claim


def sick(replay):
    charts = register.load(replay.layout).sick
    return [(chart.index, each.check, each.job_id) for chart in charts for each in chart.sick]


@pytest.mark.parametrize(
    ("ill", "seconds", "check", "message"),
    [
        ("xid", 5, "xid_95", "Xid 95: an uncontained memory error"),
        ("ecc", 5, "ecc", "1 uncorrected ECC error"),
        ("lost", 1, "lost", "GPU is lost"),
        ("remap_failed", 60, "remap_failed", "the GPU was sick: a row remap failed"),
    ],
)
def test_a_gpu_that_fails_under_a_job_is_sick_and_the_job_is_not_blamed(
    replay, ill, seconds, check, message
):
    spared, struck = start(replay, 7, 0), start(replay, 8, 1)
    replay.show(0, util=100)
    replay.show(1, util=100)
    replay.run(2)
    replay.sim.sicken(1, ill)
    replay.run(seconds)
    assert sick(replay) == [(1, check, "8")]
    (fault,) = [found for found in findings([replay.end(struck)]) if found.kind == "fault"]
    assert message in fault.message
    assert "not your job's fault" in fault.advice
    assert "fault" not in {found.kind for found in findings([replay.end(spared)])}
    assert sick(replay) == [(1, check, "8")]


def test_a_programs_own_xids_leave_its_gpu_healthy(replay):
    start(replay, 7, 0)
    replay.run(1)
    for xid in (13, 31, 31, 43):
        replay.sim.raise_xid(0, xid)
    replay.run(70)
    assert register.load(replay.layout).gpus == []


def test_an_xid_at_a_jobs_very_end_is_entered_and_reaches_the_metrics(replay, tmp_path):
    claim = start(replay, 7, 1)
    replay.run(1)
    replay.sim.raise_xid(1, 79)
    replay.end(claim)
    publish(replay.layout, replace(replay.site, textfile=str(tmp_path / "x.prom")))
    text = (tmp_path / "x.prom").read_text()
    assert 'gpuhooks_sick_gpus{node="n1"} 1\n' in text
    assert 'gpuhooks_degraded_gpus{node="n1"} 0\n' in text
    labels = f'gpu="1",uuid="{replay.sim.uuids[1]}",check="xid_79",level="sick"'
    assert f'gpuhooks_gpu_ailment_info{{node="n1",{labels},cure="reboot the node"}} 1\n' in text
    prometheus.promtool("check", "metrics", input=text)


def test_what_the_epilog_found_is_in_the_report_once(replay):
    claim = start(replay, 7, 0)
    replay.run(1)
    replay.sim.raise_xid(0, 95)
    summary = replay.end(claim)
    summary.gpus[0].ailments = ["Xid 95: an uncontained memory error", "Xid 9", "Xid 9"]
    assert [found.message for found in findings([summary]) if found.kind == "fault"] == [
        "n1:0: Xid 95: an uncontained memory error",
        "n1:0: the GPU was sick: Xid 9",
    ]


def test_could_not_be_put_back_is_sick_until_it_is_lifted(replay):
    checkup, uuid = checkup_of(replay), replay.sim.uuids[1]
    checkup.could_not_put_back(uuid, 1, "clock: no permission")
    checkup.examine(uuid)
    assert (sick(replay), checkup.turned_sick) == ([(1, "unrestored", None)], True)
    checkup.could_not_put_back(uuid, 1, None)
    assert sick(replay) == []
    checkup.backend.close()


def test_a_hooks_look_at_a_healthy_gpu_takes_few_cheap_calls_and_writes_nothing(
    replay, monkeypatch
):
    checkup, calls = checkup_of(replay), collections.Counter()
    checkup.backend.describe(0)
    find = pynvml._nvmlGetFunctionPointer
    monkeypatch.setattr(
        pynvml, "_nvmlGetFunctionPointer", lambda name: calls.update([name]) or find(name)
    )

    def look():
        calls.clear()
        checkup.read_kernel_log(Deadline(30))
        assert checkup.examine(replay.sim.uuids[0], 0, "0000:00:06.0", 0).state == "healthy"
        return sum(timing.recorded_s(name) * count for name, count in calls.items())

    assert 0 < look() < 0.001  # the first of a boot, which reads twice
    monkeypatch.setattr(files, "write", None)
    assert 0 < look() < 0.0005
    assert sum(calls.values()) <= 7
    checkup.backend.close()
