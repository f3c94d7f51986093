"""gpuhooks enable and disable, on sites of every kind."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from gpuhooks.admin import launchers
from gpuhooks.system import systemd
from support import cluster, mounts
from support.paths import CHECKOUT

BASE = "ClusterName=lab\nNodeName=n1\n"
APPENDED = """\
# gpuhooks. These lines may override hooks of your own. To keep those, use the lines from
# `gpuhooks setup DIR --chain-prolog ...` in place of these.
Prolog=/usr/libexec/gpuhooks/prolog
Epilog=/usr/libexec/gpuhooks/epilog
TaskProlog=/usr/libexec/gpuhooks/task-prolog
TaskEpilog=/usr/libexec/gpuhooks/task-epilog

# Add these to the flags that you have, on one line. Contain may stand in for Alloc.
PrologFlags=Alloc,DeferBatch
"""


class Host:
    """Its scripts a, b and d/1 to d/3 print their names."""

    def __init__(self, folder, cli, monkeypatch):
        self.folder, self.cli = folder, cli
        self.conf, self.config = folder / "etc/slurm.conf", folder / "etc/gpuhooks.yaml"
        self.hooks, self.root = folder / "etc/gpuhooks", folder / "root"
        self.conf.parent.mkdir()
        for name in ("a", "b", "d/1", "d/2", "d/3"):
            self.script(name, f"echo {name}")
        self.set_release("23.11")
        self.write("")
        monkeypatch.setenv("PATH", str(folder / "bin"))
        monkeypatch.setenv("SLURM_CONF", str(self.conf))
        monkeypatch.setenv("GPUHOOKS_ROOT", str(self.root))

    def script(self, name, body):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def set_release(self, release):
        self.script("bin/slurmd", f"echo slurm {release}.1")

    def write(self, lines):
        """@ stands for the host's folder."""
        self.conf.write_text(BASE + lines.replace("@", str(self.folder)))
        return self.conf.read_text()

    def edit(self, old, new):
        assert old in self.conf.read_text()
        self.conf.write_text(self.conf.read_text().replace(old, new.replace("@", str(self.folder))))

    def values(self, key):
        lines = (line.partition("#")[0].strip() for line in self.conf.read_text().splitlines())
        return [line.partition("=")[2] for line in lines if line.startswith(f"{key}=")]

    def runs(self, key="Prolog"):
        (path,) = self.values(key)
        return subprocess.check_output([path], env={"SLURM_JOB_ID": "7"}, text=True).split()

    def enable(self, *options):
        return json.loads(self.cli("enable", "--yes", "--json", *options).out)

    def disable(self):
        return json.loads(self.cli("disable", "--yes", "--json").out)

    def tree(self):
        paths = sorted(self.folder.rglob("*"))
        return [(p, p.lstat().st_mode, p.is_file() and p.read_bytes()) for p in paths]

    def refusal(self, *options, command="enable", status=2):
        before = self.tree()
        said = self.cli(command, "--yes", *options, status=status).err
        assert self.tree() == before
        return said

    def faults(self):
        """What doctor fails the hooks' lines for."""
        results = json.loads(self.cli("doctor", "--json", status=1).out)  # there is no GPU
        keys = [*launchers.SLURM_KEYS.values(), "PrologFlags", "slurm.conf"]
        failed = [r for r in results if r["level"] == "fail" and r["check"] in keys]
        # The tests' own Python may be in a place that users can't reach.
        return [f"{r['message']} | {r['fix']}" for r in failed if "chmod" not in r["fix"]]


@pytest.fixture
def host(cli, monkeypatch):
    with cluster.public_folder() as folder:
        yield Host(folder, cli, monkeypatch)


