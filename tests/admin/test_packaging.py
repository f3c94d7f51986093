"""What the RPMs are made from, and their scriptlets. `make test-rpm` tests the packages."""

import importlib
import re
import shlex
import subprocess
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpuhooks.cli import common, parser
from gpuhooks.hardware.simulator.node import Fault
from support.paths import CHECKOUT


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "packaging/rpm")
    return importlib.import_module


def test_the_pins_meet_the_dependencies_and_hold_nothing_but_hashes(tool):
    wheels, needs = tool("wheels"), list(map(Requirement, requires("slurm-gpu-hooks")))
    assert set(tool("srpm").TARGETS.values()) <= set(wheels.PYTHONS)
    for python in wheels.PYTHONS:
        pinned = {}
        for part in wheels.PARTS:
            text = wheels.pins(python, part).read_text().partition("\n")[2]
            assert re.fullmatch(r"([a-z0-9-]+==[\w.]+( \\\n +--hash=sha256:\w{64})+\n)+", text)
            pinned.update(re.findall(r"(\S+)==(\S+)", text))
            for need in needs:
                if not need.marker or need.marker.evaluate({"extra": part}):
                    assert pinned[canonicalize_name(need.name)] in need.specifier


def test_the_manuals_have_every_command_option_and_request(tool):
    commands = parser.build()
    pages = tool("manuals").pages(commands, CHECKOUT / "docs")
    plain = {name: re.sub(r"\\f.|\\", "", text) for name, text in pages.items()}
    sections = dict(re.findall(r"(?s)\.SS ([^\n]+)\n(.*?)(?=\n\.S[SH] )", plain["gpuhooks.1"]))
    for command in list(commands.walk())[1:]:
        options = set(re.findall(r"\[(--[\w-]+)", command.format_usage()))
        described = sections[command.prog].partition(".PP")[2]
        missing = {option for option in options if option not in described}
        assert missing <= {"--config", "--root", "--node"}
    assert all(f"--{name}" in plain["gpuhooks-job.7"] for name in common._REQUESTS)
    shipped = (CHECKOUT / "etc/slurm/gpuhooks.yaml").read_text().partition("# The rest")[0]
    keys = re.findall(r"(?m)^#? *(\w+):(?: |$)", shipped)
    assert [key for key in keys if key not in plain["gpuhooks.yaml.5"]] == []


def test_bash_completes_commands_options_and_choices(tool):
    cases = {
        "s": "sweep setup status simulate",
        "doctor --te": "--test-settings",
        "sweep re": "report",
        "sweep report --js": "--json",
        "export 7 --format s": "sqlite",
        "export 7 --format = p": "parquet",
        "sweep --config ''": "",  # left to bash, which offers files
        "run -- python --": "",
    }
    script = tool("completion").bash(parser.build())
    for line in cases:
        script += f"COMP_WORDS=(gpuhooks {line}) COMP_CWORD={len(shlex.split(line))}\n"
        script += '_gpuhooks; echo "${COMPREPLY[*]}"\n'
    offered = subprocess.run(["bash"], input=script, capture_output=True, text=True)
    assert (dict(zip(cases, offered.stdout.splitlines())), offered.stderr) == (cases, "")


def scriptlet(node, action):
    code = "import sys; sys.path += sys.argv[1:2]; from gpuhooks.admin.scriptlets import main"
    argv = [f"{code}; main(*sys.argv[2:])", node.installation.lib, action, node.folder]
    done = subprocess.run(
        [node.installation.python, "-IS", "-c", *argv], env=node.env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.slow
def test_an_upgrade_renews_the_sampler_and_an_erase_keeps_its_state_until_all_is_put_back(node):
    node.configure(baseline=[{"power": 500}])
    node.prolog(7, "0", "gpu-clock=1320")
    node.wait_for_rows(7)
    (old,) = node.processes("sampler")
    assert scriptlet(node, "upgraded") == ""
    (new,) = node.processes("sampler")
    assert (new.pid != old.pid, new.environ()["PATH"].startswith("/usr/local/sbin")) == (True, True)

    (not_ours := node.folder / "var/lib/gpuhooks/metrics/other.prom").parent.mkdir()
    not_ours.touch()
    node.sim().set_faults(Fault("*ResetGpuLockedClocks", "error"))
    said = scriptlet(node, "erase")
    assert "still names the hooks" in said and "not all is put back" in said
    assert node.changed() == {0: {"clock": [1320, 1320]}}

    node.sim().set_faults()
    assert "put back" not in scriptlet(node, "erase")
    assert node.report(7)["gpus"][0]["settings"]["clock"]["restore"] == "done"
    assert not Path(node.layout().run).exists() and not_ours.exists()
    assert node.processes() == []
