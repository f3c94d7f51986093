"""What an unprivileged user can put in the hooks' way on a real Slurm stays harmless data."""

import json
import os

import pytest

from support.slurm_site import OTHER_USER, REQUEST, SET, USER

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-trust")]

ON_N1 = ("-wn1", "--gres=gpu:1")

# A user's own plugin, which needs no privilege, hands any SPANK_* variable to root's hooks.
FORGER = """\
#include <stdlib.h>
#include <slurm/spank.h>
SPANK_PLUGIN(forger, 1)
int slurm_spank_init_post_opt(spank_t spank, int count, char **arguments)
{
	return spank_job_control_setenv(spank, getenv("NAME"), getenv("VALUE"), 1);
}
"""


@pytest.fixture
def roots_files(lab, request):
    """A folder that only root can read, which must come through unchanged."""
    folder = lab.folder / f"private-{request.node.callspec.id}"
    folder.mkdir(mode=0o700)
    (folder / "secret").write_text(
        '{"format": 1, "kind": "start", "elapsed_s": 1, "name": "secret"}'
    )

    def state():
        return [(p, p.stat().st_ctime_ns) for p in (folder, *folder.iterdir())]

    before = state()
    yield folder
    assert state() == before


LITTER = {
    "link": 'ln -s "$private/secret" mark.1; ln -s "$private" folder',
    "fifo": "mkfifo mark.1",
    "huge": "truncate -s 1T mark.1 other",
    "nested": "printf '%4000s' '' | tr ' ' '[' >mark.1",
    "many": "seq 3000 | xargs touch",
    # The sampler may sweep it away half made.
    "deep": """deep=mark.1/$(printf "d/%.0s" $(seq 1500))
        until mkdir -p "$deep" && chmod 0 mark.1; do :; done 2>/dev/null; chmod 0 .""",
}


@pytest.mark.parametrize("litter", LITTER)
@pytest.mark.long(but=3)
def test_litter_in_the_drop_folder_is_removed_unread(lab, roots_files, litter):
    lab.configure(capture={"interval": "60s"})
    enter = f'private={roots_files}; cd {lab.layout().drop}/"$SLURM_JOB_ID".*'
    job, state, output = lab.batch(*ON_N1, REQUEST, script=f"set -e; {enter}\n{LITTER[litter]}")

    assert (state, output) == ("COMPLETED", "")
    report = lab.report(job, user=USER)
    assert (report["complete"], report["phases"]) == (True, [])
    assert os.listdir(lab.layout().drop) == []


def test_a_job_can_write_nowhere_but_in_its_own_drop_folder(lab):
    lab.start(*ON_N1, REQUEST, user=OTHER_USER)
    places = " ".join(str(lab.folder / name) for name in ("run", "var", "hooks"))
    simulator = f"-path '{lab.folder}/run/*/simulator' -prune"
    script = f"find {places} {simulator} -o ! -type l -writable -print -prune 2>/dev/null"
    job, _, output = lab.batch(*ON_N1, REQUEST, script=script)
    (writable,) = output.split()
    assert writable.startswith(f"{lab.layout().drop}/{job}.")


@pytest.fixture(scope="module")
def forgers_conf(shared_lab):
    folder = shared_lab.work / "forger"
    folder.mkdir(mode=0o755)
    (folder / "forger.c").write_text(FORGER)
    build = ("cc", "-shared", "-fPIC", "-o", folder / "forger.so", folder / "forger.c")
    shared_lab.slurm.run(*build, check=True)
    (folder / "plugstack.conf").write_text(f"required {folder}/forger.so\n")
    (folder / "slurm.conf").write_text(shared_lab.slurm.conf.read_text())
    return str(folder / "slurm.conf")


@pytest.mark.parametrize(
    ("name", "value", "runs"),
    [
        ("GPU_POWER", "700", False),
        ("GPU_CLOCK", "1320\nexport INJECTED=1\n$(touch injected)", False),
        ("GPU_PROFILE", "../../etc/passwd", False),
        ("GPU_SAMPLE", "9" * 5000, False),
        ("GPU_CONFIG", "/etc/shadow", True),
    ],
    ids=["not-allowed", "newlines", "path", "long", "unknown"],
)
def test_a_forged_spank_variable_is_checked_again_on_the_node(lab, forgers_conf, name, value, runs):
    env = {"SLURM_CONF": forgers_conf, "NAME": f"GPUHOOKS_{name}", "VALUE": value}
    done = lab.slurm.run("srun", *ON_N1, "sh", "-c", "echo ran$INJECTED", user=USER, env=env)

    told = [line for line in (done.stdout + done.stderr).splitlines() if "gpuhooks: " in line]
    assert told and all(len(line) < 300 for line in told)
    assert [line for line in done.stdout.splitlines() if line not in told] == ["ran"] * runs
    assert lab.written() == set()


