"""Each kind of finding, from the real sampler on a simulated GPU, and the jobs that get none."""

import os
import pwd

import pytest

from gpuhooks.analysis.report.brief import Extra, brief
from gpuhooks.analysis.report.findings import findings
from gpuhooks.analysis.report.job import report_without_marks
from gpuhooks.analysis.report.run import Run
from gpuhooks.node.capture import processes
from gpuhooks.node.capture.foreign import place_in
from gpuhooks.policy.plan import Policing
from gpuhooks.records import store
from gpuhooks.system.proc import read_stat
from support.odd import mps_server
from support.replay import Replay
from support.site import said, until


@pytest.fixture
def replay(tmp_path):
    with Replay(tmp_path, "4xh100") as replay:
        yield replay


def life(replay, *stages, step_s=10, **job):
    """A job's findings by kind. A stage is its seconds, and "nothing", "hold" or a utilisation."""
    replay.show()
    claim = replay.start(7, interval_s=step_s, **job)
    (pid,) = replay.pids[7]
    for seconds, what in stages:
        util = 0 if isinstance(what, str) else what
        memory = {} if what == "nothing" else {pid: 30720}
        replay.show(
            watts=(140 if memory else 80) + 5 * util, util=util, memory=memory, work={pid: util}
        )
        replay.run(seconds, step_s)
    return by_kind(replay.end(claim))


def by_kind(*summaries):
    return {found.kind: found.to_dict() for found in findings(summaries)}


@pytest.mark.parametrize(
    "stages",
    [
        [(120, "nothing"), (120, "hold"), (60, 100), (30, "hold")],
        [(900, 100), (90, "hold"), (900, 100), (90, "hold"), (90, 100)],
    ],
    ids=["start-up", "checkpoints"],
)
def test_a_healthy_job_gets_no_finding(replay, stages):
    assert life(replay, *stages, step_s=30) == {}


def test_loading_a_model_does_not_end_the_start_up(replay):
    assert life(replay, (5, 100), (90, "hold"), (30, 100), step_s=5) == {}


def test_a_job_that_goes_quiet_later_is_found_with_its_evidence(replay):
    found = life(replay, (1800, 100), (1800, "hold"), step_s=60)
    assert found == {
        "holding": {
            "kind": "holding",
            "message": "n1:0: went quiet, and went on holding memory "
            "(30.0 GiB, for 0:30:00, 0.50 GPU-hours, 252.0 kJ)",
            "advice": "look for a hang or a forgotten session, "
            "and end the job when its work is done",
            "severity": "warning",
            "nodes": ["n1"],
            "gpus": ["n1:0"],
            "duration_s": 1800,
            "gpu_hours": 0.5,
            "energy_j": 140 * 1800,
            "memory_mib": 30720,
        }
    }


@pytest.mark.parametrize(
    ("stages", "kind", "seconds"),
    [
        ([(100, 100), (200, "nothing")], "idle", 200),
        ([(100, 100), (200, "hold"), (100, 100)], "holding", 200),
        ([(400, "nothing"), (100, 100)], "idle", 400),
        ([(20, "nothing"), (100, "hold")], "holding", 100),
    ],
    ids=["afterwards", "between", "a long start-up", "never"],
)
def test_quiet_time(replay, stages, kind, seconds):
    found = life(replay, *stages, step_s=20)
    assert {k: f["duration_s"] for k, f in found.items()} == {kind: seconds}


def test_memory_that_a_stranger_holds_is_not_the_jobs(replay):
    claim = replay.start(7)
    replay.show(watts=140, memory={replay.outsider("gpuhooks-hold"): 30720})
    replay.run(4)
    assert list(by_kind(replay.end(claim))) == ["idle", "foreign"]


def test_the_idle_helper_is_started_only_while_all_of_a_jobs_gpus_are_known_to_be_idle(replay):
    claim = replay.start(7, gpus=(0, 1), policing=Policing(idle_warn_s=5))
    replay.start(8, gpus=[2])  # as idle, but exempt
    memory = {replay.pids[7][0]: 500}
    for working in (0, 1, 0):
        replay.show(working, util=50, memory=memory)
        replay.show(1 - working, memory=memory)
        replay.run(6)
    replay.show(0, memory=memory)
    replay.run(4)
    replay.run(60, step_s=60)  # a gap, in which it may have worked
    replay.run(4)
    assert replay.helpers == []
    replay.run(4)
    assert replay.helpers == [("idle", claim.id)]


def test_a_running_job_is_left_to_start_up(replay):
    replay.show()
    claim = replay.start(7, interval_s=10)
    replay.run(40, 10)
    assert by_kind(store.load(claim.record)) == {}
    replay.run(40, 10)
    assert set(by_kind(store.load(claim.record))) == {"idle"}


