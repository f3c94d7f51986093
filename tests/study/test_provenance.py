"""gpuhooks provenance. A batch job's is in test_slurm_study.py."""

import hashlib
import json
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from support.study import cli, cli_json


@pytest.fixture(autouse=True)
def outside_any_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_binarys_hash_elf_summary_and_libraries():
    Path("app.c").write_text("int main(void) { return 0; }")
    build = "cc -shared -fPIC app.c -o libgone.so && cc app.c -o app -Wl,--no-as-needed -L. -lgone"
    subprocess.run(f"{build} -Wl,--build-id=0xabcd,-rpath,/opt/none", shell=True, check=True)
    Path("cut").write_bytes(Path("app").read_bytes()[:200])
    saved = cli_json("provenance", "--output=p", "--binary", "./app", "./cut", "app.c")
    app, cut, text = saved["binaries"]
    assert app["sha256"] == hashlib.sha256(Path("app").read_bytes()).hexdigest()
    elf = app["elf"]
    assert (elf["build_id"], elf["run_paths"]) == ("abcd", ["/opt/none"])
    assert (elf["needed"], elf["stripped"]) == (["libgone.so", "libc.so.6"], False)
    paths = {library["name"]: library["path"] for library in app["libraries"]}
    assert paths["libgone.so"] is None
    assert Path(paths["libc.so.6"]).is_file()
    assert (cut["elf"], text["elf"], text["libraries"]) == (None, None, None)


def test_nothing_is_overwritten_and_a_missing_file_loses_nothing_else():
    for folder in ("a", "b"):
        Path(folder).mkdir()
        Path(folder, "in.txt").write_text(folder)
    argv = ("provenance", "--output=p", "--file=a/in.txt", "--file=b/in.txt")
    cli(*argv)
    assert "gone: No such file" in cli(*argv, "--file=gone", status=2).stderr
    for folder in map(Path, ("p", "p.2")):
        saved = json.loads((folder / "provenance.json").read_text())
        assert [(folder / file["copy"]).read_text() for file in saved["files"]] == ["a", "b"]
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    cli("provenance")  # on a laptop, where a script under `set -e` must go on
    assert len(list(Path().glob("provenance-*/provenance.json"))) == 1


@pytest.mark.root
def test_the_jobs_user_writes_it_and_no_secret_is_in_it(node):
    (home := node.folder / "home").mkdir()
    shutil.chown(home, "nobody")
    gpuhooks = node.installation.gpuhooks
    (home / "job.sh").write_text(f"cd; export HF_TOKEN=made-up-value\n{gpuhooks} provenance\n")
    env = {"HOME": str(home), "XDG_STATE_HOME": "", "COPY": "x,made-up-value", "THREADS": "8"}
    done = node.cli(
        "run", "--simulate=a100", "--json", "sh", home / "job.sh", user="nobody", env=env
    )
    (folder,) = map(Path, json.loads(done.stdout)["provenance"])
    assert (folder.parent, {path.owner() for path in folder.iterdir()}) == (home, {"nobody"})
    assert "export HF_TOKEN=***\n" in (folder / "job-script").read_text()
    saved = json.loads((folder / "provenance.json").read_text())["environment"]
    assert [saved[name] for name in ("HF_TOKEN", "COPY", "THREADS")] == ["***", "x,***", "8"]
