"""Epilogs, samplers and filings that meet on one node leave nothing behind and lose nothing."""

import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuhooks.node.filing.request import Request
from gpuhooks.node.site import Site
from gpuhooks.system.spawn import python_command

pytestmark = pytest.mark.slow


def test_every_record_is_filed_however_filings_and_epilogs_meet(node):
    (archive := node.folder / "archive").mkdir()
    archive.chmod(0o1777)
    node.configure(paths={"archive": str(archive)})
    node.waits_for_workers = False
    site = Site(str(node.spool), node.layout().default_log, str(archive))
    site.slurm_conf = node.env["SLURM_CONF"]
    request = Request(site).argument()
    filing = [*python_command(), "filing", str(node.folder), "n1", request]
    dice = random.Random(1)

    def after(seconds, action, *args):
        time.sleep(seconds)
        action(*args)

    for jobs in ([1, 2, 3], [4, 5, 6], [7, 8, 9], [10, 11, 12]):
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda job: node.prolog(job, str(job % 3), user="nobody"), jobs))
            work = [(node.epilog, job) for job in jobs] + [(subprocess.run, filing)] * 3
            for done in [pool.submit(after, dice.uniform(0, 0.4), *one) for one in work]:
                done.result()
        node.assert_at_rest()
    for job in range(1, 13):
        [record] = node.records(job)
        copy = archive / record.relative_to(node.spool)
        assert (copy / "summary.json").read_bytes() == (record / "summary.json").read_bytes()
    assert [event for event in node.events() if event["level"] != "info"] == []
