"""gpuhooks sweep submit with no Slurm. With it, see test_slurm_study.py."""

import json
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from gpuhooks.slurm import sbatch
from support.site import until
from support.study import FIXTURES, cli, cli_json

SUBMIT = ("sweep", "submit", "--simulate=a100")


@pytest.fixture(autouse=True)
def job_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.sh").write_text("#!/bin/sh\ntrue\n")


def planned(*options):
    commands = cli(*SUBMIT, "--dry-run", *options, "job.sh").stdout.splitlines()
    return [" ".join(re.findall(r"--gpu-\w+=(\S+)", command)) for command in commands]


def test_each_round_has_every_setting_in_an_order_of_its_own():
    options = ("--gpu-clock=705:1410:105", "--repeat=3", "--seed=1")
    runs = planned(*options)
    rounds = [tuple(map(int, runs[at : at + 8])) for at in (0, 8, 16)]
    assert all(sorted(each) == [*range(705, 1336, 105), 1410] for each in rounds)
    assert (len(runs), len(set(rounds)), planned(*options)) == (24, 3, runs)
    both = planned("--gpu-clock=1.005GHz,1410", "--gpu-power=100%:50%:50%")
    assert sorted(both) == ["1005 100%", "1005 50%", "1410 100%", "1410 50%"]
    assert not Path("sweep-job").exists()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["job.sh", "--gpu-clock=900"], "before the script's name"),
        (["--gpu-clock=900"], "name the job script"),
        (["--gpu-clock=900", "gone.sh"], "gone.sh: no such script"),
        (["--gpu-clock=705:1410", "job.sh"], "is not FROM:TO:STEP"),
        (["--gpu-clock=705:105:1410", "job.sh"], "passes its end"),
        (["--gpu-clock=705:1410:0", "job.sh"], "above 0"),
        (["--gpu-clock=705-1410", "job.sh"], "is not one clock"),
        (["--gpu-clock=705:default:105", "job.sh"], "not in a range"),
        (["--gpu-clock=705,Auto", "job.sh"], "a sweep compares fixed settings"),
        (["--gpu-mem-clock=default", "job.sh"], "only --gpu-clock takes default"),
        (["--gpu-clock=1:4000:1", "--gpu-mem-clock=1:4000:1", "job.sh"], "over the 5000"),
        (["--gpu-power=200,70%", "job.sh"], "all as percentages"),
        (["--gpu-power=200", "--repeat=9999", "job.sh"], "over the 5000"),
    ],
)
def test_mistakes(argv, message):
    assert message in cli(*SUBMIT, *argv, status=2).stderr


