"""The built packages, installed in a clean chroot. `tests/packages/run` runs this there."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import package_node as node
from support.cluster import Cluster
from support.package_family import PARTS, family, run
from support.package_node import CONFIG, ENFORCE, MOUNTS, SLURM_CONF, hook, report, settings

package = family.package
HOOKS = ("prolog", "task-prolog", "task-epilog", "epilog")
# slurm.conf as it was written before there was a `gpuhooks enable`.
NAMED = "".join(f"{name.title().replace('-', '')}={node.LAUNCHERS / name}\n" for name in HOOKS)
NAMED += "PrologFlags=Alloc,DeferBatch\n"
REQUEST, SET = "gpu-clock=1320 gpu-power=300", ([1320, 1320], 300)


def tree():
    """Every path but the package manager's own, with a digest of those in /etc."""
    others = f"-path {family.database} -prune -o -path /var/cache -prune -o -name dpkg.log -o"
    command = f"find /etc /opt /run /usr /var {others} ! -type d -print -o -path *gpuhooks* -print"
    paths = run(*command.split())
    return {
        path: path.startswith("/etc")
        and os.path.isfile(path)
        and hashlib.sha256(Path(path).read_bytes()).digest()
        for path in paths.stdout.splitlines()
    }


def changed_since(before):
    return {path for path, _ in tree().items() ^ before.items()}


def test_a_job_is_recorded_across_an_upgrade_and_an_erase_leaves_only_records(second_release):
    node.make_node()
    before = {path: digest for path, digest in tree().items() if "gpuhooks" not in path}
    assert family.install(*map(package, PARTS)).stderr.count("gpuhooks") == 0
    in_etc = {path for path in changed_since(before) if path.startswith("/etc")}
    assert in_etc == {str(CONFIG), str(MOUNTS), "/etc/logrotate.d/gpuhooks"}  # no unit is enabled
    assert MOUNTS.read_text() == Path(f"/src{MOUNTS}").read_text()
    CONFIG.write_text(ENFORCE)

    assert hook("prolog", 7, 1, REQUEST) == ""
    assert "export" in hook("task-prolog", 7, 1)
    assert settings() == {1: SET}
    node.wait_for_rows(7)
    (old_sampler,) = node.processes("sampler")

    family.install(*(package(part, second_release) for part in PARTS))
    assert CONFIG.read_text() == ENFORCE
    assert settings() == {1: SET}
    (sampler,) = node.processes("sampler")
    assert sampler.pid != old_sampler.pid
    assert "(deleted)" not in Path(f"/proc/{sampler.pid}/maps").read_text()
    node.wait_for_rows(7)

    assert "gpuhooks:" in hook("task-epilog", 7, 1)
    assert hook("epilog", 7, 1) == ""
    assert settings() == {}
    found = report(7)
    assert (found["complete"], found["exit_code"]) == (True, 3)
    assert found["energy_j"] > 0
    assert {s["restore"] for s in found["gpus"][0]["settings"].values()} == {"done"}
    assert "1320" in run("gpuhooks", "report", 7).stdout
    assert family.edited() == [str(CONFIG)]

    assert "gpuhooks:" not in family.erase().stderr
    assert node.processes() == []
    assert family.kept(CONFIG).read_text() == ENFORCE
    family.purge(check=False)  # dpkg leaves the config files until then
    left = changed_since(before) - {str(family.kept(CONFIG))}
    records = r"/var/spool/gpuhooks($|/65534)|/var/lib/gpuhooks($|/n1$|/n1/ledger)"
    assert {path for path in left if not re.match(records, path)} == set()
    assert any(path.endswith("/summary.json") for path in left)


def test_a_power_cap_outlasts_an_upgrade_and_still_expires(second_release):
    node.make_node()
    family.install(package())
    CONFIG.write_text(ENFORCE)
    hook("prolog", 7, 1)
    node.wait_for_rows(7)
    run("gpuhooks", "cap", "80%", "--for", "1h", "--node", "n1")
    node.until(lambda: node.processes("expiry"), "the cap's helper")
    family.install(package(folder=second_release))
    assert settings() == dict.fromkeys(range(4), (None, 560))
    # Any of them may start another after the next upgrade, when its own folder has gone.
    assert all("/gpuhooks/lib'" in process.cmdline()[3] for process in node.processes())

    run("gpuhooks", "cap", "80%", "--for", "5s", "--node", "n1")
    node.until(lambda: not settings() and not node.processes("expiry"), "the cap to expire")


