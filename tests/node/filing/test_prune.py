"""gpuhooks prune"""

import json
import subprocess

import pytest

from gpuhooks.records import store
from support.records import DAY, write_record
from support.site import until


def jobs(root):
    return sorted(int(path.name) for path in root.glob("[0-9]*/*"))


def test_age_is_counted_from_the_jobs_end(node):
    for job, days in ((1, 100), (2, 40), (3, 1)):
        write_record(node.spool, job, days)
    write_record(node.spool, 3, 100, attempt=1)
    write_record(node.spool, 4, 100, duration_s=99.0 * DAY)
    assert "Would remove 2 of 5" in node.cli("prune", "--dry-run").stdout
    assert jobs(node.spool) == [1, 2, 3, 4]
    assert "2 of them had no copy in an archive" in node.cli("prune").stdout
    assert (jobs(node.spool), len(node.records(3))) == ([2, 3, 4], 1)
    node.configure(retention={"max_age": "30d"})
    node.cli("prune")
    assert jobs(node.spool) == [3, 4]


def test_the_oldest_go_until_the_rest_fit(node):
    for job, days in ((1, 1), (2, 3), (3, 2), (4, 4)):
        (write_record(node.spool, job, days) / "samples.csv.gz").write_bytes(bytes(2**20))
    node.cli("prune", "--max-size", "2.5MiB")
    assert jobs(node.spool) == [1, 3]


def test_a_running_job_stays_even_if_its_summary_is_torn(node):
    write_record(node.spool, 1, 100, state="running", node="n2")
    (write_record(node.spool, 2) / "summary.json").write_text("{")
    node.prolog(7)
    (node.records(7)[0] / "summary.json").write_text("{")
    node.cli("prune", "--max-age", "0", "--max-size", "0", "--unarchived")
    assert jobs(node.spool) == [1, 7]


def test_what_the_archive_lacks_is_kept_and_named_and_then_shipped(node):
    (archive := node.folder / "archive").mkdir()
    node.configure(paths={"archive": str(archive)})
    (write_record(node.spool, 1, 100) / "archived").touch()
    write_record(node.spool, 2, 100)
    done = node.cli("prune", check=False)
    assert (done.returncode, jobs(node.spool)) == (1, [2])
    assert "Kept 1 that are due but not yet archived" in done.stdout

    node.cli("recover")
    until(lambda: not node.leftovers(), "the filing step")
    assert "no copy" not in node.cli("prune").stdout
    assert (jobs(node.spool), jobs(archive)) == ([], [2])

    write_record(node.spool, 3, 100)
    assert "1 of them had no copy in an archive" in node.cli("prune", "--unarchived").stdout
    assert (jobs(node.spool), jobs(archive)) == ([], [2])


def test_nothing_goes_on_a_doubtful_limit_or_config(node):
    write_record(node.spool, 1, 100)
    for option in ("--max-age", "--max-size"):
        done = node.cli("prune", option, "30", check=False)
        assert (done.returncode, "needs a unit" in done.stderr) == (2, True)
    node.config_path.chmod(0o666)
    assert "not trusted" in node.cli("prune", check=False).stderr
    node.configure(retention={"max_age": "soon"})
    assert node.cli("prune", check=False).returncode == 2
    assert jobs(node.spool) == [1]


def test_mine_is_the_callers_own_runs_alone(node):
    write_record(node.spool, 1, 100)
    write_record(own := node.folder / "xdg/gpuhooks", 2, 100)
    node.cli("prune", "--mine")
    assert (jobs(node.spool), jobs(own)) == ([1], [])


@pytest.mark.root
def test_a_user_cannot_prune_the_node(node):
    node.configure(paths={"spool": str(node.spool)})
    write_record(node.spool, 1, 100)
    assert "only root" in node.cli("prune", user="nobody", check=False).stderr


def test_the_array_index_goes_with_its_records_and_scripts_get_the_counts(node):
    own = write_record(node.spool, 11, 100, array_job_id="10", array_task_id="1").parents[1]
    write_record(node.spool, 12, array_job_id="10", array_task_id="2")
    result = json.loads(node.cli("prune", "--json").stdout)
    assert (result["records"], result["removed"], result["kept_unarchived"]) == (2, 1, 0)
    assert [path.name for path in own.glob(".arrays/10/*")] == ["2.12"]


def du(folder):
    return int(subprocess.check_output(["du", "-sB1", folder]).split()[0])


def test_the_size_is_the_one_that_du_gives(tmp_path, cli):
    """pytest's folder is on a disk, where a folder takes a block too."""
    spool = tmp_path / "xdg/gpuhooks"
    for job in range(40):
        ids = {"array_job_id": str(job - job % 2), "array_task_id": str(job % 2)}
        for attempt in (0, 1):
            record = write_record(spool, job, 50 - job - attempt / 2, attempt=attempt, **ids)
            (record / "events.jsonl").write_text("{}\n")
    before = du(spool)
    assert "Removed 0 of 80" in cli("prune", "--mine", "--max-size", f"{before}B").out
    result = json.loads(cli("prune", "--mine", "--json", "--max-size", f"{before // 3}B").out)
    assert result["removed_bytes"] == before - du(spool)
    assert before // 3 - before / 40 < du(spool) <= before // 3
    assert list(spool.glob("*/39/*"))


def test_records_that_the_archive_refuses_cost_other_users_none_of_theirs(node):
    node.configure(paths={"archive": str(node.folder / "archive")})
    for job in range(1, 9):
        record = write_record(node.spool, job, 10 - job)
        (record / "samples.csv.gz").write_bytes(bytes(2**20))
        if job <= 3:
            (record / "archived").touch()
    done = node.cli("prune", "--max-size", "2.5MiB", "--json", check=False)
    assert jobs(node.spool) == [2, 3, 4, 5, 6, 7, 8]
    assert (done.returncode, json.loads(done.stdout)["kept_unarchived"]) == (1, 5)


def test_only_a_summary_that_is_not_plainly_closed_is_parsed(tmp_path, cli, monkeypatch):
    spool = tmp_path / "root/var/spool/gpuhooks"
    write_record(spool, 1, 100)
    write_record(spool, 2, 100, state="incomplete")
    write_record(spool, 3, 1, name=',"started_at":1,"started_boot_s":')
    running = write_record(spool, 4, 100, state="running", name=',"state":"complete",')
    (linked := write_record(spool, 5, 1) / "summary.json").unlink()
    linked.symlink_to(write_record(tmp_path, 5, 100) / "summary.json")
    parsed, load = [], store.load_summary
    monkeypatch.setattr(store, "load_summary", lambda f, **k: parsed.append(f) or load(f, **k))
    cli("prune")
    assert (jobs(spool), parsed) == ([3, 4, 5], [str(running), str(linked.parent)])
