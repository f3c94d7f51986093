"""gpuhooks doctor: each fault is found, with its fix, and looking changes nothing."""

import json
import os
import re
import shlex
import shutil
import subprocess
import time

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.hardware.simulator.physics import Load
from support import cluster, mounts, spank
from support.site import until

pytestmark = pytest.mark.slow

SETTINGS = ("clock", "mem_clock", "power", "compute_mode")


@pytest.fixture
def node(node):
    """In good health, and with a slurmd that says which release it is."""
    (node.folder / "archive").mkdir()
    (node.folder / "archive").chmod(0o1777)
    node.configure(paths={"archive": str(node.folder / "archive")})
    node.path = f"{node.folder}/sbin:{os.environ['PATH']}"
    set_release(node, "24.05.3")
    setup(node)
    return node


def setup(node, *options):
    """Through a wrapper, since conda's interpreters are group-writable, and so not trusted."""
    python = node.folder / "sbin/python"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(node.installation.python)} "$@"\n')
    python.chmod(0o755)
    node.cli("setup", node.hooks, "--python", python, *options)


def set_release(node, release):
    (node.folder / "sbin").mkdir(exist_ok=True)
    (node.folder / "sbin/slurmd").write_text(f"#!/bin/sh\necho slurm {release}\n")
    (node.folder / "sbin/slurmd").chmod(0o755)


def doctor(node, *options, **more):
    """What is not OK, but for the simulator's own warning, as 'level check: message | fix'."""
    done = node.cli("doctor", "--json", *options, env={"PATH": node.path}, check=False, **more)
    found = [r for r in json.loads(done.stdout) if r["level"] != "ok"]
    assert done.returncode == any(result["level"] == "fail" for result in found)
    assert all(result["fix"] for result in found)
    lines = ["{level} {check}: {message} | {fix}".format(**result) for result in found]
    return [line for line in lines if "SIMULATED" not in line]


def expect(found, *wanted):
    """Each of `wanted` is the start of a line and some of its words, and no line is left over."""
    assert len(found) == len(wanted), found
    for start, *words in wanted:
        assert any(line.startswith(start) and all(w in line for w in words) for line in found), (
            found
        )


def tree(folder):
    stats = {path: path.lstat() for path in folder.rglob("*") if path.name != "inits.log"}
    return {path: (s.st_mode, s.st_uid, s.st_mtime_ns) for path, s in stats.items()}


def edit_conf(node, old, new):
    path = node.folder / "slurm.conf"
    path.write_text(path.read_text().replace(old, new))


def test_a_healthy_node_passes_and_is_left_as_it_was(node):
    before = tree(node.folder)
    text = node.cli("doctor").stdout
    assert tree(node.folder) == before
    assert [line for line in text.splitlines() if not line.startswith("OK")] == [
        "WARN  driver: 4 SIMULATED GPUs",
        "      fix: for real ones, remove `simulate`",
    ]
    assert f"Slurm's GPU 0 is {node.uuid(0)} (minor 0, NVML index 1)" in text


@pytest.mark.root
def test_a_user_gets_what_can_be_checked_without_root(node):
    assert doctor(node, user="nobody") == []
    node.prolog(7)
    (node.hooks / "epilog").chmod(0o700)
    expect(doctor(node, user="nobody"), ("warn Epilog", "as root"), ("warn state", "as root"))
    assert doctor(node) == []
    done = node.cli("doctor", "--test-settings", 0, "--yes", user="nobody", check=False)
    assert "only root" in done.stderr


def test_hook_lines(node):
    theirs = shutil.copy("/bin/true", node.folder / "theirs")
    edit_conf(node, f"\nTaskProlog={node.hooks}/task-prolog", f"\nTaskProlog={theirs}")
    edit_conf(node, "TaskEpilog=", "#")
    edit_conf(node, f"Prolog={node.hooks}/prolog", f"Prolog={node.hooks}/epilog")
    edit_conf(node, "\nEpilog=", f"\nEpilog={theirs}\nEpilog=")
    common = [
        ("fail Prolog", "launcher of another hook"),
        ("fail TaskProlog", f"{theirs} is not a launcher", "gpuhooks enable"),
        ("warn TaskEpilog", "not in slurm.conf", "gpuhooks enable"),
    ]
    expect(doctor(node), *common, ("warn Epilog", "runs before ours", "gpuhooks enable"))
    set_release(node, "23.11.1")
    expect(doctor(node), *common, ("fail Epilog", f"{theirs} does not run", "gpuhooks enable"))


