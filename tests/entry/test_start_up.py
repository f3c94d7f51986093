"""What each hook imports, asks and writes before it returns, which is most of what it costs."""

import collections
import json
import re
import subprocess
from pathlib import Path

import pytest

REQUEST = "gpu-clock=1320 gpu-power=300"
DEAR = {
    "asyncio", "csv", "dataclasses", "gzip", "hashlib", "inspect", "logging", "psutil", "shutil",
    "structlog", "subprocess", "tempfile", "traceback", "yaml",
}  # fmt: skip
# Notes each import, and the worker's word to its watchdog that the hook may return.
WATCH = """\
import posix, sys
notes, write = posix.open({path!r}, posix.O_WRONLY | posix.O_CREAT | posix.O_APPEND), posix.write
sys.addaudithook(lambda event, args: event == "import" and write(notes, f"{{args[0]}} ".encode()))
def noting(fd, data):
    write(notes, b"RETURN " * (b'"done"' in data))
    return write(fd, data)
posix.write = noting
"""


@pytest.fixture
def imports(node):
    """Runs a hook, and returns what it imported before and after its return; None if no Python."""
    notes, watch = node.folder / "notes", node.folder / "watch.py"
    watch.write_text(WATCH.format(path=str(notes)))
    for launcher in node.hooks.iterdir():
        first = f'exec(open("{watch}").read()); import sys;'
        launcher.write_text(launcher.read_text().replace("import sys;", first))

    def of(hook, *args, **variables):
        notes.unlink(missing_ok=True)
        hook(*args, **variables)
        if not notes.exists():
            return None
        before, _, after = notes.read_text().partition("RETURN")
        return set(before.split()), set(after.split())

    return of


def test_the_prolog_and_the_epilog_leave_dear_modules_until_they_have_returned(node, imports):
    assert "yaml" in imports(node.prolog, 6, "3")[0]  # the first reads the config
    code = f"import sys; sys.path.append({str(node.installation.lib)!r}); import pynvml"
    argv = [node.installation.python, "-IS", "-c", f"{code}; print(*sys.modules)"]
    of_pynvml = set(subprocess.check_output(argv, text=True).split())  # which no hook can avoid
    for hook, most in ((node.prolog, 131), (node.epilog, 102)):
        before, after = imports(
            hook, 7, "0,1", **{"comment": REQUEST} if hook == node.prolog else {}
        )
        assert before & DEAR <= of_pynvml
        assert "pynvml" in before
        assert len(before - of_pynvml) <= most
        assert not [name for name in before if "mps" in name.split(".")]
        assert "gpuhooks.node.filing.request" in after - before


def test_the_hooks_of_eight_gpus_make_few_driver_calls_and_writes(node, imports):
    def noting(function, word):
        return f"""
def {function}(name, *more, _do={function}, **named):
    import os, sys
    sys.audit("import", f"{word}:{{os.urandom(8).hex()}}:{{name}}")
    return _do(name, *more, **named)
"""

    def noted(word, names):
        found = (name.split(":", 2)[2] for name in names if name.startswith(f"{word}:"))
        return [name for name in found if "/simulator/" not in name]

    node.configure(simulate="8xh100")
    node.set_gres(count=8)
    node.add_to_module("hardware/nvidia/nvml.py", noting("call", "call"))
    node.add_to_module("system/files.py", noting("replacing", "write"))
    gpus = "0,1,2,3,4,5,6,7"
    node.prolog(6, gpus)  # the first of a boot also notes what it has seen
    node.epilog(6, gpus)
    prolog, _ = imports(node.prolog, 7, gpus, REQUEST)
    epilog, _ = imports(node.epilog, 7, gpus)
    for notes, calls, writes in ((prolog, 2 + 8 * 28, 9 + 8 * 3), (epilog, 1 + 8 * 19, 4)):
        counts = collections.Counter(noted("call", notes))
        assert counts["nvmlInitWithFlags"] == 1
        assert counts["nvmlDeviceGetTotalEnergyConsumption"] == 8
        assert (sum(counts.values()), len(noted("write", notes))) == (calls, writes), counts


def test_an_edit_of_the_config_is_read_by_the_next_prolog(node):
    for job, watts in enumerate((300, 400)):  # files of one size, and within one clock tick
        node.configure(rules=[{"match": {}, "defaults": {"power": watts}}])
        node.prolog(job, str(job))
    (node.folder / "run/gpuhooks/n1/private/config").write_bytes(b"torn")
    node.prolog(2, "2")
    assert node.changed() == {0: {"power": 300}, 1: {"power": 400}, 2: {"power": 400}}


def test_the_task_prolog_imports_only_its_own_few_modules(node, imports):
    """It starts Python for a verdict of an earlier release, which has no lines for the shell."""
    node.prolog(7, "0", REQUEST)
    assert imports(node.task_prolog, 7) is None
    (verdict,) = Path(node.layout().verdicts).glob("7.*")
    fields = json.loads(verdict.read_text())
    del fields["task"]
    verdict.write_text(json.dumps(fields, separators=(",", ":")) + "\n")
    before, _ = imports(node.task_prolog, 7, SLURM_JOB_NAME="train")
    assert {name for name in before if not re.match("gpuhooks|gc$", name)} == {
        "__future__",
        "_json",
    }
    assert len(before) <= 8


def test_the_line_that_every_task_reads_does_not_grow_with_the_gpus(node):
    """The shell reads it a byte at a time."""
    node.prolog(7, "0")
    node.prolog(8, "1,2,3")
    one, three = (next(Path(node.layout().verdicts).glob(f"{job}.*")).read_text() for job in (7, 8))
    assert len(json.loads(three)["allocated"]) == 3
    assert len(three.partition("\n")[0]) < len(one.partition("\n")[0]) + 20


def test_no_python_starts_without_a_gpu_or_with_nothing_to_say(node, imports):
    for hook in (node.prolog, node.task_prolog, node.task_epilog, node.epilog):
        assert imports(hook, 6, None) is None

    node.configure(mode="off")
    node.prolog(7)
    assert imports(node.task_prolog, 7, SLURM_STEP_ID=0) is None
    assert imports(node.task_epilog, 7, SLURM_STEP_ID=0) is None
