"""From the hooks to `usage`: profiles, running jobs, and a user's own view."""

import json

import pytest

from gpuhooks.cli.main import main
from support.ledgers import being, picked
from support.site import until

pytestmark = [pytest.mark.slow, pytest.mark.root]
PROFILES = {"eco": {"clock": 1320}, "cool": {"power": 400}, "unfit": {"power": 5000}}


def test_profiles_running_jobs_and_a_users_own_view(node, capsys):
    (archive := node.folder / "archive").mkdir()
    archive.chmod(0o1777)
    node.configure(
        paths={"archive": str(archive)},
        profiles=PROFILES,
        baseline=[{"profile": "cool"}],
        rules=[{"match": {}, "allow": {"clock": True, "power": True, "profiles": True}}],
    )

    def usage(line="", status=0):
        options = f"--root {node.folder} --config {node.config_path} --json --sort name {line}"
        assert main(["usage", "--by", "job,profile,clock", *options.split()]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if out else err

    jobs = {
        7: ("nobody", "gpu-profile=ECO"),
        8: ("daemon", "gpu-profile=unfit gpu-optional"),
        9: ("nobody", "gpu-profile=eco gpu-clock=705 gpu-power=300"),
    }
    for gpu, (job, (user, request)) in enumerate(jobs.items()):
        node.prolog(job, str(gpu), request, user=user)
    (snapshot,) = until(lambda: list(archive.glob("snapshots/*.json")), "the snapshot", 60)
    until(lambda: len(usage("--running")["rows"]) == 3, "all the jobs", 60)
    assert "no job has ended" in usage(status=1)
    stale = snapshot.read_bytes()
    usage("--mine --running")  # for its imports
    with being("daemon"):
        until(lambda: usage("--running")["rows"], "the user's copy", 60)
        assert picked(usage("--running"), "job_id", "state", "end") == [("8", "RUNNING", None)]

    for job, (user, _) in jobs.items():
        node.epilog(job, str(job - 7), user=user)
    node.assert_at_rest()
    everyones = usage()
    assert picked(everyones, "job_id", "profile", "clock") == [
        ("7", "cool + eco", "1320"),
        ("8", "cool", "unlocked"),
        ("9", "(none)", "705"),
    ]
    snapshot.write_bytes(stale)
    assert usage("--running")["rows"] == everyones["rows"]
    used = node.report(7)["efficiency"]
    for name in ("gpu_util_pct", "gpu_memory_pct"):
        assert everyones["rows"][0][name] == pytest.approx(used[name], abs=0.1)

    with being("nobody"):
        own = usage()
        assert "other users' jobs" in usage("--user daemon", 1)
        assert "is for root" in usage(f"--ledger {archive}/ledger", 1)
    assert (own["scope"], own["rows"]) == ("own", everyones["rows"][::2])
