"""The groups with which a user's MPS daemon is started."""

import os
import pwd

import pytest

from gpuhooks.hardware import mps
from gpuhooks.system.deadline import Deadline


@pytest.fixture
def device(tmp_path, monkeypatch):
    monkeypatch.setattr(mps, "_CONTROL_DEVICE", str(path := tmp_path / "nvidiactl"))
    return path


def groups_of(uid, gid):
    return mps.Control("", None, uid, gid)._groups(Deadline(10))


def test_groups_are_listed_only_where_the_gpus_are_kept_for_a_group(device):
    user = next(user for user in pwd.getpwall() if user.pw_uid != os.geteuid())
    assert groups_of(user.pw_uid, user.pw_gid) == []
    device.touch()
    device.chmod(0o666)
    assert groups_of(user.pw_uid, user.pw_gid) == []
    device.chmod(0o660)
    assert user.pw_gid in groups_of(user.pw_uid, user.pw_gid)


def test_a_user_whom_the_node_does_not_know_has_none_and_that_is_no_crash(device, reported_crashes):
    device.touch(0o660)
    assert (groups_of(2_000_000_123, 5), reported_crashes) == ([], [])
