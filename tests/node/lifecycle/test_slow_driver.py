"""A driver that is slow but healthy, and GPUs that answer late or never."""

import json
import time

import pytest

from gpuhooks.hardware.device import Timing
from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.node.control.claims import Claims
from gpuhooks.records import store
from support.cluster import SLOWNESS, public_folder
from support.site import MINORS, kinds, said, until
from support.slurm_site import REQUEST as COMMENT
from support.slurm_site import SET, Lab

pytestmark = pytest.mark.slow
REQUEST = "gpu-clock=1320 gpu-power=300"
GPU_IS_LOST, DRIVER_NOT_LOADED = 15, 9
FOR_EVER = "10m"  # a hook that waited this deadline out would fail its test


def summary(node, job):
    return store.load_summary(str(node.records(job)[-1]))


def restores(node, job):
    return {s.restore for gpu in summary(node, job).gpus for s in gpu.settings.values()}


def billed_gpus(node, job):
    def lines():
        paths = (node.folder / "var/lib/gpuhooks/n1/ledger").glob("*.jsonl")
        entries = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
        return [entry for entry in entries if entry["job_id"] == str(job)]

    entry = until(lines, "the ledger's line")[-1]
    return entry["gpu_s"] / summary(node, job).duration_s


@pytest.mark.slurm
@pytest.mark.long
def test_eight_jobs_start_and_end_together_on_a_slow_driver(installation):
    with public_folder() as folder:
        gres = f"Name=gpu File={folder}/dev/nvidia[0-7]"
        lab = Lab(folder, installation, node_gres="gpu:8", gres_conf=gres)
        slow = {"gpus": "8xh100", "minors": [2, 0, 3, 1, 7, 6, 5, 4], "timing": "slow"}
        lab.configure(deadline=None, simulate=slow, drain_unrestored=True)
        with lab.running():
            script = 'touch "$SLURM_JOB_ID.began"\nuntil [ -e go ]; do sleep 0.3; done'
            jobs = [
                lab.submit("-H", "-wn1", "--gres=gpu:1", COMMENT, script=script) for _ in range(8)
            ]
            lab.slurm.run("scontrol", "release", ",".join(jobs), check=True)
            lab.until(lambda: len(list(lab.work.glob("*.began"))) == 8, "the jobs to begin")
            assert lab.changed() == dict.fromkeys(range(8), SET)
            for job in jobs:
                lab.wait_for_samples(job, ticks=1)
            assert len(lab.sim().inits()) == 8 + 1  # the Prologs and the sampler

            (lab.work / "go").touch()
            assert {lab.slurm.wait(job)["JobState"] for job in jobs} == {"COMPLETED"}
            lab.slurm.wait_idle()
            assert lab.slurm.node_states()["n1"] == "idle"
            lab.assert_at_rest()
            for job in jobs:
                report = lab.report(job)
                (gpu,) = report["gpus"]
                assert (gpu["energy_method"], report["energy_partial"]) == ("counter", False)
                assert (restores(lab, job), said(report, "fault")) == ({"done"}, "")


@pytest.mark.parametrize("hung_index", [0, 2, 3])
def test_a_gpu_that_is_not_the_jobs_costs_its_hooks_no_wait(node, hung_index):
    """The job's is at index 1. Its first guess is index 0."""
    node.configure(deadline=FOR_EVER)
    node.sim().set_faults(Fault("*", "hang", hung_index), Fault("attach", "hang", hung_index))
    node.prolog(7, "0", REQUEST)
    assert node.changed() == {0: SET}
    node.epilog(7)
    node.assert_at_rest()
    report = node.report(7)
    assert (report["gpus"][0]["energy_method"], said(report, "fault")) == ("counter", "")


def test_under_autodetect_too(node):
    node.configure(deadline=FOR_EVER)
    (node.folder / "gres.conf").write_text("AutoDetect=nvml\n")
    node.sim().set_faults(Fault("*", "hang", 0))
    node.prolog(7, "2", REQUEST)
    assert node.changed() == {MINORS[2]: SET}


def test_a_cold_node_attaches_only_the_jobs_gpu_once_it_knows_its_index(node):
    node.prolog(6, "3")
    node.epilog(6, "3")
    node.assert_at_rest()
    node.sim().set_persistence(False)
    node.sim().set_timing(Timing(attach_s=0.8, serial=True))
    node.prolog(7, "3", REQUEST)
    node.wait_for_rows(7)
    assert node.changed() == {3: SET}
    assert node.sim().attaches() == [node.index(3)]