@pytest.mark.parametrize(
    ("lines", "comment"),
    [
        ("#SBATCH --comment=a\n\n  # why\n#SBATCH -N2 --comm 'b c' # --comment=d", "b c"),
        ('#SBATCH --comment="say \\"x\\""', 'say "x"'),
        ("##SBATCH --comment=a\necho\n#SBATCH --comment=b", None),
    ],
)
def test_a_scripts_comment_is_read_as_sbatch_reads_it(lines, comment):
    assert sbatch.option(sbatch.directives(f"#!/bin/sh\n{lines}"), "--comment", "--com") == comment


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_and_runs_only_what_is_not_done():
    Path("job.sh").write_text(
        '#!/bin/sh\necho "$GPUHOOKS_SWEEP_RUN" >>ran\n'
        "case $(wc -l <ran) in 1) exit 3 ;; 3) exec sleep 600 ;; esac\n"
    )
    argv = (*SUBMIT, "--gpu-clock=705,1005,1410", "--json", "job.sh")
    with subprocess.Popen(
        [sys.executable, "-m", "gpuhooks", *argv],
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            until(
                lambda: Path("ran").exists() and Path("ran").read_text().count("\n") == 3,
                "run 3",
                90,
            )
            assert "another `sweep submit`" in cli(*argv, status=1).stderr
        finally:
            process.send_signal(signal.SIGINT)
        assert "the same command resumes" in process.communicate()[1]
    assert process.returncode == 130

    done = cli(*argv)
    assert [run["outcome"] for run in json.loads(done.stdout)["runs"]] == ["done"] * 3
    assert "2/2" in done.stderr
    failed, _, interrupted, *again = Path("ran").read_text().split()
    assert again == [failed, interrupted]
    assert cli_json("sweep", "report", "sweep-job")["runs"] == 3
    Path("job.sh").write_text("#!/bin/sh\nfalse\n")
    assert "an earlier version of the script" in cli(*argv, status=2).stderr


def test_a_warm_up_run_an_unlocked_clock_and_a_memory_clock():
    Path("job.sh").write_text('#!/bin/sh\necho "$GPUHOOKS_SWEEP_RUN" >>ran\n')
    argv = (*SUBMIT, "--gpu-clock=default,705", "--gpu-mem-clock=405", "--warm-up", "job.sh")
    assert len(json.loads(cli(*argv[:2], "--json", *argv[2:]).stdout)["runs"]) == 2
    assert "2 runs, 0 to start\n" in cli(*argv).stderr
    first, *others = Path("ran").read_text().split()
    assert first == "default-405MHzmemory-warm-up"
    assert sorted(others) == ["705MHz-405MHzmemory-1", "default-405MHzmemory-1"]
    study = cli_json("sweep", "report", "sweep-job")
    assert (study["runs"], study["spoiled"]) == (2, [])
    assert [warning for warning in study["warnings"] if "on the edge" not in warning] == []
    assert study["reference"]["setting"] == "default, 405 MHz memory"
    gpu = cli_json("report", study["reference"]["job_ids"][0])["gpus"][0]
    assert [(e["clock_mhz"], e["mem_clock_mhz"]) for e in gpu["timeline"]] == [(None, 405)]
    again = cli(*argv[:2], "--dry-run", "--repeat=2", *argv[2:]).stdout
    assert len(again.splitlines()) == 3  # The GPUs may have gone cold.


def test_a_sweep_of_format_1_resumes():
    Path("sweep-true").mkdir()
    old = json.loads((FIXTURES / "sweep.json").read_text())
    old |= {"command": ["true"], "where": "local", "options": ["--simulate=a100"]}
    Path("sweep-true/sweep.json").write_text(json.dumps(old))
    done = cli(*SUBMIT, "--json", "--gpu-clock=1005,1410", "true")
    assert [run["job_id"][:3] for run in json.loads(done.stdout)["runs"]] == ["7", "run"]


def test_a_script_edited_in_mid_sweep_stops_it():
    Path("job.sh").write_text("#!/bin/sh\necho >>ran; echo '# edited' >>job.sh; exit\n")
    stopped = cli(*SUBMIT, "--gpu-clock=705,1410", "job.sh", status=1).stderr
    assert ("job.sh has changed" in stopped, Path("ran").read_text()) == (True, "\n")
    Path("job.sh").write_text(Path("sweep-job/job-script").read_text())
    assert "2 runs, 1 to start" in cli(*SUBMIT, "--gpu-clock=705,1410", "job.sh").stderr


def test_a_sweep_with_no_success_starts_anew():
    failed = cli(*SUBMIT, "--gpu-power=900", "job.sh", status=1).stderr
    assert "900 W: gpu-power=900 is refused" in failed
    Path("job.sh").write_text("# mended\n")
    cli(*SUBMIT, "--gpu-power=300", "job.sh")
    assert [s["setting"] for s in cli_json("sweep", "report", "sweep-job")["settings"]] == ["300 W"]


def test_the_copy_of_a_private_script_is_private():
    Path("job.sh").write_text("#!/bin/sh\nTOKEN=made-up\n")
    cli("sweep", "submit", "--simulate=a100", "--gpu-clock=1005", "job.sh")
    assert stat.S_IMODE(Path("sweep-job/job-script").stat().st_mode) == 0o600


@pytest.mark.parametrize("setting", ["--gpu-clock=default", "--gpu-power=300"])
def test_a_run_that_locks_no_clock_declines_the_sites_auto(setting):
    Path("site.yaml").write_text(
        "rules: [{match: {}, defaults: {clock: auto}, allow: {power: true}}]"
    )
    site = ("--simulate=h100", "--config=site.yaml")
    (run,) = json.loads(cli("sweep", "submit", *site, "--json", setting, "job.sh").stdout)["runs"]
    assert "clock" not in cli_json("report", run["job_id"])["gpus"][0]["settings"]
    assert cli_json("sweep", "report", "sweep-job")["spoiled"] == []

    # The same job outside the sweep is governed, and can't stand in for that run.
    governed = json.loads(cli("run", *site, "--json", "--", "true").stdout)["job_id"]
    listed = Path("sweep-job/sweep.json")
    listed.write_text(listed.read_text().replace(run["job_id"], governed))
    assert "it ran with gpu-clock=auto" in cli("sweep", "report", "sweep-job", status=1).stdout
