"""The SPANK plugin under a real Slurm, with a Prolog and Epilog that only list their variables."""

from __future__ import annotations

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st

from gpuhooks.policy.request import FLAGS, NAMES, parse_request
from gpuhooks.slurm.job import Job
from support import spank
from support.cluster import NODES, SLOWNESS, Cluster, public_folder
from support.paths import CHECKOUT

pytestmark = pytest.mark.slurm

EVERYTHING = {
    "gpu-clock": "1.2-1.4 GHz",
    "gpu-slowdown": "7.5%",
    "gpu-mem-clock": "High",
    "gpu-power": "70%",
    "gpu-profile": "eco",
    "gpu-filter": "a100.80gb",
    "gpu-compute-mode": "exclusive",
    "gpu-sample": "500ms",
    "gpu-mps": "1",
    "gpu-optional": "1",
}
ARGUMENTS = [f"--{name}" if name in FLAGS else f"--{name}={EVERYTHING[name]}" for name in NAMES]
SHIPPED_LINE = (CHECKOUT / "etc/slurm/plugstack.conf").read_text()
HOOK = '#!/bin/sh\n/usr/bin/env -0 >"$0.$SLURM_SCRIPT_CONTEXT.$SLURMD_NODENAME.$SLURM_JOB_ID"\n'


def cluster_with(folder: Path, plugstack: str, extra_conf: str = "") -> Cluster:
    hook = folder / "hook"
    hook.write_text(HOOK)
    hook.chmod(0o755)
    return Cluster(folder, f"Prolog={hook}\nEpilog={hook}\n{extra_conf}", plugstack=plugstack)


@pytest.fixture(scope="module")
def plugin():
    with public_folder() as folder:
        yield spank.build(folder)


@pytest.fixture(scope="module")
def lab(plugin):
    # As "required", any failure of the plugin on a node would show.
    with (
        public_folder() as folder,
        cluster_with(folder, f"required {plugin}", "PrologFlags=Alloc") as cluster,
    ):
        yield cluster


@pytest.fixture(scope="module")
def lazy_lab(plugin):
    """With Slurm's default flags: a node's Prolog runs when its first step arrives."""
    with public_folder() as folder, cluster_with(folder, f"required {plugin}") as cluster:
        yield cluster


def seen(cluster: Cluster, node: str, job_id: str | None = None) -> dict[str, str]:
    """The options that reached both hooks of a job, by default the node's latest."""
    cluster.wait_idle()
    job_id = job_id or max(path.suffix[1:] for path in cluster.folder.glob(f"hook.*.{node}.*"))
    options = []
    for hook in ("prolog", "epilog"):
        entries = (cluster.folder / f"hook.{hook}_slurmd.{node}.{job_id}").read_text().split("\0")
        options.append(Job.from_env(dict(entry.split("=", 1) for entry in entries[:-1])).options)
    assert options[0] == options[1]
    return options[0]


@pytest.mark.parametrize("command", ["sbatch", "srun", "salloc"])
def test_help_shows_every_request(lab, command):
    text = lab.run(command, "--help", check=True).stdout
    section = text.partition("provided by plugins")[2].partition("\n\n")[0]

    listed = dict(re.findall(r"^ +--([a-z-]+)(=?)", section, re.MULTILINE))
    assert listed == {name: "" if name in FLAGS else "=" for name in NAMES}


@pytest.mark.parametrize(
    "command",
    [["sbatch", "--wrap=srun true"], ["srun", "true"], ["salloc", "srun", "true"]],
    ids=lambda c: c[0],
)
def test_options_reach_both_hooks_on_every_node(lazy_lab, command):
    lazy_lab.run(command[0], "-N2", *ARGUMENTS, *command[1:], user="nobody", check=True)
    lazy_lab.until(lambda: not lazy_lab.run("squeue", "--noheader").stdout, "the job to end")

    assert [seen(lazy_lab, node) for node in NODES] == [EVERYTHING, EVERYTHING]


def test_the_command_line_beats_the_script(lab):
    script = "#SBATCH --gpu-clock=900 --gpu-power=300\ntrue"
    job_id = lab.sbatch("-wn1", "--gpu-clock=auto", script=script)
    lab.wait(job_id)

    assert seen(lab, "n1", job_id) == {"gpu-clock": "auto", "gpu-power": "300"}