def test_a_remembered_index_is_only_a_guess(node):
    node.prolog(6, "0")
    indices = node.folder / "run/gpuhooks/n1/private/indices"
    assert json.loads(indices.read_text())["0"] == node.index(0)
    indices.write_text(json.dumps({"1": node.index(2), "2": node.index(1), "3": 9}))
    node.prolog(7, "1,3", REQUEST)
    assert node.changed() == {1: SET, 3: SET}


def test_a_driver_that_shows_no_gpu_until_its_init_has_attached_them(node):
    node.add_to_module(
        "hardware/simulator/library.py",
        """
init, handle = Library._nvmlInitWithFlags, Library._nvmlDeviceGetHandleByIndex_v2
def noting(self, flags):
    Library.flags = getattr(flags, "value", flags)
    init(self, flags)
def refusing(self, *args):
    if Library.flags:
        raise Refused(pynvml.NVML_ERROR_INVALID_ARGUMENT)
    handle(self, *args)
Library._nvmlInitWithFlags, Library._nvmlDeviceGetHandleByIndex_v2 = noting, refusing
""",
    )
    node.prolog(7, "0,1,2", REQUEST)
    assert node.changed() == {0: SET, 1: SET, 2: SET}
    node.epilog(7, "0,1,2")
    node.assert_at_rest()


@pytest.mark.parametrize(
    ("fault", "is_a_fault"),
    [
        (Fault("*", "hang", MINORS.index(1)), False),
        (Fault("nvmlInit*", "hang"), False),
        (Fault("*", "error", MINORS.index(1), GPU_IS_LOST), True),
        (Fault("nvmlInit*", "error", code=DRIVER_NOT_LOADED), False),
    ],
    ids=["slow GPU", "slow driver", "lost GPU", "no driver"],
)
@pytest.mark.long(but=2)
def test_a_gpu_that_misses_the_prolog_is_taken_up_when_it_answers(node, fault, is_a_fault):
    node.add_to_module("node/lifecycle/worker.py", "METERING_S = 1.5")
    # A job that asks for nothing is not held that long.
    node.configure(deadline=FOR_EVER, health={"drain": False})
    node.sim().set_faults(fault)
    node.prolog(7, "0,1")
    assert [gpu.slurm_positions for gpu in summary(node, 7).gpus] == [[0], [1]]
    node.sim().set_faults()
    both = [node.uuid(0), node.uuid(1)]
    until(lambda: {row["gpu"] for row in node.rows(7)} == set(both), "samples of both GPUs")
    node.epilog(7, "0,1")
    node.assert_at_rest()

    report, late = node.report(7), summary(node, 7).gpus[1]
    assert [gpu["uuid"] for gpu in report["gpus"]] == both
    assert late.energy.method == "counter"
    assert late.late_start_s > 0
    assert report["energy_partial"] or late.late_start_s < 1
    assert ("fault" in kinds(report)) == is_a_fault
    assert billed_gpus(node, 7) == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("comment", [None, REQUEST], ids=["observed", "refused"])
def test_a_gpu_that_never_answers_is_in_the_record_and_the_bill(node, comment):
    node.configure(health={"drain": False})
    node.sim().set_faults(Fault("*", "error", node.index(1), GPU_IS_LOST))
    node.prolog(7, "0,1", comment)
    node.task_prolog(7, "0,1", status=int(bool(comment)))
    node.wait_for_rows(7, 2)
    node.epilog(7, "0,1")
    node.assert_at_rest()
    report = node.report(7)
    assert [gpu["energy_j"] is None for gpu in report["gpus"]] == [False, True]
    assert report["energy_partial"]
    assert "GPU is lost" in said(report, "fault")
    assert billed_gpus(node, 7) == pytest.approx(2, rel=0.1)


def test_the_hours_have_the_prologs_wait_for_the_driver_and_not_the_epilogs(node):
    claims, hang = Claims(node.layout()), Fault("nvmlInit*", "hang")
    node.sim().set_faults(hang)
    with node.start("prolog", node.variables(7)):
        until(lambda: len(node.processes("prolog")) > 1, "the Prolog's worker")
        began = time.monotonic()
        time.sleep(3)
        node.sim().set_faults()
    node.wait_for_rows(7)
    node.sim().set_faults(hang)
    ended = time.monotonic()
    with node.start("epilog", node.variables(7)):
        try:
            until(lambda: claims.live()[0].ended_boot_s, "the job's end to be noted")
            noted = time.monotonic()
            time.sleep(1.5)
        finally:
            node.sim().set_faults()
    node.assert_at_rest()

    report = node.report(7)
    (gpu,) = report["gpus"]
    assert ended - began - 0.5 < report["gpu_hours"] * 3600 < noted - began + 1
    assert float(node.rows(7)[-1]["elapsed_s"]) < report["duration_s"] + 1
    assert (gpu["energy_method"], report["energy_partial"]) == ("counter", False)
    assert gpu["power_mean_w"] == pytest.approx(80, rel=0.4)


