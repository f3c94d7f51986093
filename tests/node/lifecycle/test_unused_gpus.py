"""`idle.warn_unused_after`: who is warned, with the real sampler and helper."""

import pytest

from gpuhooks.node.lifecycle import idle
from gpuhooks.policy.plan import Policing
from support.replay import Replay

_RUNNING = "7|7|RUNNING|None|n1|10:00|normal"


@pytest.fixture
def replay(tmp_path, monkeypatch):
    with Replay(tmp_path, "4xh100") as replay:
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        monkeypatch.setattr(idle, "boot_time", lambda: replay.now)
        (config := tmp_path / "gpuhooks.yaml").write_text("mode: enforce\n")
        replay.site.config_path = str(config)
        yield replay


def start(replay, working, **policing):
    claim = replay.start(7, range(4), policing=Policing(idle_unused_s=0.1, **policing))
    for index in range(4):
        replay.show(index, util=90 * (index < working), memory={replay.pids[7][0]: 500})
    replay.run(2)
    return claim


def told(replay, claim, tmp_path, *answers):
    """Run the helper. squeue gives these answers in turn, and then knows no such job."""
    (queue := tmp_path / "queue").write_text("".join(f"{answer}\n" for answer in answers))
    (calls := tmp_path / "calls").write_text("")
    scripts = {
        "squeue": f"""line=$(head -1 {queue}); sed -i 1d {queue}; [ "$line" != down ] ||
            {{ echo 'Unable to contact slurm controller' >&2; exit 1; }}; printf %s "$line" """,
        "scontrol": f'echo "$3" >>{calls}',
        "scancel": f"echo scancel >>{calls}",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    idle.run(replay.layout, claim.id)
    return calls.read_text().splitlines()


def test_a_job_that_uses_one_gpu_of_four_is_warned_once_and_not_cancelled(replay, tmp_path):
    claim = start(replay, 1, idle_warn_s=0.1, idle_cancel_s=0.2)
    assert replay.helpers.count(("idle", claim.id)) == 1
    (warning,) = told(replay, claim, tmp_path, "down", *[_RUNNING] * 3)
    assert warning.startswith("gpuhooks: job 7 has left 3 of its 4 GPUs on n1 unused for 0.1 s")
    assert told(replay, claim, tmp_path, _RUNNING) == []


def test_half_is_not_most_and_a_hidden_gpu_is_not_the_jobs(replay):
    claim = start(replay, 2)
    for gpu in replay.sampler._jobs[claim.id].summary.gpus[2:]:
        gpu.withheld = True
    replay.show(1)
    replay.run(2)
    assert ("idle", claim.id) not in replay.helpers


def test_a_job_that_is_wholly_idle_gets_only_the_warning_for_that(replay, tmp_path):
    (warning,) = told(replay, start(replay, 0, idle_warn_s=1), tmp_path, *[_RUNNING] * 3)
    assert "have been idle" in warning


@pytest.mark.parametrize("doubt", ["exempt", "suspended", "just resumed", "Prolog", "stale"])
def test_doubt_spares_it(replay, tmp_path, doubt):
    claim = start(replay, 1, idle_exempt_qos=["norm*"] * (doubt == "exempt"))
    suspended = _RUNNING.replace("RUNNING", "SUSPENDED")
    answers = {
        "suspended": [suspended],
        "just resumed": [suspended, _RUNNING],
        "Prolog": [_RUNNING.replace("None", "Prolog")],
    }
    replay.now += 60 * (doubt == "stale")
    assert told(replay, claim, tmp_path, *answers.get(doubt, [_RUNNING])) == []