def test_it_shows_the_diff_and_changes_nothing_without_a_yes(host, installation):
    original, before = host.write("Prolog=@/a\nPrologFlags=Contain\n"), host.tree()

    def enable(*options, **stdin):
        argv = [installation.gpuhooks, "enable", *options]
        return subprocess.run(argv, capture_output=True, text=True, timeout=120, **stdin)

    shown = enable("--dry-run", "--archive", host.folder / "archive")
    assert shown.returncode == 0
    assert f"\n-Prolog={host.folder}/a\n" in shown.stdout
    assert "\n+PrologFlags=Contain,DeferBatch " in shown.stdout
    assert enable(input="n\n").returncode == 1
    silent = enable(stdin=subprocess.DEVNULL)
    assert (silent.returncode, "--yes" in silent.stderr) == (2, True)
    assert host.tree() == before

    assert "scontrol reconfigure" in enable(input="y\n").stdout
    assert Path(f"{host.conf}.before-gpuhooks").read_text() == original
    again = enable(stdin=subprocess.DEVNULL)
    assert (again.returncode, again.stdout) == (0, "Nothing to change.\n")


@pytest.mark.parametrize(
    ("release", "wanted"), [("23.11", ["b"]), ("24.05", ["d/3", "d/2", "d/1", "a", "b"])]
)
def test_several_lines_count_as_in_that_release(host, release, wanted):
    host.set_release(release)
    original = host.write("Epilog=@/d/*\nEpilog=@/a\nEpilog=@/b\n")
    said = host.cli("enable", "--yes").err
    assert ("does not run" in said) == (len(wanted) == 1)
    ran = subprocess.check_output([host.values("Epilog")[-1]], env={}, text=True)
    assert ran.split() == wanted
    host.disable()
    assert host.conf.read_text() == original
    assert not Path(f"{host.conf}.before-gpuhooks").exists()


@pytest.mark.parametrize(("release", "wanted"), [("22.05", ["a"]), ("23.02", ["b"])])
def test_a_nested_include_is_looked_for_as_in_that_release(host, release, wanted):
    host.set_release(release)
    host.write("Include sub/outer.conf\n")
    (sub := host.conf.with_name("sub")).mkdir()
    (sub / "outer.conf").write_text("Include inner.conf\n")
    (sub / "inner.conf").write_text(f"Prolog={host.folder}/a\n")
    host.conf.with_name("inner.conf").write_text(f"Prolog={host.folder}/b\n")
    host.enable()
    assert subprocess.check_output([host.hooks / "prolog"], env={}, text=True).split() == wanted


def test_a_second_node_finds_the_shared_file_edited_and_keeps_the_sites_scripts(host):
    host.write("Prolog=@/d/*\nTaskProlog=@/a\n")
    host.enable("--hooks-dir", local := host.folder / "local")
    edited = host.conf.read_text()
    shutil.rmtree(local)
    done = host.enable()
    assert (done["changed"], done["reconfigure"], host.conf.read_text()) == (True, False, edited)
    assert (host.runs(), host.runs("TaskProlog")) == (["d/3", "d/2", "d/1"], ["a"])


def test_a_configless_node_gets_launchers_where_the_controller_will_name_them(host, monkeypatch):
    original = host.write("SlurmctldParameters=enable_configless\nProlog=@/a\n")
    (cache := host.folder / "conf-cache").mkdir()
    monkeypatch.setenv("SLURM_CONF", shutil.copy(host.conf, cache))
    assert not host.enable()["reconfigure"]
    assert (cache / "slurm.conf").read_text() == original
    monkeypatch.setenv("SLURM_CONF", str(host.conf))
    assert not any(change.startswith("write") for change in host.enable()["changes"])
    assert host.runs() == ["a"]