def test_a_later_line_overrides_ours_and_a_missing_script_is_a_failure(node):
    node.set_gres(extra_conf="TaskProlog=/bin/true")
    (node.hooks / "task-epilog").unlink()
    expect(
        doctor(node),
        ("fail TaskProlog", "not a launcher of ours"),
        ("fail TaskEpilog", "does not exist"),
    )


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("PrologFlags=Contain,DeferBatch\nPrologEpilogTimeout=9999", []),
        ("", [("fail PrologFlags", "heterogeneous", "set PrologFlags=Alloc,DeferBatch")]),
        ("PrologFlags=DeferBatch", [("fail PrologFlags", "heterogeneous", "=DeferBatch,Alloc")]),
        ("PrologFlags=X11", [("fail PrologFlags", "set PrologFlags=X11,DeferBatch")]),
        ("PrologFlags=X11\nPrologFlags=Alloc,DeferBatch", [("fail PrologFlags", "X11", "enable")]),
        ("PrologFlags=Serial\nPrologFlags=X11,DeferBatch", [("warn PrologFlags", "one line")]),
        (
            "PrologFlags=RunInJob,DeferBatch\nGpuFreqDef=high\nEpilogTimeout=5",
            [
                ("fail PrologFlags", "replace RunInJob with Contain"),
                ("fail GpuFreqDef", "remove it"),
                ("fail time-outs", "EpilogTimeout=5 would drain", "or more"),
            ],
        ),
    ],
)
def test_flags_and_time_outs(node, line, wanted):
    edit_conf(node, "PrologFlags=Alloc,DeferBatch", line)
    expect(doctor(node), *wanted)


def test_defer_batch_implies_alloc_from_26_05(node):
    edit_conf(node, "Alloc,DeferBatch", "DeferBatch")
    set_release(node, "26.05.0")
    assert doctor(node) == []
    set_release(node, "25.11.7")
    expect(doctor(node), ("fail PrologFlags", "=DeferBatch,Alloc"))


def test_the_config(node):
    node.cli("recover")  # leaves a last good config, so that the simulator stays in use
    paths = node.config["paths"]
    node.configure(paths=paths, admin_group="no-such-group")
    node.config_path.chmod(0o600)
    expect(doctor(node), ("fail config", "correct admin_group"), ("warn config", "chmod o+r"))
    node.config_path.chmod(0o666)
    expect(doctor(node), ("fail config", "not trusted", "chmod go-w"))
    node.configure(paths=paths, mode="enforced")
    expect(doctor(node), ("fail config", "gpuhooks.yaml, line", "enforced", "last good"))


def test_the_config_and_the_root_are_those_that_the_launchers_name(node):
    shutil.copy(node.config_path, named := node.folder / "named.yaml")
    setup(node, "--config", named)
    node.config_path.write_text("broken")
    assert doctor(node) == []
    expect(doctor(node, "--root", node.folder / "dev"), *[("fail", f"--root {node.folder}")] * 4)


def test_permissions(node):
    chained = shutil.copy("/bin/true", node.folder / "chained")
    setup(node, "--chain-epilog", chained)
    os.chmod(chained, 0o644)
    (node.hooks / "prolog").chmod(0o777)
    (node.hooks / "task-prolog").chmod(0o751)
    (node.hooks / "task-epilog").chmod(0o777)
    node.spool.mkdir(0o700, parents=True)
    (node.folder / "var/log").touch()
    expect(
        doctor(node),
        ("fail Prolog", "root runs it", "chmod go-w"),
        ("fail Epilog", f"chmod +x {chained}"),
        ("fail TaskProlog", f"chmod o+rx {node.hooks}/task-prolog"),
        ("fail TaskEpilog", "every user runs it", "chmod go-w"),
        ("fail spool", f"chmod o+rx {node.spool}"),
        ("fail log", "is not a folder"),
    )