@contextlib.contextmanager
def jobs_coming_and_going(one_job):
    """On two GPUs at once. Yields the ids, which are whole once the block has ended."""
    stop, ids, counter = threading.Event(), [], itertools.count(100)

    def loop(gpu):
        while not stop.is_set():
            one_job(job := next(counter), gpu)
            ids.append(job)

    with ThreadPoolExecutor() as pool:
        loops = [pool.submit(loop, gpu) for gpu in (2, 3)]
        try:
            node.until(lambda: len(ids) > 1 or any(each.done() for each in loops), "the first jobs")
            yield ids
        finally:
            stop.set()
        for each in loops:
            each.result()


def test_no_job_loses_its_settings_or_its_record_while_the_package_is_replaced(second_release):
    node.make_node()
    family.install(package())
    CONFIG.write_text(ENFORCE)
    own = Path("/opt/gpuhooks/hooks")
    run("gpuhooks", "setup", own, "--chain-prolog", "/bin/true")
    assert "an upgrade would undo" in run("gpuhooks", "setup", node.LAUNCHERS, check=False).stderr

    def one_job(job, gpu):
        folder = own if gpu == 2 else node.LAUNCHERS
        assert hook("prolog", job, gpu, REQUEST, folder) == ""
        assert "export" in hook("task-prolog", job, gpu, folder=folder)
        assert settings().get(gpu) == SET
        assert hook("epilog", job, gpu, folder=folder) == ""
        assert gpu not in settings()

    with jobs_coming_and_going(one_job) as ids:
        for _ in range(2):
            family.install(package(folder=second_release))
            family.install(package())
    assert [job for job in ids if not report(job)["complete"]] == []
    node.until(lambda: not node.processes(), "the helpers to end")
    events = map(json.loads, Path("/var/log/gpuhooks/n1.log").read_text().splitlines())
    assert [event for event in events if event["level"] == "error"] == []


def test_erasing_under_jobs_puts_gpus_back_and_fails_no_hook(tmp_path):
    node.make_node()
    family.install(package())
    CONFIG.write_text(f"{ENFORCE}baseline: [{{power: 500}}]\npaths: {{textfile: {tmp_path}}}\n")
    own = Path("/opt/gpuhooks/hooks")
    run("gpuhooks", "setup", own)
    with SLURM_CONF.open("a") as file:
        file.write(NAMED)
    run("gpuhooks", "recover", "--node", "n1")
    hook("prolog", 7, 1, REQUEST)
    assert (settings()[0], settings()[1]) == ((None, 500), SET)
    node.until(lambda: list(tmp_path.glob("*.prom")), "the textfile")

    def one_job(job, gpu):
        for name in HOOKS:
            hook(name, job, gpu, REQUEST, own if gpu == 2 else node.LAUNCHERS)

    with jobs_coming_and_going(one_job):
        said = family.purge().stderr
    assert settings() == {}
    assert "still names the hooks (Prolog, Epilog, TaskProlog, TaskEpilog)" in said
    assert "run on without their settings" in said
    assert node.processes() == list(tmp_path.glob("*.prom")) == []
    assert [hook(name, 8) for name in HOOKS] == [""] * 4
    (mounts,) = MOUNTS.parent.iterdir()  # containers still need the task hooks
    assert str(node.LAUNCHERS) in mounts.read_text()

    family.install(package())
    assert list(MOUNTS.parent.iterdir()) == [MOUNTS]
    found = report(7)
    assert (found["complete"], found["gpus"][0]["settings"]["power"]["restore"]) == (False, "done")
    assert "removed while the job ran" in str(found["findings"])


@pytest.mark.parametrize("how", ["named", "called", "not reconfigured", "reconfigured"])
def test_an_erase_drains_no_node_and_leaves_no_launcher_that_slurm_has_let_go(how, tmp_path):
    family.install(package())
    CONFIG.write_text(ENFORCE)
    lines = NAMED
    if how == "called":
        (own := tmp_path / "10-site").write_text(f"#!/bin/sh\n{node.LAUNCHERS}/prolog\n")
        own.chmod(0o755)
        lines = f"Prolog={tmp_path}/*"
    with Cluster(SLURM_CONF.parent, lines, cgroups=False) as cluster:
        if how.endswith("reconfigured"):
            SLURM_CONF.write_text(SLURM_CONF.read_text().replace(lines, "PrologFlags=Alloc\n"))
        if how == "reconfigured":
            cluster.run("scontrol", "reconfigure", check=True)
        family.purge()
        assert node.LAUNCHERS.exists() == (how != "reconfigured")
        job = cluster.sbatch("--nodes=2", "--gres=gpu:1", script="srun true")
        assert cluster.wait(job)["JobState"] == "COMPLETED"
        cluster.wait_idle()