def test_with_a_package_the_launchers_outlive_it(host, monkeypatch):
    monkeypatch.setattr(systemd, "LAUNCHERS", str(host.folder / "libexec"))
    for name in ("prolog", "task-prolog"):
        host.script(f"libexec/{name}", 'echo "ours-$PPID"; [ "$SLURM_JOB_ID" != 8 ]')
        (path := host.folder / name).write_text(launchers.thin_launcher(name, [f"{host.folder}/a"]))
        path.chmod(0o755)

        def run(job, path=path):
            done = subprocess.run([path], env={"SLURM_JOB_ID": job}, capture_output=True, text=True)
            return done.returncode, done.stdout.split()

        both = ["a", f"ours-{os.getpid()}"]
        assert (run("7"), run("8")) == ((0, both), (1, both))
        host.script(f"libexec/{name}", "torn (")
        assert run("8") == (0, ["a"])
        (host.folder / "libexec" / name).unlink()
        assert run("8") == (0, ["a"])


@pytest.mark.parametrize("release", ["23.11", "24.05"])
def test_what_the_appended_lines_silenced_runs_again(host, release):
    host.set_release(release)
    original = host.write("Prolog=@/d/*\nTaskProlog=@/a\nPrologFlags=Contain\n")
    host.conf.write_text(original + APPENDED)
    faults = "\n".join(host.faults())
    assert f"{host.folder}/a does not run" in faults
    assert "Contain does not count | run `gpuhooks enable`" in faults
    assert "will run again" in host.cli("enable", "--yes").err
    assert (host.runs(), host.runs("TaskProlog")) == (["d/3", "d/2", "d/1"], ["a"])
    assert host.values("PrologFlags") == ["Contain,DeferBatch"]
    assert host.faults() == []
    host.disable()
    assert host.conf.read_text() == original
    host.conf.write_text(original + APPENDED)
    host.disable()
    assert host.conf.read_text() == original


@pytest.mark.parametrize(
    ("own", "chained", "wanted"),
    [
        ("", ["a"], ["a"]),
        ("Prolog=@/d/*\n", ["d/1"], ["d/3", "d/2", "d/1"]),
        ("", ["b", "a", "d/[12]"], ["b", "a", "d/2", "d/1"]),
    ],
)
@pytest.mark.parametrize("release", ["23.11", "24.05"])
def test_a_site_that_used_setup_keeps_its_scripts(host, release, own, chained, wanted):
    host.set_release(release)
    options = [f"--chain-prolog={host.folder}/{name}" for name in chained]
    host.write(own + host.cli("setup", host.folder / "old", *options).out)
    for _ in range(2):
        host.enable()
        assert host.runs() == wanted
        assert not launchers.settings_of(host.values("Prolog")[0]).disabled
        assert not host.enable()["changed"]
        host.disable()
        left = subprocess.check_output(
            [
                "/bin/sh",
                "-c",
                'for p; do for s in $p; do "$s"; done; done',
                "",
                *host.values("Prolog"),
            ]
        )
        assert sorted(left.decode().split()) == sorted(wanted)
        assert host.values("Epilog") == []


def test_the_admins_edits_survive_another_enable_and_disable(host):
    host.write("Prolog=@/a\nPrologFlags=Contain\nEpilog=@/a\n")
    host.enable()
    host.edit("NodeName=n1", "NodeName=n[1-2]")
    host.edit("Contain,DeferBatch", "Contain,DeferBatch,X11")
    host.edit(f"runs: Prolog={host.folder}/a", "runs: Prolog=@/b")
    host.edit(f"\nEpilog={host.hooks}/epilog", "\nEpilog=@/b")
    assert any(f"{host.folder}/b does not run" in fault for fault in host.faults())
    host.enable()
    assert (host.runs(), host.faults()) == (["b"], [])
    host.disable()
    assert host.values("NodeName") + host.values("PrologFlags") == ["n[1-2]", "Contain,X11"]
    assert (host.runs(), host.values("Epilog")[-1]) == (["b"], f"{host.folder}/b")