def test_an_interpreter_that_is_gone_or_cannot_load_the_hooks(node):
    python = shutil.copy("/bin/false", node.folder / "python")
    setup(node, "--python", python)
    expect(doctor(node), *[("fail", "can't load the hooks", "reinstall")] * 4)
    os.unlink(python)
    expect(doctor(node), *[("fail", f"{python} is missing", "gpuhooks enable")] * 4)


def test_the_mapping_and_the_driver(node):
    expect(doctor(node, "--node", "n9"), ("warn slurm.conf", "no node n9", "add --node"))
    node.sim().set_faults(Fault("nvmlInit*", "error", code=9))
    expect(doctor(node), ("fail driver", "no usable NVIDIA driver", "reload"))
    node.sim().set_faults(Fault("*GetHandleByIndex*", "error", gpu=2, code=15))
    assert doctor(node)[0].startswith("fail driver: GPU 2 can't be read")
    node.sim().set_faults()
    (node.folder / "dev/nvidia7").touch()
    (node.folder / "gres.conf").write_text(f"Name=gpu File={node.folder}/dev/nvidia[0-2,7]\n")
    found = doctor(node)
    assert found
    assert all(line.startswith("fail gres.conf") and "nvidia7" in line for line in found)
    (node.folder / "slurm.conf").unlink()
    expect(doctor(node), ("fail slurm.conf", "set SLURM_CONF"))


def test_the_archive(node):
    archive = node.folder / "archive"
    for mode, wanted in (
        (0o777, ("fail archive", "remove each other's", "1777")),
        (0o755, ("warn archive", "can't make their folders", "1777")),
        (0o700, ("fail archive", "can't reach", "chmod")),
    ):
        archive.chmod(mode)
        expect(doctor(node), wanted)
    archive.rmdir()
    expect(doctor(node), ("fail archive", "No such file", "mount it"))
    node.configure()
    assert doctor(node) == []
    assert "set paths.archive" in node.cli("doctor", env={"PATH": node.path}).stdout


@pytest.mark.root
def test_small_and_read_only_disks(node):
    with mounts.tmpfs(node.folder / "var"), mounts.tmpfs(node.folder / "archive") as remount:
        (node.folder / "archive").chmod(0o1777)
        remount("ro")
        full = [(f"fail {name}", "nearly full") for name in ("spool", "log")]
        expect(doctor(node), *full, ("fail archive", "read-only"))


def test_a_dirty_gpu_and_a_dead_sampler_are_reported_and_not_repaired(node):
    node.prolog(7, "0", "gpu-power=300")
    node.prolog(8, "1")
    node.sim().set_faults(Fault("*SetPower*", "error"))
    node.epilog(7)
    until(lambda: not node.processes("filing"), "the filing step")
    node.end_processes()
    node.sim().set_faults()
    before = tree(node.folder)
    expect(doctor(node), ("fail state", "is dirty", "recover"), ("fail state", "sampler"))
    assert tree(node.folder) == before


@pytest.mark.slurm
def test_the_plugin(node):
    plugin = spank.build(node.folder / "lib64/slurm")
    (node.folder / "plugstack.conf").write_text("include plugstack.d/*.conf\n")
    (node.folder / "plugstack.d").mkdir()
    (listing := node.folder / "plugstack.d/gpuhooks.conf").write_text("optional gpuhooks.so\n")
    real = subprocess.run([shutil.which("slurmd", path=cluster.PATH), "-V"], capture_output=True)
    set_release(node, real.stdout.decode().split()[-1])
    assert doctor(node) == []
    set_release(node, "99.05.1")
    listing.write_text(f"required {plugin}\n")
    expect(doctor(node), ("fail SPANK", "as optional"), ("fail SPANK", "this is 99.05", "rebuild"))
    listing.write_text("optional gpuhooks.so\n")
    node.set_gres(extra_conf="PluginDir=/nowhere")
    expect(doctor(node), ("fail SPANK", "is missing", "rebuild"))


def prove(node, gpu=0):
    done = node.cli("doctor", "--test-settings", gpu, "--json", input="y\n", check=False)
    levels = {result["check"]: result["level"] for result in json.loads(done.stdout)}
    assert done.returncode == ("fail" in levels.values())
    return levels


