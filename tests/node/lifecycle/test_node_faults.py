"""Hooks out of order, reboots, bad disks, bad configs, torn state and crowds."""

import contextlib
import json
import mmap
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.node.logs import structured
from gpuhooks.system.layout import Layout
from support.installation import Installation
from support.mounts import hung, tmpfs
from support.paths import CHECKOUT
from support.processes import Processes
from support.site import said, until

pytestmark = pytest.mark.slow
REQUEST = "gpu-clock=1320 gpu-power=300"
SET = {"clock": [1320, 1320], "power": 300}
# Its Epilog looks for a slurmstepd of the job, and would find that of another test's job 7.
REQUEUED = 987_004


def test_an_epilog_with_no_prolog_or_a_second_one_does_nothing(node):
    assert node.epilog(6) == ""
    assert not (node.folder / "run").exists()
    node.prolog(7, "0", REQUEST)
    node.epilog(7, SLURM_JOB_EXIT_CODE=3 << 8)
    report, writes = node.report(7), node.sim().writes()
    assert node.epilog(7) == ""
    assert (node.report(7), node.sim().writes()) == (report, writes)


def test_an_epilog_after_the_next_jobs_prolog(node):
    node.prolog(7, "0,1", REQUEST)
    node.wait_for_rows(7, 4)
    node.prolog(8, "1", "gpu-clock=900")
    assert node.changed() == {1: {"clock": [900, 900]}}
    node.epilog(7, "0,1")
    assert node.changed() == {1: {"clock": [900, 900]}}
    report = node.report(7)
    assert (report["complete"], report["exit_code"]) == (False, None)
    assert report["energy_j"] > 0
    assert "no Epilog" in said(report, "gap")
    assert "claim_evicted" in node.logged()
    node.epilog(8, "1")
    node.assert_at_rest()


def test_an_epilog_that_wakes_after_its_job_was_requeued(node):
    node.prolog(REQUEUED, "0", REQUEST)
    # As Slurm does, it already shows the next attempt's restart count.
    env = node.variables(REQUEUED, SLURM_JOB_RESTART_COUNT=1, SLURM_JOB_EXIT_CODE=15)
    held = ["/bin/sh", "-c", 'read go; exec "$0"', node.hooks / "epilog"]
    with subprocess.Popen(held, env=env, stdin=subprocess.PIPE) as late:
        node.wait_for_rows(REQUEUED)
        time.sleep(0.02)  # a process's age is known to a hundredth of a second
        node.prolog(REQUEUED, "1", REQUEST, SLURM_JOB_RESTART_COUNT=1)
        late.communicate(b"\n")
    assert (late.returncode, node.changed()) == (0, {1: SET})
    node.epilog(REQUEUED, "1", SLURM_JOB_RESTART_COUNT=1)
    node.assert_at_rest()
    assert [node.report(REQUEUED, "--attempt", n)["complete"] for n in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"SLURM_JOB_RESTART_COUNT": 1}),
        ({"SLURM_JOB_SLUID": "s5K1KKYAYG5D00"}, {"SLURM_JOB_SLUID": "s5K1KKYAYG5E00"}),
    ],
)
def test_an_epilog_that_starts_after_its_job_was_requeued(node, first, second):
    node.prolog(REQUEUED, "0", REQUEST, **first)
    node.prolog(REQUEUED, "1", REQUEST, **second)
    node.epilog(REQUEUED, "0", **first)
    assert node.changed() == {1: SET}
    node.epilog(REQUEUED, "1", **second)
    node.assert_at_rest()


@pytest.mark.root
def test_a_late_epilog_spares_a_requeued_job_whose_step_is_running(node):
    job, again = 987_003, {"SLURM_JOB_RESTART_COUNT": 1}
    node.prolog(job, "0", REQUEST)
    node.prolog(job, "1", REQUEST, **again)
    with node.step(job, "read end"):
        node.epilog(job, "0", **again)
        assert node.changed() == {1: SET}
    node.epilog(job, "1", **again)
    node.assert_at_rest()