@pytest.mark.parametrize(
    ("lines", "options", "why"),
    [
        ("Prolog=@/a Epilog=@/b\n", [], "line 3: Slurm takes one key on a line"),
        ("Include conf.d/*.conf\n", [], "line 3: Slurm takes no pattern"),
        ("Include ../old.conf\n", [], "CR alone"),
        ("Include nothing.conf\n", [], "line 3: can't read"),
        ("Prolog=@/gone\n" + APPENDED, [], "gone is no executable file"),
        ("PrologFlags=RunInJob\n" + APPENDED, [], "no flag RunInJob"),
        ("PrologFlags=NoHold,Contain\n" + APPENDED, [], "can't be combined"),
        ("SlurmctldParameters=enable_configless\nProlog=a\n", [], "give its full path"),
        ("Prolog=@/d/*\n", ["--hooks-dir=@/d/ours"], "would match"),
        ("Prolog=@/gone/prolog\n", ["--hooks-dir=@/gone"], "which this host lacks"),
        ("", ["--hooks-dir=@/a b"], "can't name"),
        ("", ["--hooks-dir=@/closed/hooks"], "every task would fail"),
        ("", ["--hooks-dir=@/theirs"], "is not ours"),
        ("", ["--archive=@/d"], "holds other things"),
    ],
)
def test_what_would_do_harm_is_refused_with_nothing_changed(host, lines, options, why):
    (host.folder / "closed").mkdir(0o700)
    host.script("theirs/epilog", "true")
    (host.folder / "d/notes").touch()
    (host.folder / "old.conf").write_bytes(b"MpiDefault=none\r# hooks\rProlog=/a\r")
    host.write(lines)
    assert why in host.refusal(*(option.replace("@", str(host.folder)) for option in options))


def test_no_task_prolog_is_added_where_it_would_fail_every_container(host):
    host.conf.with_name("plugstack.conf").write_text("required /usr/lib/slurm/spank_pyxis.so\n")
    host.set_release("24.11")
    assert "TaskProlog is left out" in host.cli("enable", "--yes").err
    assert (host.values("TaskProlog"), host.runs(), host.faults()) == ([], [], [])
    host.set_release("25.11")
    host.enable()
    assert host.values("TaskProlog")


def test_flags_that_the_site_itself_overrides_stay_off_and_fail_no_check(host):
    host.write("PrologFlags=Serial\nPrologFlags=Alloc\n")
    assert "Serial does not count" in host.cli("enable", "--yes").err
    assert (host.values("PrologFlags")[-1], host.faults()) == ("Alloc,DeferBatch", [])


def test_an_older_slurm_is_refused_and_setup_cannot_drop_a_script(host):
    host.write("Prolog=@/a\n")
    host.set_release("21.08")
    assert "22.05 or later" in host.refusal()
    host.set_release("22.05")
    host.enable()
    assert "gpuhooks enable" in host.cli("setup", host.hooks, status=2).err
    assert host.runs() == ["a"]


@pytest.mark.root
def test_the_owner_and_other_names_stay_and_a_read_only_folder_is_left_alone(host):
    for name in ("mount", "umount"):
        (host.folder / "bin" / name).symlink_to(shutil.which(name, path=cluster.PATH))
    with mounts.tmpfs(host.conf.parent) as remount:
        host.conf.parent.chmod(0o755)
        host.write("Prolog=@/a\n")
        os.chown(host.conf, 1, 2)
        remount("ro")
        assert "read-only" in host.refusal(status=1)
        remount("rw")
        host.enable()
        assert (host.conf.stat().st_uid, host.conf.stat().st_gid) == (1, 2)
        remount("ro")
        assert not host.enable()["changed"]
        remount("rw")
        os.link(host.conf, other := host.conf.with_name("other"))
        host.disable()
        assert other.read_text() == host.write("Prolog=@/a\n")


def test_after_an_interruption_anywhere_the_scripts_run_and_another_run_finishes(host, monkeypatch):
    host.write("Prolog=@/a\nTaskProlog=@/b\n")
    rename, steps = os.rename, 0

    def interrupted(*paths):
        nonlocal steps
        rename(*paths)
        steps += 1
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", interrupted)
        while not host.values("PrologFlags"):
            host.cli("enable", "--yes", status=130)
            assert (host.runs(), host.runs("TaskProlog")) == (["a"], ["b"])
    assert (steps, host.enable()["changed"], list(host.folder.rglob(".*"))) == (7, False, [])


