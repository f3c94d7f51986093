"""The #SBATCH lines for next time: when there are none, and that Slurm takes those there are."""

import json
import os
import re

import pytest

from gpuhooks.records import store
from gpuhooks.records.gpu_totals import Spent
from gpuhooks.slurm.clients import Clients
from gpuhooks.slurm.conf import read_slurm_conf
from gpuhooks.slurm.facts import Slurm
from gpuhooks.system import schema
from support.cluster import Cluster, public_folder
from support.records import tell
from support.synthetic import START, asked, host_totals, write_node

HOUR = 3600
USUAL = {"cpus": "--cpus-per-task=4", "memory": "--mem=37G", "time": "--time=01:30:00"}
BY_CPU = {"memory_per_node_mib": None, "memory_per_cpu_mib": 16_000}
UNCLEAR = {"memory_per_node_mib": None, "requested": {"mem-per-tres": "gpu:1000"}}


@pytest.fixture
def spool(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return tmp_path / "root/var/spool/gpuhooks"


@pytest.fixture
def job(spool):
    """For an hour it keeps 1.5 of 16 CPUs busy, and holds 30,000 of 256,000 MiB."""

    def write(seconds=HOUR, job_id=7, node="n1", facts=None, host=None, **fields):
        fields.setdefault("slurm", asked(seconds, fields.get("node_count", 1), **(facts or {})))
        totals = host_totals(seconds, **(host or {}))
        return write_node(spool, job_id, node, seconds, 4, rows=False, host=totals, **fields)

    return write


@pytest.fixture
def advice(cli):
    def read(job_id=7):
        found = json.loads(cli("report", job_id, "--json").out)["next_time"]
        lines = {each["resource"]: each["line"].removeprefix("#SBATCH ") for each in found["lines"]}
        return lines, found["withheld"]

    return read


def change(folder, how):
    summary = store.load_summary(str(folder))
    how(summary)
    (folder / store.SUMMARY).write_text(schema.dumps(summary))


def starve(summary):
    for seen in summary.totals.gpus.values():
        seen.underfed = Spent(seen.measured_s, 0)
        seen.underfed_cpus_busy.add(summary.totals.host.cpus, seen.measured_s)


def test_a_job_that_asked_for_too_much_gets_a_line_for_each(job, advice, cli):
    job(unused=(1, 2, 3))
    assert advice() == ({"gpus": "--gres=gpu:1", **USUAL}, {})
    assert (
        "#SBATCH --gres=gpu:1       # it used 1 of 4\n"
        "#SBATCH --cpus-per-task=4  # it kept 1.5 of 16 CPUs busy on average\n"
        "#SBATCH --mem=37G          # its peak was 29.3 GiB\n"
        "#SBATCH --time=01:30:00    # it took 1:00:00\n"
    ) in cli("report", 7).out


def test_a_job_that_asked_for_what_it_needs_is_told_nothing(job, advice, cli):
    job(facts={"time_limit_s": 6000}, host={"busy": lambda _: 11, "memory": lambda _: 190_000})
    assert advice() == ({}, {})
    assert "next time" not in cli("report", 7).out.lower()


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"facts": {"state": "FAILED", "exit_code": 1}}, "did not finish its work (exit 1)"),
        ({"facts": {"state": "CANCELLED"}}, "did not finish its work (CANCELLED)"),
        ({"facts": {"state": "TIMEOUT"}}, "ran out of time"),
        ({"facts": {"state": "OUT_OF_MEMORY"}}, "ran out of memory"),
        ({"host": {"oom_kills": 1}}, "ran out of memory"),
        ({"facts": {"steps_failed": True}}, "a step failed"),
        ({"slurm": None}, "Slurm has not said"),
        ({"state": "running", "facts": {"state": None}}, "still running"),
        ({"state": "incomplete"}, "the records lack"),
        ({"nodelist": "n[1-2]", "node_count": 2}, "the records lack"),
        ({"attempt": 1}, "requeued"),
        ({"seconds": 8}, "too short"),
    ],
)
def test_a_run_that_proves_nothing_gets_no_line(job, advice, cli, how, why):
    job(unused=(2, 3), **how)
    lines, withheld = advice()
    assert (lines, list(withheld)) == ({}, ["all"])
    assert why in withheld["all"]
    assert "#SBATCH" not in cli("report", 7).out


