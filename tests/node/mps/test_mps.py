"""gpu-mps and gres/mps through the launchers, on the simulator's control daemon."""

import json
import os
import select
import shutil
import stat
import subprocess
from pathlib import Path

import psutil
import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.node.mps.daemon import load_state
from gpuhooks.system.layout import Layout
from support.cluster import SLOWNESS
from support.mps import (
    EXCLUSIVE,
    PERCENTAGE,
    PID_FILE,
    PIPES,
    TEN,
    assert_no_mps,
    client,
    control,
    daemons,
    exports,
    pipes_of,
    served,
)
from support.paths import DATA
from support.site import as_user, kinds, said, until

pytestmark = pytest.mark.slow


@pytest.fixture
def node(node):
    node.set_gres(extra_lines="Name=mps Count=400", extra_gres=",mps:400")
    node.configure(capture={"interval": "2s"})
    return node


def test_each_job_has_its_own_daemon_and_may_quit_it(node):
    node.prolog(7, "0,2", "gpu-mps")
    node.prolog(8, "1", "gpu-mps")
    env, second = exports(node.task_prolog(7, "0,2")), pipes_of(node, 8, "1")
    first = Path(env[PIPES])
    assert first != second
    assert first.parent == Path(node.layout().mps)
    assert served(node, env)["uuids"] == [node.uuid(0), node.uuid(2)]
    assert served(node, {PIPES: second})["uuids"] == [node.uuid(1)]
    assert node.changed() == {0: EXCLUSIVE, 1: EXCLUSIVE, 2: EXCLUSIVE}

    node.epilog(7, "0,2")
    assert list(daemons(node)) == list(daemons(node, "--server")) == [second]
    assert node.changed() == {1: EXCLUSIVE}

    control(node, second, say="quit")  # as scripts written for other sites do
    until(lambda: not daemons(node), "it to quit")
    assert (node.cli("recover").stdout.count("MPS"), daemons(node)) == (0, {})
    node.epilog(8, "1")
    assert_no_mps(node)
    node.assert_at_rest()


@pytest.mark.root
def test_a_private_daemon_is_its_users_and_root_believes_nothing_in_its_folder(node):
    node.sim().set_faults(Fault("mps", "ignore"))
    node.prolog(7, "0", "gpu-mps", user="nobody")
    pipes = pipes_of(node, 7, user="nobody")
    assert daemons(node)[pipes].username() == "nobody"
    assert (pipes / "control").stat().st_mode & stat.S_IWOTH
    assert served(node, {PIPES: pipes}, "nobody")
    assert not served(node, {PIPES: pipes}, "daemon")

    (kept := node.folder / "kept").mkdir()
    (kept / "file").touch()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as bystander:
        script = f"echo {bystander.pid} >{PID_FILE}; ln -s {kept} link; mkdir -p a/b; chmod 0 a"
        subprocess.run(["sh", "-ec", script], cwd=pipes, check=True, **as_user("nobody"))
        node.epilog(7)  # the daemon ignores `quit`
        assert_no_mps(node)
    assert (bystander.returncode, os.listdir(kept)) == (0, ["file"])
    node.assert_at_rest()


@pytest.mark.root
def test_a_gpus_daemon_lasts_from_its_first_job_to_its_last_and_serves_one_user_at_a_time(node):
    jobs = {7: ("0", "nobody"), 8: ("0", "daemon"), 9: ("3", "daemon")}
    told = {}
    for job, (gpu, user) in jobs.items():
        node.prolog(job, gpu, user=user, **TEN)
        told[job] = node.task_prolog(job, gpu, user=user, **TEN)
    env = {job: exports(output) for job, output in told.items()}
    assert [job for job in jobs if "one user at a time" in told[job]] == [8]
    assert PERCENTAGE not in "".join(told.values())
    assert env[7][PIPES] == env[8][PIPES] != env[9][PIPES]
    before = daemons(node)
    assert [PERCENTAGE in daemon.environ() for daemon in before.values()] == [False, False]
    assert node.changed() == {0: EXCLUSIVE, 3: EXCLUSIVE}
    assert served(node, env[9], "daemon")["uuids"] == [node.uuid(3)]
    assert not served(node, env[9], "nobody")

    with client(node, {**env[7], **TEN}, "nobody") as first:
        assert json.loads(first.stdout.readline())["sms"] == 12
        with client(node, env[8], "daemon") as second:
            assert not select.select([second.stdout], [], [], 0.3)[0]
            first.stdin.close()
            assert psutil.Process(json.loads(second.stdout.readline())["server"]).uids().real == 1

    node.epilog(7, "0")
    assert not served(node, env[7], "nobody")
    assert (daemons(node), node.changed()) == (before, {0: EXCLUSIVE, 3: EXCLUSIVE})
    node.epilog(8, "0")
    assert (list(daemons(node)), node.changed()) == ([Path(env[9][PIPES])], {3: EXCLUSIVE})
    node.epilog(9, "3")
    assert_no_mps(node)
    node.assert_at_rest()
    report = node.report(8)
    setting = report["gpus"][0]["settings"]["compute_mode"]
    assert (setting["applied"]["mode"], setting["restore"]) == ("exclusive", "done")
    assert not kinds(report) & {"drift", "fault", "foreign", "leftover"}