def test_ctrl_c_never_leaves_one_of_two_files_edited(host, monkeypatch):
    host.set_release("24.05")
    host.write("Prolog=@/a\nInclude more.conf\n")
    (more := host.conf.with_name("more.conf")).write_text(f"Prolog={host.folder}/b\n")
    rename = os.rename

    def interrupted(source, target):
        rename(source, target)
        if target == str(host.conf):
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", interrupted)
        host.cli("enable", "--yes", status=130)
    assert (host.values("Prolog"), f"\nProlog={host.hooks}/" in more.read_text()) == ([], True)


def test_the_units_and_enroots_mounts_come_and_go(host):
    if not (systemctl := shutil.which("systemctl", path=cluster.PATH)):
        pytest.skip("this needs systemctl")
    assert "have cron run" in host.cli("enable", "--dry-run").err
    (host.folder / "bin/systemctl").symlink_to(systemctl)
    host.write("TaskProlog=@/a\n")
    host.enable()
    units = host.root / "etc/systemd/system"
    assert sorted(path.name for path in units.glob("*.wants/*")) == sorted(systemd.UNITS)
    assert (
        f"SLURM_CONF={host.conf} " in (units / "gpuhooks-prune.service.d/enable.conf").read_text()
    )
    assert "=/usr/bin/gpuhooks" not in (units / "gpuhooks-recover.service").read_text()
    (mounted,) = host.root.glob("etc/enroot/mounts.d/*")
    assert all(
        f"\n{p} " in mounted.read_text() for p in (host.hooks / "task-prolog", host.folder / "a")
    )
    assert not host.enable()["changed"]
    host.disable()
    assert [path.name for path in host.root.rglob("*") if not path.is_dir()] == ["disabled"]
    assert not host.disable()["changed"]


@pytest.mark.parametrize(
    "text",
    [
        None,
        (CHECKOUT / "etc/slurm/gpuhooks.yaml").read_text(),
        "# mine\r\nversion: 1 # one\r\nrules:\r\n  - match: {}",
        "---\nversion: 1\npaths:   # here\n    # the spool\n    spool: /s # mine\n...\n",
        "version: 1\npaths: {spool: /s}  # mine\n",
        "version: 1\npaths:\n  archive: '/old' # mine\n",
        "version: 1\npaths:\n  archive:\nmode: off\n",
        "version: 1\npaths: # none yet\n",
        '{"version": 1,\n "mode": "observe"}',
    ],
)
def test_the_archive_goes_into_any_config_and_out_again(host, text):
    if text:
        host.config.write_bytes(text.encode())
    for archive in (host.folder / "shared/first", host.folder / "it's: #2"):
        host.enable("--archive", archive)
        modes = [path.stat().st_mode & 0o7777 for path in (archive, archive / "ledger")]
        assert modes == [0o1777, 0o755]
        new = host.config.read_text()
        assert yaml.safe_load(new)["paths"]["archive"] == str(archive)
        assert all(
            line[line.find("#") :] in new for line in (text or "").splitlines() if "#" in line
        )
        assert not host.enable("--archive", archive)["changed"]
    host.disable()
    assert (host.config.read_bytes().decode() if host.config.exists() else None) == text
    assert archive.exists()


def test_an_open_archive_is_made_safe_and_keys_added_under_ours_stay(host):
    for path in (archive := host.folder / "archive", archive / "ledger"):
        path.mkdir()
        path.chmod(0o2777)
    host.config.write_text("version: 1\n")
    host.enable("--archive", archive)
    assert [path.stat().st_mode & 0o7777 for path in (archive, archive / "ledger")] == [
        0o3777,
        0o2755,
    ]
    host.config.write_text(host.config.read_text() + "  spool: /s\n")
    host.disable()
    assert host.config.read_text() == "version: 1\npaths:\n  spool: /s\n"


