"""Jobs, launchers and files of earlier releases, under today's code."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from gpuhooks import __version__
from gpuhooks.hardware.simulator.faults import Fault
from support import cluster
from support.depth import IS_LONG
from support.node import SimulatedNode
from support.releases import RELEASES, Release
from support.site import kinds, until
from support.slurm_site import open_lab
from support.workers import wait_for_workers

pytestmark = [pytest.mark.slow, pytest.mark.installed]
REQUEST = "gpu-clock=1320 gpu-power=300"
SET = {"clock": [1320, 1320], "power": 300}
FIRST, *_, LATEST = RELEASES
# A patch release adds no config key, so it shares the last good config with its minor release.
*_, EARLIER_MINOR = (v for v in RELEASES if v.split(".")[:2] != __version__.split(".")[:2])


@pytest.fixture(params=RELEASES if IS_LONG else [FIRST, LATEST])
def release(request):
    with cluster.public_folder() as folder:
        yield Release(folder, request.param)


@pytest.fixture
def node(release):
    with cluster.public_folder() as folder, SimulatedNode(folder, release) as node:
        assert node.cli("--version").stdout == f"gpuhooks {release.version}\n"
        yield node


def assert_whole(node, job, exit_code):
    report = node.report(job)
    assert (report["complete"], report["exit_code"]) == (True, exit_code)
    assert kinds(report) <= {"idle"}, report["findings"]
    (gpu,) = report["gpus"]
    assert {setting["restore"] for setting in gpu["settings"].values()} == {"done"}
    assert (gpu["energy_method"], gpu["samples"]) == ("counter", len(node.rows(job)))
    assert [(at["source"], at["clock_mhz"], at["power_w"]) for at in gpu["timeline"]] == [
        ("job", 1320, 300)
    ]
    return report


def ledger_jobs(folder):
    lines = [line for path in folder.glob("*.jsonl") for line in path.read_text().splitlines()]
    return sorted(json.loads(line)["job_id"] for line in lines)


@pytest.mark.root
@pytest.mark.parametrize("recover", [False, True])
def test_a_job_that_began_before_the_upgrade_ends_after_it(node, release, recover):
    (archive := node.folder / "archive").mkdir()
    archive.chmod(0o1777)
    node.configure(paths={"archive": str(archive), "textfile": str(node.folder / "gpus.prom")})
    with node.sim().changing(node.index(0)) as state:
        state.power_limit_mw = 555_000
    node.prolog(7, "0", REQUEST, user="nobody")
    node.task_prolog(7, user="nobody", SLURM_JOB_NAME="train")
    name = "train" if release.version < "0.3" else None  # later ones ask the controller
    until(lambda: node.report(7)["name"] == name, "its sampler to name the record")
    node.wait_for_rows(7, 3)

    release.upgrade()
    assert node.uuid(0) in node.task_prolog(7, user="nobody")
    if recover:
        node.cli("recover")
    assert node.changed() == {0: SET}
    assert [
        claim["state"] for claim in json.loads(node.cli("status", "--json").stdout)["claims"]
    ] == ["running"]
    node.wait_for_rows(7, 3)
    node.epilog(7, user="nobody", SLURM_JOB_EXIT_CODE=3 << 8)

    assert node.changed() == {0: {"power": 555}}
    assert assert_whole(node, 7, exit_code=3)["name"] == name
    until(lambda: not node.processes(), "our processes to end")
    assert node.leftovers() == []
    assert (node.records(7)[0] / "archived").exists()
    assert ledger_jobs(archive / "ledger/n1") == ["7"]
    assert ("sampler_replaced" in node.logged()) == recover


def test_a_new_job_gets_a_sampler_of_its_own_release_and_the_old_job_loses_nothing(node, release):
    node.prolog(7, "0", REQUEST)
    node.wait_for_rows(7, 8)
    (old,) = node.processes("sampler")
    release.upgrade()
    node.prolog(8, "1", REQUEST)
    node.wait_for_rows(8, 3)
    assert [sampler.pid for sampler in node.processes("sampler")] != [old.pid]
    for job, gpus in ((7, "0"), (8, "1")):
        node.epilog(job, gpus, SLURM_JOB_EXIT_CODE=3 << 8)
    node.assert_at_rest()
    for job in (7, 8):
        assert_whole(node, job, exit_code=3)


def test_what_an_earlier_release_left_undone_is_done(node, release):
    """A GPU that it could not put back, and a record that its archive would not take."""
    node.configure(paths={"archive": str(archive := node.folder / "archive")})
    node.prolog(6, "1")
    node.epilog(6, "1")
    node.prolog(7, "0", REQUEST)
    node.wait_for_rows(7, 3)
    node.sim().set_faults(Fault("*SetPower*", "error"))
    node.epilog(7)
    until(lambda: not node.processes(), "its archiver to give up")
    assert node.changed() == {0: {"power": 300}}

    release.upgrade()
    node.sim().set_faults()
    archive.mkdir()
    node.cli("recover")
    node.assert_at_rest()
    assert node.report(7)["gpus"][0]["settings"]["power"]["restore"] == "done"
    assert [(node.records(job)[0] / "archived").exists() for job in (6, 7)] == [True, True]
    assert set(ledger_jobs(archive / "ledger/n1")) == {"6", "7"}


def test_the_timeline_of_an_older_job_has_its_baseline(node, release):
    node.configure(baseline=[{"power": 500}])
    node.prolog(7, "0", "gpu-clock=1320")
    node.wait_for_rows(7)  # or its sampler could import half of each release
    release.upgrade()
    node.epilog(7)
    (entry,) = node.report(7)["gpus"][0]["timeline"]
    assert (entry["power_w"], entry["sources"]) == (500, {"clock": "job", "power": "baseline"})


@pytest.mark.root
def test_an_mps_daemon_of_an_earlier_release_is_stopped(node, release):
    node.prolog(7, "0", "gpu-mps", user="nobody")
    assert node.processes("-d")
    node.wait_for_rows(7)
    release.upgrade()
    node.epilog(7, user="nobody")
    node.assert_at_rest()


@pytest.mark.slurm
def test_a_two_node_job_under_slurm(release):
    with open_lab(release) as lab, lab.for_one_test():
        job = lab.submit("-N2", "--gres=gpu:1", "--comment=gpu-clock=1320", script="srun ./work")
        until(lambda: len(list(lab.work.glob(f"{job}.*.pid"))) == 2, "the job to work")
        until(lambda: len(lab.rows(job)) > 1, "its samplers to have loaded")
        for name in ("n1", "n2"):
            wait_for_workers(lab.layout(name).events)
        release.upgrade()
        assert lab.finish(job) == "COMPLETED"
        report = lab.report(job)
        assert (report["complete"], report["nodes"], report["exit_code"]) == (True, ["n1", "n2"], 0)
        assert [gpu["settings"]["clock"]["restore"] for gpu in report["gpus"]] == ["done"] * 2


@pytest.mark.parametrize("release", [EARLIER_MINOR], indirect=True)
def test_a_helper_that_outlives_the_upgrade_keeps_its_config_when_new_keys_come(node, release):
    """Without a config, the lane of sacct would drop the summaries that it has on their way."""
    node.configure(accounting={"sacct": True})
    node.prolog(7)
    node.epilog(7)
    node.assert_at_rest()
    shutil.copytree(release.lib, old := node.folder / "old")

    def kept_by(lib):
        code = (
            f"import sys; sys.path.append({str(lib)!r}); from gpuhooks.policy import loader; "
            f"print(loader.last_good(loader.Layout({str(node.folder)!r}, 'n1')).sacct)"
        )
        return subprocess.check_output([release.python, "-IS", "-c", code], text=True).strip()

    release.upgrade()
    assert kept_by(release.lib) == "True"
    node.configure(governor={"window": "1s"})
    node.prolog(8)
    node.epilog(8)
    assert (kept_by(old), kept_by(release.lib)) == ("True", "False")


def without_advice(data):
    return {key: value for key, value in data.items() if key != "advice"}


def without_added_keys(new, old):
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: without_added_keys(new[key], old[key]) for key in new if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(without_added_keys, new, old))
    return new


@pytest.mark.long(but=1)
def test_its_records_ledgers_and_sweeps_give_the_same_reports(node, release):
    work = f"{release.gpuhooks} simulate load --seconds 0.5"
    script = node.folder / "job.sh"
    script.write_text(f"#!/bin/sh\n{release.gpuhooks} mark start solve\n{work}\n")
    script.chmod(0o755)
    sweep = node.folder / "sweep"
    node.cli("sweep", "submit", "--simulate=a100", "--gpu-clock=705,1410", "--dir", sweep, script)
    node.share_gpus()
    for job, gpus, comment in ((7, "0,1", REQUEST), (8, "2", None), (9, "2", None)):
        node.prolog(job, gpus, comment)
        node.wait_for_rows(job, 3)
    for job in (7, 8, 9):
        node.epilog(job, SLURM_JOB_EXIT_CODE=(job - 7) << 8)
    until(lambda: not node.processes(), "our processes to end")

    period = ("--since", "2020-01-01", "--until", "2090-01-01")
    commands = [("report", 7), ("report", 8), ("jobs",), ("sweep", "report", sweep)]
    commands += [("usage", "--by", "job", *period), ("node", "n1", *period)]

    def outputs():
        """By this Python, which has DuckDB, with the release's package ahead of the checkout's."""
        code = f"import sys; sys.path.insert(0, {str(node.folder / 'only')!r}); "
        code += "from gpuhooks.cli.main import main; sys.exit(main())"
        env = {**os.environ, **node.env, "XDG_STATE_HOME": str(node.folder / "xdg")}

        def output(*argv):
            done = subprocess.run(
                [sys.executable, "-c", code, *map(str, argv)],
                env=env,
                text=True,
                capture_output=True,
            )
            assert (done.returncode, bool(done.stdout)) == (0, True), done.stderr
            return done.stdout

        for command in commands:  # the text is for people, and may change
            output(*command)
        data = [
            json.loads(output(*command, "--json"), object_hook=without_advice)
            for command in commands
        ]
        return output("--version"), output("export", 7), data

    (node.folder / "only").mkdir()
    (node.folder / "only/gpuhooks").symlink_to(release.lib / "gpuhooks")
    old_version, *before = outputs()
    release.upgrade()
    new_version, *after = outputs()
    assert old_version == f"gpuhooks {release.version}\n" != new_version
    assert without_added_keys(after, before) == before
