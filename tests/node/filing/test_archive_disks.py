"""Archives and spools that are full, that come late or move, or that have no POSIX ACLs."""

import json
import os
import pwd
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from gpuhooks.records import store
from support import mounts
from support.records import write_record
from support.site import as_user, until

pytestmark = [pytest.mark.slow, pytest.mark.root]
OWNER, OTHER, ADMIN = "sys", "daemon", "bin"
UID, GID = pwd.getpwnam(OWNER)[2:4]
# To a server that squashes root, it is an account like any other.
SQUASHED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner,-chown,-fsetid"]
# Counts the links that the hooks and the filing read, and the folders that they make.
COUNTING = """
import os
def _counted(call):
    def counted(*args, **more):
        with open({path!r}, "a") as file:
            file.write(call.__name__ + "\\n")
        return call(*args, **more)
    return counted
os.readlink, os.mkdir, os.lstat = map(_counted, (os.readlink, os.mkdir, os.lstat))
"""


def new_archive(node, name="archive", **config):
    (folder := node.folder / name).mkdir(exist_ok=True)
    folder.chmod(0o1777)
    node.configure(paths={"archive": str(folder)}, **config)
    return folder


def run_job(node, job, user=OWNER):
    node.prolog(job, user=user)
    node.epilog(job, user=user)
    settle(node)


def settle(node):
    until(lambda: not node.processes(), "the filing step to end")


def jobs_in(archive):
    return sorted(int(path.parts[-3]) for path in archive.glob("[0-9]*/*/*/summary.json"))


def waiting(node):
    return json.loads(node.cli("status", "--json", check=False).stdout)["unarchived_records"]


def failures(node):
    return [event for event in node.events() if event["event"] == "archive_failed"]


def reads(user, path):
    return subprocess.run(["cat", path], capture_output=True, **as_user(user)).returncode == 0


def squashed(node, *argv):
    env = {**node.env, "PATH": os.environ["PATH"], "SLURMD_NODENAME": "n1"}
    command = [*SQUASHED, node.installation.gpuhooks, *map(str, argv)]
    return subprocess.run(command, env=env, capture_output=True, text=True).stdout


def test_a_full_folder_costs_one_try_leaves_no_litter_and_holds_up_nobody_else(node):
    archive = new_archive(node)
    with mounts.tmpfs(own := archive / str(UID)):
        os.chown(own, UID, GID)
        subprocess.run(["cp", "/dev/zero", own / "full"], capture_output=True)
        for job in range(100, 400):
            write_record(node.spool, job, uid=UID, gid=GID)
        run_job(node, 1, OTHER)
        assert (jobs_in(archive), waiting(node)) == ([1], 300)
        assert {event["records"] for event in failures(node)} == {1}
        assert "No space left" in failures(node)[0]["error"]

        (calls := node.folder / "calls").touch()
        calls.chmod(0o666)
        node.add_to_module("system/files.py", COUNTING.format(path=str(calls)))
        run_job(node, 2, OTHER)
        run_job(node, 3)
        assert len(calls.read_text().split()) < 2 * 300  # by four hooks and their filings
        assert (jobs_in(archive), waiting(node)) == ([1, 2], 301)
        assert os.listdir(own) == ["full"]
        assert sorted(os.listdir(archive)) == ["1", str(UID), "ledger"]

        # The user has now waited for ten minutes, and was last tried a moment ago.
        (marker,) = Path(node.layout().outbox).glob("*.backlog")
        os.utime(marker, (time.time() - 600,) * 2, follow_symlinks=False)
        before = len(failures(node))
        run_job(node, 4, OTHER)
        assert len(failures(node)) == before

        subprocess.run(["mount", "-o", "remount,size=16m", own], check=True)
        node.cli("recover")
        node.assert_at_rest()
        assert jobs_in(archive) == [1, 2, 3, 4, *range(100, 400)]
        assert os.listdir(node.layout().backlog) == []


def test_a_damaged_record_holds_up_none_of_its_users_others(node):
    for job in range(1, 9):
        write_record(node.spool, job, uid=UID, gid=GID)
    (node.records(4)[0] / "summary.json").write_text("{")
    archive = new_archive(node)
    run_job(node, 9)
    assert (jobs_in(archive), waiting(node)) == ([1, 2, 3, 5, 6, 7, 8, 9], 1)


def test_an_archive_that_comes_later_or_moves_gets_the_earlier_records(node):
    run_job(node, 1)
    node.prolog(2, "1", user=OWNER)
    node.prolog(3, "2", user=OTHER)
    first = new_archive(node)
    node.prolog(4, user=OWNER)
    node.epilog(4, user=OWNER)
    node.epilog(2, "1", user=OWNER)  # it began with no archive
    until(lambda: not waiting(node) and {1, 2, 4} <= {*jobs_in(first)}, "the first archive")

    node.prolog(5, user=OWNER)
    second = new_archive(node, "moved")
    node.cli("recover")
    until(lambda: {1, 2, 4} <= {*jobs_in(second)}, "the second archive")
    shutil.rmtree(first / str(UID))
    node.epilog(5, user=OWNER)  # it began with the first
    node.epilog(3, "2", user=OTHER)
    node.assert_at_rest()
    assert jobs_in(second) == [1, 2, 3, 4, 5]
    assert not (first / str(UID)).exists()


def test_prune_keeps_what_only_the_old_archive_has(node):
    new_archive(node)
    run_job(node, 1)
    new_archive(node, "moved")
    assert "Kept 1" in node.cli("prune", "--max-age", "0", check=False).stdout


