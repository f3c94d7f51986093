"""Requests under a real Slurm with the compiled plugin: options, notices, filters and refusals."""

import re

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from support import spank
from support.cluster import NODES, SLOWNESS, public_folder
from support.site import ALLOW, MINORS
from support.slurm_site import USER, open_lab

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-requests")]

# Filters count by NVML index.
ODD = {"odd": [{"devices": [MINORS.index(1), MINORS.index(3)]}]}
HIDE_ODD = [{"match": {"devices": "odd"}, "hide": True}, {"match": {}, "allow": ALLOW}]
N2_REFUSES = [
    {"match": {"node": "n2"}, "allow": {"power": [400, 600]}},
    {"match": {}, "allow": ALLOW},
]
N2S_REASON = r"gpuhooks: stopping the job on n2: gpu-power=300 is refused.*400-600 W"
SHOW = 'echo "task $SLURM_PROCID sees $CUDA_VISIBLE_DEVICES."'


@pytest.fixture(scope="module")
def shared_lab(installation):
    with public_folder() as folder:
        plugstack = f"optional {spank.build(folder)}"
        with open_lab(installation, plugstack=plugstack) as lab:
            yield lab


@pytest.fixture(scope="module")
def unconfined_lab(installation):
    with open_lab(installation, cgroups=False) as lab:
        yield lab


@pytest.fixture(params=["shared_lab", "unconfined_lab"])
def either_lab(request):
    with request.getfixturevalue(request.param).for_one_test() as lab:
        yield lab


def told(output):
    return [line for line in output.splitlines() if "gpuhooks:" in line]


def test_a_clock_is_snapped_with_one_notice_for_all_tasks_steps_and_nodes(lab):
    script = "#!/bin/sh\n#SBATCH --gpu-clock=1040\nsrun true\nsrun -wn2 -N1 -n1 true\nsrun ./work"
    job = lab.submit("-N2", "--ntasks-per-node=2", "--gres=gpu:2", script=script)
    for node in NODES:
        assert lab.first_seen(job, node)[0][0] == 1035
        assert lab.changed(node) == {minor: {"clock": [1035, 1035]} for minor in (0, 1)}
    assert lab.finish(job) == "COMPLETED"

    (notice,) = lab.slurm.output(job).splitlines()
    assert re.match("gpuhooks: .*1040.*1035", notice)
    assert lab.report(job)["gpus"][0]["settings"]["clock"]["source"] == "option"


def test_a_plain_srun_has_its_notice_once_too(lab):
    argv = ("-N2", "--ntasks-per-node=2", "--gres=gpu:2", "--gpu-clock=1040", "true")
    (notice,) = lab.slurm.run("srun", *argv, user=USER, check=True).stdout.splitlines()
    assert "1035" in notice


def test_a_malformed_value_fails_at_sbatch(lab):
    done = lab.slurm.run("sbatch", "--gres=gpu:1", "--gpu-clock=fast", "--wrap=true", user=USER)
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert "gpu-clock" in done.stderr and "fast" in done.stderr


def test_a_request_out_of_range_stops_the_job_and_leaves_the_node_idle(lab):
    job, state, output = lab.batch("--gres=gpu:1", "--gpu-power=900", script="echo it ran")
    reason = told(output)[0]
    assert "gpu-power=900 is refused" in reason and "200-600 W" in reason
    assert state in ("FAILED", "CANCELLED") and "it ran" not in output
    lab.slurm.wait_idle()
    assert lab.written() == set()
    assert "gpu-power=900" in lab.report(job, user=USER)["refusals"][0]


def test_gpu_optional_lets_it_run(lab):
    options = ("--gres=gpu:1", "--gpu-power=900", "--gpu-optional")
    _, state, output = lab.batch(*options, script="echo it ran")
    notice, last = output.splitlines()
    assert "gpu-power=900" in notice and "200-600 W" in notice
    assert (state, last, lab.written()) == ("COMPLETED", "it ran", set())