@pytest.mark.parametrize(
    ("command", "option", "advice"),
    [
        ("sbatch", "--gpu-clock=fast", "1.32GHz"),
        ("srun", "--gpu-clock=1410-1005", "from low to high"),
        ("salloc", "--gpu-mem-clock=300W", "1.32GHz"),
        ("sbatch", "--gpu-mem-clock=auto", "1.32GHz"),
        ("sbatch", "--gpu-slowdown=5", "0% to 50%, such as 5%"),
        ("sbatch", "--gpu-power=high", "70%"),
        ("sbatch", "--gpu-sample=61", "0.1s to 60s"),
        ("sbatch", "--gpu-compute-mode=prohibited", "default or exclusive"),
        ("sbatch", "--gpu-profile=", "letters, digits"),
        ("sbatch", "--gpu-filter=" + "a" * 65, "up to 64"),
    ],
)
def test_a_malformed_value_is_rejected_with_the_valid_forms(lab, command, option, advice):
    done = lab.run(command, option, "--wrap=true" if command == "sbatch" else "true")

    assert done.returncode != 0
    assert re.search(f"{option.partition('=')[0]} takes .*{advice}", done.stderr)
    assert lab.run("squeue", "--noheader").stdout == ""


FIRST = ["-wn1", "--gpu-clock=900", "--gpu-mps"]
SECOND = ["-wn2", "--gpu-clock=1320", "--gpu-power=300"]


@pytest.mark.parametrize("way", ["script", "sbatch", "srun", "salloc"])
def test_each_heterogeneous_component_has_its_own_options(lab, way):
    if way == "script":
        lines = [" ".join(FIRST), "hetjob", " ".join(SECOND)]
        lab.wait(lab.sbatch(script="".join(f"#SBATCH {line}\n" for line in lines)))
    elif way == "sbatch":
        lab.wait(lab.sbatch(*FIRST, ":", *SECOND, script="true"))
    else:
        lab.run(way, *FIRST, ":", *SECOND, "true", check=True)

    assert seen(lab, "n1") == {"gpu-clock": "900", "gpu-mps": "1"}
    assert seen(lab, "n2") == {"gpu-clock": "1320", "gpu-power": "300"}


def test_a_job_submitted_by_a_job_inherits_nothing(lab):
    (lab.work / "child.sh").write_text("#!/bin/sh\n#SBATCH -wn2 --gpu-clock=1320\n")
    parent = lab.sbatch(*FIRST, script="sbatch --parsable child.sh")
    lab.wait(parent)
    child = lab.output(parent).strip()
    lab.wait(child)

    assert seen(lab, "n2", child) == {"gpu-clock": "1320"}


@pytest.mark.parametrize(("clock", "told"), [("1320", True), ("900", False)])
def test_a_step_cannot_change_the_request(lazy_lab, clock, told):
    step = ["srun", f"--gpu-clock={clock}", "true"]
    done = lazy_lab.run("salloc", "-wn2", "--gpu-clock=900", *step, check=True)

    assert ("--gpu-clock is ignored for a step" in done.stderr) == told
    assert seen(lazy_lab, "n2") == {"gpu-clock": "900"}


def test_a_forged_value_does_not_trouble_the_node(lab):
    # With no plugin at submission, nothing checks or removes it on its way to slurmstepd.
    conf = lab.work / "slurm.conf"
    conf.write_text(lab.conf.read_text())
    env = {"SLURM_CONF": str(conf), "_SLURM_SPANK_OPTION_gpuhooks_gpu_clock": "%n%s\n" + "x" * 5000}

    done = lab.run("srun", "-wn1", "echo", "ran", user="nobody", env=env)

    assert (done.returncode, done.stdout, done.stderr) == (0, "ran\n", "")
    assert seen(lab, "n1") == {}
    assert "gpu-clock" not in lab.logs()


def built_for(plugin: Path) -> tuple[int, ...]:
    number = re.search(rb"gpuhooks built for Slurm 0x([0-9a-f]{6})", plugin.read_bytes())[1]
    return tuple(bytes.fromhex(number.decode()))


def test_the_file_says_which_slurm_it_was_built_for(lab, plugin):
    assert built_for(plugin) == lab.version


def test_the_shipped_line_finds_the_plugin_in_the_plugin_folder(lab, plugin):
    config = lab.run("scontrol", "show", "config", check=True).stdout
    slurms_own = re.search(r"^PluginDir *= (.*)", config, re.MULTILINE)[1]
    conf = plugin.with_name("slurm.conf")
    conf.write_text(f"{lab.conf.read_text()}PluginDir={slurms_own}:{plugin.parent}\n")
    plugin.with_name("plugstack.conf").write_text(SHIPPED_LINE)

    assert "--gpu-clock" in lab.run("sbatch", "--help", env={"SLURM_CONF": str(conf)}).stdout


