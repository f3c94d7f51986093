"""gpuhooks run: the hooks around one command, with no Slurm."""

import ctypes.util
import json
import os
import shutil
import signal
import stat
import subprocess

import psutil
import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.slurm.membership import RUN_EPILOG_NAME, Snapshot
from support.installation import Installation
from support.site import kinds, until

SIMULATE = ("run", "--simulate", "4xh100")
DESIGN_KEYS = {
    "report": "format cluster job_id attempt complete simulated exit_code exit_signal energy_j "
    "gpus processes findings",
    "gpus": "node uuid util_mean_pct memory_peak_mib sm_clock_mean_mhz energy_j energy_method "
    "energy_scope settings",
    "processes": "node pid name gpus gpu_memory_peak_mib cpu_s rss_peak_mib",
}


def run(node, *argv, **options):
    return node.cli(*SIMULATE, *argv, **{"check": False, **options})


def test_a_run_is_set_measured_reported_and_kept(node):
    gpuhooks = node.installation.gpuhooks
    script = f"{gpuhooks} simulate load --gpu 1 --seconds 1.5 --memory 1000; exit 3"
    done = run(node, "--gpus=1,2", "--gpu-clock=1040", "--gpu-sample=100ms", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (3, "")
    assert "becomes 1035 MHz" in done.stderr
    page = node.cli("report").stdout
    assert page in done.stderr
    assert "exit 3  [SIMULATED GPUs]" in page
    assert "clock    1040   1035 MHz  1035 MHz mean  done" in page
    assert "█" in page
    assert max(map(len, page.split("Notice")[0].splitlines())) <= 80

    report = json.loads(node.cli("report", "--json").stdout)
    idle, busy = report["gpus"]
    loader, *others = report["processes"]
    for part, found in (("report", report), ("gpus", busy), ("processes", loader)):
        assert set(DESIGN_KEYS[part].split()) <= set(found)
    assert (loader["gpus"], loader["gpu_memory_peak_mib"]) == ([busy["uuid"]], 1000)
    assert loader["gpu_util_mean_pct"] > 40  # its last window may hold its end
    assert {process["name"] for process in others} <= {"sh"}
    # At 1035 MHz the model draws 104 W idle, and 341 W more under load.
    assert idle["energy_j"] == pytest.approx(104 * report["duration_s"], rel=0.15)
    assert 0.8 * 1.5 < (busy["energy_j"] - idle["energy_j"]) / 341 < report["duration_s"]
    assert (busy["memory_peak_mib"], kinds(report) - {"gap"}) == (1008, {"idle"})
    (folder,) = (node.folder / "xdg/gpuhooks").iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.root
def test_an_ordinary_users_records_go_under_their_state_folder(node):
    (home := node.folder / "home").mkdir()
    shutil.chown(home, "nobody")
    env = {"HOME": str(home), "XDG_STATE_HOME": ""}
    assert run(node, "--gpu-power=300", "true", user="nobody", env=env).returncode == 0
    assert len(list(home.glob(".local/state/gpuhooks/*/run-*/*/summary.json"))) == 1
    assert "300 W" in node.cli("report", user="nobody", env=env).stdout


def test_without_the_right_to_set_a_request_is_refused(node):
    node.sim().set_faults(Fault("*Set*", "error", code=4))
    node.prolog(7, "0", "gpu-clock=1320")
    assert "only root can change" in node.task_prolog(7, status=1)
    node.epilog(7)
    node.assert_at_rest()


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="there is a driver")
def test_with_no_driver_it_says_so_in_one_line(node):
    node.config_path.unlink()
    done = node.cli("run", "touch", node.folder / "ran", check=False)
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1
    assert "no usable GPU driver" in done.stderr
    assert "--simulate" in done.stderr
    assert not (node.folder / "ran").exists()
    node.assert_at_rest()


@pytest.mark.parametrize(
    ("argv", "code", "message"),
    [
        (["--gpu-clock=fast", "true"], 2, "gpu-clock"),
        (["--gpus=7", "true"], 2, "'7' names no single GPU; this node has 0, 1, 2, 3"),
        (["--simulate=4xh900", "true"], 2, "h100"),
        (["--"], 2, "give a command"),
        (["--gpu-power=900", "true"], 1, "200-700 W"),
        (["no-such-command"], 127, "no-such-command: No such file"),
        (["sh", "-c", "kill -9 $$"], 137, "SIGKILL"),
    ],
)
def test_exit_codes_and_messages(node, argv, code, message):
    done = run(node, *argv)
    assert done.returncode == code
    assert message in done.stderr


