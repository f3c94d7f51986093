"""The package works once installed by pip, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support.paths import CHECKOUT


def run(*argv, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.long(but=1)
def test_a_fresh_installation_runs_and_reports(tmp_path, origin):
    # A repository of its own, so that what is tested is the working tree, committed or not.
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(CHECKOUT / "hooks", source / "hooks")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    pip = (sys.executable, "-m", "pip")
    if origin == "wheel":
        run(*pip, "wheel", "--no-deps", source, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.org")
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            run(*git, *step, cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "--python", venv / "bin/python", "install", "--no-compile", package, cwd=tmp_path)
    shutil.rmtree(source)

    gpuhooks = venv / "bin/gpuhooks"
    done = run(gpuhooks, "run", "--simulate", "4xh100", "--", "sleep", "2", cwd="/")
    assert "simulated" in (done.stdout + done.stderr).lower()
    report = json.loads(run(gpuhooks, "report", "--json", cwd="/").stdout)
    assert (report["complete"], report["exit_code"]) == (True, 0)
    assert [gpu["samples"] > 0 < gpu["energy_j"] for gpu in report["gpus"]] == [True] * 4
