"""Whatever the driver answers, no figure is out of range and nothing crashes.

GPUHOOKS_WILD_SEEDS=50 tries that many times as many seeds.
"""

import json
import math
import os
import random
import time

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.records import rows, store
from support.replay import Replay

MORE = int(os.environ.get("GPUHOOKS_WILD_SEEDS", "1"))
GETTERS = (
    "*PowerUsage", "*TotalEnergy*", "*UtilizationRates", "*GetClockInfo", "*Temperature",
    "*FieldValues", "*MemoryInfo*", "*RunningProcesses*", "*ProcessUtilization", "*Reasons",
    "*coderUtilization", "*GetPowerManagement*", "*EnforcedPowerLimit", "*EccErrors", "*GetName",
    "*PciInfo*", "*Version", "*Supported*Clocks", "*GetMigMode", "*GetM*", "nvmlGpm*",
    "nvmlEvent*", "*GetPersistenceMode", "*Instance*", "nvmlDeviceGet*", "*",
)  # fmt: skip
VALUES = (0, 1, 101, 255, 65535, 10**7, 2**31 - 1, 2**32 - 1, 10**12, 2**53, 2**63, 2**64 - 1)
MEMBERS = (None, None, "gpu", "total", "used", "pid", "usedGpuMemory", "smUtil", "timeStamp")
CODES = (0, 1, 2, 3, 4, 6, 7, 9, 10, 13, 15, 16, 21, 25, 26, 27, 999, 12345)
# By the end of a key, the most that it can be. None of these GPUs draws 3 kW or has 100 GiB.
HIGHEST = {"_pct": 100, "_mhz": 30_000, "_c": 150, "_w": 3000, "_mib": 100 * 1024}


def faults(dice, gpus, stall_s):
    """One of them always strikes what the energy is made from."""
    return [
        Fault(
            call := dice.choice(calls),
            effect := dice.choices(("wild", "error", "garbled", "delay"), (6, 3, 1, 1))[0],
            gpu=dice.choice((None, *range(gpus))),
            # A reset of a clock lock that succeeds and does nothing can't be noticed.
            code=dice.choice(CODES[call == "*" :]),
            seconds=stall_s if effect == "delay" else 0,
            value=dice.choice(VALUES),
            member=dice.choice(MEMBERS),
            every=dice.choice((1, 1, 2, 3, 7)),
            times=2 if effect == "delay" else dice.choice((None, None, 1)),
        )
        for calls in (GETTERS[:2], *[GETTERS] * dice.randint(2, 7))
    ]


def figures(data, key=""):
    if isinstance(data, dict):
        for name, value in data.items():
            yield from figures(value, name)
    elif isinstance(data, list):
        for value in data:
            yield from figures(value, key)
    elif isinstance(data, (int, float)):
        yield key, data


def out_of_range(data, gpu_seconds):
    """A process's CPU and memory are the host's figures, and a counter has no highest value."""
    highest = {**HIGHEST, "_j": HIGHEST["_w"] * gpu_seconds}
    found = []
    for key, value in figures(data):
        most = next((most for end, most in highest.items() if key.endswith(end)), math.inf)
        if not (0 <= value <= most or "cpu" in key) or not math.isfinite(value):
            found.append((key, value))
    return found


def numbers_in(table):
    return [
        {name: float(cell) for name, cell in row.items() if cell and name.endswith(tuple(HIGHEST))}
        for row in table
    ]


def check_report(cli, job):
    """As JSON, which is returned, and as text."""
    report = json.loads(cli("report", job, "--json"))
    # A job's first and last counter readings can be as old as one slow call.
    gpu_seconds = len(report["gpus"]) * ((report["duration_s"] or 0) + 1)
    assert out_of_range(report, gpu_seconds) == []
    text = cli("report", job)
    assert str(job) in text
    assert text.replace("\n", "").isprintable()
    assert not {"nan", "inf", "None"} & set(text.split())
    return report


@pytest.mark.parametrize("seed", range(5 * MORE))
def test_in_the_sampler(seed, tmp_path, cli):
    """On the replay's clock, with jobs that have a GPU, share one, and have a slice."""
    dice = random.Random(seed)
    (root := tmp_path / "root").mkdir()
    with Replay(root, f"{dice.choice(('h100', 'gh200', 'v100'))},h100,a100:1g.5gb+3g.20gb") as node:
        node.site.spool = node.layout.default_spool
        claims = [
            node.start(1),
            node.start(2, [1]),
            node.start(3, [1]),
            node.start(4, [2], migs=[2]),
        ]
        for _ in range(4):
            for index, jobs in enumerate(([1], [2, 3], [4])):
                pids, util = [node.pids[job][0] for job in jobs], dice.choice((0, 40, 100))
                memory, work = dict.fromkeys(pids, 3000), dict.fromkeys(pids, util // 2)
                node.show(index, 80 + 2 * util, util, memory=memory, work=work)
            node.sim.raise_xid(dice.randrange(3), dice.choice((13, 79, *VALUES)))
            node.sim.set_faults(*faults(dice, 3, stall_s=0.002))
            node.run(30, step_s=dice.choice((3, 5)))
        for claim in claims:
            store.save(claim.record, node.end(claim), claim.readers)
            assert out_of_range(numbers_in(rows.read(claim.record, rows.SAMPLES)), 0) == []
            report = check_report(lambda *argv: cli(*argv).out, claim.job.id)
            assert len(report["gpus"]) == 1


@pytest.mark.parametrize("seed", range(4 * MORE))
@pytest.mark.long(but=2)
def test_through_the_hooks(seed, node, cli, monkeypatch):
    dice = random.Random(seed)
    node.configure(simulate="h100,gh200,a100,display", summary="always", deadline="20s")
    sim, jobs = node.sim(), {7: "0,1", 8: "2,3"}
    for name, value in {**node.env, "SLURMD_NODENAME": "n1"}.items():
        monkeypatch.setenv(name, value)

    def spoil():
        sim.set_faults(*faults(dice, 4, stall_s=0.25))

    for job, gpus in jobs.items():
        spoil()
        node.prolog(job, gpus, dice.choice((None, "gpu-power=70% gpu-clock=900 gpu-optional")))
    for index in range(4):
        sim.save_load(index, Load(os.getpid(), "periodic", 2000, time.monotonic()))
    spoil()
    for command in ("devices", "ps"):
        listed = node.cli(command, "--json", check=False).stdout
        assert out_of_range(json.loads(listed or "[]"), 0) == []
    for job, gpus in jobs.items():
        spoil()
        assert "Traceback" not in node.task_epilog(job, gpus)
        node.epilog(job, gpus)
    sim.set_faults()
    node.cli("recover", check=False)
    node.assert_at_rest()

    ledger = [
        json.loads(line)
        for path in (node.folder / "var/lib").rglob("ledger/*.jsonl")
        for line in path.read_text().splitlines()
    ]
    assert {line["job_id"] for line in ledger} == {"7", "8"}
    for line in ledger:
        assert out_of_range(line, 2 * (line["duration_s"] + 1)) == []
    for job in jobs:
        check_report(lambda *argv: cli(*argv).out, job)
        assert out_of_range(numbers_in(node.rows(job)), 0) == []


@pytest.mark.parametrize("value", [10**7, 2**53])
def test_a_counter_that_leaps_only_at_the_epilog(value, node):
    """Few seeds meet this, and the Backend can't tell: the Epilog has no earlier reading."""
    node.prolog(7)
    node.sim().set_faults(Fault("*TotalEnergy*", "wild", value=value))
    node.epilog(7)
    report = node.report(7)
    assert out_of_range(report, report["duration_s"] + 1) == []
