"""The way of a mark into the record: the command, the drop folder, and folding to make room."""

import json
import os
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuhooks.node.control import drop
from gpuhooks.records import marks
from gpuhooks.study import this_job
from gpuhooks.system import files
from support.site import until
from support.study import cli

GPUS = ("GPU-a", "GPU-b")


@pytest.fixture
def job(tmp_path):
    """A job's side of the drop folder, with the collector's side as `collect`."""
    for name in ("drop", "record"):
        (tmp_path / name).mkdir()
    job = this_job.ThisJob("7", None, under_slurm=True)
    job._verdicts = [{"record": "yes", "drop": str(tmp_path / "drop"), "has_inbox": True}]
    claim = SimpleNamespace(
        job=SimpleNamespace(uid=os.getuid(), nodelist="n1"),
        record=str(tmp_path / "record"),
        readers=files.Readers(os.getuid()),
        recorded_gpus={uuid: SimpleNamespace(mig=False) for uuid in GPUS},
    )
    job.collect = lambda: drop.collect_marks(str(tmp_path / "drop"), claim, 0)
    job.stored = lambda: marks.read(claim.record)
    job.in_slurm = claim.job
    return job


def test_no_mark_is_lost_or_doubled_while_the_collector_works(job):
    def rank(number):
        for step in range(300):
            job.leave([this_job.new_mark("metric", None, step + number / 10, {"n": 1})])

    threads = [threading.Thread(target=rank, args=[number]) for number in range(4)]
    [thread.start() for thread in threads]
    while any(thread.is_alive() for thread in threads):
        job.collect()
    job.collect()
    assert len(job.stored()) == 1200


@pytest.mark.parametrize("overtaken", [1, 3, 20, 1000])
def test_a_writer_that_the_collector_overtakes_writes_again_or_says_so(job, monkeypatch, overtaken):
    """A rank on a crowded core can sleep between its open and its write, again and again."""
    write, turns = os.write, iter(range(overtaken))

    def late(fd, data):
        if next(turns, None) is not None:
            job.collect()
        return write(fd, data)

    monkeypatch.setattr(os, "write", late)
    found = [this_job.new_mark("metric", None, 1, {"n": 1})]
    if overtaken == 1000:
        with pytest.raises(this_job.MarkNotKept, match="taken away"):
            job.leave(found)
    else:
        job.leave(found)
        job.collect()
        assert [mark.metrics for mark in job.stored()] == [{"n": 1}]


def test_folding_keeps_a_long_jobs_time_energy_and_work(job, tmp_path):
    """Each GPU draws 100 W. The ranks' spans of `busy` overlap, so that it never closes."""
    job.in_slurm.nodelist = "n[1-512]"
    draw, open_s, steps = random.Random(1), 0, 600

    def mark(kind, name, at_s, **metrics):
        counters = dict.fromkeys([*GPUS, "GPU-of-another-job"], round(at_s * 100_000))
        rates = [name for name in metrics if name == "speed"]
        job.leave([this_job.new_mark(kind, name, at_s, metrics, rates, counters)])

    mark("start", "busy", 0)
    for step in range(steps):
        length = draw.randrange(30, 60) / 100
        open_s += length
        for kind, at_s in (("start", 0), ("start", 0.1), ("stop", 0.2), ("stop", length)):
            mark(kind, "step", step + at_s, **({"images": 8, "speed": 5} if kind == "stop" else {}))
        mark("start", "busy", step + 0.7)
        mark("stop", "busy", step + 0.8, items=1)
        if step in (10, 20):
            mark("start" if step == 10 else "stop", "rare", step)
        if step % 10 == 9:
            job.collect()
    assert (tmp_path / "record" / marks.FILE).stat().st_size < marks.MAX_BYTES / 8  # of 512 nodes

    def of(name, kind):
        return [mark for mark in job.stored() if (mark.name, mark.kind) == (name, kind)]

    folds, stops = of("step", "fold"), of("step", "stop")
    raw_s = sum(mark.elapsed_s % 1 for mark in stops[1::2])
    assert sum(mark.fold.spans for mark in folds) + len(stops) / 2 == steps
    assert sum(mark.fold.open_s for mark in folds) + raw_s == pytest.approx(open_s)
    for mark, later in zip(folds, [*folds[1:], stops[0]]):
        assert mark.fold.until_s < later.elapsed_s
        assert mark.fold.energy_mj == dict.fromkeys(GPUS, round(mark.fold.open_s * 100_000))
        assert (mark.metrics["speed"] / mark.fold.given["speed"], mark.rates) == (5, ["speed"])
    assert sum(mark.metrics["images"] for mark in folds + stops) == 16 * steps
    assert sum(mark.metrics.get("items", 0) for mark in job.stored()) == steps
    assert of("busy", "start")[0].elapsed_s == 0
    assert len(of("busy", "start")) - len(of("busy", "stop")) == 1
    assert [mark.elapsed_s for mark in of("rare", "start") + of("rare", "stop")] == [10, 20]
    assert not of(None, "full")


