"""Every closed record is in the ledger once, whatever happens on its way there."""

import json
import os
import pwd
import shutil
import subprocess
from pathlib import Path

import pytest

from gpuhooks.cli.main import main
from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.node.control.index import Index
from gpuhooks.node.filing import access, ledger, shared_ledger
from gpuhooks.records.summary import Setting
from gpuhooks.system.layout import Layout
from support import cluster, mounts
from support.ledgers import gpu_of, summary_of
from support.site import as_user, until

NOON = 1772366400  # 2026-03-01
DAY_FILE = "2026-03-01.jsonl"


def lines_in(folder):
    texts = (path.read_text() for path in sorted(Path(folder).glob("*.jsonl")))
    return [json.loads(line) for text in texts for line in text.splitlines()]


def jobs_in(folder):
    return [line["job_id"] for line in lines_in(folder)]


@pytest.fixture
def layout(tmp_path):
    return Layout(str(tmp_path / "root"), "n1")


@pytest.fixture
def own(layout):
    return Path(ledger.Ledger(layout).folder)


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


def close(layout, job, **fields):
    ledger.add(layout, summary := summary_of(job, [gpu_of("n1", 0)], NOON + job, **fields))
    return summary


def test_a_repeat_adds_nothing_and_a_torn_line_is_written_again(layout, own, shared):
    summaries = [close(layout, job) for job in (1, 2)]
    shared_ledger.send(layout, str(shared), None)
    ledger.add(layout, summaries[0])
    assert not ledger.waiting(layout, None, str(shared))

    whole = (own / DAY_FILE).read_bytes()
    for cut in (1, 2, 200):
        for folder in (own, shared / "n1"):
            (folder / DAY_FILE).write_bytes(whole[:-cut])
        ledger.add(layout, summaries[1])
        close(layout, 3)
        shared_ledger.send(layout, str(shared), None)
        assert jobs_in(own) == jobs_in(shared / "n1") == ["1", "2", "3"]


def test_a_late_restore_keeps_the_failure_and_a_pruned_records_figures(layout, own):
    summary = summary_of(1, [gpu_of("n1", 0, wasted=0.5)], NOON)
    for restore in ("pending", "failed", "done"):
        summary.gpus[0].settings["clock"] = Setting("1320", "option", restore=restore)
        ledger.add(layout, summary)
        summary.totals = None
    first, last = lines_in(own)
    assert first["written_at"] < last["written_at"]
    assert (last["wasted_s"], last["gpus"][0]["restore_failed"]) == (1800, True)


def test_a_node_that_lost_its_disk_adds_to_the_day(layout, shared):
    close(layout, 1)
    shared_ledger.send(layout, str(shared), None)
    shutil.rmtree(layout.lib)
    close(layout, 2)
    shared_ledger.send(layout, str(shared), None)
    assert jobs_in(shared / "n1") == ["1", "2"]


def test_what_went_to_a_bare_mount_point_or_another_place_is_sent_again(layout, shared, tmp_path):
    close(layout, -86400)
    shared_ledger.send(layout, str(shared), None)
    assert ledger.waiting(layout, None, str(tmp_path / "moved"))
    shared.rename(tmp_path / "beneath-the-mount")
    close(layout, 1)
    shared_ledger.send(layout, str(shared), None)
    assert jobs_in(shared / "n1") == ["-86400", "1"]


@pytest.mark.root
@pytest.mark.parametrize("root", [0, 65534], ids=["root", "squashed"])
@pytest.mark.parametrize("squat", ["folder", "file", "link", "node", "open", "servers"])
def test_no_user_can_keep_lines_out_or_forge_one(squat, root, cli):
    with cluster.public_folder() as folder:
        (archive := folder / "archive").mkdir()
        archive.chmod(0o1777)
        layout, shared = Layout(str(folder), "n1"), archive / "ledger"
        close(forger := Layout(str(folder / "forger"), "n1"), 666)
        forged = shutil.copytree(forger.ledger, archive / "theirs/n1").parent
        subprocess.run(["chown", "-R", "daemon", forged], check=True)
        if squat in ("node", "open", "servers"):
            shared.mkdir()
            shared.chmod({"node": 0o1777, "open": 0o777, "servers": 0o755}[squat])
        command = {
            "folder": f"cp -r {forged} {shared}; cp -r {forged} {shared}~0",
            "file": f"touch {shared}",
            "link": f"ln -s {forged} {shared}",
            "node": f"cp -r {forged}/n1 {shared}; touch {shared}/{DAY_FILE}",
            "open": f"cp -r {forged}/n1 {shared}",
            "servers": "true",
        }[squat]
        subprocess.run(command, shell=True, check=True, **as_user("daemon"))

        for job in (1, 2):
            close(layout, job)
            subprocess.run(["chown", "-R", str(root), layout.lib], check=True)
            with access.acting_as(root, root):
                shared_ledger.send(layout, str(shared), None)
        assert not ledger.waiting(layout, str(archive), None)
        assert len(list(archive.rglob("*~" + "?" * 16))) == (squat != "servers" or root != 0)
        said = cli("usage", "--ledger", shared, "--since", "2026-02-01", "--by", "job", "--json")
        assert sorted(row["job_id"] for row in json.loads(said.out)["rows"]) == ["1", "2"]
        assert ("left out of the ledger" in said.err) == (squat != "servers")