@pytest.mark.parametrize("by", ["recover", "the next job"])
def test_after_a_reboot_the_open_record_closes_as_incomplete(node, by):
    node.prolog(7, "0", REQUEST)
    node.wait_for_rows(7, 5)
    node.end_processes()
    shutil.rmtree(node.folder / "run")
    path = node.records(7)[0] / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"boot_id": "the one before"}))
    node.epilog(7)
    if by == "recover":
        node.cli("recover")
    else:
        node.prolog(8, "1")
        node.epilog(8, "1")
    report = node.report(7)
    assert (report["complete"], report["running"]) == (False, False)
    assert report["energy_j"] == pytest.approx(114 * report["duration_s"], rel=0.3)
    assert "restarted" in said(report, "gap")
    assert node.written() == set()
    node.assert_at_rest()


def test_state_lost_with_no_reboot_is_not_taken_for_restored(node):
    node.prolog(7, "0", REQUEST)
    node.end_processes()
    shutil.rmtree(node.layout().private)
    node.epilog(7)
    assert node.changed() == {0: SET}
    node.cli("recover")
    node.assert_at_rest()
    assert "lost its state" in said(node.report(7), "gap")
    assert {"record_closed_incomplete", "journal_torn"} <= node.logged()


@pytest.mark.parametrize("asked", [{"clock": [900, 900]}, {"power": 400}])
def test_what_was_set_before_the_state_was_lost_does_not_outlive_the_next_job(node, asked):
    node.prolog(7, "0", REQUEST)
    node.end_processes()
    shutil.rmtree(node.layout().private)
    node.epilog(7)
    node.prolog(8, "0", "gpu-clock=900" if "clock" in asked else "gpu-power=400")
    assert node.changed() == {0: asked}
    node.epilog(8)
    node.assert_at_rest()
    assert node.report(7)["gpus"][0]["settings"]["power"]["restore"] == "done"


def test_commands_go_by_slurmds_name_for_the_node(node):
    node.configure(baseline=[{"power": 500}])
    node.prolog(7, "0", REQUEST)
    node.cli("recover", node="")
    assert os.listdir(node.folder / "run/gpuhooks") == ["n1"]
    assert node.changed()[0] == SET


@pytest.mark.root
def test_a_strict_umask_does_not_hide_verdicts_from_tasks(node):
    node.cli("run", "true", umask=0o077)
    node.prolog(7, "0", "gpu-power=900", user="nobody")
    assert "refused" in node.task_prolog(7, user="nobody", status=1)


@pytest.mark.root
def test_records_wait_for_the_archive_while_the_config_is_away(node):
    node.configure(paths={"archive": str(archive := node.folder / "archive")})
    node.prolog(7)
    node.epilog(7)
    node.config_path.rename(aside := node.folder / "aside")
    for step in (lambda: None, lambda: (aside.rename(node.config_path), archive.mkdir())):
        until(lambda: not node.processes(), "the filing step to end")
        step()
        node.cli("recover")
    node.assert_at_rest()
    assert len(list(archive.glob("*/7/*/summary.json"))) == 1


def test_at_boot_recover_applies_the_baseline(node):
    node.configure(baseline=[{"clock": 1005}])
    node.cli("recover")
    assert node.changed() == {minor: {"clock": [1005, 1005]} for minor in range(4)}


@pytest.mark.parametrize("step_s", [-7200, 7200])
def test_a_stepping_wall_clock_changes_no_total(node, tmp_path, step_s):
    library, offset = tmp_path / "step.so", tmp_path / "offset"
    source = CHECKOUT / "tests/support/step_clock.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    clock = {"LD_PRELOAD": library, "CLOCK_OFFSET_LINK": offset}
    node.prolog(7, "0", REQUEST, **clock)
    node.wait_for_rows(7, 3)
    offset.symlink_to(str(step_s))
    node.wait_for_rows(7, 3)
    node.epilog(7, **clock)
    node.assert_at_rest()
    first, *_, last = node.rows(7)
    elapsed_s = float(last["elapsed_s"]) - float(first["elapsed_s"])
    assert float(last["time"]) - float(first["time"]) == pytest.approx(step_s + elapsed_s, abs=60)
    report = node.report(7)
    assert elapsed_s < report["duration_s"] < 3600
    assert report["gpus"][0]["power_mean_w"] == pytest.approx(114, rel=0.2)
    assert report["gpus"][0]["energy_integrated_j"] == pytest.approx(report["energy_j"], rel=0.2)


