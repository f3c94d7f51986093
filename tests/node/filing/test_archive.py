"""Records on their way to the shared archive, and finding them again."""

import json
import os
import pwd
import shutil
import subprocess

import pytest

from gpuhooks.node.filing import archive_copy
from gpuhooks.node.site import Site
from support import mounts
from support.records import tell, write_record
from support.site import as_user, until

pytestmark = pytest.mark.slow
OWNER, OTHER, ADMIN = "nobody", "daemon", "bin"
UID, GID = pwd.getpwnam(OWNER)[2:4]


@pytest.fixture
def archive(node):
    (folder := node.folder / "archive").mkdir()
    folder.chmod(0o1777)
    node.configure(paths={"archive": str(folder)})
    return folder


def run_job(node, job, code=0, **more):
    node.prolog(job, **more)
    node.epilog(job, SLURM_JOB_EXIT_CODE=code << 8, **more)


def settle(node):
    until(lambda: not node.processes(), "the filing step to end")


def contents(record):
    return {path.name: path.read_bytes() for path in record.iterdir() if path.name != "archived"}


def reads(user, path):
    return subprocess.run(["cat", path], capture_output=True, **as_user(user)).returncode == 0


def failures(node):
    return [event["error"] for event in node.events() if event["event"] == "archive_failed"]


def listed(node, *options, user=None):
    reports = json.loads(node.cli("jobs", "--json", *options, user=user).stdout)
    return [(report["job_id"], report["attempt"]) for report in reports]


@pytest.mark.root
def test_the_copy_is_the_users_and_enough_for_a_report(node, archive):
    node.prolog(7, user=OWNER)
    node.wait_for_rows(7)
    node.epilog(7, user=OWNER)
    node.assert_at_rest()
    (original,), (copy,) = node.records(7), archive.glob(f"{UID}/7/*")
    assert (original / "archived").exists()
    assert contents(copy) == contents(original)
    assert "samples.csv.gz" in contents(copy)
    made = [copy.parents[1], *copy.parents[1].rglob("*")]
    assert {(path.stat().st_uid, path.stat().st_gid) for path in made} == {(UID, GID)}

    before = node.report(7)
    shutil.rmtree(node.spool)
    assert node.report(7, user=OWNER) == node.report(7) == before
    assert not reads(OTHER, copy / "summary.json")
    assert "no record" in node.cli("report", 7, user=OTHER, check=False).stderr
    assert listed(node, "--all-users", user=OTHER) == []


@pytest.mark.root
def test_the_admin_group_reads_both_copies_and_an_open_folder_is_closed(node, archive):
    (own := archive / str(UID)).mkdir(0o755)
    os.chown(own, UID, GID)
    run_job(node, 7, user=OWNER)
    settle(node)
    assert not reads(ADMIN, next(own.glob("7/*/summary.json")))

    node.configure(paths=node.config["paths"], admin_group=ADMIN)
    run_job(node, 8, user=OWNER)
    settle(node)
    for record in (node.records(8)[0], next(own.glob("8/*"))):
        assert reads(ADMIN, record / "summary.json")
        assert not reads(OTHER, record / "summary.json")
    assert node.report(8, user=ADMIN)["user"] == OWNER


def test_a_running_job_can_be_followed_from_the_archive(node, archive):
    node.prolog(7)
    tell(node.records(7)[0], name="train", array_job_id="5", array_task_id="2")
    until(lambda: list(archive.glob("*/7/*/summary.json")), "the sampler's first shipment")
    (login := node.folder / "login").mkdir()
    report = node.report("5_2", "--root", login)
    assert (report["running"], report["complete"], report["energy_j"] > 0) == (True, False, True)
    assert not (node.records(7)[0] / "archived").exists()

    node.epilog(7)
    node.assert_at_rest()
    assert node.report(7, "--root", login)["complete"]
    assert contents(next(archive.glob("*/7/*"))) == contents(node.records(7)[0])


