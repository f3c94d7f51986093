"""What the sampler writes, and its bounds."""

import collections
import json
import os
import random
import subprocess
import threading

import pynvml
import pytest

from gpuhooks.hardware.readings import Reading
from gpuhooks.node.capture import tally
from gpuhooks.records import rows, store
from gpuhooks.records.gpu_totals import GpuTotals
from gpuhooks.records.summary import GpuRecord
from gpuhooks.system import schema
from gpuhooks.system.proc import read_stat
from gpuhooks.system.spawn import python_command
from support.replay import Replay
from support.site import kinds, said, until

DMON = "power_w gpu_temp_c mem_temp_c util_pct mem_util_pct enc_pct dec_pct jpg_pct ofa_pct"


def test_rows_reach_the_disk_while_the_job_runs(node):
    node.prolog(7)
    node.wait_for_rows(7, 3)
    row = node.rows(7)[-1]
    assert [row[column] for column in DMON.split()] == ["80.0", "40", "43", *["0"] * 6]
    assert (row["mem_clock_mhz"], row["sm_clock_mhz"], row["event_reasons"]) == ("2619", "345", "1")
    assert (row["gpu"], row["memory_used_mib"]) == (node.uuid(0), "0")
    running = node.report(7)
    assert (running["running"], running["complete"]) == (True, False)

    node.epilog(7)
    assert sorted(path.name for path in node.records(7)[0].iterdir()) == [
        "events.jsonl",
        "samples.csv.gz",
        "summary.json",
    ]
    report = node.report(7)
    assert report["gpus"][0]["samples"] == len(node.rows(7))
    assert report["processes"] == []
    assert "allocated, but no work" in said(report, "idle")


def test_one_sampler_serves_each_job_at_its_own_interval(node):
    node.prolog(7, "0", "gpu-sample=60s")
    node.prolog(8, "1", "gpu-sample=100ms")
    node.wait_for_rows(8, 10)
    assert len(node.processes("sampler")) == 1
    assert 1 <= len(node.rows(7)) < len(node.rows(8)) / 2
    node.epilog(7)
    node.wait_for_rows(8, 2)
    node.epilog(8, "1")
    node.assert_at_rest()


def test_an_interval_under_the_sites_limit_is_refused(node):
    node.configure(capture={"min_interval": "500ms"})
    node.prolog(7, "0", "gpu-sample=100ms")
    assert "0.5-60 s" in node.task_prolog(7, status=1)


def test_what_a_gpu_does_not_have_is_null(node):
    node.configure(simulate="display,3xv100")
    node.prolog(7, "0,1")
    node.wait_for_rows(7, 6)
    node.epilog(7, "0,1")
    report = node.report(7)
    display, v100 = report["gpus"]
    assert (display["energy_method"], v100["energy_method"]) == ("integrated", "counter")
    assert display["energy_j"] == pytest.approx(8 * report["duration_s"], abs=0.01)
    assert (display["sm_active_mean_pct"], v100["sm_active_mean_pct"]) == (None, None)
    assert {row["jpg_pct"] for row in node.rows(7)} == {""}
    assert "partly estimated" in node.cli("report", 7).stdout


def test_a_capture_filter_leaves_gpus_out(node):
    filters = {"big": [{"min-memory": "40GiB"}]}
    node.configure(simulate="display,3xh100", filters=filters, capture={"devices": "big"})
    node.prolog(7, "0,1")
    node.epilog(7, "0,1")
    assert [gpu["uuid"] for gpu in node.report(7)["gpus"]] == [node.uuid(1)]


def test_pids_from_the_driver_are_not_taken_on_trust(node):
    """One is a stranger's, and the others have ended or are garbage from a mismatched binding."""
    with node.sim().changing(node.index(0)) as state:
        state.pinned = {"processes": f"{os.getpid()}:100 4194303:200 0:5 4294967295:1"}
    node.prolog(7)
    node.wait_for_rows(7, 4)
    node.epilog(7)
    report = node.report(7)
    assert report["processes"] == []
    assert {"foreign", "gap"} <= kinds(report)
    assert "can't be seen from here" in said(report, "gap")


def run_with(node, capture, script):
    node.configure(capture={"interval": "0.1s", **capture})
    options = ("--config", node.config_path, "--simulate=4xh100", "--json")
    report = json.loads(node.cli("run", *options, "sh", "-c", script).stdout)
    node.spool = node.folder / "xdg/gpuhooks"
    return report


def test_over_the_process_limit_the_gpus_users_are_kept(node):
    load = f"{node.installation.gpuhooks} simulate load --seconds 1"
    script = f"for n in $(seq 20); do sleep 2 & done; {load}; wait"
    report = run_with(node, {"max_processes": 5}, script)
    assert len(report["processes"]) == 5
    assert len(report["processes"][0]["gpus"]) == 4
    assert "more processes than are tracked" in said(report, "gap")


def test_over_the_size_limit_rows_are_thinned_but_totals_are_not(node):
    report = run_with(node, {"max_bytes": "4KiB"}, "sleep 2")
    assert len(node.rows(report["job_id"])) <= 2048 / 90 < sum(g["samples"] for g in report["gpus"])
    assert "thinned" in said(report, "gap")
    assert report["gpus"][0]["energy_integrated_j"] == pytest.approx(
        80 * report["duration_s"], 0.01
    )


