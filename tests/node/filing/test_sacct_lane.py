"""The lane that puts summaries into sacct, on a node that is in trouble."""

import os
import time
from pathlib import Path

import pytest

from gpuhooks.node.control.index import Index
from gpuhooks.node.filing.request import Request
from gpuhooks.node.filing.sacct.sink import SacctSink
from gpuhooks.node.site import Site
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.layout import Layout
from support import mounts

pytestmark = pytest.mark.root


def test_a_disk_that_has_turned_read_only_ends_the_lane_after_one_try(tmp_path):
    layout = Layout(str(tmp_path), "n1")
    (lib := Path(layout.lib)).mkdir(parents=True)
    sink = SacctSink(layout, Request(Site(f"{tmp_path}/spool", f"{tmp_path}/log", sacct=True)))
    with mounts.tmpfs(lib) as remount:
        Index(layout.outbox).add("7.1.sacct", f"{tmp_path}/spool/0/7/record")
        # Its times say that the next try is due, and can't be renewed.
        long_ago = time.time() - 3600
        os.utime(f"{layout.outbox}/7.1.sacct", (long_ago, long_ago), follow_symlinks=False)
        remount("ro")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "time", lambda now=time.time: now() + 7200)
            Call(sink.deliver).result(Deadline(3), "the lane")
            assert not sink.is_due()

    (log,) = (tmp_path / "log").iterdir()
    assert log.read_text().count("Read-only file system") == 1