def test_a_record_that_is_still_being_closed_is_not_taken_for_archived(tmp_path):
    record = write_record(tmp_path / "spool", 7)
    archive_copy.copy_running(str(record), str(tmp_path), Site("", ""))
    assert os.listdir(record) == ["summary.json"]
    assert os.listdir(tmp_path) == ["spool"]


@pytest.mark.root
def test_links_and_fifos_in_the_users_folder_are_not_followed(node, archive):
    (bait := node.folder / "bait").mkdir()
    (bait / "file").write_text("untouched")
    for job in (1, 2, 3):
        record = write_record(node.spool, job, 100, uid=UID, gid=GID)
        (record / "events.jsonl").write_text("{}\n")
    (first := archive / node.records(1)[0].relative_to(node.spool)).mkdir(parents=True)
    (first / "summary.json").symlink_to(bait / "file")
    (first / ".summary.json").symlink_to(bait / "file")
    os.mkfifo(first / "events.jsonl")
    os.mkfifo(first / ".events.jsonl")
    (archive / f"{UID}/2").symlink_to(bait)
    os.mkfifo(archive / f"{UID}/3")
    subprocess.run(["chown", "-hR", f"{UID}:{GID}", archive / str(UID), bait], check=True)

    node.cli("prune", check=False)  # which queues them
    node.cli("recover")
    settle(node)
    assert contents(bait) == {"file": b"untouched"}
    assert contents(first) == contents(node.records(1)[0])
    assert sorted(path.name for path in archive.glob(f"{UID}~*/*")) == ["2", "3"]
    assert failures(node) == []

    (first / "summary.json").unlink()
    os.mkfifo(first / "summary.json")
    assert "not a plain file" in node.cli("report", 1).stderr


@pytest.mark.root
def test_a_squatter_gets_nothing_and_keeps_nothing_out(node, archive):
    victims = {"bin": "mkdir -m 777", "sys": "touch", OWNER: f"ln -s {archive}/2"}
    for job, (user, command) in enumerate(victims.items(), 1):
        uid, gid = pwd.getpwnam(user)[2:4]
        for name in (uid, f"{uid}~0"):
            subprocess.run([*command.split(), f"{archive}/{name}"], check=True, **as_user(OTHER))
        for days in (1, 2):
            ids = {"array_job_id": f"{job}0", "array_task_id": str(days)}
            record = write_record(node.spool, f"{job}{days}", days, uid=uid, gid=gid, **ids)
            (record / "samples.csv").write_text("time,gpu,power_w\n1,GPU-a,250\n")
    forged = write_record(node.folder / "forged", 13, uid=2, name="forged").parent
    subprocess.run(["cp", "-r", forged, archive / "2"], check=True)
    subprocess.run(["chmod", "-R", "a+rX", archive / "2"], check=True)
    node.cli("prune", "--max-age", "0", check=False)
    node.cli("recover")
    node.assert_at_rest()
    assert os.listdir(archive / "2") == ["13"]
    assert len(list(archive.glob("*~" + "?" * 16))) == len(victims)

    shutil.rmtree(node.spool)
    for job, user in enumerate(victims, 1):
        assert listed(node, user=user) == [(f"{job}1", 0), (f"{job}2", 0)]
    assert len(listed(node, "--all-users")) == 6
    assert node.report(31, user=OWNER)["job_id"] == node.report("30_1")["job_id"] == "31"
    assert "250" in node.cli("export", 31, user=OWNER).stdout
    assert "no record" in node.cli("report", 13, check=False).stderr
    assert f"belongs to uid 1 and not to uid {UID}" in node.cli("doctor", check=False).stdout