def test_each_task_of_a_job_on_two_shared_gpus_gets_its_own_daemon_and_another_job_none(node):
    node.prolog(7, "1,2", **TEN)
    assert "shown only its first GPU" in node.task_prolog(7, "1,2")
    for minor in (1, 2):
        assert served(node, exports(node.task_prolog(7, minor)))["uuids"] == [node.uuid(minor)]

    # A job that gets no daemon must not be locked out of its GPU.
    node.configure(mps={"gres": False})
    node.prolog(8, "1", **TEN)
    assert ("MPS" in node.task_prolog(8, "1"), node.changed()) == (False, {2: EXCLUSIVE})
    node.epilog(7)
    assert_no_mps(node)


def test_a_shared_mig_slice_has_its_own_daemon_and_its_card_is_left_alone(node):
    node.configure(simulate="a100:1g.5gb+3g.20gb")
    small, large = (node.sim().uuid("MIG", 0, number) for number in (1, 2))
    node.prolog(7, "0", CUDA_VISIBLE_DEVICES=small, **TEN)
    node.prolog(8, "1", CUDA_VISIBLE_DEVICES=large)
    env = exports(node.task_prolog(7, "0", CUDA_VISIBLE_DEVICES=small))
    assert (served(node, env)["uuids"], node.written()) == ([small], set())


@pytest.mark.parametrize(
    ("config", "notice"),
    [
        ({"mps": {"compute_mode": "leave"}}, None),
        ({"mode": "observe"}, "is not applied: gpuhooks is in observe mode"),
    ],
)
def test_a_site_that_wants_its_gpus_left_alone_sees_no_setter(node, config, notice):
    node.configure(**config)
    with node.sim().changing(node.index(0)) as state:
        state.persistence = 0
    node.prolog(7, "0", **TEN)
    output = node.task_prolog(7, **TEN)
    assert (PIPES in output, len(daemons(node))) == (notice is None,) * 2
    assert notice in output if notice else "print" not in output
    node.epilog(7)
    assert node.written() == set()
    assert_no_mps(node)


def test_run_gives_a_private_daemon_and_calls_no_setter_if_told_to_leave_the_mode(node):
    node.configure(mps={"compute_mode": "leave"})
    with node.sim().changing(0) as state:
        state.persistence = 0
    script = f'test -S "${PIPES}/control" && test ! -e "$GPUHOOKS_SIMULATOR/writes.log"'
    node.cli("run", "--gpus", "0", "--gpu-mps", "--", "sh", "-c", script)
    assert node.written() == set()
    assert_no_mps(node)


@pytest.mark.parametrize(
    ("effect", "comment", "more"), [("error", "gpu-mps", {}), ("missing", None, TEN)]
)
def test_a_daemon_that_does_not_answer_stops_the_job_and_leaves_nothing(
    node, effect, comment, more
):
    node.sim().set_faults(Fault("mps", effect))
    node.prolog(7, "0", comment, **more)
    assert "mps is refused: the MPS daemon did not" in node.task_prolog(7, status=1)
    assert node.changed() == {}
    assert_no_mps(node)


def test_an_optional_daemon_that_fails_leaves_the_gpu_usable(node):
    node.sim().set_faults(Fault("mps", "error"))
    node.prolog(7, "0", "gpu-mps gpu-optional gpu-power=300")
    output = node.task_prolog(7)
    assert "gpu-mps is not applied" in output
    assert PIPES not in output
    assert node.changed() == {0: {"power": 300}}


def test_a_daemon_that_dies_is_replaced_and_one_that_cannot_be_gives_the_mode_back(node):
    with node.sim().changing(node.index(0)) as state:
        state.compute_mode = 2
    node.prolog(7, "0", **TEN)
    pipes = pipes_of(node, 7)
    daemons(node)[pipes].kill()
    until(lambda: any(e["event"] == "mps_repaired" for e in node.events()), "the sampler to notice")
    until(lambda: not node.processes("recover"), "the repair to end")
    assert (control(node, pipes)[0], node.changed()) == (0, {0: EXCLUSIVE})

    node.sim().set_faults(Fault("mps", "error"))
    daemons(node)[pipes].kill()
    until(lambda: node.cli("recover") and node.changed() == {0: {"compute_mode": 2}}, "the mode")
    node.epilog(7)
    assert_no_mps(node)
    faults = said(node.report(7), "fault")
    assert "died, and was started again" in faults
    assert "later processes run without MPS" in faults


def test_under_off_a_dead_daemon_is_not_replaced_and_its_job_is_not_locked_out(node):
    node.prolog(7, "0", **TEN)
    node.configure(mode="off")
    node.cli("recover")
    assert node.changed() == {0: EXCLUSIVE}
    daemons(node)[pipes_of(node, 7)].kill()
    until(lambda: node.changed() == {}, "exclusive mode to end")
    assert daemons(node) == {}
    node.epilog(7)
    assert "without MPS: gpuhooks is in off mode" in said(node.report(7), "fault")


