"""enroot's mount files: what `enable` would write, and what `doctor` says of them."""

import shutil
from pathlib import Path

import pytest

from gpuhooks.admin import containers
from gpuhooks.admin.doctor.containers import check_containers
from gpuhooks.slurm.conf import read_slurm_conf
from gpuhooks.system import systemd

SHIPPED = Path(__file__).parents[2] / "etc/enroot/mounts.d/50-gpuhooks.fstab"
PYXIS = ["/usr/local/lib/slurm/spank_pyxis.so"]


@pytest.fixture(autouse=True)
def no_other_enroot(monkeypatch):
    monkeypatch.delenv("ENROOT_SYSCONF_PATH", raising=False)


def install_enroot(root, prefix="etc/enroot", conf=""):
    (folder := root / prefix / "mounts.d").mkdir(parents=True)
    (folder.parent / "enroot.conf").write_text(conf)
    return folder


def write(root, *scripts):
    wanted = containers.wanted_files(str(root), map(str, scripts))
    for path, text in wanted.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text) if text else Path(path).unlink()
    return {Path(path): text for path, text in wanted.items()}


def sources(path):
    return [mount.source for mount in containers.read_mounts([str(path)])]


def test_the_shipped_file_has_the_packages_folders_and_none_can_fail_a_container():
    assert sources(SHIPPED) == [systemd.LAUNCHERS, containers.state_folder("/")]
    lines = [line.split() for line in SHIPPED.read_text().splitlines() if line[:1] not in "#"]
    assert all({"nofail", "silent"} <= set(line[3].split(",")) for line in lines)


def test_each_script_is_mounted_by_itself_and_a_second_run_wants_the_same(tmp_path):
    scripts = ["/opt/hooks/task-prolog", "/usr/local/bin/a site's\t\\${script}"]
    ((path, text),) = write(tmp_path, *scripts).items()
    assert path == tmp_path / "etc/enroot/mounts.d/50-gpuhooks.fstab"
    assert sources(path) == [*scripts, f"{tmp_path}/run/gpuhooks"]
    assert (text.count(",nofail,"), "${" in text) == (3, False)
    assert write(tmp_path, *scripts) == {path: text}
    assert containers.written_by_enable(str(tmp_path)) == [str(path)]


def test_the_packages_file_and_the_sites_own_mounts_are_left_alone(tmp_path):
    folder = install_enroot(tmp_path)
    shutil.copy(SHIPPED, folder)
    (folder / "30-site.fstab").write_text(f"/bin/true /etc/site.sh\n{tmp_path}/run rbind\n")
    covered = [f"{systemd.LAUNCHERS}/task-prolog", "/etc/site.sh"]
    ((path, _),) = write(tmp_path, *covered, "/etc/slurm/gpuhooks/task-prolog").items()
    assert (path.name, sources(path)) == (
        "51-gpuhooks-site.fstab",
        ["/etc/slurm/gpuhooks/task-prolog"],
    )
    assert containers.written_by_enable(str(tmp_path)) == [str(path)]
    assert write(tmp_path, *covered) == {path: None}


def test_a_link_out_of_a_mounted_folder_gets_a_mount_of_its_own(tmp_path):
    (theirs := tmp_path / "scripts").mkdir()
    (theirs / "link").symlink_to("/bin/true")
    (install_enroot(tmp_path) / "30-site.fstab").write_text(f"{theirs}\n")
    (path,) = write(tmp_path, theirs / "link", theirs / "plain")
    assert sources(path) == [f"{theirs}/link", f"{tmp_path}/run/gpuhooks"]


def test_the_file_goes_where_enroot_reads_it(tmp_path, monkeypatch):
    def folder():
        return Path(containers.mounts_folder(str(tmp_path)))

    assert install_enroot(tmp_path, "usr/local/etc/enroot") == folder()
    install_enroot(
        tmp_path, conf=f"#ENROOT_SYSCONF_PATH /no\r\nENROOT_SYSCONF_PATH {tmp_path}/x\r\n"
    )
    assert folder() == tmp_path / "x/mounts.d"
    monkeypatch.setenv("ENROOT_SYSCONF_PATH", str(tmp_path))
    assert folder() == tmp_path / "mounts.d"


@pytest.fixture
def check(node, monkeypatch):
    (slurmd := node.folder / "slurmd").touch(0o755)
    monkeypatch.setenv("PATH", str(node.folder))

    def check(plugins=PYXIS, slurm="24.05.8"):
        slurmd.write_text(f"#!/bin/sh\necho slurm-wlm {slurm}\n")
        conf = read_slurm_conf(node.env["SLURM_CONF"])
        return [f"{r.level} {r.message}" for r in check_containers(conf, str(node.folder), plugins)]

    return check


def test_doctor_names_each_mount_that_is_missing(node, check):
    assert check(plugins=["gpuhooks.so"]) == []
    folder, launcher = install_enroot(node.folder), node.hooks / "task-prolog"
    assert [line[:4] for line in check(plugins=[])] == ["warn"] * 2
    lacks = f"fail no file in {folder} mounts"
    assert check() == [
        f"{lacks} {launcher}, so under pyxis every job fails",
        f"{lacks} {node.folder}/run/gpuhooks, so under pyxis containers get no filter, notices or "
        "refusals",
    ]
    (path,) = write(node.folder, launcher)
    assert check() == [f"ok {folder} gives containers the TaskProlog"]

    path.chmod(0o600)
    assert check() == [f"fail enroot runs as the user, who can't read {path}"]
    path.chmod(0o644)
    node.cli("setup", node.hooks, "--chain-task-prolog=/bin/true", "--chain-task-epilog=/bin/false")
    assert check() == [f"{lacks} /bin/true, so under pyxis every job fails"]


def test_doctor_knows_the_releases_in_which_no_task_prolog_runs_in_a_container(node, check):
    install_enroot(node.folder)
    write(node.folder, node.hooks / "task-prolog")
    for version in ("24.11.0", "24.11.6", "25.05.1"):
        (line,) = check(slurm=version)
        assert line.startswith(f"fail in Slurm {version}, any TaskProlog fails")
    for version in ("24.05.1", "24.11.7", "24.11.10", "25.05.2", "25.11.0"):
        assert [line[:2] for line in check(slurm=version)] == ["ok"]
    assert [line[:2] for line in check(plugins=[], slurm="24.11.5")] == ["ok"]