def test_an_upgrade_does_not_send_again_what_was_removed_from_the_archive(node):
    archive = new_archive(node)
    (write_record(node.spool, 1, uid=UID, gid=GID) / "archived").touch()
    (write_record(node.spool, 2, uid=1, gid=1) / "archived").touch()  # for some other archive
    subprocess.run(["mkdir", archive / str(UID)], check=True, **as_user(OWNER))
    run_job(node, 3)
    assert jobs_in(archive) == [2, 3]


# Late word from Slurm comes while the files are copied, or between the mark and the queue's update.
LATE = """
_copy_closed, _write_now, _changes = copy_closed, _write, [{when!r}]
def _change(folder, when):
    if when in _changes:
        from gpuhooks.node.control.index import Index
        with access.acting_as(0, 0):
            files.write(folder + "/late.json", _changes.pop())
            files.remove(folder + "/archived")
            if when == "after":  # an earlier offer would find the mark back, and queue nothing
                Index({outbox!r}).add({claim!r}, folder)
def copy_closed(folder, *more):
    global _write
    _write = lambda *args: (_write_now(*args), _change(folder, "during"))
    _copy_closed(folder, *more)
    _change(folder, "after")
"""


@pytest.mark.parametrize("when", ["during", "after"])
def test_a_record_that_changes_while_it_is_copied_is_copied_again(node, when):
    archive = new_archive(node)
    node.prolog(1, user=OWNER)
    (claim,) = os.listdir(node.layout().claims)
    node.end_processes()
    late = LATE.format(when=when, outbox=node.layout().outbox, claim=claim)
    node.add_to_module("node/filing/archive_copy.py", late)
    node.epilog(1, user=OWNER)
    node.assert_at_rest()
    assert [path.read_text() for path in archive.glob("*/1/*/late.json")] == [when]
    assert (node.records(1)[0] / "archived").exists()


def test_admins_read_an_archive_that_squashes_root_and_has_no_acls(node):
    run_job(node, 1)
    with mounts.without_acls(archive := node.folder / "archive"):
        new_archive(node, admin_group=ADMIN)
        # A user who runs no more jobs, and whose folder an earlier release has closed.
        subprocess.run(["mkdir", "-m", "700", archive / "1"], check=True, **as_user(OTHER))
        assert f"admin_group can't read {archive}/1" in squashed(node, "doctor")
        squashed(node, "recover")
        node.assert_at_rest()
        assert "admin_group" not in squashed(node, "doctor")

        shutil.rmtree(node.spool)
        (summary,), (day,) = archive.glob("*/1/*/summary.json"), archive.glob("ledger/n1/*")
        assert [reads(user, summary) for user in (OWNER, ADMIN, OTHER)] == [True, True, False]
        assert [reads(user, day) for user in (OWNER, ADMIN, OTHER)] == [False, True, False]
        assert node.report(1, user=ADMIN)["user"] == OWNER
        assert json.loads(squashed(node, "report", 1, "--json"))["user"] == OWNER

        new_archive(node, admin_group="no-such-group")
        run_job(node, 2)
        assert reads(ADMIN, summary)
        new_archive(node)
        run_job(node, 3)
        assert not reads(ADMIN, summary)


@pytest.mark.long
def test_a_set_gid_archive_serves_where_the_server_refuses_our_group(node):
    refuse = "def _refuse(*_): raise PermissionError(errno.EPERM, '')\nos.fchown = _refuse"
    node.add_to_module("node/filing/access.py", refuse)
    with mounts.without_acls(archive := node.folder / "archive"):
        new_archive(node, admin_group=ADMIN)
        run_job(node, 1)
        assert not reads(ADMIN, next(archive.glob("*/1/*/summary.json")))
        assert f"can't read {archive}/{UID} and 1 more" in node.cli("doctor", check=False).stdout

        shutil.chown(archive, group=ADMIN)
        archive.chmod(0o3777)
        run_job(node, 2, OTHER)
        (summary,) = archive.glob("*/2/*/summary.json")
        assert [reads(user, summary) for user in (OTHER, ADMIN, OWNER)] == [True, True, False]


def test_a_user_who_owns_their_files_in_the_spool_cannot_change_their_bill(node):
    archive = new_archive(node)
    with mounts.without_acls(node.folder / "var"):
        node.prolog(1, user=OWNER, SLURM_JOB_ACCOUNT="physics")
        (record,) = node.records(1)
        until(lambda: store.load_totals(str(record)), "the totals")

        def edit(change, name):
            text = subprocess.check_output(["sed", "-E", change, record / name], **as_user(OWNER))
            assert text != (record / name).read_bytes()
            script = f"chmod u+w {record / name} && cat > {record / name}"
            subprocess.run(script, shell=True, input=text, check=True, **as_user(OWNER))

        # The filing can't enter the record yet, which gives its user time.
        (in_the_way := Path(node.layout().ledger)).touch()
        node.end_processes()
        edit('s/"measured_s":[0-9.]+/"measured_s":9e6/', "totals.json")
        node.epilog(1, user=OWNER)
        settle(node)
        duration_s = node.report(1, user=OWNER)["duration_s"]
        edit('s/physics/biology/; s/"duration_s":[0-9.]+/"duration_s":0.001/', "summary.json")
        in_the_way.unlink()
        node.cli("recover")
        node.assert_at_rest()

        (day,) = archive.glob("ledger/n1/*")
        line = json.loads(day.read_text().splitlines()[-1])
        assert (line["account"], line["duration_s"]) == ("physics", duration_s)
        assert line["measured_s"] < 1e6
        assert not reads(OTHER, record / "summary.json")
        assert not list(record.glob(".totals*"))
        assert not list(archive.glob("*/1/*/.*"))


def test_recover_alone_fills_a_new_archive_on_an_idle_node(node):
    write_record(node.spool, 1, uid=UID, gid=GID)
    archive = new_archive(node)
    node.cli("recover")
    node.assert_at_rest()
    assert jobs_in(archive) == [1]