def test_bursts_between_the_samples_are_work_even_without_gpm(tmp_path):
    with Replay(tmp_path, "a100") as replay:
        claim = replay.start(7, interval_s=5)
        (pid,) = replay.pids[7]
        replay.show(watts=200, util=0, memory={pid: 30720}, work={pid: 20})
        replay.run(120, 5)
        summary = replay.end(claim)
    assert by_kind(summary) == {}
    assert summary.totals.gpus[replay.sim.uuids[0]].wasted_s == 0


def test_a_gpu_that_waits_for_a_full_core_is_cpu_bound(replay):
    assert life(replay, (20, 30), step_s=1) == {}
    # The replay's clock outruns the real one, so each tick of CPU time stands for a second.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "CLOCK_TICKS", 1)
        claim = replay.start(8, command="sh -c 'while :; do :; done'")
        (pid,) = replay.pids[8]
        replay.show(watts=200, util=30, memory={pid: 30720}, work={pid: 30})
        for _ in range(15):
            before = read_stat(pid).cpu_ticks
            until(lambda before=before: read_stat(pid).cpu_ticks > before, "a tick of CPU time")
            replay.run(1)
        found = by_kind(replay.end(claim))
    assert list(found) == ["cpu-bound"]
    assert 10 <= found["cpu-bound"]["duration_s"] <= 15


@pytest.mark.parametrize(
    ("util", "memory_mib", "kinds"), [(15, 2000, ["oversized"]), (90, 2000, []), (15, 60000, [])]
)
def test_oversized_needs_little_of_both_memory_and_compute(replay, util, memory_mib, kinds):
    replay.show()
    claim = replay.start(7, interval_s=20)
    (pid,) = replay.pids[7]
    replay.run(280, 20)  # a start-up, which must not thin out the mean
    replay.show(watts=150, util=util, memory={pid: memory_mib}, work={pid: util})
    replay.run(60, 20)
    assert list(by_kind(replay.end(claim))) == kinds


@pytest.mark.parametrize(
    ("odd_one", "words"),
    [
        ({"sm_mhz": 1400}, "n1:2: under load, its clock was about 30 % below its peers' 1,980 MHz"),
        ({"sm_mhz": 1900}, None),
        ({"sm_mhz": 1400, "tensor_active": 90}, None),
    ],
)
def test_a_straggler_stands_out_from_peers_that_do_the_same(replay, odd_one, words):
    claim = replay.start(7, gpus=range(4), interval_s=10)
    for index in range(4):
        usual = {"util": 100, "sm_mhz": 1980, "memory": {replay.pids[7][0]: 40000}}
        replay.show(index, **usual | (odd_one if index == 2 else {}))
    replay.run(40, 10)
    found = findings([replay.end(claim)])
    assert [(f.kind, f.gpus, f.message.split(" (")[0]) for f in found] == (
        [("straggler", ["n1:2"], words)] if words else []
    )


def test_heat_is_a_finding_and_the_power_cap_a_line(replay):
    claim = replay.start(7, gpus=(0, 1))
    for index, reasons in enumerate(("0x4", "0x20")):
        replay.show(index, 700, 100, memory={replay.pids[7][0]: 40000}, event_reasons=reasons)
    replay.run(5)
    report = report_without_marks(Run([replay.end(claim)]))
    assert [(f.kind, f.gpus, f.facts["cause"]) for f in report.findings] == [
        ("throttled", ["n1:1"], "heat")
    ]
    assert brief(report, Extra(report_from="archive")) == [
        "gpuhooks: 2 GPUs on n1 for 5.0 s: 100 % utilisation, peak memory 40,000 MiB, "
        "about 7,000 J",
        "gpuhooks: 1 of 2 GPUs ran at the power cap for 100 % of the time, "
        "as is usual under full load",
        "gpuhooks: throttled: n1:1: slowed by heat in about 100 % of the samples (for 5.0 s)",
        "gpuhooks:   tell the admins: its cooling or power supply may be at fault",
        "gpuhooks: for the whole job: gpuhooks report 7",
    ]


@pytest.fixture
def server(replay):
    with mps_server(replay.sim) as pid:
        yield pid