def test_the_next_job_replaces_a_frozen_daemon_and_spares_its_server_until_the_end(node):
    node.configure(deadline=f"{15 * SLOWNESS:g}s")
    node.prolog(7, "0", **TEN)
    pipes = pipes_of(node, 7)
    server = psutil.Process(served(node, {PIPES: pipes})["server"])
    daemons(node)[pipes].suspend()
    node.prolog(8, "0", **TEN)
    assert (control(node, pipes_of(node, 8))[0], node.changed()) == (0, {})
    assert daemons(node, "--server") == {pipes: server}
    server.suspend()
    assert node.epilog(7) == node.epilog(8) == ""
    assert_no_mps(node)
    assert "died or hung" in said(node.report(7), "fault")


def test_a_whole_gpu_job_inherits_no_daemon(node):
    """None of these Epilogs comes."""
    node.prolog(6, "0", "gpu-mps")
    node.prolog(8, "0", **TEN)
    env = exports(node.task_prolog(8))
    assert list(daemons(node)) == [Path(env[PIPES])]
    assert served(node, env)
    node.prolog(9, "0", "gpu-mps")
    assert list(daemons(node)) == [pipes_of(node, 9)]
    assert daemons(node, "--server") == {}

    node.prolog(10, "0", "gpu-power=300")
    assert_no_mps(node)
    assert node.changed() == {0: {"power": 300}}
    # Nor through sbatch, which passes on the variables of the job that it is run in.
    for _ in ("its first task", "later ones"):
        assert f"unset {PIPES}" in node.task_prolog(10, **{PIPES: env[PIPES]})
    node.epilog(10)
    node.assert_at_rest()


def test_daemons_whose_state_is_torn_or_was_never_kept_last_as_long_as_their_jobs(node):
    """The first release kept only the pipe folder, named after the claim."""
    node.prolog(7, "0", "gpu-mps")
    for job in (8, 9):
        node.prolog(job, "1", **TEN)
    states = Path(node.layout().private, "mps")
    (private,) = states.glob("7.*")
    private.unlink()
    next(states.glob("GPU-*")).write_text('{"format')
    before = daemons(node)
    node.epilog(8, "1")
    assert daemons(node) == before
    shutil.rmtree(states)
    node.epilog(7)
    assert list(daemons(node)) == [pipes_of(node, 9, "1")]
    node.epilog(9, "1")
    assert_no_mps(node)
    node.assert_at_rest()


def test_a_daemons_state_in_format_1_opens(tmp_path):
    layout = Layout(str(tmp_path), "n1")
    shutil.copytree(DATA / "mps-format-1", layout.mps_state)
    state = load_state(layout, "GPU-8e2f93f4")
    assert (state.claims, state.process) == (
        {"7.1281107": 1000, "8.1281342": 1001},
        [15215, 1281120],
    )


def test_the_simulated_daemon_answers_as_the_h100s_did(node):
    (pipes := node.folder / "pipes").mkdir()
    assert control(node, pipes, say="ps") == (1, "", "Cannot find MPS control daemon process\n")
    script = node.installation.lib / "gpuhooks/hardware/simulator/mps_control.py"
    env = {PIPES: str(pipes), "CUDA_VISIBLE_DEVICES": node.uuid(2)}
    subprocess.run([node.installation.python, script, node.sim().folder, "-d"], env=env, check=True)
    assert control(node, pipes, "-d") == (1, "An instance of this daemon is already running\n", "")
    assert {path.name: stat.filemode(path.stat().st_mode) for path in pipes.iterdir()} == {
        "control": "srw-rw-rw-",
        "control_lock": "-rw-rw-rw-",
        "control_privileged": "srwxr-xr-x",
        "log": "prwxrwxrwx",
        PID_FILE: "-rw-rw-rw-",
    }
    with client(node, {**env, PERCENTAGE: 10}) as first:
        small = json.loads(first.stdout.readline())
        with client(node, {**env, PERCENTAGE: 50, "CUDA_VISIBLE_DEVICES": 0}) as second:
            large, server = json.loads(second.stdout.readline()), small["server"]
            assert (small["sms"], large) == (12, {**small, "sms": 66})
            assert control(node, pipes, say="get_server_list")[1] == f"{server}\n"
            listed = control(node, pipes, say=f"get_client_list {server}")[1]
            assert listed == f"{second.pid}\n{first.pid}\n"
            heading, row, _ = map(str.split, control(node, pipes, say="ps")[1].splitlines())
            assert heading == ["PID", "ID", "SERVER", "DEVICE", "NAMESPACE", "COMMAND"]
            assert row[:4] == [str(second.pid), "1", str(server), node.uuid(2)[:22]]
    on_gpu = node.sim().running(node.index(2))
    assert [(load.pid, load.memory_mib) for load in on_gpu] == [(server, 66)]
    assert control(node, pipes, say="quit")[0] == 0
    until(lambda: not node.processes(), "it to quit")
    assert node.sim().running(node.index(2)) == []