@pytest.mark.parametrize("model", ["h100", "a100"])
def test_each_setter_is_proved_on_that_gpu_alone_and_undone(node, model):
    node.configure(simulate=f"4x{model}")
    with node.sim().changing(2) as state:
        state.power_limit_mw = node.sim().cards[2].model.power_limits_w[0] * 1000 + 50_000
        state.compute_mode, state.persistence = 3, 0
    with open(node.sim().attach()):  # a client, or with no persistence those would be lost
        before = node.changed()
        settable = [name for name in SETTINGS if (model, name) != ("h100", "mem_clock")]
        assert prove(node, node.uuid(2)) == dict.fromkeys(settable, "ok")
        assert (node.changed(), node.sim().state(2).persistence) == (before, 0)
    calls = [call for _, call in node.sim().writes()]
    assert [sum(word in call for call in calls) for word in ("Power", "ComputeMode")] == [2, 2]
    assert (node.written(), node.leftovers(), node.records("*")) == ({2}, [], [])


def test_a_power_limit_that_could_only_be_raised_is_not_called_proved(node):
    with node.sim().changing(node.index(2)) as state:
        state.power_limit_mw = node.sim().cards[2].model.power_limits_w[0] * 1000
    assert prove(node, node.uuid(2))["power"] == "warn"
    assert not any("Power" in call for _, call in node.sim().writes())


def test_setters_that_do_nothing_fail(node):
    node.configure(simulate="4xa100")
    node.sim().set_faults(Fault("nvmlDeviceSet*", "ignore"))
    assert prove(node) == dict.fromkeys(SETTINGS, "fail")
    node.assert_at_rest()


def test_power_is_not_tried_under_a_ceiling(node):
    node.cli("cap", "400W")
    assert prove(node) == {"clock": "ok", "compute_mode": "ok", "power": "warn"}
    assert all(changes == {"power": 400} for changes in node.changed().values())


def test_a_reset_that_does_nothing_fails(node):
    node.sim().set_faults(Fault("*ResetGpuLockedClocks", "ignore"))
    assert prove(node)["clock"] == "fail"


def test_nothing_is_set_without_a_yes_or_on_a_busy_gpu(node):
    def refusal(gpu, *options, **more):
        done = node.cli("doctor", "--test-settings", gpu, *options, check=False, **more)
        assert done.returncode
        return done.stderr

    assert "simulated GPU 0" in refusal(0, input="\n")
    assert "no answer came" in refusal(0, input="")
    assert "no GPU '9'" in refusal(9, "--yes")
    node.prolog(7, "0")
    assert "in use" in refusal(node.index(0), "--yes")
    node.sim().save_load(0, Load(os.getpid(), "hold", 100, time.monotonic()))
    assert "in use" in refusal(0, "--yes")
    node.sim().set_faults(Fault("*RunningProcesses*", "missing"))
    assert "may be in use" in refusal(3, "--yes")
    assert node.written() == set()


def test_the_ledger_and_the_exporters_folders(node):
    paths = {name: node.folder / name for name in ("ledger", "textfile", "dcgm_mapping")}
    node.configure(paths={name: str(path) for name, path in paths.items()})
    expect(
        doctor(node), ("warn textfile", "--collector.textfile"), ("warn dcgm_mapping", "make it")
    )
    for path in paths.values():
        path.mkdir()
        path.chmod(0o755)
    assert doctor(node) == []
    paths["ledger"].chmod(0o777)
    paths["textfile"].chmod(0o777)
    paths["dcgm_mapping"].rmdir()
    paths["dcgm_mapping"].touch()
    expect(
        doctor(node),
        ("fail ledger", "forge", "mode 755"),
        ("fail textfile", "forge", "chmod o-w"),
        ("fail dcgm_mapping", "not a folder"),
    )