def fill(folder):
    with contextlib.suppress(OSError), open(folder / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.root
@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("fault", ["full", "read-only"])
@pytest.mark.long(but=2)
def test_a_spool_and_log_that_cannot_be_written(node, fault, when):
    node.configure(paths={"spool": f"{node.folder}/disk/spool", "log": f"{node.folder}/disk/log"})
    disk = node.folder / "disk"
    node.spool = disk / "spool"
    with tmpfs(disk) as remount:
        if when == "during":
            node.prolog(7, "0", REQUEST)
            node.wait_for_rows(7)
            node.end_processes()  # a file that is open for writing would block the remount
        fill(disk) if fault == "full" else remount("ro")
        if when == "before":
            node.prolog(7, "0", REQUEST)
        assert node.changed() == {0: SET}
        assert "print" not in node.task_prolog(7)
        assert "could not close the job's record" in node.epilog(7, SLURM_JOB_EXIT_CODE=3 << 8)
        assert node.changed() == {}

        (disk / "filler").unlink() if fault == "full" else remount("rw")
        node.cli("recover")
        report = node.report(7)
        assert (report["exit_code"], report["gpus"][0]["energy_method"]) == (3, "counter")
        node.assert_at_rest()


@pytest.mark.root
def test_rows_that_found_no_room_are_a_gap(node):
    node.spool = node.folder / "disk/spool"
    node.configure(paths={"spool": str(node.spool)})
    with tmpfs(node.spool.parent):
        node.spool.mkdir()
        node.prolog(7, "0,1,2,3", "gpu-sample=0.1")
        node.wait_for_rows(7)
        (sampler,) = node.processes("sampler")
        (rows,) = node.spool.glob("**/samples.csv")

        def is_stuck():
            fill(node.spool.parent)  # a replaced totals.json frees a page
            size, writes = rows.stat().st_size, sampler.io_counters().write_count
            until(lambda: sampler.io_counters().write_count > writes + 10, "some ticks")
            return rows.stat().st_size == size

        until(is_stuck, "the last page of the rows to fill")
        (node.spool.parent / "filler").unlink()
        node.epilog(7, "0,1,2,3")
        node.assert_at_rest()
        assert "rows could not be written" in said(node.report(7), "gap")


@contextlib.contextmanager
def state_on_tmpfs(node):
    simulator, run = node.folder / "simulator", node.folder / "run"
    simulator.mkdir()  # elsewhere, as GPUs need no disk
    with tmpfs(run) as remount:
        os.makedirs(node.layout().run)
        os.symlink(simulator, node.layout().simulator)
        try:
            yield run, remount
        finally:
            node.end_processes()


@pytest.mark.root
@pytest.mark.parametrize("fault", ["full", "read-only"])
@pytest.mark.long(but=1)
def test_a_state_folder_that_cannot_be_written_stops_changes_but_not_restores(node, fault):
    with state_on_tmpfs(node) as (run, remount):
        node.prolog(7, "0", REQUEST)
        node.wait_for_rows(7)
        until(lambda: len(node.processes()) == 1, "all but the sampler to end")
        fill(run) if fault == "full" else remount("ro")
        assert "can't keep its state" in node.prolog(8, "1", REQUEST)
        assert node.changed() == {0: SET}
        node.epilog(7, SLURM_JOB_EXIT_CODE=3 << 8)
        assert node.changed() == {}
        assert node.report(7)["exit_code"] == 3

        (run / "filler").unlink() if fault == "full" else remount("rw")
        node.epilog(8, "1")
        node.prolog(9)
        node.epilog(9)
        assert (node.changed(), node.leftovers(), node.report(7)["exit_code"]) == ({}, [], 3)


@pytest.mark.root
@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.long(but=1)
def test_a_state_folder_that_fills_at_any_point_of_a_prolog(node, mode):
    node.configure(mode=mode)
    with state_on_tmpfs(node) as (run, _):
        node.prolog(6)
        node.epilog(6)
        for pages in range(1, 40):
            node.assert_at_rest()
            fill(run)
            os.truncate(run / "filler", os.path.getsize(run / "filler") - pages * mmap.PAGESIZE)
            output = node.prolog(job := 100 + pages, "0", REQUEST)
            assert not output or "No space left" in output
            assert "Traceback" not in output
            verdicts = map(Path.read_text, Path(node.layout().verdicts).glob(f"{job}.*"))
            may_start = all(json.loads(text)["state"] == "ready" for text in verdicts)
            if mode == "observe":
                assert (may_start, node.written()) == (True, set())
            elif may_start:
                assert node.changed() == {0: SET}
            node.epilog(job)
            assert node.changed() == {}
            (run / "filler").unlink()
            node.cli("recover")
            if may_start and not output:
                break
        assert 2 < pages < 39


@pytest.mark.root
@pytest.mark.parametrize("what", ["log", "spool", "config"])
@pytest.mark.long(but=1)
def test_a_hung_mount_delays_no_restore(node, what):
    mount, node.waits_for_workers = node.folder / "hung", False
    if what == "config":
        node.configure(deadline="5s")
        node.prolog(6, "1")
        node.epilog(6, "1")
        mount.mkdir()
        shutil.copy(node.config_path, mount)
        node.cli("setup", node.hooks, "--config", mount / "gpuhooks.yaml")
    else:
        node.configure(deadline="5s", paths={what: str(mount / what)})
    with hung(mount):
        node.prolog(7, "0", REQUEST)
        assert node.changed() == {0: SET}
        assert ("last good config" in node.task_prolog(7)) == (what == "config")
        node.epilog(7)
        assert node.changed() == {}


@pytest.mark.root
def test_a_hung_spool_hinders_neither_a_restore_beside_a_process_nor_a_drain(node):
    mount, node.waits_for_workers = node.folder / "hung", False
    node.configure(deadline="5s", drain_unrestored=True, paths={"spool": f"{mount}/spool"})
    with Processes(node) as processes, hung(mount):
        node.prolog(7, "0,1", REQUEST)
        processes.put_on(processes.outside(), node.index(0))
        node.sim().set_faults(Fault("*SetPowerManagementLimit", "error", node.index(1)))
        assert "gave up waiting" in node.epilog(7, "0,1", status=1)
        assert node.changed() == {1: {"power": 300}}


def test_a_controller_that_hangs_is_asked_by_no_hook(node):
    (stubs := node.folder / "stubs").mkdir()
    (stubs / "hang").touch()
    for name in ("scontrol", "squeue", "scancel", "sinfo", "sacct"):
        hang = f"touch {stubs}/asked; while [ -e {stubs}/hang ]; do sleep 0.1; done"
        (stubs / name).write_text(f"#!/bin/sh\n{hang}\n")
        (stubs / name).chmod(0o755)
    for launcher in node.hooks.iterdir():
        launcher.write_text(launcher.read_text().replace(" PATH=", f" PATH={stubs}:"))
    try:
        node.prolog(7, "0", REQUEST)
        for hook in (node.task_prolog, node.task_epilog, node.epilog):
            hook(7, PATH=stubs)
        node.assert_at_rest()
        assert not (stubs / "asked").exists()

        node.prolog(8, "0", "gpu-power=900")  # refused, so a helper tries to cancel it
        until((stubs / "asked").exists, "the helper to ask")
        assert node.epilog(8) == ""
    finally:
        (stubs / "hang").unlink()


@pytest.mark.parametrize("fault", ["broken", "empty", "writable", "in a writable folder"])
def test_an_unusable_config_gives_way_to_the_last_good_one(node, fault):
    node.prolog(7, "0", REQUEST)
    node.configure(rules=[{"match": {}, "defaults": {"power": 200}}])
    if fault in ("broken", "empty"):
        node.config_path.write_text("rules: [{" if fault == "broken" else "")
    else:
        (node.config_path if fault == "writable" else node.folder).chmod(0o777)
    node.prolog(8, "1", "gpu-clock=900")
    assert node.changed() == {0: SET, 1: {"clock": [900, 900]}}
    told = node.task_prolog(8, "1")
    assert "gpuhooks.yaml" in told
    assert "keeping to the last good config" in told
    assert "config_unusable" in node.logged()
    node.epilog(7)
    node.epilog(8, "1")
    node.assert_at_rest()


@pytest.mark.root
def test_a_config_that_a_user_owns_is_refused(node):
    shutil.chown(node.config_path, "nobody")
    node.prolog(7, "0", REQUEST)
    assert "is not trusted" in node.task_prolog(7)
    assert not os.path.exists(node.layout().simulator)


@pytest.mark.parametrize("mode", [0o755, 0o777])
def test_every_link_on_the_way_to_the_config_must_be_trusted(node, mode):
    (between := node.folder / "between").mkdir()
    between.chmod(mode)
    node.config_path.rename(node.folder / "real.yaml")
    (between / "current").symlink_to("../real.yaml")
    node.config_path.symlink_to(between / "current")
    node.prolog(7, "0", REQUEST)
    assert (f"others can write {between}" in node.task_prolog(7)) == (mode == 0o777)
    assert node.changed() == ({} if mode == 0o777 else {0: SET})


def test_a_config_that_is_a_loop_of_links(node):
    node.config_path.unlink()
    node.config_path.symlink_to(node.config_path.name)
    node.prolog(7, "0", REQUEST)
    assert "Too many levels of symbolic links" in node.task_prolog(7)


def test_a_vanished_config_strands_nothing_and_leaves_observing(node):
    node.configure(baseline=[{"power": 500}])
    node.prolog(7, "0", REQUEST)
    node.config_path.unlink()
    node.prolog(8, "1", REQUEST)
    assert "is not applied" in node.task_prolog(8, "1")
    node.epilog(7)
    assert node.changed() == {0: {"power": 500}}
    assert node.report(7)["complete"]


@pytest.mark.parametrize("torn", ["", '{"format": 1, "id', "[]"])
@pytest.mark.parametrize(
    "patterns",
    [
        ["**/claim.json"],
        ["**/draft.json"],
        ["**/claim.json", "**/draft.json"],
        ["**/gpus/*.json"],
        ["**/verdicts/7.*", "**/public.*", "**/totals.json", "**/deadline"],
    ],
)
@pytest.mark.long(but=6)
def test_a_torn_state_file(node, patterns, torn):
    with node.sim().changing(node.index(0)) as state:
        state.power_limit_mw = 555_000
    node.prolog(7, "0", REQUEST)
    until(lambda: list(node.spool.glob("**/totals.json")), "the first totals")
    node.end_processes()
    for pattern in patterns:
        (path,) = node.folder.glob(pattern)
        path.write_text(torn)
    node.task_prolog(7)
    node.cli("recover")
    assert node.changed() == {0: SET}
    node.epilog(7, SLURM_JOB_EXIT_CODE=3 << 8)
    assert node.changed() == {0: {"power": 555}}
    report = node.report(7)
    assert (report["exit_code"], report["gpus"][0]["energy_method"]) == (3, "counter")
    assert node.leftovers() == []


def test_with_all_state_torn_the_gpu_goes_to_the_drivers_defaults(node):
    node.prolog(7, "0", REQUEST)
    node.end_processes()
    for pattern in ("**/claim.json", "**/draft.json", "**/gpus/*.json", "**/summary.json"):
        (path,) = node.folder.glob(pattern)
        path.write_text("")
    node.epilog(7)
    node.assert_at_rest()
    assert node.written() == {0}
    assert "state was lost" in said(node.report(7), "fault")
    assert {"claim_rebuilt", "journal_torn"} <= node.logged()


def test_the_package_replaced_in_mid_job(node):
    (folder := node.folder / "installed").mkdir()
    node.installation = Installation(folder)
    node.cli("setup", node.hooks)
    node.prolog(7, "0", REQUEST)
    node.prolog(8, "1", REQUEST)
    package = node.installation.lib / "gpuhooks"
    package.rename(folder / "aside")
    node.wait_for_rows(7, 5)
    assert node.uuid(0) in node.task_prolog(7)  # it needs only the shell
    node.epilog(8, "1")  # in the gap of the upgrade, so it can do nothing

    shutil.copytree(folder / "aside", package)
    node.epilog(7)
    node.prolog(9, "1")
    assert node.changed() == {}
    node.epilog(9, "1")
    node.assert_at_rest()
    assert node.report(7)["complete"]


@pytest.mark.parametrize(
    ("mode", "rules", "stops"),
    [
        ("observe", [], False),
        ("observe", [{"match": {"node": "n2"}, "mode": "enforce"}], False),
        ("observe", [{"match": {"node": "n1"}, "mode": "enforce"}], True),
        ("observe", [{"match": {"group": "*"}, "mode": "enforce"}], True),
        ("enforce", [{"match": {"partition": "p"}, "mode": "observe"}], False),
        ("enforce", [{"match": {"devices": "v100"}, "mode": "observe"}], True),
    ],
)
def test_a_prolog_that_cannot_work_stops_only_a_job_that_may_be_enforced(node, mode, rules, stops):
    node.configure(mode=mode, rules=rules, filters={"v100": [{"name": "*V100*"}]})
    lib, node.crashes_are_expected = node.installation.lib, True
    half = shutil.ignore_patterns("applying.*")
    shutil.copytree(lib, node.folder / "half", ignore=half)
    prolog = node.hooks / "prolog"
    prolog.write_text(prolog.read_text().replace(str(lib), f"{node.folder}/half"))
    assert "the worker died" in node.prolog(7, "0", REQUEST)
    assert "could not finish" in node.task_prolog(7, status=int(stops))


@pytest.mark.alone
@pytest.mark.long
def test_64_prologs_and_epilogs_at_once(node):
    node.configure(simulate="32xh100", deadline="10m", capture={"interval": "5s"})
    node.set_gres(count=32, extra_lines="Name=shard Count=128", extra_gres=",shard:128")
    node.prolog(1)  # until a hook has read the config, the node goes by the default deadline
    node.epilog(1)

    def at_once(hooks):
        started = [node.start(hook, env) for hook, env in hooks]
        assert [(p.communicate()[0], p.returncode) for p in started] == [("", 0)] * len(started)

    def job(number):
        # Sixteen GPUs have one job with a request, and the others are shared by three.
        gpu, comment = (number, REQUEST) if number < 16 else (16 + number % 16, None)
        return node.variables(100 + number, str(gpu), comment, SLURM_JOB_EXIT_CODE=0)

    at_once(("prolog", job(number)) for number in range(64))
    assert node.changed() == dict.fromkeys(range(16), SET)
    until(lambda: len(node.processes("sampler")) == 1, "there to be one sampler")

    def lone(number):
        return node.variables(200 + number, str(16 + number), SLURM_JOB_EXIT_CODE=0)

    at_once([*(("epilog", job(n)) for n in range(64)), *(("prolog", lone(n)) for n in range(4))])
    for number in range(4):
        until(lambda: node.rows(200 + number), "a sampler for the late jobs")  # noqa: B023
    at_once(("epilog", lone(number)) for number in range(4))
    node.assert_at_rest()
    assert node.written() == set(range(16))
    reports = json.loads(node.cli("jobs", "-n", 100, "--json").stdout)
    assert [report["complete"] for report in reports] == [True] * 69


def test_writers_of_one_log_end_a_torn_line_and_no_other(tmp_path):
    (log := tmp_path / "n1.log").write_text('{"torn')

    def write(number):
        log = structured.logger(Layout(str(tmp_path), "n1"), str(tmp_path), "filing")
        log.info("long", number=number, text="x" * 50000)

    write(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(1, 400)))
    torn, *lines = log.read_text().splitlines()
    assert torn == '{"torn'
    assert sorted(json.loads(line)["number"] for line in lines) == list(range(400))


def test_a_prolog_racing_the_samplers_exit_still_gets_one(node):
    node.prolog(0)
    for job in range(1, 7):
        with node.start("epilog", node.variables(job - 1, str((job - 1) % 2))) as epilog:
            node.prolog(job, str(job % 2))
            assert epilog.wait() == 0
        node.wait_for_rows(job)
    node.epilog(job)
    node.assert_at_rest()