def test_marks_that_find_no_room_are_told_of(job, monkeypatch):
    monkeypatch.setattr(drop, "INBOX_BYTES", 1000)
    with pytest.raises(this_job.MarkNotKept, match="faster than they are taken"):
        for step in range(100):
            job.leave([this_job.new_mark("start", "a", step)])
    job.leave([this_job.new_mark("stop", "a", 100)], is_owed=True)
    job.collect()
    assert [mark.kind for mark in job.stored()[-2:]] == ["stop", "full"]


def test_starts_that_are_never_stopped_fill_only_so_much(job, tmp_path, monkeypatch):
    monkeypatch.setattr(marks, "MAX_BYTES", 2**12)
    for step in range(100):
        job.leave([this_job.new_mark("start", "a", step)])
        job.collect()
    assert (tmp_path / "record" / marks.FILE).stat().st_size < 2 * marks.MAX_BYTES
    assert job.stored()[-1].kind == marks.FULL


def test_only_sound_marks_are_collected(node, tmp_path):
    node.prolog(7)
    (folder,) = Path(node.layout().drop).iterdir()
    metrics = ["--metric=images/s=2", "--metric=n=1", "--count=flops=3", "--rate=speed=4"]
    node.cli("mark", "start", "<b>é</b>", *metrics, env={"SLURM_JOB_ID": "7"})
    inside = json.loads(node.cli("report", "--json", env={"SLURM_JOB_ID": "7"}).stdout)
    assert [phase["name"] for phase in inside["phases"]] == ["<b>é</b>"]

    sound = {"format": 1, "kind": "start", "elapsed_s": 1, "name": "other"}
    (tmp_path / "elsewhere").write_text(json.dumps(sound))
    for name in ("mark.link", drop.INBOX):
        (folder / name).symlink_to(tmp_path / "elsewhere")
    os.mkfifo(folder / "mark.fifo")
    wrong = [{"name": "\x1b[2J"}, {"kind": "full", "name": None}, {"metrics": {"x": 1e308}}]
    wrong += [{"kind": "fold", "fold": {"until_s": 9}}, {"counters_mj": {node.uuid(0): -1}}]
    for number, change in enumerate([*wrong, {"elapsed_s": "soon"}, {"pad": "x" * 5000}]):
        (folder / f"mark.{number}").write_text(json.dumps(sound | change))
    until(lambda: not list(folder.glob("mark*")), "the sampler to clear the folder")
    node.epilog(7)
    (mark,) = marks.read(str(node.records(7)[0]))
    assert (sorted(mark.rates), [*mark.counters_mj]) == (["images/s", "speed"], [node.uuid(0)])
    node.assert_at_rest()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "say what to mark"),
        (["start"], "name the phase"),
        (["start", "a\nb"], "is not a name"),
        (["--metric", "gflops"], "such as gflops=9120"),
        (["--rate", "gflops=nan"], "such as gflops=9120"),
        (["--count", "n=1", "--rate", "n=1"], "given twice"),
    ],
)
def test_mistakes(argv, message):
    assert message in cli("mark", *argv, status=2).stderr


def test_a_script_goes_on_outside_a_job_and_in_one_with_no_record(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert "not kept: this is no job" in cli("mark", "start", "solve").stderr
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert "not kept: job 7 has no record" in cli("mark", "start", "solve").stderr
