"""A long job's rows: the whole job at an even resolution, with its peaks, within the limit."""

import collections
import errno
import itertools
import os
import random

import pytest

from gpuhooks.records import rows, store, thinning
from gpuhooks.records.totals import Totals
from gpuhooks.system import files
from support.records import write_record
from support.replay import Replay

DAY_S, READERS = 86400, files.Readers(os.getuid())
SPIKES = {"power_w": 699.5, "gpu_temp_c": 91, "mem_temp_c": 95, "memory_used_mib": 80_000}


class Job:
    """Writes as the sampler does, and looks at the folder after every tick."""

    def __init__(self, tmp_path, limit, interval_s=1, gpus=2):
        self.folder, self.limit = write_record(tmp_path, 7), limit
        self.path, self.interval_s, self.gpus = self.folder / rows.SAMPLES, interval_s, gpus
        self.ticks, self.chance, self.written, self.most_bytes = 0, random.Random(1), set(), 0
        self.restart(None)

    def restart(self, spacing_s):
        arguments = READERS, self.limit, self.interval_s, spacing_s
        self.file = rows.RowFile(str(self.folder), rows.SAMPLES, *arguments)

    def lines(self, **spike):
        at_s, found = self.ticks * self.interval_s, []
        for gpu in range(self.gpus):
            values = {"power_w": self.chance.randrange(400, 500), "memory_used_mib": 60_000}
            values |= {"gpu_temp_c": self.chance.randrange(60, 64), "mem_temp_c": 70}
            counter = 450_000 * at_s if self.ticks % 60 == 1 else None
            cells = rows.sample_cells(f"GPU-{gpu}", values | (spike if gpu == 1 else {}), counter)
            found.append(f"{1_772_366_400 + at_s},{at_s},{cells}\n")
        self.ticks += 1
        self.written.update(found)
        return "".join(found)

    def run(self, ticks, **spike):
        for _ in range(ticks):
            self.file.append(self.lines(**spike))
            self.file.thin()
            self.most_bytes = max(self.most_bytes, sum(map(os.path.getsize, self.files())))

    def files(self):
        return [entry.path for entry in os.scandir(self.folder) if rows.SAMPLES in entry.name]

    def run_until_it_is_being_thinned(self):
        while len(self.files()) < 2:
            self.run(1)

    def kept(self):
        """The rows, each of which must be one that was written, once and in its place."""
        lines = self.path.read_text().splitlines(keepends=True)[2:]
        assert set(lines) <= self.written and len(set(lines)) == len(lines)
        assert lines == sorted(lines)
        return list(rows.read(str(self.folder), rows.SAMPLES))

    def end(self):
        self.file.close()
        summary = store.load_summary(str(self.folder))
        summary.totals = Totals(1, row_spacing_s={rows.SAMPLES: self.file.spacing_s})
        store.save(str(self.folder), summary, READERS)
        rows.compress(str(self.folder), READERS)
        assert self.files() == [f"{self.path}.gz"]
        return list(rows.read(str(self.folder), rows.SAMPLES))