def test_without_alloc_a_slow_prolog_leaves_the_waiting_to_the_tasks(node):
    """srun would abort the step."""
    node.add_to_module("node/lifecycle/worker.py", "METERING_S = 1.5")
    node.configure(deadline=FOR_EVER)
    node.set_gres(extra_conf="PrologFlags=Serial")
    node.sim().set_faults(Fault("nvmlInit*", "hang"))
    with node.start("prolog", node.variables(7, "0", REQUEST)) as prolog:
        try:
            assert prolog.wait(20 * SLOWNESS) == 0
        finally:
            node.sim().set_faults()
    assert "print" not in node.task_prolog(7)
    assert node.changed() == {0: SET}


def test_a_counter_that_is_late_is_read_later(node):
    node.add_to_module("node/lifecycle/worker.py", "METERING_S = 1.5")
    node.configure(deadline=FOR_EVER)
    hang = Fault("*GetTotalEnergyConsumption", "hang", node.index(1))
    for hook, key in ((node.prolog, "energy_start_mj"), (node.epilog, "energy_end_mj")):
        node.sim().set_faults(hang)
        hook(7, "0,1")
        assert [getattr(gpu, key) is None for gpu in summary(node, 7).gpus] == [False, True]
        node.sim().set_faults()
        until(lambda key=key: getattr(summary(node, 7).gpus[1], key), "the counter")
    node.assert_at_rest()
    on_time, late = summary(node, 7).gpus
    assert (on_time.late_start_s, on_time.late_end_s) == (0, 0)
    assert min(late.late_start_s, late.late_end_s) > 1
    assert said(node.report(7), "fault") == ""


@pytest.mark.parametrize("then", ["succeeds", "fails", "hangs"])
@pytest.mark.long(but=2)
def test_a_restore_that_is_late_makes_its_gpu_sick_only_if_it_fails(node, then):
    if then == "hangs":
        node.add_to_module("node/lifecycle/late_end.py", "_HUNG_S = 1")
    node.configure(deadline="2s", drain_unrestored=True)
    node.prolog(7, "0,1", REQUEST)
    node.sim().set_faults(Fault("*ResetGpuLockedClocks", "hang", node.index(0)))
    assert "in time" in node.epilog(7, "0,1", status=0)
    assert node.changed() == {0: SET}

    if then == "succeeds":
        node.sim().set_faults()
        node.assert_at_rest()
        assert (restores(node, 7), node.sick()) == ({"done"}, {})
        assert said(node.report(7), "fault") == ""
        return
    if then == "fails":
        node.sim().set_faults(Fault("*SetPowerManagementLimit", "error", node.index(0)))
    until(lambda: "failed" in restores(node, 7), "the record to say so")
    assert "could not be put back" in until(node.sick, "the GPU to be sick")[node.uuid(0)]


def test_commands_are_patient_with_a_node_that_has_no_persistence_mode(node):
    node.sim().set_persistence(False)
    node.sim().set_timing(Timing(attach_s=0.4, serial=True))
    results = json.loads(node.cli("doctor", "--json", check=False).stdout)
    driver = [result for result in results if result["check"] == "driver"]
    assert {result["level"] for result in driver} == {"warn"}
    assert "nvidia-persistenced" in driver[0]["fix"]
    assert len(json.loads(node.cli("devices", "--json").stdout)) == 4
    assert "answer" not in node.cli("ps", "--timeout", "1s").stderr  # each GPU is within that
    assert node.cli("run", "--gpu-power=300", "--", "true").returncode == 0


def test_doctor_does_not_blame_the_installation_for_a_slow_driver(node):
    node.configure(deadline="1s")
    node.sim().set_faults(Fault("nvmlInit*", "hang"))
    said = node.cli("doctor", check=False).stdout
    assert "nvidia-persistenced" in said
    assert "install or reload" not in said


def test_a_call_may_take_most_of_the_deadline(node):
    node.configure(deadline=f"{8 * SLOWNESS:g}s")
    node.sim().set_faults(Fault("*SetPowerManagementLimit", "delay", seconds=5.8))
    node.prolog(7, "0", REQUEST)
    assert node.changed() == {0: SET}
    assert "print" not in node.task_prolog(7)
    assert summary(node, 7).prolog_s > 5


def test_a_restore_that_cannot_even_begin_is_not_taken_for_late(node):
    node.configure(drain_unrestored=True)
    node.prolog(7, "0", REQUEST)
    lock = node.folder / f"run/gpuhooks/n1/private/gpus/{node.uuid(0)}.lock"
    lock.unlink()
    lock.mkdir()
    assert node.uuid(0) in node.epilog(7, status=1)
    assert restores(node, 7) == {"failed"}
