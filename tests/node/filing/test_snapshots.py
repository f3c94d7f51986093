"""The process that keeps the archive up to date on running jobs, on archives that are awkward."""

import json
import os
import pwd
import shutil
import subprocess

import pytest

from gpuhooks.node.filing.access import acting_as
from gpuhooks.node.filing.snapshot_file import SnapshotFile
from gpuhooks.node.site import Site
from gpuhooks.records.snapshot import Snapshot
from support import mounts
from support.cluster import public_folder
from support.site import as_user, until
from support.stuck_mount import stuck

pytestmark = [pytest.mark.slow, pytest.mark.root]
OWNER, OTHER, ADMIN = "sys", "daemon", "bin"
UID = pwd.getpwnam(OWNER).pw_uid


@pytest.fixture
def archive(node):
    """The node's rounds are twenty times as quick."""
    node.add_to_module("records/totals.py", "ROUND_S = 1.0")
    node.add_to_module("node/filing/request.py", "SNAPSHOT_AFTER_S = 0.25")
    (folder := node.folder / "archive").mkdir()
    node.configure(paths={"archive": str(folder)}, admin_group=ADMIN)
    return folder


def jobs(node, user):
    view = json.loads(node.cli("top", "--json", "--root", node.folder / "login", user=user).stdout)
    assert view["warnings"] == []
    return sorted(job["job_id"] for job in view["jobs"])


def make(user, *folders):
    subprocess.run(["mkdir", "-m", "777", *folders], check=True, **as_user(user))


def test_with_no_acls_and_taken_names_each_sees_only_what_is_theirs(node, archive):
    with mounts.without_acls(archive, 0o1777):
        make(OTHER, *(traps := [archive / "snapshots", archive / str(UID)]))
        node.prolog(7, "0", user=OWNER)
        node.prolog(8, "1", user=OTHER)
        until(lambda: len(list(archive.glob("*/.running/*"))) == 2, "both records")
        assert [jobs(node, user) for user in (OWNER, OTHER, ADMIN)] == [["7"], ["8"], ["7", "8"]]
        (folder,) = archive.glob("snapshots~*")
        assert subprocess.run(["ls", folder], capture_output=True, **as_user(OTHER)).returncode

        # Only what has changed is written again.
        (totals,) = archive.glob("*/7/*/totals.json")
        first, summary = totals.stat().st_mtime, totals.with_name("summary.json").stat()
        until(lambda: totals.stat().st_mtime > first, "the next round")
        assert totals.with_name("summary.json").stat().st_ctime_ns == summary.st_ctime_ns

        # An admin tidies up, and a user takes the name that the node has been writing to.
        folder.rename(aside := archive / "aside")
        make(OTHER, folder)
        until(lambda: shutil.rmtree(aside, ignore_errors=True) or not aside.exists(), "its removal")
        until(lambda: list(archive.glob("snapshots~*/*.json")), "a new folder")
        assert [os.listdir(trap) for trap in (*traps, folder)] == [[], [], []]

        node.epilog(7, "0", user=OWNER)
        until(lambda: (jobs(node, OWNER), jobs(node, ADMIN)) == ([], ["8"]), "job 7 to leave")
        node.epilog(8, "1", user=OTHER)
        node.assert_at_rest()
        assert list(archive.glob("snapshots*/*")) == []


def test_a_hung_archive_holds_one_process_and_no_job(node, archive):
    with stuck(archive):
        node.prolog(7, user=OWNER)
        (first,) = until(lambda: node.processes("snapshots"), "the process")
        node.wait_for_rows(7, 10)
        node.epilog(7, user=OWNER)
        until(lambda: not node.processes("sampler"), "the sampler to end")
        node.prolog(8, user=OWNER)
        node.wait_for_rows(8, 10)
        assert node.processes("snapshots") == [first]
    # What was the mount point takes over.
    archive.chmod(0o1777)
    until(lambda: jobs(node, ADMIN) == ["8"], "the new sampler's snapshot")
    node.epilog(8, user=OWNER)


def test_a_squashed_root_writes_beside_a_folder_that_it_cannot_close():
    nobody, admins = pwd.getpwnam("nobody"), pwd.getpwnam(ADMIN).pw_gid
    empty, site = Snapshot(1, "n1"), Site("", "", admin_gid=admins)
    with public_folder() as folder, mounts.without_acls(archive := folder / "archive", 0o1777):
        make(None, archive / "snapshots")  # by the server's own root
        (archive / "snapshots").chmod(0o1777)
        with acting_as(nobody.pw_uid, nobody.pw_gid):
            SnapshotFile(str(archive), "n1").write(empty, site)
        (written,) = archive.glob("*/*")
        assert written.parent.name.startswith("snapshots~")
        assert (written.parent.stat().st_mode & 0o777, written.parent.stat().st_gid) == (
            0o750,
            admins,
        )

        # Readers could not tell this account from a user.
        with acting_as(UID, UID), pytest.raises(PermissionError, match=f"go to uid {UID}"):
            SnapshotFile(str(archive), "n2").write(empty, site)
        assert len(os.listdir(archive)) == 2