def test_a_month_on_eight_gpus_keeps_its_shape_and_its_peaks(tmp_path):
    job = Job(tmp_path, 600_000, interval_s=300, gpus=8)
    job.run(20 * DAY_S // 300 + 3)
    for name, value in SPIKES.items():
        job.run(1, **{name: value})
        job.run(2)
    job.run(30 * DAY_S // 300 - job.ticks)
    assert job.kept()[-1]["elapsed_s"] == str(30 * DAY_S - 300)
    kept, spacing_s = job.end(), job.file.spacing_s
    assert job.most_bytes <= job.limit and spacing_s <= 32 * 300
    for name, value in SPIKES.items():
        (row,) = (row for row in kept if float(row[name]) == value)
        assert (row["gpu"], int(row["elapsed_s"]) // DAY_S) == ("GPU-1", 20)
    for gpu in range(8):
        times = [int(row["elapsed_s"]) for row in kept if row["gpu"] == f"GPU-{gpu}"]
        assert {at_s // spacing_s for at_s in times} == set(range(30 * DAY_S // spacing_s))
        by_fifth = collections.Counter(at_s // (6 * DAY_S) for at_s in times).values()
        assert max(by_fifth) < 1.2 * min(by_fifth)
    counted = [int(row["elapsed_s"]) for row in kept if row["energy_mj"] and row["gpu"] == "GPU-0"]
    assert counted == list(range(300, 30 * DAY_S, 60 * 300))
    even = list(thinning.without_peaks(kept, spacing_s))
    assert len(even) == 8 * 30 * DAY_S // spacing_s < len(kept)
    assert max(float(row["power_w"]) for row in even) < 500


def test_a_kill_at_any_step_loses_no_row_and_no_peak(tmp_path):
    job = Job(tmp_path, 200_000)
    for steps in range(6):
        job.run(1, power_w=600 + steps)
        job.run_until_it_is_being_thinned()
        job.run(steps)
        kept = job.kept()
        assert kept[-1]["elapsed_s"] == str(job.ticks - 1)
        assert max(float(row["power_w"]) for row in kept) == 600 + steps
        job.restart(job.file.spacing_s if steps % 2 else None)  # The totals may not have it yet.
        job.run(300)
    job.run_until_it_is_being_thinned()
    job.restart(job.file.spacing_s)
    assert max(float(row["power_w"]) for row in job.end()) == 605
    assert job.most_bytes <= job.limit


@pytest.mark.parametrize("call", ["write", "fsync", "rename"])
def test_with_no_room_for_the_copy_the_rows_go_on(tmp_path, monkeypatch, call):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    job = Job(tmp_path, 400_000)
    job.run_until_it_is_being_thinned()
    with pytest.raises(OSError, match="No space"):
        for _ in range(100):
            job.file.append(job.lines())
            with monkeypatch.context() as patch:
                patch.setattr(os, call, refuse)
                job.file.thin()
    job.run(100)
    assert (len(job.kept()), job.files()) == (2 * job.ticks, [str(job.path)])
    job.run(600)
    assert job.file.spacing_s and len(job.kept()) < 1.5 * job.ticks


def test_a_reader_keeps_the_rows_that_it_began_with(tmp_path):
    job = Job(tmp_path, 200_000)
    job.run_until_it_is_being_thinned()
    reader = rows.read(str(job.folder), rows.SAMPLES)
    first = next(reader)
    while not job.file.spacing_s:
        job.run(1)
    assert [int(row["elapsed_s"]) for row in (first, *reader)][::2] == list(range(job.ticks))


def test_a_file_that_an_earlier_release_filled_makes_room_a_little_each_tick(tmp_path, monkeypatch):
    job, steps, pread = Job(tmp_path, 1_000_000), [], os.pread
    head = f"{rows.FORMAT_LINE}{','.join(rows.COLUMNS[rows.SAMPLES])}\n"
    text = "".join([head, *(job.lines() for _ in range(9000))])
    job.path.write_text(text[: text.rindex("\n", 0, job.limit) - 20])  # and a crash tore its end
    monkeypatch.setattr(os, "pread", lambda *its: steps.append(its[1]) or pread(*its))
    job.run(40)
    assert job.kept()[-1]["elapsed_s"] == str(job.ticks - 1)
    assert job.path.stat().st_size < 0.4 * job.limit and max(steps) <= 2**18


def test_processes_keep_whole_ticks_and_their_peaks():
    lines = [
        f'{at_s},{at_s},{pid},ada,"a,b",100,{9000 if (at_s, pid) == (21, 2) else 50},,,\n'.encode()
        for at_s, pid in itertools.product(range(32), (1, 2))
    ]
    thinner = thinning.Thinner(rows.COLUMNS[rows.PROCESSES], 16)
    kept = thinner.add(lines) + thinner.flush()
    assert kept == b"".join(lines[at] for at in (0, 1, 32, 33, 43))


def test_the_sampler_thins_across_a_restart_and_its_totals_lose_nothing(tmp_path):
    with Replay(tmp_path, max_bytes=40_000) as node:
        claim = node.start(7)
        for watts, seconds in ((300, 150), (690, 1), (300, 149)):
            node.show(watts=watts, util=100)
            node.run(seconds)
        node.kill_sampler()
        node.restart_sampler()
        node.run(200)
        totals = node.end(claim).totals
    kept = list(rows.read(claim.record, rows.SAMPLES))
    even = list(thinning.without_peaks(kept, spacing_s := totals.row_spacing_s[rows.SAMPLES]))
    assert [float(row["elapsed_s"]) // spacing_s for row in even] == list(range(len(even)))
    assert len(kept) - 2 <= len(even) == 1 + 500 // spacing_s < 200
    assert max(float(row["power_w"]) for row in kept) == 690
    assert [gpu.samples for gpu in totals.gpus.values()] == [500]


@pytest.fixture
def cli(cli, tmp_path):
    """On the spool of a replay."""
    (config := tmp_path / "gpuhooks.yaml").write_text(
        f"version: 1\npaths: {{spool: {tmp_path}/spool}}\n"
    )
    return lambda *arguments: cli(*arguments, "--config", config)


def test_dmons_text_of_a_thinned_job_has_no_peaks_to_raise_its_energy(cli, tmp_path):
    with Replay(tmp_path, max_bytes=40_000) as node:
        claim = node.start(7)
        for watts, seconds in ((100, 150), (690, 1), (100, 349)):
            node.show(watts=watts, util=100)
            node.run(seconds)
        node.end(claim)
    assert ",690" in (kept := cli("export", 7)).out and "raise a plain mean" in kept.err
    assert "left out" in cli("export", 7, "-o", tmp_path / "log.dmon").err
    _, _, *lines, _ = (tmp_path / "log.dmon").read_text().splitlines()
    assert {line.split()[3] for line in lines[1:]} == {"100"} and len(lines) > 30


def test_rows_that_a_tiny_limit_has_no_room_for_are_said_to_be_lost(cli, tmp_path):
    with Replay(tmp_path, "8xh100", max_bytes=4096) as node:
        claim = node.start(7, range(8))
        node.run(20)
        totals = node.end(claim).totals
    assert totals.rows_lost >= 8 * 20 - len(list(rows.read(claim.record, rows.SAMPLES))) > 100
    for command in ("export", "report"):
        said = cli(command, 7)
        assert f"{totals.rows_lost} rows could not be written" in said.out + said.err
