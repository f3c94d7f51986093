"""Which of the package's files an erase leaves. `make test-deb` tries it under a running Slurm."""

import subprocess

import pytest

from gpuhooks.admin import launchers, package_files


@pytest.mark.parametrize(
    "line, needed",
    [
        ("Epilog=/usr/libexec/gpuhooks/epilog", True),
        ("Prolog={folder}/link", True),
        ("Prolog={folder}/*-calls", True),
        ("taskprolog={folder}/thin", True),
        ("Prolog={folder}/own", False),
        ("Prolog={folder}", False),
        ("#Prolog=/usr/libexec/gpuhooks/prolog", False),
    ],
)
def test_the_launchers_are_needed_while_a_hook_leads_to_them(line, needed, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to("/usr/libexec/gpuhooks/prolog")
    (tmp_path / "10-calls").write_text("#!/bin/sh\n/usr/libexec/gpuhooks/prolog\n")
    (tmp_path / "thin").write_text(launchers.thin_launcher("task-prolog", ()))
    (tmp_path / "own").write_text("#!/bin/sh\n")
    (conf := tmp_path / "slurm.conf").write_text(line.format(folder=tmp_path))
    monkeypatch.setenv("SLURM_CONF", str(conf))
    assert bool(package_files.why_needed()) == needed


def test_a_launcher_that_is_left_does_nothing_until_the_next_install(tmp_path):
    root, release = str(tmp_path), tmp_path / "release"
    folder, mounts = tmp_path / "usr/libexec/gpuhooks", tmp_path / "etc/enroot/mounts.d"
    for made in (folder, mounts, release / "launchers"):
        made.mkdir(parents=True)
    for name in launchers.SLURM_KEYS:
        (release / "launchers" / name).write_text(f"#!/bin/sh\necho {name}\n")
    (mounts / "50-gpuhooks.fstab").write_text("a line\n")

    def said():
        return subprocess.check_output(["sh", "-c", f". {folder}/epilog; echo site"], text=True)

    package_files.place(root, str(release))
    assert said() == "epilog\nsite\n"
    package_files.leave_inert(root)
    (mounts / "50-gpuhooks.fstab").unlink()  # as the package manager then does
    assert (said(), [path.read_text() for path in mounts.iterdir()]) == ("site\n", ["a line\n"])

    package_files.place(root, str(release))
    assert (said(), list(mounts.iterdir())) == ("epilog\nsite\n", [])
    package_files.remove(root)
    assert list(folder.iterdir()) == []