def test_a_ledger_that_an_admin_left_open_is_neither_written_nor_read(layout, shared, cli):
    shared.mkdir()
    shared.chmod(0o777)
    close(layout, 1)
    with pytest.raises(OSError, match="can be written by users"):
        shared_ledger.send(layout, str(shared), None)
    assert "can be written by users" in cli("usage", "--ledger", shared, status=1).err
    assert os.listdir(shared) == []


@pytest.mark.root
def test_a_server_that_maps_root_to_an_account_gets_no_ledger_that_nobody_would_count():
    with cluster.public_folder() as folder:
        (archive := folder / "archive").mkdir()
        archive.chmod(0o1777)
        close(layout := Layout(str(folder), "n1"), 1)
        with access.acting_as(1, 1), pytest.raises(OSError, match=r"set paths\.ledger"):
            shared_ledger.send(layout, str(archive / "ledger"), None)
        assert os.listdir(archive) == []


def settle(node):
    until(lambda: not node.processes(), "the filing step to end")


@pytest.mark.slow
@pytest.mark.root
def test_recover_sends_an_idle_nodes_lines_that_went_to_a_bare_mount_point(node):
    node.configure(paths={"ledger": str(shared := node.folder / "shared")})
    with mounts.tmpfs(shared):
        node.prolog(7)
        node.epilog(7)
        node.assert_at_rest()
        assert jobs_in(shared / "n1") == ["7"]
    node.cli("recover")
    node.assert_at_rest()
    assert jobs_in(shared / "n1") == ["7"]


@pytest.mark.slow
@pytest.mark.root
def test_jobs_reach_the_admins_alone_once_each_and_outlive_prune(node, capsys):
    (archive := node.folder / "archive").mkdir()
    archive.chmod(0o1777)
    node.configure(paths={"archive": str(archive)}, admin_group="bin")
    node.prolog(7, "0,1", "gpu-power=300", user="nobody", SLURM_JOB_ACCOUNT="physics")
    node.wait_for_rows(7, 4)
    node.sim().set_faults(Fault("*SetPower*", "error", node.index(0)))
    node.epilog(7, "0,1", user="nobody")
    node.sim().set_faults()
    node.cli("recover")
    node.assert_at_rest()
    # As after a crash between the ledger's line and the end of the filing.
    Index(node.layout().open_records).add("7.1", str(node.records(7)[0]))
    node.cli("recover")
    node.cli("run", "true")  # only watches
    node.assert_at_rest()
    assert jobs_in(archive / "ledger/n1") == ["7"]

    (path,) = archive.glob("ledger/n1/*")
    for user, status in (("nobody", 1), ("daemon", 1), ("bin", 0)):
        reading = subprocess.run(["cat", path], capture_output=True, **as_user(user))
        assert reading.returncode == status
    assert "is for root" in node.cli("node", "n1", user="daemon", check=False).stderr

    report = node.report(7)
    node.cli("prune", "--max-age", "0")
    shutil.rmtree(archive / str(pwd.getpwnam("nobody").pw_uid))
    assert node.records(7) == []
    where = ["--json", "--root", str(node.folder), "--config", str(node.config_path)]
    assert main(["usage", "--by", "user,account", *where]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert [row[key] for key in ("user", "account", "jobs")] == ["nobody", "physics", 1]
    assert row["gpu_hours"] * 3600 == pytest.approx(2 * report["duration_s"], abs=0.01)
    assert row["energy_kwh"] * 3.6e6 == pytest.approx(report["energy_j"], abs=0.01)
    assert row["simulated"]
    assert main(["node", "n1", *where]) == 1
    gpus = json.loads(capsys.readouterr().out)["gpus"]
    assert {g["uuid"]: g["failed_restores"] for g in gpus} == {node.uuid(0): 1, node.uuid(1): 0}


@pytest.mark.slow
@pytest.mark.root
def test_lines_wait_for_a_hung_ledger_and_a_lost_job_gets_one(node):
    node.configure(paths={"ledger": str(shared := node.folder / "shared")})
    with mounts.hung(shared):
        for job in (7, 8):
            node.prolog(job)
            node.epilog(job)
        until(lambda: len(node.processes()) == 1, "all but one lane to leave")
    settle(node)
    node.prolog(9)
    node.wait_for_rows(9)
    node.end_processes()
    shutil.rmtree(node.layout().run)
    node.cli("recover")
    node.assert_at_rest()
    found = [(line["job_id"], line.get("incomplete")) for line in lines_in(shared / "n1")]
    assert found == [("7", None), ("8", None), ("9", True)]