def test_a_comment_or_a_name_cannot_become_a_task_prolog_command(lab):
    lines = "\nexport INJECTED=1\rexport INJECTED=2\x0bprint\x1b[2J\u2028unset HOME\n"
    comment = f"--comment=gpu-clock=1320 gpu-\x1b[2J{lines}gpu-typo{lines}"
    script = 'echo "ran$INJECTED in $HOME"; ./hold'
    job = lab.start(*ON_N1, comment, f"--job-name=x{lines}", script=script)
    assert lab.changed() == {0: {"clock": SET["clock"]}}
    lab.finish(job)

    *notices, last = lab.slurm.output(job).splitlines()
    assert last == f"ran in {lab.work}"
    assert [notice.startswith("gpuhooks: ") for notice in notices] == [True, True]
    for text in (*notices, lab.cli("report", job).stdout, lab.cli("jobs", user=USER).stdout):
        assert text.replace("\n", "").isprintable()


def test_a_users_python_settings_do_not_reach_the_hooks(lab):
    lab.configure(summary="always")
    modules = lab.work / "modules"
    modules.mkdir(mode=0o755)
    for name in ("sitecustomize", "json", "zlib", "gpuhooks"):
        (modules / f"{name}.py").write_text(f"open('{lab.work}/imported', 'w')\nraise SystemExit")
    hostile = f"PYTHONPATH={modules},PYTHONHOME={modules},PYTHONINSPECT=1,PYTHONIOENCODING=bad"
    exported = f"{hostile},GPUHOOKS_ROOT={modules},PATH={modules}".split(",")
    wait = f'PATH=/usr/bin:/bin; cd {lab.work}; echo "$GPUHOOKS_GPUS"; ./hold'
    job = lab.submit(*ON_N1, f"-D{modules}", REQUEST, script=wait, exported=exported)
    lab.wait_for_samples(job, ticks=5)
    lab.finish(job)

    gpus, figures, *_ = lab.slurm.output(job).splitlines()
    assert gpus == lab.uuid(0)
    assert figures.startswith("gpuhooks: 1 simulated GPU on n1")
    assert not (lab.work / "imported").exists()


def test_process_names_stay_text_in_the_terminal_csv_and_json(lab):
    names = {
        r"\033[2J\033]0;x\007": r"\x1b[2J\x1b]0;x\x07",
        "=1+1": "=1+1",
        r"\377\376bad": r"\xff\xfebad",
        r"a\n\042b\042,|) R 1": r'a\x0a"b",|) R 1',
    }
    rename = "(printf '{}' >/proc/self/comm; ./hold; true) &\n"
    job = lab.start(*ON_N1, script="".join(map(rename.format, names)) + "wait")

    def listed():
        return {row["name"] for row in json.loads(lab.cli("ps", job, "--json").stdout)}

    lab.wait_for_samples(job, ticks=1)
    lab.until(lambda: listed() >= {*names.values()}, "the new names")
    table, piped = (lab.cli("ps", job, *form, user=USER).stdout for form in ((), ["--pipe"]))
    lab.finish(job)

    assert {line.count("|") for line in piped.splitlines()} == {4}
    page = lab.cli("report", job, "--all", user=USER).stdout
    assert (table + page).replace("\n", "").isprintable()
    assert all(name in page for name in names.values())
    assert {process["name"] for process in lab.report(job)["processes"]} >= {*names.values()}
    in_csv = {row["name"] for row in lab.rows(job, "processes.csv")}
    assert in_csv >= {name.replace("=", r"\x3d") for name in names.values()}
    assert "=1+1" not in in_csv


def test_another_user_can_read_neither_a_jobs_records_nor_its_processes(lab):
    job = lab.start(*ON_N1, REQUEST, script="./work")
    pid = lab.worker(job, "n1")
    lab.until(lambda: str(pid) in lab.cli("ps", job, user=USER).stdout, "the owner's own rows")

    def check_hidden(*commands):
        for command in commands:
            done = lab.cli(command, job, user=OTHER_USER, check=False)
            assert (done.returncode, done.stdout) == (1, "")
        assert job not in lab.cli("jobs", user=OTHER_USER, check=False).stdout
        grep = ("grep", "-rlsD", "skip", job, "--exclude-dir=simulator")
        places = (lab.folder / "run", lab.folder / "var")
        assert lab.slurm.run(*grep, *places, user=OTHER_USER).stdout == ""
        assert lab.slurm.run(*grep, *places, user=USER).stdout != ""

    check_hidden("report", "ps")
    lab.finish(job)
    check_hidden("report")


@pytest.mark.parametrize("asked", [False, True])
def test_command_lines_are_recorded_only_if_the_admin_asks(lab, asked):
    lab.configure(capture={"command_lines": asked})
    job = lab.start(*ON_N1, script=f"./work 0 --token=secret-{asked}")
    lab.worker(job, "n1")
    lab.finish(job)

    assert (f"--token=secret-{asked}" in json.dumps(lab.report(job))) == asked
    grep = ("grep", "-rq", f"secret-{asked}", lab.folder / "var")
    assert (lab.slurm.run(*grep).returncode == 0) == asked
    assert "secret" not in str(lab.rows(job, "processes.csv"))