def test_ticks_added_in_batches_give_the_same_totals():
    chance, singly, batched = random.Random(2), GpuTotals(), GpuTotals()
    choices = {"util_pct": [None, 0, 90], "sm_clock_mhz": [None, 345, 1980]}
    ticks = [(s, {name: chance.choice(its) for name, its in choices.items()}) for s in range(300)]
    ticks = [(second, values, tally.is_busy(values)) for second, values in ticks]
    for tick in ticks:
        tally.add_values(singly, [tick], 1)
    for at in range(0, 300, 30):
        tally.add_values(batched, ticks[at : at + 30], 1)
    assert batched == singly
    assert set(singly.stats) == {*choices, "loaded_sm_clock_mhz"}


def test_totals_do_not_grow_with_the_jobs_length():
    totals, gpu, sizes = GpuTotals(), GpuRecord("GPU-0", "H100", 0), []
    noise, ticks = random.Random(1), []
    for second in range(65_536):
        values = {"power_w": 300 + noise.choice([-50, 50]), "util_pct": 100 * (second >= 32_768)}
        tally.add_reading(totals, gpu, Reading(values), second, 1, share=None)
        ticks.append((second, values, tally.is_busy(values)))
        if len(ticks) == 32:
            tally.add_values(totals, ticks, 1)
            ticks.clear()
        if second in (1023, 65_535):
            sizes.append(len(schema.dumps(totals)))
    assert sizes[1] < 1.5 * sizes[0]
    assert totals.series["util_pct"].means() == [0] * 32 + [100] * 32
    assert totals.series["quiet_pct"].means() == [100] * 32 + [0] * 32
    assert totals.integrated_j == pytest.approx(300 * 65_535, rel=0.01)


@pytest.fixture
def counted(tmp_path, monkeypatch):
    """A replay, and a count of its driver calls, threads and file writes."""
    counts = collections.Counter()

    def count(owner, name, key):
        function = getattr(owner, name)

        def counting(*args, **named):
            counts[key(*args)] += 1
            return function(*args, **named)

        monkeypatch.setattr(owner, name, counting)

    with Replay(tmp_path, "h100,v100") as replay:
        for name in vars(pynvml):
            if name.startswith(("nvmlDevice", "nvmlGpm", "nvmlEvent")):
                count(pynvml, name, lambda *_, name=name: name)
        count(threading.Thread, "start", lambda _: "thread")
        count(store, "save_totals", lambda *_: "totals")
        count(rows.RowFile, "_write", lambda *_: "rows")
        yield replay, counts


@pytest.mark.parametrize("jobs", [1, 4])
def test_a_steady_tick_makes_few_driver_calls_and_writes(counted, jobs):
    replay, counts = counted
    for job in range(jobs):
        replay.start(job)
    pids = [pid for (pid,) in replay.pids.values()]
    replay.show(util=100, memory=dict.fromkeys(pids, 5000), work=dict.fromkeys(pids, 25))
    replay.run(70)
    counts.clear()
    replay.run(60)
    assert (counts.pop("rows"), counts.pop("totals")) == (2 * 60 * jobs, 6 * jobs)
    assert "thread" not in counts
    assert counts["nvmlDeviceGetPowerUsage"] == counts["nvmlGpmSampleGet"] == 60
    assert counts["nvmlDeviceGetTotalEnergyConsumption"] == (1 if jobs == 1 else 6)
    assert counts["nvmlDeviceGetProcessUtilization"] == 6
    assert counts["nvmlDeviceGetComputeRunningProcesses_v3"] == 2
    assert counts["nvmlDeviceGetRemappedRows"] == 1  # the look at its health
    assert sum(counts.values()) <= 17 * 60


def test_what_is_unsupported_is_asked_once_and_gpm_never_where_the_site_says_so(counted):
    replay, counts = counted
    replay.site.gpm = False
    replay.start(7, gpus=(0, 1))
    replay.run(5)
    assert counts["nvmlDeviceGetJpgUtilization"] == 5 + 1
    assert not [name for name in counts if "Gpm" in name]


def test_a_process_that_comes_to_a_gpu_is_listed_at_once_and_a_sleeper_read_seldom(tmp_path):
    with Replay(tmp_path) as replay:
        claim = replay.start(7, processes=2)
        worker, sleeper = replay.pids[7]
        until(lambda: all(read_stat(pid).name == "sleep" for pid in (worker, sleeper)), "exec")
        replay.run(33)
        replay.show(util=100, memory={worker: 100}, work={worker: 100})
        replay.run(20)
        later = [r for r in rows.read(claim.record, rows.PROCESSES) if float(r["elapsed_s"]) > 33]
    assert [row["gpu_memory_mib"] for row in later if row["pid"] == str(worker)] == ["100"] * 20
    assert 1 <= sum(row["pid"] == str(sleeper) for row in later) <= 4


def test_the_sampler_loads_no_heavy_library():
    code = "from gpuhooks.node.capture import helpers, sampler; print(*sys.modules)"
    *python, start = python_command()
    loaded = subprocess.check_output(
        [*python, f"{start.partition('; from')[0]}; {code}"], text=True
    )
    assert "gpuhooks.node.capture.sampler" in loaded.split()
    assert not {"psutil", "structlog", "yaml", "dataclasses", "hashlib", "gzip"} & {*loaded.split()}
