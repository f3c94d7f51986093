"""Healthy jobs that look wasteful, and working ones whose work the driver does not name."""

import pytest

from gpuhooks.analysis.report.findings import findings
from gpuhooks.node.lifecycle import idle
from gpuhooks.policy.plan import Policing
from support.odd import mps_server
from support.replay import Replay
from support.site import kinds


@pytest.fixture
def replay(tmp_path):
    with Replay(tmp_path, "2xh100") as replay:
        yield replay


@pytest.fixture
def server(replay):
    with mps_server(replay.sim) as pid:
        yield pid


def kinds_of(summary):
    return [found.kind for found in findings([summary])]


@pytest.mark.parametrize(
    ("granted", "util", "sm", "expected"),
    [
        ({"mps_pct": 10}, 100, 100 * 12 / 132, []),  # all the SMs that an H100 gives it
        ({"mps_pct": 10}, 100, 0.8, ["shallow"]),
        ({"shards": "1"}, 15, 15, []),
        ({}, 15, 15, ["oversized"]),
    ],
)
def test_a_job_alone_on_a_gpu_is_judged_by_the_part_that_it_asked_for(
    replay, granted, util, sm, expected
):
    claim = replay.start(7, interval_s=10, **granted)
    (pid,) = replay.pids[7]
    replay.show(watts=200, util=util, sm=sm, memory={pid: 2000}, work={pid: util})
    replay.run(50, 10)
    assert kinds_of(replay.end(claim)) == expected


@pytest.mark.parametrize(("mem_util", "expected"), [(35, []), (90, ["straggler"])])
def test_without_gpm_other_work_at_the_power_cap_is_no_straggler(tmp_path, mem_util, expected):
    with Replay(tmp_path, "2xa100") as replay:
        claim = replay.start(7, gpus=(0, 1), interval_s=10)
        memory = {replay.pids[7][0]: 30000}
        replay.show(0, 250, 100, memory=memory, sm_mhz=1410, mem_util=90)
        replay.show(1, 400, 100, memory=memory, sm_mhz=1100, mem_util=mem_util, event_reasons="0x4")
        replay.run(40, 10)
        assert kinds_of(replay.end(claim)) == expected


@pytest.mark.parametrize("case", ["no process is named", "video", "unlisted clients", "idle"])
def test_a_sharer_is_idle_only_if_all_the_work_is_known_to_be_anothers(replay, request, case):
    claim = replay.start(7, interval_s=5, policing=Policing(idle_warn_s=20))
    replay.start(8, interval_s=5)
    (ours,), (theirs,) = replay.pids.values()
    shown = {"memory": {ours: 2000, theirs: 2000}, "work": {theirs: 90}}
    if case == "no process is named":
        shown["work"] = {}
    elif case == "video":
        shown["video_util"] = 60
    elif case == "unlisted clients":
        server = request.getfixturevalue("server")
        shown = {"memory": {server: 4000}, "work": {server: 90}}
    replay.show(watts=400, util=90, **shown)
    replay.run(40, 5)
    is_idle = case == "idle"
    assert replay.helpers == [("idle", claim.id)] * is_idle
    assert kinds_of(replay.end(claim)) == ["holding"] * is_idle


def test_a_job_is_not_cancelled_before_the_controller_has_taken_its_warning(
    replay, tmp_path, monkeypatch
):
    calls, asked = tmp_path / "calls", tmp_path / "asked"
    scripts = {
        "squeue": f'echo >>{asked}; echo "7|7|RUNNING|None|n1|$(wc -l <{asked}):00"',
        "scontrol": f"""[ $(wc -l <{asked}) -gt 1 ] && echo "$3" >>{calls} ||
            {{ echo 'Unable to contact slurm controller (connect failure)' >&2; exit 1; }}""",
        "scancel": f'echo "scancel $1" >>{calls}',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(idle, "boot_time", lambda: replay.now)
    (config := tmp_path / "gpuhooks.yaml").write_text("mode: enforce\n")
    replay.site.config_path = str(config)
    replay.show()
    claim = replay.start(7, policing=Policing(idle_warn_s=0.2, idle_cancel_s=1))
    replay.run(3)
    idle.run(replay.layout, claim.id)
    warning, notice, cancel = calls.read_text().splitlines()
    assert ("will be cancelled" in warning, "is cancelled" in notice) == (True, True)
    assert cancel == "scancel 7"


def test_a_gpu_that_the_site_hides_is_not_the_jobs_waste(node):
    node.configure(
        filters={"display": [{"devices": [node.index(1)]}]},
        rules=[{"match": {"devices": "display"}, "hide": True}],
    )
    node.prolog(7, "0,1")
    node.wait_for_rows(7, 6)  # three of each GPU
    node.epilog(7, "0,1")
    report = node.report(7)
    assert kinds(report) - {"gap"} == {"idle"}
    assert report["findings"][0]["gpus"] == [f"n1:{node.index(0)}"]


@pytest.mark.parametrize(("prolog_s", "gaps_s"), [(20, []), (5, [16])])
def test_the_wait_of_a_slow_prolog_is_no_gap(replay, prolog_s, gaps_s):
    replay.show(util=100)
    claim = replay.start(7, prolog_s=prolog_s)
    replay.run(21, step_s=21)
    replay.run(3)
    assert [found.duration_s for found in findings([replay.end(claim)])] == gaps_s
