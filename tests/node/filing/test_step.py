"""The filing step: each sink has its own queue, its own retries and its own failures."""

import json
import os
import time
from pathlib import Path

import pytest

from gpuhooks.node.filing import backoff
from gpuhooks.node.filing.request import Request
from gpuhooks.node.site import Site
from support import mounts
from support.depth import kill_steps
from support.forkserver import ForkServer
from support.site import until

pytestmark = pytest.mark.slow


@pytest.fixture
def archive(node):
    (folder := node.folder / "archive").mkdir()
    return folder


def run_job(node, job):
    node.prolog(job)
    node.wait_for_rows(job)
    node.epilog(job)


def settle(node):
    until(lambda: not node.processes(), "the filing to end")


def jobs_in(ledger):
    paths = Path(ledger).glob("*.jsonl")
    return [json.loads(line)["job_id"] for path in paths for line in path.read_text().splitlines()]


def is_archived(node, job):
    return (node.records(job)[0] / "archived").exists()


def test_a_failing_ledger_holds_up_neither_the_archive_nor_the_metrics(node, archive):
    node.configure(paths={"archive": str(archive), "textfile": str(node.folder / "gpus.prom")})
    node.prolog(7)
    (in_the_way := Path(node.layout().ledger)).touch()
    node.epilog(7)
    settle(node)
    assert is_archived(node, 7)
    assert "ledger_failed" in node.logged()
    assert "job_id" not in (node.folder / "gpus.prom").read_text()
    assert "could not enter records in the ledger" in node.cli("recover", check=False).stdout
    node.cli("prune", "--max-age", "0")
    assert node.records(7)

    in_the_way.unlink()
    node.cli("recover")
    node.assert_at_rest()
    assert jobs_in(archive / "ledger/n1") == ["7"]


@pytest.mark.root
@pytest.mark.parametrize("hung", ["archive", "ledger", "textfile"])
def test_a_hung_sink_holds_up_no_other(node, hung):
    paths = {name: node.folder / name for name in ("archive", "ledger", "textfile")}
    node.configure(paths={name: str(path) for name, path in paths.items()}, deadline="3s")
    for path in paths.values():
        path.mkdir(0o755)
    node.waits_for_workers = False
    with mounts.hung(paths[hung]):
        run_job(node, 7)
        until(lambda: jobs_in(node.layout().ledger) == ["7"], "the node's own ledger")
        if hung != "archive":
            until(lambda: is_archived(node, 7), "the archive")
        if hung != "ledger":
            until(lambda: jobs_in(paths["ledger"] / "n1") == ["7"], "the shared ledger")
        if hung != "textfile":
            assert "gpuhooks_build_info" in (paths["textfile"] / "gpuhooks-n1.prom").read_text()


def test_an_old_failure_waits_for_its_back_off_but_not_for_an_admin(node, archive):
    node.configure(paths={"archive": str(archive), "ledger": str(node.folder / "ledger")})
    archive.rmdir()
    run_job(node, 7)
    settle(node)
    (entry,) = Path(node.layout().outbox).iterdir()
    os.utime(entry, (time.time() - 600,) * 2, follow_symlinks=False)
    archive.mkdir()
    run_job(node, 8)
    settle(node)
    assert [is_archived(node, job) for job in (7, 8)] == [False, True]
    node.cli("recover")
    node.assert_at_rest()
    assert is_archived(node, 7)


@pytest.mark.parametrize(
    ("waited_s", "paused_s", "is_over"),
    [(30, 0, True), (600, 200, False), (600, 400, True), (86400, 3000, False), (86400, 3700, True)],
)
def test_the_pause_grows_with_the_wait_up_to_an_hour(
    tmp_path, monkeypatch, waited_s, paused_s, is_over
):
    (entry := tmp_path / "entry").touch()
    now = time.time() + paused_s
    os.utime(entry, (now - waited_s,) * 2)
    backoff.note_try(str(entry))
    monkeypatch.setattr(time, "time", lambda: now)
    assert backoff.is_over(str(entry)) == is_over


def test_a_filing_killed_at_any_step_loses_and_doubles_nothing(node, archive):
    node.configure(paths={"archive": str(archive)})
    node.add_to_module("node/lifecycle/last_steps.py", "_file = lambda *_: None")
    site = Site(str(node.spool), node.layout().default_log, str(archive))
    site.slurm_conf = node.env["SLURM_CONF"]
    with ForkServer(node) as server:
        wanted = []
        for step in kill_steps(1, 5):
            run_job(node, step)
            kill = {"victim": "any", "step": step, "arguments": [Request(site).argument()]}
            killed_at = server.run("filing", {}, **kill)
            settle(node)
            server.run("filing", {}, arguments=kill["arguments"])
            node.assert_at_rest()
            wanted.append(str(step))
            assert jobs_in(node.layout().ledger) == jobs_in(archive / "ledger/n1") == wanted
            (copy,) = archive.glob(f"*/{step}/*")
            assert {"samples.csv.gz", "summary.json"} <= set(os.listdir(copy)), killed_at
            assert not [name for name in os.listdir(node.records(step)[0]) if name[0] == "."]
            if not killed_at:
                break
    assert step > 25