def test_an_option_beats_the_comment(lab):
    lab.start("-wn1", "--gres=gpu:1", "--gpu-power=250", "--comment=gpu-power=300 gpu-clock=900")
    assert lab.changed() == {0: {"clock": [900, 900], "power": 250}}


def test_gpu_filter_changes_what_the_task_sees(lab):
    lab.configure(filters=ODD)
    lab.write_command("show", SHOW)
    options = ("-wn1", "--gres=gpu:4", "--gpu-filter=odd")
    _, _, output = lab.batch(*options, script="./show; srun -n1 ./show")
    assert output == f"task 0 sees {lab.uuid(1)},{lab.uuid(3)}.\n" * 2


@pytest.mark.parametrize("how", ["hide", "gpu-filter"])
def test_no_task_is_shown_more_than_slurm_gave_it(either_lab, how):
    lab = either_lab
    lab.configure(filters=ODD, **({"rules": HIDE_ODD} if how == "hide" else {}))
    lab.write_command("show", SHOW)
    lab.start("-wn1", "--gres=gpu:1")
    script = """\
./show >"$SLURM_JOB_ID.script"
srun ./show | sort >"$SLURM_JOB_ID.tasks"
srun -n1 --gres=none --gpus-per-task=0 ./show >"$SLURM_JOB_ID.none"
"""
    options = ("-wn1", "-n3", "--gpus-per-task=1", f"--comment={how}=odd")
    job, state, output = lab.batch(*options, script=script)

    assert state == "COMPLETED", output
    shown = {m: lab.uuid(m) if (m == 2) == (how == "hide") else "" for m in (1, 2, 3)}
    assert lab.noted(f"{job}.script") == f"task 0 sees {','.join(filter(None, shown.values()))}."
    assert lab.noted(f"{job}.tasks").splitlines() == [
        f"task {task} sees {shown[task + 1]}." for task in range(3)
    ]
    assert lab.noted(f"{job}.none") == "task 0 sees ."


def check_stopped(lab, job, output, reason=N2S_REASON):
    """The job, which would have waited for ever, is over and its user knows why."""
    assert lab.slurm.wait(job)["JobState"] in ("FAILED", "CANCELLED")
    lines = told(output())
    assert lines and all(re.search(reason, line) for line in lines), output()
    # A task that is slow to start repeats what came through the controller, which has a prefix.
    assert sum(line.startswith("gpuhooks:") for line in lines) <= 1, output()
    lab.slurm.wait_idle()
    assert [lab.changed(node) for node in NODES] == [{}, {}]


@pytest.mark.parametrize("script", ["srun ./hold", "./hold"], ids=["srun", "as-mpirun"])
@pytest.mark.long(but=1)
def test_one_nodes_refusal_stops_the_whole_batch_job(lab, script):
    lab.configure(rules=N2_REFUSES)
    job = lab.submit("-N2", "--ntasks-per-node=2", "--gres=gpu:1", "--gpu-power=300", script=script)
    check_stopped(lab, job, lambda: lab.slurm.output(job))
    assert (lab.written("n1"), lab.written("n2")) == ({0}, set())
    assert "400-600 W" in lab.report(job, user=USER)["refusals"][0]


def test_a_refusal_by_every_node_is_not_told_by_each_task(lab):
    options = ("-N2", "--ntasks-per-node=2", "--gres=gpu:1", "--gpu-power=900")
    job = lab.submit(*options, script="srun ./hold")
    check_stopped(lab, job, lambda: lab.slurm.output(job), "gpu-power=900 is refused")


@pytest.mark.parametrize(
    "command",
    [["srun", "./hold"], ["salloc", "srun", "./hold"], ["salloc", "./hold"]],
    ids=["srun", "salloc-srun", "salloc"],
)
@pytest.mark.long(but=1)
def test_one_nodes_refusal_stops_an_interactive_job(lab, command, request):
    lab.configure(rules=N2_REFUSES)
    name = request.node.callspec.id
    options = (f"--job-name={name}", "-N2", "--gres=gpu:1", "--gpu-power=300")
    log = lab.work / f"{name}.log"
    with (
        log.open("w") as file,
        lab.slurm.popen(command[0], *options, *command[1:], user=USER, stdout=file, stderr=file),
    ):
        job = lab.job_named(name)
        try:
            check_stopped(lab, job, log.read_text)
        finally:
            (lab.work / f"{job}.go").touch()  # salloc leaves its command running


