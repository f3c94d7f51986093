"""Root's helpers use the site's own Slurm clients, whatever else is on their PATH."""

import contextlib
import json
import os
import re
import shutil
import subprocess

import pytest

from gpuhooks.slurm import programs
from gpuhooks.system.errors import Failure
from support.cluster import PATH, public_folder
from support.slurm_site import USER, Lab

CLIENTS = ("squeue", "scontrol", "scancel", "sacct")
OLD = '[ "$1" != -V ] || exec echo slurm 19.05.5\necho "Zero Bytes were transmitted" >&2; exit 1'


def write_clients(folder, text):
    folder.mkdir(0o755, parents=True)
    for name in CLIENTS:
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    return folder


@pytest.mark.slurm
def test_a_refused_job_is_cancelled_past_an_old_client_which_doctor_notices(installation):
    with public_folder() as folder:
        lab, opt, old = (
            Lab(folder, installation),
            folder / "opt",
            write_clients(folder / "old", OLD),
        )
        for name in ("sbin/slurmd", *(f"bin/{client}" for client in CLIENTS)):
            (opt / name).parent.mkdir(0o755, parents=True, exist_ok=True)
            shutil.copy(shutil.which(os.path.basename(name), path=PATH), opt / name)
        lab.slurm.env["PATH"] = f"{opt}/sbin:{PATH}"
        for launcher in lab.hooks.iterdir():
            launcher.write_text(re.sub(r"\bPATH=\S+", f"PATH={old}", launcher.read_text()))

        def doctor():
            found = json.loads(lab.cli("doctor", "--json", check=False).stdout)
            return [(r["level"], r["message"]) for r in found if r["check"] == "Slurm"][-1]

        with lab.running(), lab.for_one_test():
            # It runs no task that could end it.
            salloc = ("salloc", "--no-shell", "-Jrefused", "--gres=gpu:1", "--comment=gpu-power=9")
            lab.slurm.run(*salloc, user=USER)
            assert lab.slurm.wait(lab.job_named("refused"))["JobState"] == "CANCELLED"
            level, message = doctor()
            assert (level, f"{opt}/bin/scancel" in message) == ("ok", True)
            (opt / "bin/scancel").unlink()
            level, message = doctor()
            assert (level, f"{old}/scancel is from Slurm 19.05" in message) == ("fail", True)


@contextlib.contextmanager
def slurmd(prefix, conf, mode=0o755, **options):
    (prefix / "sbin").mkdir(0o755, parents=True, exist_ok=True)
    os.chmod(program := shutil.copy("/bin/cat", prefix / "sbin/slurmd"), mode)
    env = {"SLURM_CONF": conf}
    with subprocess.Popen([program], env=env, stdin=subprocess.PIPE, **options):
        yield


@pytest.fixture
def site():
    """The prefix of the site's Slurm, its slurm.conf, and a PATH with an old client."""
    with public_folder() as folder:
        write_clients(folder / "opt/bin", "echo slurm 24.05.1")
        yield folder / "opt", f"{folder}/slurm.conf", str(write_clients(folder / "old", OLD))


@pytest.mark.root
def test_only_roots_slurmd_for_this_cluster_is_followed(site):
    opt, conf, old = site
    with slurmd(opt, conf):
        (opt / "sbin/slurmd").unlink()  # as an upgrade does
        assert programs.find("squeue", conf, old) == f"{opt}/bin/squeue"
        assert programs.find("squeue", f"{conf}.other", old) == f"{old}/squeue"
    for options in ({"user": USER}, {"mode": 0o4755}):
        with slurmd(opt, conf, **options):
            assert programs.find("squeue", conf, old) == f"{old}/squeue"


@pytest.mark.root
@pytest.mark.parametrize("step", ["bin", "bin/squeue"])
def test_a_client_that_a_user_could_change_is_never_chosen(site, step):
    opt, conf, old = site
    with slurmd(opt, conf):
        (opt / step).chmod(0o757)
        assert programs.find("squeue", conf, old) == f"{old}/squeue"
        (opt / step).chmod(0o755)
        shutil.chown(opt / step, USER)
        with pytest.raises(Failure, match="not trusted: uid 65534"):
            programs.find("squeue", conf, "/nowhere")
        shutil.chown(opt / "sbin/slurmd", USER)  # so that account is the site's admin
        assert programs.find("squeue", conf, old) == f"{opt}/bin/squeue"


def test_the_folder_that_setup_noted_comes_before_the_systems(site):
    opt, conf, _ = site
    path = ":".join([*programs.SYSTEM_PATH, f"{opt}/bin"])
    assert programs.find("scancel", conf, path) == f"{opt}/bin/scancel"