@pytest.mark.slow
def test_disable_puts_back_running_jobs_and_baselines_and_takes_up_no_new_job(node):
    node.configure(mode="enforce", baseline=[{"power": 500}])
    conf = node.folder / "slurm.conf"
    conf.write_text(conf.read_text().replace(node.conf_lines, ""))
    node.cli("enable", "--yes", "--hooks-dir", node.hooks)
    node.cli("recover")
    node.prolog(7, "0", "gpu-power=300")
    node.prolog(8, "1", "gpu-mps")
    refused = node.cli("disable", "--yes", check=False)
    assert (refused.returncode, "MPS daemon: 8" in refused.stderr) == (1, True)
    node.epilog(8, "1")
    assert len(node.changed()) == 4
    assert "run on without their settings: 7" in node.cli("disable", "--yes").stderr
    node.prolog(9, "2", "gpu-power=300")
    assert node.task_prolog(7).strip() == node.task_epilog(7) == node.epilog(7) == ""
    assert (node.changed(), node.records(9)) == ({}, [])
    assert "was disabled" in json.dumps(node.report(7))
    node.cli("cap", "400W")
    assert node.cli("disable", "--yes").stdout == "Nothing to change.\n"
    assert node.changed()[0] == {"power": 400}

    node.cli("cap", "--lift")
    node.sim().sicken(0, "remap_failed")
    assert "drain" not in node.cli("recover").stdout  # as a site's cron would run it
    assert node.changed() == {}
    assert "disabled" in node.cli("status", check=False).stderr
    node.sim().cure(0, "replace")
    node.cli("enable", "--yes", "--hooks-dir", node.hooks)
    node.cli("recover")
    assert len(node.changed()) == 4


DBD = "AccountingStorageType=accounting_storage/slurmdbd\n"


@pytest.mark.parametrize(
    "config",
    [None, "version: 1\n", "{version: 1}", "accounting:\nversion: 1\n", "shipped"],
)
def test_with_a_slurmdbd_sacct_is_offered_once_and_disable_takes_it_back(host, config):
    host.write(DBD)
    if config == "shipped":
        config = (CHECKOUT / "etc/slurm/gpuhooks.yaml").read_text()
    if config:
        host.config.write_text(config)
    before = host.tree()
    assert "--no-sacct" in host.cli("enable", "--dry-run").err
    assert host.tree() == before
    host.enable("--no-sacct")
    assert (host.config.read_text() if host.config.exists() else None) == config

    assert host.enable()["changed"]
    for archive in (host.folder / "one", host.folder / "two"):
        host.enable("--archive", archive)
        keys = yaml.safe_load(host.config.read_text())
        assert (keys["accounting"], keys["paths"]) == ({"sacct": True}, {"archive": str(archive)})
    assert not host.enable()["changed"]
    host.disable()
    assert (host.config.read_text() if host.config.exists() else None) == config


@pytest.mark.parametrize(
    ("lines", "config", "said"),
    [
        ("", "", ""),
        (DBD, "accounting: {sacct: false}\n", ""),
        (DBD + "EpilogSlurmctld=/usr/local/sbin/slurmctldepilog.sh\n", "", "Jobstats"),
        (DBD + "EpilogSlurmctld=@/at-end\n", "", "Jobstats"),
        (DBD + "Prolog=@/p/*\n", "", "Jobstats"),
    ],
)
def test_sacct_is_not_offered_against_the_admins_word_or_beside_jobstats(host, lines, config, said):
    host.script("at-end", 'stats=$(jobstats -b "$SLURM_JOB_ID")')
    host.script("p/gpustats_helper.sh", "true")
    host.write(lines)
    host.config.write_text(text := f"version: 1\n{config}")
    for _ in range(2):  # by then the site's Prolog runs from our launcher
        assert said in host.cli("enable", "--yes").err
        assert host.config.read_text() == text
