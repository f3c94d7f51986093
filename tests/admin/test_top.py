"""`gpuhooks top` on an archive that the nodes' own code has written, with the sampler replayed."""

import fcntl
import json
import os
import pty
import select
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

from gpuhooks.node.filing import archive_copy
from gpuhooks.node.filing.snapshot_file import SnapshotFile
from gpuhooks.records import running, snapshot, store
from gpuhooks.records.snapshot import GpuNow, JobOnNode, Snapshot
from gpuhooks.system import schema
from support.replay import Replay
from support.site import until

FIXTURE = Path(__file__).parents[1] / "data/snapshot-1.json"
# Only an admin is shown the snapshots.
pytestmark = pytest.mark.root


@pytest.fixture
def archive(tmp_path, monkeypatch):
    (folder := tmp_path / "archive").mkdir()
    folder.chmod(0o1777)
    (tmp_path / "gpuhooks.yaml").write_text(f"version: 1\npaths: {{archive: {folder}}}\n")
    (tmp_path / "slurm.conf").write_text("ClusterName=lab\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    return folder


@pytest.fixture
def top(cli):
    return lambda *argv, **more: json.loads(cli("top", "--json", *argv, **more).out)


def part(job, node="n1", util=100.0, gpus=1, **fields):
    now = [
        GpuNow(index, f"GPU-{index}", "H100", 1, util, 300.0, 8000, 80000, unused=1 - util / 100)
        for index in range(gpus)
    ]
    usual = {"attempt": 0, "uid": 1, "user": "daemon", "record": f"0.T.{node}", "cluster": "lab"}
    usual |= {"elapsed_s": 600.0, "interval_s": 1.0, "age_s": 1.0, "gpus": now}
    return JobOnNode(job_id=str(job), node=node, **{**usual, **fields})


def write(archive, *parts, ago_s=0):
    (folder := archive / "snapshots").mkdir(0o700, exist_ok=True)
    path = folder / f"{parts[0].node}@{parts[0].cluster}.json"
    path.write_text(schema.dumps(Snapshot(1, parts[0].node, list(parts))))
    os.utime(path, (time.time() - ago_s,) * 2)
    return path


def send(replay, archive):
    """One round of a node, on the replay's clock."""
    jobs = []
    for claim in replay.claims.live():
        summary = store.load(claim.record)
        age_s = replay.now - summary.started_boot_s - summary.totals.elapsed_s
        jobs.append(snapshot.job_on_node(summary, os.path.basename(claim.record), age_s))
        archive_copy.copy_running(claim.record, str(archive), replay.site)
    SnapshotFile(str(archive), "n1").write(Snapshot(snapshot.FORMAT, "n1", jobs), replay.site)


def test_jobs_are_ranked_by_what_they_have_left_unused_of_late(tmp_path, archive, top):
    with Replay(tmp_path / "node", "4xh100") as replay:
        replay.start(1, gpus=[0], interval_s=10)  # works well
        replay.start(2, gpus=[1], interval_s=10)  # has stopped working
        replay.start(3, gpus=[2], interval_s=10)  # has only just begun to
        replay.start(4, gpus=[3], interval_s=10, processes=2)  # works in bursts
        pid, ended = replay.pids[4]
        for step in range(90):
            utils = 95, 100 * (step < 60), 100 * (step >= 60), 100 * (step % 2)
            for index, util in enumerate(utils):
                replay.show(index, 100 + 5 * util, util, memory={pid: 900} if index == 3 else None)
            if step == 85:
                os.kill(ended, signal.SIGKILL)
                os.killpg(os.getpgid(replay.pids[2][0]), signal.SIGSTOP)
            replay.run(10, step_s=10)
        send(replay, archive)
        jobs = top()["jobs"]
        (detail,) = top(4)["jobs"]

    # Over the whole of its time, job 3 has left most unused.
    assert [job["job_id"] for job in jobs] == ["2", "4", "3", "1"]
    assert max(jobs, key=lambda job: job["unused_gpu_hours"])["job_id"] == "3"
    assert [job["gpu_util_pct"] for job in jobs] == [0, 50, 100, 95]
    assert [job["power_w"] for job in jobs] == [100, 350, 600, 575]
    assert jobs[0]["mean_gpu_util_pct"] == pytest.approx(70.6, abs=0.5)  # until it was stopped
    assert jobs[0]["quiet_for_s"] == pytest.approx(300, abs=10)
    assert [job["stopped"] for job in jobs] == [True, False, False, False]
    first, *others = detail["processes"]
    assert (first["pid"], first["gpus"], first["gpu_memory_mib"]) == (pid, [3], 900)
    assert ended not in [process["pid"] for process in others]


def test_an_old_job_is_saved_just_before_each_round_and_no_more_often(tmp_path):
    with Replay(tmp_path) as replay:
        replay.now += 7
        claim = replay.start(1)
        replay.now += 86400
        replay.run(13)
        saved = []
        for _ in range(60):
            replay.run(1)
            saved.append(store.load_totals(claim.record).elapsed_s + 1007)
    assert sorted(set(saved)) == [87420, 87440, 87460, 87480]


def test_a_silent_node_is_named_and_its_figures_are_left_out(archive, top, cli):
    wide = {"nodelist": "n[1-3]", "node_count": 3}
    write(archive, part(7, "n1", 20, name="train", **wide), ago_s=10)
    write(archive, part(7, "n2", 100, **wide), part(8, "n2"), part(9, "n2"), ago_s=300)
    write(archive, part(9, "n4", attempt=1))  # it was requeued as n2 died
    write(archive, part(10, "n5"), ago_s=86400)
    write(archive, part(11, "n6", age_s=200))  # its sampler hangs
    write(archive, part(12, "n7", interval_s=60, age_s=55), ago_s=20)
    write(archive, part(13, "n1", cluster="other"))
    view = top()
    wide, requeued, seldom = view["jobs"]
    assert (wide["nodes"], wide["nodes_missing"]) == (["n1"], ["n2", "n3"])
    assert (wide["gpu_util_pct"], wide["power_w"]) == (20, 300)
    assert 11 <= wide["age_s"] < 40
    assert (requeued["nodes"], seldom["job_id"]) == (["n4"], "12")
    assert {n["node"]: n["job_ids"] for n in view["silent_nodes"]} == {
        "n2": ["7", "8"],
        "n6": ["11"],
    }
    text = cli("top").out
    assert "* Job 7 has no figures from n[2-3]." in text
    assert "n2 has sent nothing new for 5 min, so its part of jobs 7, 8 is left out." in text
    assert top(8, status=1)["jobs"] == []


def test_a_job_whose_record_has_closed_is_not_missed_in_an_old_snapshot(tmp_path, archive, top):
    """As after a reboot, when nothing replaces the snapshot until the node's next job."""
    with Replay(tmp_path / "node", "2xh100") as replay:
        claims = [replay.start(job, gpus=[job - 1]) for job in (1, 2)]
        replay.run(30)
        send(replay, archive)
        (path,) = archive.glob("snapshots/*.json")
        os.utime(path, (time.time() - 300,) * 2)
        named = [top()["silent_nodes"]]
        for claim in claims:
            store.save(claim.record, replay.end(claim), claim.readers)
            archive_copy.copy_closed(claim.record, str(archive), replay.site)
            named.append(top()["silent_nodes"])
    assert [[node["job_ids"] for node in nodes] for nodes in named] == [[["1", "2"]], [["2"]], []]


@pytest.mark.parametrize("ahead_s", [-200, 200])
def test_an_age_goes_by_the_file_servers_clock_alone(archive, top, monkeypatch, ahead_s):
    write(archive, part(7), ago_s=10)
    right = time.time
    monkeypatch.setattr(time, "time", lambda: right() + ahead_s)
    assert 11 <= top()["jobs"][0]["age_s"] < 40


def test_unknown_is_not_zero(archive, top, cli):
    dead = GpuNow(1, "GPU-1", "H100", 1)
    half = part(7)
    half.gpus.append(dead)
    write(archive, half, part(8, gpus=0))
    write(archive, JobOnNode(**{**vars(part(9, "n2")), "gpus": [dead]}))
    half, *_, unread = top()["jobs"]
    assert (half["gpu_util_pct"], half["gpus_unread"], half["cpu_pct"]) == (100, 1, None)
    assert (unread["gpu_util_pct"], unread["power_w"], unread["unused_gpus"]) == (None,) * 3
    assert "* Job 7 lacks readings from 1 of its GPUs." in cli("top").out


def test_an_arrays_id_names_its_elements_and_an_element_all_its_nodes(archive, top, cli):
    write(archive, part(21, array_job_id="20", array_task_id="1"), part(5))
    write(archive, part(21, "n2"), part(20, "n2", array_job_id="20", array_task_id="2"))
    assert [(job["job_id"], job["gpus"]) for job in top(20)["jobs"]] == [("20", None), ("21", None)]
    for name in ("20_1", "20_01", "21"):
        (job,) = top(name)["jobs"]
        assert [gpu["node"] for gpu in job["gpus"]] == ["n1", "n2"]
    assert "The processes on n[1-2] can't be read." in cli("top", "20_1").out
    for wrong in ("", "../1", "1_", "9" * 11):
        assert "is not a job id" in cli("top", wrong, status=2).err


def test_a_damaged_or_forged_snapshot_costs_only_its_own_jobs(archive, top):
    write(archive, part(1, "n1"))
    write(archive, part(2, "n2")).write_text('{"format": 1, "no')
    write(archive, part(3, "n3")).write_text('{"format": 2}')
    os.chown(write(archive, part(4, "n4")), 1, 1)
    os.mkfifo(archive / "snapshots/n5@lab.json")
    shutil.copytree(
        archive / "snapshots", forged := archive / "snapshots~0", ignore=lambda *_: ["n5@lab.json"]
    )
    (forged / "n1@lab.json").write_text(schema.dumps(Snapshot(1, "n1", [part(6)])))
    os.chown(forged, 1, 1)
    view = top()
    assert [job["job_id"] for job in view["jobs"]] == ["1"]
    whys = ["is damaged", "needs a newer gpuhooks", "belongs to uid 1", "not a plain file"]
    assert [why in warning for why, warning in zip(whys, view["warnings"])] == [True] * 4


def test_the_first_format_opens(archive, top):
    (archive / "snapshots").mkdir(0o700)
    shutil.copyfile(FIXTURE, archive / "snapshots/n1@lab.json")
    (job,) = top()["jobs"]
    assert (job["user"], job["name"], job["gpu_count"]) == ("daemon", "train", 1)
    (part,) = running.Reader(str(archive), pytest.fail).jobs(everyone=True)
    entry = json.loads(part.ledger_line)
    assert (entry["job_id"], entry["user"], entry["gpu_s"] > 0) == (job["job_id"], "daemon", True)


@pytest.mark.slow
def test_the_live_screen_fits_follows_the_archive_and_gives_the_terminal_back(archive):
    name = "[red]x\x1b]0;title\x07"
    write(archive, part(1, util=0, name=name), *(part(job) for job in range(100, 200)))
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 12, 120, 0, 0))
    modes, shown = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 2**16))
        return text.encode() in shown

    env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
    argv = [sys.executable, "-m", "gpuhooks", "top"]
    with subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        try:
            until(lambda: shows("and 93 more"), "the first screen")
            assert shows("[red]x\\x1b]0;title\\x07")
            write(archive, part(2, name="later"))
            until(lambda: shows("later"), "the next look")
            os.write(ours, b"q")
            until(lambda: shows("\x1b[?1049l") and process.poll() is not None, "its end")
        finally:
            process.kill()
    assert (process.returncode, termios.tcgetattr(theirs)) == (0, modes)
    assert b"\x07" not in shown
    for fd in (ours, theirs):
        os.close(fd)


def test_without_rich_a_terminal_gets_one_page(archive, cli, monkeypatch):
    write(archive, part(7, name="a\x1b[2Jb"))
    monkeypatch.setitem(sys.modules, "rich", None)
    monkeypatch.setattr(os, "get_terminal_size", lambda *_: os.terminal_size((120, 24)))
    monkeypatch.setattr(sys.stdout, "fileno", lambda: 1)
    monkeypatch.setenv("TERM", "xterm")
    out, err = cli("top")
    assert "a\\x1b[2Jb" in out
    assert "for a live screen, install" in err


def test_it_loads_neither_the_reports_model_nor_slurms_clients(archive):
    write(archive, part(1))
    command = [sys.executable, "-X", "importtime", "-m", "gpuhooks", "top"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "1 job" in done.stdout
    assert "analysis.top.model" in done.stderr
    assert "analysis.report.model" not in done.stderr and "slurm.clients" not in done.stderr
