"""What the packages are made from. `make test-rpm` and `test-deb` test the packages themselves."""

import importlib
import re
import shlex
import subprocess
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpuhooks.cli import common, parser
from support.paths import CHECKOUT


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "packaging")
    return importlib.import_module


def test_the_pins_meet_the_dependencies_and_hold_nothing_but_hashes(tool):
    wheels, needs = tool("wheels"), list(map(Requirement, requires("slurm-gpu-hooks")))
    assert set(tool("rpm.srpm").TARGETS.values()) <= set(wheels.PYTHONS)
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
    pages = tool("manuals").pages(CHECKOUT)
    plain = {name: re.sub(r"\\f.|\\", "", text) for name, text in pages.items()}
    sections = dict(re.findall(r"(?s)\.SS ([^\n]+)\n(.*?)(?=\n\.S[SH] )", plain["gpuhooks.1"]))
    for command in list(commands.walk())[1:]:
        options = set(re.findall(r"\[(--[\w-]+)", command.format_usage()))
        described = sections[command.prog].partition(".PP")[2]
        missing = {option for option in options if option not in described}
        assert missing <= {"--config", "--root", "--node"}
        example = command.example.replace("\\", "e").replace("'", "(aq")
        assert example and example in described
    # man drops a line of text that it takes for an unknown macro.
    strays = r"(?m)^\.(?!(?:TH|SH|SS|PP|TP|IP|RS|RE|nf|fi|br|nh|ad)\b).*"
    assert re.findall(strays, "".join(pages.values())) == []
    assert "\\(AQ" not in "".join(pages.values())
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
        "export 7 --format = sqlite --out": "--output",
        "sweep --config ''": "",  # left to bash, which offers files
        "run -- python --": "",
    }
    script = tool("shells").bash(parser.build())
    for line in cases:
        script += f"COMP_WORDS=(gpuhooks {line}) COMP_CWORD={len(shlex.split(line))}\n"
        script += '_gpuhooks; echo "${COMPREPLY[*]}"\n'
    offered = subprocess.run(["bash"], input=script, capture_output=True, text=True)
    assert (dict(zip(cases, offered.stdout.splitlines())), offered.stderr) == (cases, "")


@pytest.mark.parametrize(
    "python, used", [(sys.executable, sys.executable), ("false", "python3.12")]
)
def test_the_source_rpm_is_made_with_a_python_that_is_new_enough(python, used):
    plan = subprocess.check_output(["make", "-n", "srpm", f"PYTHON={python}"], cwd=CHECKOUT)
    assert f" {used} -B packaging/rpm/srpm.py" in plan.decode()