def test_an_optional_plugin_for_another_release_stops_nothing():
    with public_folder() as folder:
        header = folder / "include" / "slurm" / "slurm_version.h"
        header.parent.mkdir(parents=True)
        header.write_text("#define SLURM_VERSION_NUMBER 0x140b09\n")
        stale = spank.build(folder, f"CPPFLAGS=-I{folder}/include")
        assert built_for(stale) == (20, 11, 9)

        with cluster_with(folder, SHIPPED_LINE.replace("gpuhooks.so", str(stale))) as cluster:
            job_id = cluster.sbatch(script="srun true")

            assert cluster.wait(job_id)["JobState"] == "COMPLETED", cluster.logs()
            assert "--gpu-clock" not in cluster.run("sbatch", "--help").stdout


def test_only_what_slurm_needs_is_exported(plugin):
    table = subprocess.check_output(["nm", "--dynamic", "--defined-only", plugin], text=True)

    names = {line.split()[-1] for line in table.splitlines()}
    assert {name for name in names if "spank" not in name and "plugin" not in name} == {
        "gpuhooks_built_for"
    }


CHECKS = {
    "gpu-clock": "is_sm_clock",
    "gpu-slowdown": "is_slowdown",
    "gpu-mem-clock": "is_clock",
    "gpu-power": "is_power",
    "gpu-sample": "is_sample",
    "gpu-compute-mode": "is_compute_mode",
    "gpu-profile": "is_name",
    "gpu-filter": "is_name",
}
WORDS = ["low", "Medium", "HIGH", "Auto", "default", "Exclusive", "eco_1.5+x"]
UNITS = ["", "", "MHz", "ghz", "GHZ", "W", "kW", "%", "ms", "S", "m", "Min", "h", "\u212aW"]
EDGES = ["0", "0.0", "0.1", "0.0999", "99.9", "100", "60", "60.01", "60000", "1", "1.005", "1005"]
NOISE = [" ", "-", ".", "+", "e3", "0x", "\n", "\t", "\u0661", "/", "0" * 58]

numbers = st.one_of(
    st.sampled_from(EDGES),
    st.integers(0, 3000).map(str),
    st.builds("{}.{}".format, st.integers(0, 2), st.text("0169", max_size=20)),
)
quantities = st.builds(
    "{}{}{}".format, numbers, st.sampled_from(["", "", "", " "]), st.sampled_from(UNITS)
)
frequencies = st.builds("{}{}".format, numbers, st.sampled_from(["", "", "MHz", " GHz"]))
plausible = st.one_of(
    quantities, st.builds("{}-{}".format, frequencies, frequencies), st.sampled_from(WORDS)
)
damaged = st.builds(
    lambda text, at, noise: text[:at] + noise + text[at:],
    plausible,
    st.integers(0, 12),
    st.sampled_from(NOISE),
)
anything = st.text(st.characters(codec="utf-8", exclude_characters="\0"))


@pytest.fixture(scope="module")
def grammar(tmp_path_factory):
    library = tmp_path_factory.mktemp("grammar") / "grammar.so"
    compile_it = ["cc", "-shared", "-fPIC", "-o", library, spank.SOURCE / "grammar.c"]
    subprocess.run(compile_it, check=True, timeout=60 * SLOWNESS)
    return ctypes.CDLL(str(library))


@seed(1)
@settings(max_examples=int(1000 / SLOWNESS), deadline=None, database=None)
@given(st.one_of(plausible, damaged, anything))
@example("")
@example("1.005GHz-1005")
@example("1005MHz-1.005GHz")
@example("1.2-1.4GHz")
@example("1200-1.4GHz")
@example("100ms")
@example("AUTO")
@example("default")
@example("0")
@example("0 ")
@example("0.05")
@example("50 %")
@example("50.01%")
@example("0.0016666666666666666min")
@example("1".zfill(64))
@example("1".zfill(65))
def test_the_plugin_accepts_exactly_what_the_hooks_accept(grammar, text):
    assert {*CHECKS, *FLAGS} == set(NAMES)
    for name, function in CHECKS.items():
        check = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)((function, grammar))

        assert check(text.encode()) == (not parse_request("", {name: text}).malformed), name
