"""Generated slurm.conf files, with Slurm's own parser as the judge of `enable` and `disable`."""

import glob
import json
import os
import random
import shutil
import subprocess
from collections import defaultdict

import pytest

from gpuhooks.admin.launchers import SLURM_KEYS
from support import cluster
from support.paths import CHECKOUT

pytestmark = pytest.mark.slurm

SEEDS = 40 * int(os.environ.get("GPUHOOKS_ENABLE_SEEDS", "1"))
FLAGS = [
    "Contain",
    "alloc",
    "Serial,CONTAIN",
    "NoHold",
    "DeferBatch",
    "Alloc,DeferBatch",
    "Serial,",
]
NOISE = [
    "",
    "   ",
    "# Prolog=/commented/out",
    "# caf\udce9 \\",
    "SrunProlog=/bin/true",
    "MailProg=\\\n/bin/true # Epilog=/no",
    "MailProg=/bin/a\\#b",
]


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    program = tmp_path_factory.mktemp("parser") / "parsed_conf"
    source = CHECKOUT / "tests/support/parsed_conf.c"
    subprocess.run(["cc", "-o", program, source, "-lslurm"], check=True)
    return program


def parsed(parser, conf):
    done = subprocess.run([parser], env={"SLURM_CONF": conf}, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
    values = defaultdict(list)
    for key, _, value in (line.partition("=") for line in os.fsdecode(done.stdout).splitlines()):
        values[key].append(value)
    return values


def what_runs(values, name):
    """As slurmd runs them, for a job with no GPU. Each of the site's scripts prints its name."""
    paths = values[name]
    if not name.startswith("task"):
        paths = [path for pattern in paths for path in sorted(glob.glob(pattern), reverse=True)]
    env = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1"}
    return [word for path in paths for word in subprocess.check_output([path], env=env).split()]


def spelled(draw, key, value):
    key = draw.choice([key, key.lower(), key.upper()])
    if " " in value or draw.random() < 0.2:
        value = f'"{value}"'
    if draw.random() < 0.2:
        cut = draw.randrange(len(value))
        value = value[:cut] + draw.choice(["\\\n", "\\ # goes on\n"]) + value[cut:]
    equals = draw.choice(["=", "=", " = ", "=\t"])
    return draw.choice(["", "", "  "]) + key + equals + value + draw.choice(["", " ", " # ours"])


def hook_lines(draw, folder):
    for name, key in SLURM_KEYS.items():
        for number in range(draw.choice([0, 1, 1, 2, 3])):
            home = folder / (f"{name}-{number}" + draw.choice(["", "", " it's $x"]))
            home.mkdir()
            for script in ("10-a", "9-b", "Z", "a.sh"):
                (home / script).write_text(f"#!/bin/sh\necho {name}-{number}/{script}\n")
                (home / script).chmod(0o755)
            patterns = [] if name.startswith("task") else ["*", "[0-9]*", "?-b"]
            yield spelled(draw, key, f"{home}/{draw.choice(['a.sh', *patterns])}")
    for _ in range(draw.choice([0, 1, 1, 2])):
        yield spelled(draw, "PrologFlags", draw.choice(FLAGS))


def generate(draw, folder):
    (etc := folder / "etc").mkdir()
    (etc / "lab").mkdir()
    names = {
        "slurm.conf": "",
        "a.conf": "a.conf",
        "lab/b.conf": draw.choice(["%c", "lab"]) + "/b.conf",
    }
    names["c.conf"] = f"{etc}/c.conf"
    files = {name: [] for name in list(names)[: draw.randint(1, 4)]}
    for line in [*hook_lines(draw, folder), *draw.choices(NOISE, k=6)]:
        files[draw.choice(list(files))].append(line)
    for at, name in list(enumerate(files))[1:]:
        parent = draw.choice(list(files)[:at])
        files[parent].append(f"{draw.choice(['Include', 'include', 'INCLUDE '])} {names[name]} ")
    for name, lines in files.items():
        draw.shuffle(lines)
        if name == "slurm.conf":
            lines[:0] = ["ClusterName=Lab", "SlurmctldHost=localhost", "NodeName=n1 CPUs=2"]
        text = "\n".join(lines) + draw.choice(["\n", "\n", "", "\n\n", "\nTmpFS=/tmp \\\n"])
        (etc / name).write_bytes(os.fsencode(text.replace("\n", draw.choice(["\n", "\n", "\r\n"]))))
        (etc / name).chmod(draw.choice([0o644, 0o444, 0o664]))
    if draw.random() < 0.2:
        (etc / "slurm.conf").rename(folder / "shared.conf")
        (etc / "slurm.conf").symlink_to(folder / "shared.conf")
    return [etc / name for name in files]


def state(paths):
    return [(path.read_bytes(), path.lstat().st_mode, path.stat().st_mode) for path in paths]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_slurm_runs_all_that_it_ran_and_disable_gives_back_the_bytes(
    seed, parser, cli, monkeypatch
):
    with cluster.public_folder() as folder:
        paths = generate(random.Random(seed), folder)
        (folder / "bin").mkdir()  # with no systemctl, which would take most of the time
        (folder / "bin/slurmd").symlink_to(shutil.which("slurmd", path=cluster.PATH))
        monkeypatch.setenv("PATH", str(folder / "bin"))
        monkeypatch.setenv("SLURM_CONF", conf := str(paths[0]))
        original, before = state(paths), parsed(parser, conf)

        cli("enable", "--yes")
        after = parsed(parser, conf)
        for name in SLURM_KEYS:
            assert after[name] == [f"{paths[0].resolve().parent}/gpuhooks/{name}"]
            assert what_runs(after, name) == what_runs(before, name)
        assert int(after["flags"][0]) == int(before["flags"][0]) | int(before["needed"][0])
        assert after["others"] == before["others"]
        enabled = state(paths)
        assert [modes for _, *modes in enabled] == [modes for _, *modes in original]

        assert json.loads(cli("enable", "--yes", "--json").out)["changes"] == []
        assert state(paths) == enabled
        cli("disable", "--yes")
        assert state(paths) == original
        assert what_runs(after, "prolog") == what_runs(before, "prolog")  # until a reconfigure