@pytest.mark.root
def test_another_user_can_neither_displace_a_record_nor_break_the_search(node, archive):
    other = pwd.getpwnam(OTHER).pw_uid
    write_record(archive, 7, 1, uid=UID, name="real", array_job_id="5", array_task_id="2")
    forged = write_record(archive, 7, uid=UID, name="forged")
    own = write_record(archive, 7, uid=other, name="theirs", array_job_id="5", array_task_id="2")
    shutil.chown(forged, OTHER)
    subprocess.run(["chmod", "-R", "a+rX", own.parents[1]], check=True)
    (archive / "123").symlink_to("123")
    (archive / "124").symlink_to("x" * 300)
    assert node.report(7, user=OWNER)["name"] == node.report("5_2", user=OWNER)["name"] == "real"
    assert listed(node, "--all-users") == [("7", 0), ("7", 0)]


def test_records_wait_for_a_missing_archive_which_is_never_made(node, archive):
    archive.rmdir()
    run_job(node, 7)
    settle(node)
    assert not archive.exists()
    assert "No such file" in failures(node)[0]
    assert node.report(7)["complete"]
    assert "Records waiting for the archive: 1" in node.cli("status").stdout

    archive.mkdir()
    run_job(node, 8)
    node.assert_at_rest()
    assert sorted(path.name for path in archive.glob("[0-9]*/*")) == ["7", "8"]


@pytest.mark.root
def test_a_hung_archive_holds_one_archiver_and_nothing_else(node, archive):
    with mounts.hung(archive):
        for job in (7, 8):
            run_job(node, job)
        until(lambda: len(node.processes()) == 1, "all but one lane to leave")
        doctor = subprocess.Popen(
            [node.installation.gpuhooks, "doctor"], env=node.env, stdout=subprocess.PIPE, text=True
        )
        done = node.cli("report", 8, "--json")
        assert json.loads(done.stdout)["complete"]
        assert "did not answer in time; its records are left out" in done.stderr
        assert "fix: repair the mount" in doctor.communicate(timeout=120)[0]
        assert len(node.processes("filing")) == 1
        assert len(os.listdir(node.layout().outbox)) == 2
    settle(node)
    node.cli("recover")
    node.assert_at_rest()
    assert sorted(path.name for path in archive.glob("[0-9]*/*")) == ["7", "8"]


def test_a_requeue_and_a_reused_id_never_overwrite(node, archive):
    run_job(node, 7, code=1)
    run_job(node, 7, code=2, SLURM_JOB_RESTART_COUNT=1)
    assert [node.report(7, "--attempt", n)["exit_code"] for n in (0, 1)] == [1, 2]
    run_job(node, 7, code=3)
    node.assert_at_rest()
    assert len(node.records(7)) == len(list(archive.glob("*/7/*"))) == 3
    done = node.cli("report", 7, "--json")
    assert (json.loads(done.stdout)["exit_code"], "was also that" in done.stderr) == (3, True)
    assert listed(node) == [("7", 0), ("7", 1), ("7", 0)]


def test_array_elements_and_the_latest_job_are_found_in_any_order_of_copying(node, archive):
    write_record(archive, 12, 1, array_job_id="12", array_task_id="4")
    write_record(archive, 14, 2, array_job_id="12", array_task_id="3", attempt=1)
    write_record(archive, 13, 4, array_job_id="12", array_task_id="2")
    write_record(archive, 14, 3, array_job_id="12", array_task_id="3")
    (archive / f"{os.getuid()}/99/0.30000101T000000000Z.n1").mkdir(parents=True)
    assert [node.report("12_3")[key] for key in ("job_id", "attempt")] == ["14", 1]
    assert node.report("12_3", "--attempt", 0)["attempt"] == 0
    assert "no record" in node.cli("report", "12_9", check=False).stderr
    assert listed(node, "-n", 1) == [("12", 0)]
    labels = [line.split("  ")[0] for line in node.cli("jobs").stdout.splitlines()]
    assert labels == ["Job", "12_4", "12_3 (attempt 1)", "12_3", "12_2"]


def test_a_reused_id_does_not_join_a_record_that_was_never_closed(node, archive):
    write_record(archive, 7, 300, node="n2", state="running")
    write_record(archive, 7)
    assert node.report(7)["nodes"] == ["n1"]