def test_a_stranger_is_named_and_neither_a_neighbour_nor_the_mps_server_is_one(replay, server):
    miner, hold = map(replay.outsider, ("miner\x1b", "gpuhooks-hold"))
    claim, _, _ = replay.start(7), replay.start(8), replay.start(9, gpus=[1])
    ours = {replay.pids[7][0]: 1000, replay.pids[8][0]: 1000, server: 66}
    stray = replay.pids[9][0]
    replay.show(util=100, memory=ours, work={server: 100})
    replay.run(10)
    replay.show(util=100, memory={**ours, miner: 2048, hold: 30720, stray: 5}, work={server: 100})
    replay.run(6)
    found = {f.facts["pid"]: f.to_dict() for f in findings([replay.end(claim)])}
    user = pwd.getpwuid(os.getuid()).pw_name
    assert set(found) == {miner, hold, stray}
    assert found[miner]["message"].startswith(f"n1:0: PID {miner} (miner\\x1b) of {user}")
    assert found[miner]["message"].endswith(
        "was on it from 11.0 s into the job (2.0 GiB, for 6.0 s)"
    )
    assert (found[hold]["hold"], found[hold]["memory_mib"]) == (True, 30720)
    assert "(a gpuhooks hold)" in found[hold]["message"]
    assert found[stray]["place"] == "job 9"


@pytest.mark.parametrize(
    ("held_mib", "util", "severity", "advice"),
    [
        (4, 0, "note", "next to no work"),
        (4, 40, "warning", "include its work"),
        (2048, 0, "warning", "ask its owner"),
    ],
)
def test_a_display_server_is_no_alarm(replay, held_mib, util, severity, advice):
    claim, xorg = replay.start(7), replay.outsider("Xorg")
    (pid,) = replay.pids[7]
    replay.show(util=100, memory={pid: 60000, xorg: held_mib}, work={pid: 100 - util, xorg: util})
    replay.run(10)
    (found,) = findings([replay.end(claim)])
    assert (found.kind, found.severity, found.facts["util_peak_pct"]) == ("foreign", severity, util)
    assert advice in found.advice


@pytest.mark.parametrize(
    ("cgroups", "place"),
    [
        (f"0::/system.slice/docker-{'ab' * 32}.scope\n", "docker container abababababab"),
        (f"4:memory:/docker/{'ab' * 32}\n", "docker container abababababab"),
        (
            f"0::/machine.slice/libpod-{'ab' * 32}.scope/container\n",
            "podman container abababababab",
        ),
        (f"0::/kubepods/besteffort/pod1/{'ab' * 32}\n", "Kubernetes container abababababab"),
        ("0::/system.slice/ollama.service\n", "unit ollama.service"),
        ("0::/user.slice/user-5.slice/session-3.scope\n", "unit session-3.scope"),
        ("0::/\n", None),
    ],
)
def test_where_a_stranger_runs(cgroups, place):
    assert place_in(cgroups) == place


def test_xid_and_ecc_errors_reach_the_job_that_they_struck_even_at_its_very_end(replay):
    with replay.sim.changing(0) as state:
        state.ecc_errors = 3
    replay.sim.raise_xid(0, 79)
    struck, spared = replay.start(7), replay.start(8, gpus=[1])
    replay.run(1)
    replay.sim.raise_xid(0, 31)
    replay.sim.raise_xid(0, 48)
    with replay.sim.changing(0) as state:
        state.ecc_errors = 5
    found = findings([replay.end(struck)])
    assert [(f.kind, f.message, "admins" in f.advice) for f in found] == [
        ("fault", "n1:0: Xid 48: a double-bit ECC error", True),
        ("fault", "n1:0: 2 uncorrected ECC errors", True),
        ("xid", "n1:0: Xid 31: an illegal memory access", False),
    ]
    assert findings([replay.end(spared)]) == []


def test_a_long_jobs_summary_has_a_last_minute_peak_and_the_fault_that_ended_it(replay):
    claim = replay.start(7)
    (pid,) = replay.pids[7]
    replay.show(util=100, memory={pid: 1000}, memory_used_mib=1000)
    replay.run(200)

    def saved_after(change):
        """What the TaskEpilog finds a tick after a change that just missed a save."""
        while store.load_totals(claim.record).elapsed_s < replay.now - 1000:
            replay.run(1)
        change()
        replay.run(1)
        return report_without_marks(Run([store.load(claim.record)])).to_dict()

    def crash():
        replay.sim.raise_xid(0, 31)
        replay.show(memory_used_mib=0)

    full = saved_after(lambda: replay.show(util=100, memory={pid: 80000}, memory_used_mib=80000))
    assert full["gpus"][0]["memory_peak_mib"] == 80000
    assert "Xid 31" in said(saved_after(crash), "xid")


def test_the_summary_comes_unasked_with_advice(node):
    node.configure(summary="findings")
    node.prolog(7)
    node.wait_for_rows(7, 6)
    until(lambda: node.report(7)["gpus"][0]["samples"] >= 3, "the totals")
    figures, *_, finding, advice = node.task_epilog(7).splitlines()
    assert figures.startswith("gpuhooks: 1 simulated GPU on n1 for ")
    assert ": 0 % utilisation, peak memory 0 MiB" in figures
    assert finding.startswith(
        f"gpuhooks: idle: n1:{node.index(0)}: allocated, but no work was seen"
    )
    assert "ask only for the GPUs" in advice