@pytest.mark.parametrize(
    ("how", "resource", "why"),
    [
        ({"host": {"memory": lambda part: 30_000 * part}}, "memory", "still rising"),
        ({"host": {"memory_source": "processes"}}, "memory", "no cgroup"),
        ({"host": {"memory_peak_mib": None}}, "memory", "not measured"),
        ({"host": {"memory_readings": 4}}, "memory", "too few"),
        ({"host": {"unmeasured_s": 300}}, "memory", "gap"),
        ({"host": {"memory": lambda _: 250_000}}, "memory", "safer with more"),
        ({"facts": UNCLEAR}, "memory", "not clear"),
        ({"facts": UNCLEAR}, "cpus", "not clear"),
        ({"host": {"unmeasured_s": 300}}, "cpus", "gap"),
        ({"host": {"busy_s": {}}}, "cpus", "not measured"),
        ({"facts": {"tasks": None}}, "cpus", "how the job had asked"),
        ({"facts": {"cpus_per_task": 1}}, "cpus", "--exclusive"),
        ({"facts": {"time_limit_s": 4000}}, "cpus", "near its time limit"),
        ({"facts": BY_CPU, "host": {"memory_readings": 4}}, "cpus", "granted by CPU"),
        ({"facts": {"time_limit_s": 3700}}, "time", "safer with more"),
        ({"facts": {"het_job_id": "7", "het_job_offset": 0}}, "time", "other components"),
        ({"unused": range(4)}, "time", "not seen to work"),
        ({"seconds": 20}, "time", "too short"),
        ({"unused": range(4)}, "gpus", "none did any work"),
        ({"unused": (0, 1, 2)}, "gpus", "by number"),
        ({"unused": (1, 2, 3), "facts": {"tasks": 4, "cpus_per_task": 4}}, "gpus", "its tasks"),
        (
            {"unused": (3,), "facts": {"requested": {"tres-per-node": "gpu:4,nvme:1"}}},
            "gpus",
            "one",
        ),
        (
            {"unused": (3,), "facts": {"requested": {"tres-per-node": "gpu:\x1b[2J:4"}}},
            "gpus",
            "one",
        ),
    ],
)
def test_weak_evidence_for_one_resource_takes_its_line_away(job, advice, how, resource, why):
    job(**how)
    lines, withheld = advice()
    assert resource not in lines
    assert why in withheld[resource]


@pytest.mark.parametrize(
    ("peaks", "line"),
    [
        ({"memory_upper_mib": 36_000, "memory_with_cache_peak_mib": 31_000}, "--mem=39G"),
        ({"memory_upper_mib": None}, "--mem=45G"),
        # Its files fill the limit.
        ({"memory_upper_mib": 256_000, "memory_with_cache_peak_mib": 256_000}, "--mem=45G"),
        # It held 100,000 MiB between two readings.
        ({"memory_upper_mib": 100_000}, "--mem=147G"),
        ({"memory_upper_mib": 200_000}, None),
        # AllowedRAMSpace=50
        ({"memory_limit_mib": 128_000}, "--mem=74G"),
    ],
)
def test_a_sampled_peak_is_only_a_lower_bound(job, advice, peaks, line):
    job(host=peaks)
    assert advice()[0].get("memory") == line


@pytest.mark.parametrize(("upper_mib", "line"), [(610, "--mem=896M"), (256_000, "--mem=5G")])
def test_a_small_jobs_spike_may_hide_below_its_cache(job, advice, cli, upper_mib, line):
    peaks = {"memory_upper_mib": upper_mib, "memory_with_cache_peak_mib": upper_mib}
    job(host={"memory": lambda _: 100, **peaks})
    assert advice()[0]["memory"] == line
    assert re.search(r"peak 100 MiB of 250.*; at most", cli("report", 7).out)


def test_fewer_gpus_bring_along_the_memory_that_came_with_the_others(job, advice):
    asks = {"tres-per-node": "gres/gpu:4", "tres-per-task": "cpu=16", "mem-per-tres": "gpu:64000"}
    by_gpu = {"memory_per_node_mib": None, "requested": asks}
    job(unused=(1, 2, 3), facts=by_gpu, host={"memory": lambda _: 100_000})
    job(job_id=8, unused=(1, 2, 3), facts=by_gpu, host={"memory_source": "processes"})
    job(job_id=9, unused=(0, 1, 2), facts=by_gpu)
    assert advice()[0]["gpus"] == "--gres=gpu:1 --mem-per-gpu=123G"
    assert advice(8)[0]["gpus"] == "--gres=gpu:1 --mem-per-gpu=250G"
    assert not any("memory" in advice(job_id)[0] for job_id in (7, 8, 9))


def test_a_burst_keeps_its_cpus_though_the_mean_is_low(job, advice):
    job(host={"busy": lambda part: 8 if part < 0.1 else 0.5})
    assert advice()[0]["cpus"] == "--cpus-per-task=12"