def started_run(node, *argv):
    """Start a run whose command has begun, and would go on for long."""
    env = {**node.env, "SLURMD_NODENAME": "n1", "PATH": os.defpath, "TMPDIR": node.folder}
    env["XDG_STATE_HOME"] = node.folder / "xdg"
    command = [node.installation.gpuhooks, "run", *argv, "sh", "-c", "echo $$; exec sleep 600"]
    process = subprocess.Popen(
        command,
        env=env,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    return process, int(process.stdout.readline())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_command_and_the_gpus_are_put_back(node, number):
    process, _ = started_run(node, "--simulate=h100", "--gpu-clock=1320")
    with process:
        process.send_signal(number)
        assert process.wait() == 128 + number
    report = json.loads(node.cli("report", "--json").stdout)
    assert report["exit_signal"] == number
    assert report["gpus"][0]["settings"]["clock"]["restore"] == "done"
    until(lambda: not node.processes(), "the sampler to end")
    assert not list(node.folder.glob("gpuhooks-*"))


@pytest.mark.root
def test_after_a_kill_the_sampler_puts_the_gpus_back_and_ends(node):
    process, command = started_run(node, "--gpus=1", "--gpu-clock=1320")
    assert node.changed() == {0: {"clock": [1320, 1320]}}
    with process:
        process.kill()
        os.kill(command, signal.SIGKILL)
    node.assert_at_rest()
    assert not json.loads(node.cli("report", "--json").stdout)["complete"]


@pytest.mark.root
def test_a_run_by_root_never_disturbs_a_slurm_job(node):
    node.prolog(7, "0", "gpu-clock=1320")
    assert node.cli("run", "true").returncode == 0
    refused = node.cli("run", "--gpus=1", "--gpu-clock=900", "true", check=False)
    assert (refused.returncode, "shares its GPU" in refused.stderr) == (1, True)
    assert node.changed() == {0: {"clock": [1320, 1320]}}
    assert len(node.sim().writes()) == 1
    node.epilog(7)
    assert "drift" not in kinds(node.report(7))


def test_json_has_standard_output_to_itself(node):
    done = run(node, "--json", "echo", "hello")
    assert (json.loads(done.stdout)["name"], done.stderr) == ("echo", "hello\n")


def test_an_orphan_is_still_the_jobs(node):
    gpuhooks = node.installation.gpuhooks
    orphan = f"(setsid {gpuhooks} simulate load --seconds 1 &) | cat"
    done = run(node, "--json", "--gpus=0", "--gpu-sample=0.1", "sh", "-c", orphan)
    report = json.loads(done.stdout)
    assert report["processes"][0]["gpus"] == [report["gpus"][0]["uuid"]]
    assert "foreign" not in kinds(report)


def test_the_forks_that_end_a_run_are_not_its_processes_and_its_command_cannot_pass_for_one():
    script = "printf $0 >/proc/$$/comm; (printf $1 >/proc/self/comm; echo; read end); :"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    for runners_name, is_its in (("gpuhooks", True), (RUN_EPILOG_NAME, False)):
        argv = ["sh", "-c", script, runners_name, RUN_EPILOG_NAME]
        with subprocess.Popen(argv, **pipes) as runner:
            runner.stdout.readline()
            (child,) = psutil.Process(runner.pid).children()
            assert bool(Snapshot({runner.pid: "7"}).owner(child.pid)) == is_its


def test_a_helpers_crash_is_printed_before_the_runs_log_is_removed(node):
    (folder := node.folder / "broken").mkdir()
    broken = Installation(folder)
    with open(broken.lib / "gpuhooks/node/capture/processes.py", "a") as source:
        source.write("JobProcesses.sample = lambda *_: {}['in the sampler']\n")
    with open(broken.lib / "gpuhooks/node/filing/step.py", "a") as source:
        source.write("Filing._take_in = lambda *_: {}['in the filing']\n")
    argv = [broken.gpuhooks, *SIMULATE, "--gpu-sample=0.1", "sh", "-c", "sleep 2; exit 3"]
    env = {**os.environ, **node.env, "TMPDIR": str(node.folder)}
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert done.returncode == 3
    for helper in ("sampler", "filing"):
        assert f"internal error in the {helper}:\nTraceback" in done.stderr
        assert f"KeyError: 'in the {helper}'" in done.stderr
    assert not list(node.folder.glob("gpuhooks-*"))