def test_the_plugin_is_tied_to_its_slurm_and_is_found_by_it():
    node.make_node()
    year, month, _ = map(int, node.slurm_version().split("."))
    try:
        for other in (f"{year + 1}.{month:02}.0", f"{year - 1}.{month:02}.9"):
            family.provide_slurm(other)
            assert family.install(package("spank"), check=False).returncode
    finally:
        family.provide_slurm(node.slurm_version())
    family.install(package(), package("spank"))
    line = Path("/usr/share/gpuhooks/plugstack.conf").read_text()
    (plugin,) = Path("/usr").glob("lib*/**/slurm/gpuhooks.so")  # SchedMD's packages look there
    (debians,) = Path("/usr/lib").glob("*/slurm-wlm")
    folders = f"PluginDir={debians}:{plugin.parent}" if family.installer == "dnf" else ""
    with Cluster(SLURM_CONF.parent, folders, cgroups=False, plugstack=line) as cluster:
        assert "--gpu-clock" in cluster.run("sbatch", "--help").stdout
        assert "built for Slurm" in cluster.run("gpuhooks", "doctor").stdout


def test_the_analysis_libraries_reach_the_command_and_never_the_hooks(tmp_path):
    node.make_node()
    family.install(package())
    CONFIG.write_text(ENFORCE)
    hook("prolog", 7)
    node.wait_for_rows(7)
    hook("epilog", 7)
    html = ("gpuhooks", "report", 7, "--html", tmp_path / "7.html")
    assert "slurm-gpu-hooks-analysis" in run(*html, check=False).stderr

    family.install(package("analysis"))
    run(*html)
    assert "<svg" in (tmp_path / "7.html").read_text()
    run("gpuhooks", "export", 7, "--format", "parquet", "--output", tmp_path / "7.parquet")
    assert (tmp_path / "7.parquet").read_bytes().startswith(b"PAR1")
    run("gpuhooks", "setup", tmp_path / "hooks")
    for launcher in (*node.LAUNCHERS.iterdir(), *(tmp_path / "hooks").iterdir()):
        assert "gpuhooks/analysis" not in launcher.read_text()

    installed = set(family.files())
    compiled = {
        re.sub(r"__pycache__/(.*)\.cpython-\d+\.pyc$", r"\1.py", p)
        for p in installed
        if p.endswith(".pyc")
    }
    assert compiled == {path for path in installed if path.endswith(".py")} != set()


def test_a_node_gets_pyelftools_and_none_of_the_builds_tools():
    family.install(*map(package, PARTS))
    paths, provided = "\n".join(family.files()), family.bundled()
    launchers = "".join(path.read_text() for path in node.LAUNCHERS.iterdir())
    assert re.findall("shtab|argparse.manpage|build-tools", paths + provided + launchers) == []
    assert "/elftools/elf/elffile.py" in paths and "/pyelftools/LICENSE" in paths
    assert "pyelftools" in provided


def test_the_system_accepts_the_units_the_rotation_the_manuals_and_the_completion():
    family.install(package())
    units = [
        str(p).replace("@.", "@n1.") for p in Path("/usr/lib/systemd/system").glob("gpuhooks-*")
    ]
    assert len(units) == 5
    assert run("systemd-analyze", "verify", *units).stderr == ""
    assert run("systemd-tmpfiles", "--create", "gpuhooks.conf").stderr == ""
    assert Path("/run/gpuhooks").stat().st_mode & 0o777 == 0o755
    Path("/var/log/gpuhooks/n1.log").write_text("{}\n")
    run("logrotate", "--force", "--state=/dev/null", "/etc/logrotate.d/gpuhooks")
    assert os.listdir("/var/log/gpuhooks") == ["n1.log.1"]
    pages = {
        "gpuhooks": "--test-settings",
        "gpuhooks.yaml": "deadline",
        "gpuhooks-job": "--gpu-clock=MHZ",
    }
    for name, word in pages.items():
        shown = run("man", "--warnings", name)
        assert (word in shown.stdout, shown.stderr) == (True, "")
    script = "source /usr/share/bash-completion/completions/gpuhooks"
    script += '; COMP_WORDS=(gpuhooks doctor --te) COMP_CWORD=2; _gpuhooks; echo "${COMPREPLY[*]}"'
    assert run("bash", "-c", script).stdout == "--test-settings\n"
    run("zsh", "-n", "/usr/share/zsh/site-functions/_gpuhooks")