def test_memory_is_for_the_fullest_node_and_cpus_for_each_task(job, advice):
    both = {"nodelist": "n[1-2]", "node_count": 2, "facts": {"tasks": 4, "cpus_per_task": 8}}
    job(**both)
    job(node="n2", host={"memory": lambda _: 100_000, "busy": lambda _: 4}, **both)
    assert advice() == ({**USUAL, "memory": "--mem=123G"}, {})


def test_fewer_cpus_never_take_away_memory_that_the_job_needs(job, advice):
    job(facts=BY_CPU, host={"memory": lambda _: 100_000})
    assert advice() == ({"cpus": "--cpus-per-task=8", "time": USUAL["time"]}, {})


def test_a_starved_job_is_given_more_cpus_if_the_node_has_them(job, advice):
    full = {"busy": lambda _: 16}
    change(job(host=full), starve)
    change(job(job_id=8, host={**full, "node_cpus": 32}), starve)
    change(job(job_id=9, host=full, facts=BY_CPU), starve)
    assert advice()[0] == {"cpus": "--cpus-per-task=32", "time": USUAL["time"]}
    assert advice(8)[1]["cpus"] == "it needs more, if the nodes have them"
    assert advice(9)[0]["memory"] == "--mem-per-cpu=8000M"


def test_an_arrays_lines_fit_every_element_and_no_element_has_its_own(job, advice, cli):
    def element(task, **more):
        ids = {"array_job_id": "20", "array_task_id": str(task), "array_size": 3}
        job(job_id=21 + task, facts={**ids, **more.pop("facts", {})}, start=START + task, **more)

    element(0)
    element(1, host={"memory": lambda _: 100_000})
    assert advice(20) == ({}, {"all": "some elements have no record"})
    element(2, seconds=4 * HOUR)
    assert advice(20) == ({**USUAL, "memory": "--mem=123G", "time": "--time=06:00:00"}, {})
    assert "#SBATCH --mem=123G" in cli("report", 20).out
    assert advice("20_0")[0] == {}
    element(3, facts={"state": "FAILED", "exit_code": 1})
    assert advice(20)[0] == {}


# How a job asks for 16 CPUs, 250 GiB and four GPUs, and the options of the lines that it gets.
FORMS = {
    "-c16 --mem=256000 --gres=gpu:4": "--gres --cpus-per-task --mem",
    "-c16 --mem-per-cpu=16000 --gpus=4": "--gpus --cpus-per-task --mem-per-cpu",
    "--cpus-per-gpu=4 --mem-per-gpu=64000 --gres=gpu:4": "--gres --mem-per-gpu",
    "--exclusive --mem=0 --gres=gpu:4": "--gres --mem",
}


@pytest.mark.slurm
def test_slurm_takes_the_lines_beside_the_jobs_own_and_gives_what_it_needs(job, cli):
    """The request is as a real controller tells it, and the hour of use is made up."""
    conf, node = "SelectTypeParameters=CR_CPU_Memory", "gpu:4 RealMemory=256000"
    with public_folder() as folder, Cluster(folder, conf, None, node, cgroups=False) as slurm:
        asker = Slurm(read_slurm_conf(str(slurm.conf)), Clients(str(slurm.conf)))
        heads = [f"#!/bin/sh\n#SBATCH -t 1-0 {form}\n" for form in FORMS]
        reruns = []
        for head, job_id in [(head, slurm.sbatch(script=head)) for head in heads]:
            slurm.wait(job_id)
            record = job(job_id=job_id, unused=(1, 2, 3), slurm=None)
            summary = store.load(str(record))
            summary.started_at = os.stat(record).st_mtime
            tell(record, **{**vars(asker.about([summary])[0].facts), "elapsed_s": HOUR})
            lines = re.findall(r"(?m)^#SBATCH .*\n", cli("report", job_id).out)
            options = " ".join(re.findall(r"(?m)^#SBATCH ([a-z-]+)", "".join(lines)))
            reruns.append((options, slurm.sbatch(script=head + "".join(lines))))

        assert [options for options, _ in reruns] == [f"{its} --time" for its in FORMS.values()]
        for _, job_id in reruns:
            told = slurm.wait(job_id)
            size, unit = re.search(
                r"mem=([0-9.]+)([MG])", told.get("AllocTRES") or told["TRES"]
            ).groups()
            assert 30_000 * 1.25 <= float(size) * (1024 if unit == "G" else 1) <= 64_000
            assert (told["JobState"], told["TimeLimit"]) == ("COMPLETED", "01:30:00")
            assert int(told["NumCPUs"]) >= 3