def test_the_programs_that_the_hooks_need_must_be_on_their_own_path(node):
    def found(check):
        return [line for line in doctor(node) if line.startswith(f"fail {check}")]

    launcher, programs = node.hooks / "prolog", node.folder / "programs"
    launcher.write_text(re.sub(r"PATH=\S+", f"PATH={programs}", launcher.read_text()))
    programs.mkdir()
    (node.folder / "sbin/scancel").touch(0o755)
    expect(found("Prolog"), ("fail Prolog", "sbin/scancel", "link them"))

    node.configure(simulate=None)
    expect(found("MPS"), ("fail MPS", "rule 1 allows gpu-mps", "nvidia-cuda-mps-control"))
    node.configure(simulate=None, rules=None)
    assert found("MPS") == []
    node.set_gres(extra_lines="Name=mps Count=400", extra_gres=",mps:400")
    expect(found("MPS"), ("fail MPS", "gres/mps"))
    (programs / "nvidia-cuda-mps-control").touch(0o755)
    assert found("MPS") == []


def accounting(node, script):
    (node.folder / "sbin/sacctmgr").write_text(f"#!/bin/sh\n{script}\n")
    (node.folder / "sbin/sinfo").write_text("#!/bin/sh\necho gpu; echo made\n")
    for name in ("sacctmgr", "sinfo"):
        (node.folder / "sbin" / name).chmod(0o755)


def test_rules_that_name_what_the_cluster_lacks(node):
    lines = "NodeName=n[2-3]\nPartitionName=eco Nodes=n[1-2]\nPartitionName=gpu Nodes=ALL\n"
    node.set_gres(extra_conf=f"{lines}AccountingStorageType=accounting_storage/slurmdbd")
    accounting(node, "case $* in *qos*) echo normal ;; *) echo root; echo physics ;; esac")
    matches = [
        {"partition": "ecco"},
        {"partition": "made, e*", "account": ["phisics", "Physics", "phys*"]},
        {"qos": ["normal", "long"], "user": ["root", "no-such-user", "4242", "stud*"]},
        {"node": ["n[3-9]", "gpu[01-04]"], "partition": "eco"},
        {"node": "n3", "partition": "gpu"},
    ]
    idle = {"exempt": [{"group": "no-such-group"}]}
    node.configure(rules=[{"match": match} for match in matches], idle=idle)
    expect(
        doctor(node),
        ("warn rules: rule 1 (line", "partition 'ecco'", "did you mean eco?"),
        ("warn rules: rule 2", "account 'phisics'", "did you mean physics?"),
        ("warn rules: rule 3", "QOS 'long'"),
        ("warn rules: rule 3", "user 'no-such-user'"),
        ("warn rules: rule 4", "nodes 'gpu[01-04]'"),
        ("warn rules: rule 4", "none of its nodes is in its partitions"),
        ("warn rules: idle.exempt[1]", "group 'no-such-group'"),
    )
    node.configure(rules=[{"match": {"account": "physics", "qos": "long"}}])
    accounting(node, "echo no way to slurmdbd >&2; exit 1")
    expect(doctor(node), *[("warn rules", "is not checked", "no way to slurmdbd")] * 2)
    node.set_gres()
    expect(doctor(node), ("warn rules", "QOS 'long', which this cluster lacks"))


def test_rules_whose_auto_clock_these_gpus_cannot_have(node):
    node.set_gres(extra_conf="NodeName=n2\nPartitionName=far Nodes=n2\n")
    auto, mixed = {"clock": "auto"}, {**node.config["simulate"], "gpus": "2xh100,2xa100"}
    rules = [
        {"match": {"partition": "far"}, "defaults": auto},
        {"match": {"user": "root"}, "defaults": {"profile": "eco"}},
        {"match": {"user": "nobody"}, "allow": {**auto, "profiles": "eco"}},
        {"match": {"user": "daemon"}, "defaults": {"slowdown": "5%"}},
        {"match": {"devices": "a100"}, "allow": {"clock": True}},
        {"match": {}, "defaults": auto},
    ]
    config = {"filters": {"a100": {"name": "*A100*"}}, "profiles": {"eco": auto}, "rules": rules}
    node.configure(simulate=mixed, **config)
    expect(
        doctor(node),
        ("warn governor: rule 2", "has the default clock auto, but NVIDIA A100", "no GPM"),
        ("warn governor: rule 3", "allows only the clock auto and allows the profile eco", "GPM"),
        ("warn governor: rule 4", "gives no job an auto clock"),
    )
    node.configure(rules=rules[-1:], capture={"gpm": False})
    expect(doctor(node), ("warn governor: rule 1", "does not sample the GPM counters"))