@pytest.mark.parametrize("script", ["srun --het-group=0,1 ./hold", "./hold"], ids=["srun", "idle"])
@pytest.mark.long(but=1)
def test_one_components_refusal_stops_a_heterogeneous_job(lab, script):
    lab.configure(rules=N2_REFUSES)
    parts = ("-wn1", "--gres=gpu:1", ":", "-wn2", "--gres=gpu:1", "--comment=gpu-power=300")
    job = lab.submit(*parts, script=script)
    check_stopped(lab, job, lambda: lab.slurm.output(job))


@pytest.mark.long
def test_a_refusal_waits_for_the_slowest_components_prolog(lab):
    lab.configure(rules=N2_REFUSES)
    lab.sim("n1").set_faults(Fault("nvmlInit*", "delay", seconds=7 * SLOWNESS))
    parts = ("-wn1", "--gres=gpu:1", ":", "-wn2", "--gres=gpu:1", "--comment=gpu-power=300")
    job = lab.submit(*parts)
    check_stopped(lab, job, lambda: lab.slurm.output(job))


def test_each_component_of_a_heterogeneous_job_has_its_own_settings_and_gpus(lab):
    lab.write_command("show", 'echo "$GPUHOOKS_GPUS"')
    first = ("-wn1", "--gres=gpu:1", "--comment=gpu-power=250")
    second = ("-wn2", "--gres=gpu:2", "--comment=gpu-power=300")
    script = "srun --het-group=0 ./show; srun --het-group=1 ./show; ./hold"
    job = lab.start(*first, ":", *second, script=script)
    # The script may begin while the second component's Prolog is still at work.
    lab.until(lambda: len(lab.changed("n2")) == 2, "the second component's Prolog")
    assert lab.changed("n1") == {0: {"power": 250}}
    assert lab.changed("n2") == {minor: {"power": 300} for minor in (0, 1)}
    assert lab.finish(job) == "COMPLETED"
    on_n2 = f"{lab.uuid(0, 'n2')},{lab.uuid(1, 'n2')}"
    assert lab.slurm.output(job).split() == [lab.uuid(0, "n1"), on_n2]


def test_only_the_refused_element_of_an_array_is_cancelled(lab):
    # The last element has the array's own id, and gets each node's second GPU.
    second = {"second": [{"devices": [MINORS.index(1)]}]}
    rule = {**N2_REFUSES[0], "match": {"node": "n2", "devices": "second"}}
    lab.configure(filters=second, rules=[rule, N2_REFUSES[1]])
    array = lab.submit("--array=0-1", "-N2", "--gres=gpu:1", "--gpu-power=300")

    lab.until(lambda: lab.slurm.job(array)["JobState"] == "CANCELLED", "the refused element")
    assert re.search(N2S_REASON, lab.slurm.output(array))
    spared = lab.slurm.job(f"{array}_0")
    assert spared["JobState"] == "RUNNING"
    assert [lab.changed(node) for node in NODES] == [{0: {"power": 300}}] * 2
    assert lab.finish(spared["JobId"]) == "COMPLETED"
    assert lab.slurm.output(spared["JobId"]) == ""


@pytest.mark.parametrize(
    ("for_job", "for_step", "lines"),
    [
        ("--gpu-clock=1320 --gpu-freq=low", "", 1),
        ("--gpu-clock=1320", "--gpu-freq=low", 1),
        ("--gpu-power=300 --gpu-freq=low", "", 0),
    ],
)
def test_gpu_freq_against_a_lock_is_told_of_once(lab, for_job, for_step, lines):
    options = ("-N2", "--ntasks-per-node=2", "--gres=gpu:1", *for_job.split())
    _, state, output = lab.batch(*options, script=f"srun {for_step} true; " * 2)
    assert state == "COMPLETED"
    assert [("--gpu-freq conflicts" in line) for line in told(output)] == [True] * lines
