"""Made-up input in bulk: a wide job, a cluster's snapshots, and a spool of old records."""

import os
import random
import shutil
import tempfile
from pathlib import Path

from gpuhooks.records import snapshot, store
from gpuhooks.records.gpu_totals import Stat
from gpuhooks.records.summary import RUNNING
from gpuhooks.records.totals import ProcessTotals, Recent
from gpuhooks.system import files, schema
from support.records import DAY, tell
from support.synthetic import START, asked, write_node

_NAMES = ("python3", "pt_data_worker", "bash", "sleep", "gzip", "tar", "cp", "sed", "tee", "date")


def varied_processes(count, uuids, seconds, seed=0):
    """The first are on the GPUs."""
    draw, found = random.Random(seed), {}
    for at in range(count):
        first_s, last_s = sorted(round(draw.uniform(0, seconds), 3) for _ in "ab")
        cpu_s = round(draw.choice((0, draw.random())) * (last_s - first_s), 2)
        name = _NAMES[0 if at < len(uuids) else at % len(_NAMES)]
        process = ProcessTotals(1000 + at, "someone", name, first_s, last_s, cpu_s)
        process.rss_peak_mib = draw.randrange(4000)
        if at < len(uuids):
            process.gpus, process.gpu_memory_peak_mib = [uuids[at]], draw.randrange(60_000)
            process.gpu_util = Stat(draw.uniform(0, 1000), 10, 100)
        found[f"{process.pid}.1"] = process
    return found


def _pattern(seconds, gpus, **fields):
    """A record of the node NODE."""
    with tempfile.TemporaryDirectory() as scratch:
        return store.load(str(write_node(scratch, 1, "NODE", seconds, gpus, rows=False, **fields)))


def write_wide_job(spool, job, nodes, processes, seconds=3600):
    """Each node has four GPUs. Return the records' folders."""
    summary = _pattern(seconds, 4, nodelist=f"n[0001-{nodes:04}]", node_count=nodes, activity=True)
    summary.job_id = str(job)
    summary.totals.processes = varied_processes(processes, list(summary.totals.gpus), seconds)
    pattern = Path(store.folder_for(str(spool), summary))
    store.save(str(pattern), summary, files.Readers(summary.uid))
    text, folders = (pattern / store.SUMMARY).read_text(), []
    shutil.rmtree(pattern)
    for name in (f"n{number:04}" for number in range(1, nodes + 1)):
        (folder := pattern.with_suffix(f".{name}")).mkdir()
        (folder / store.SUMMARY).write_text(text.replace("NODE", name))
        folders.append(folder)
    tell(folders[0], **vars(asked(seconds, nodes)))
    return folders


def write_snapshots(archive, nodes, jobs_on_each):
    """Each job has one GPU. Return the files."""
    summary = _pattern(3600, 1, state=RUNNING, slurm=asked(3600), account="lab", partition="gpu")
    summary.simulated, summary.totals.host.cpus_busy = False, 1.5
    ((uuid, seen),) = summary.totals.gpus.items()
    seen.latest = {"memory_used_mib": 60_000, "sm_clock_mhz": 1980, "gpu_temp_c": 65}
    (folder := archive / snapshot.FOLDER).mkdir(0o700)
    part, draw, paths = snapshot.job_on_node, random.Random(0), []
    for node in range(nodes):
        summary.node = summary.nodelist = f"n{node:03}"
        jobs = []
        for job in range(jobs_on_each):
            summary.job_id, busy = str(100_000 + job * nodes + node), draw.random()
            summary.totals.recent[uuid] = Recent(100 * busy, 700 * busy, unused=Stat(1 - busy, 1))
            jobs.append(part(summary, f"0.20260301T120000000Z.{summary.node}", 1))
        paths.append(folder / f"{summary.node}@.json")
        paths[-1].write_text(schema.dumps(snapshot.Snapshot(snapshot.FORMAT, summary.node, jobs)))
    return paths


def write_old_records(spool, count, each_user=1000):
    """Of one job each, with all a closed record's files. A user's records are hard links."""
    for first in range(0, count, each_user):
        uid, start = 1000 + first // each_user, START - first / count * 180 * DAY
        pattern = write_node(spool, first, "n1", 20, 1, start, uid=uid, slurm=asked(20))
        for name in ("processes.csv.gz", store.EVENTS):
            (pattern / name).write_text("\n")
        sources = {name: str(pattern / name) for name in os.listdir(pattern)}
        for job in range(first + 1, min(count, first + each_user)):
            os.mkdir(folder := f"{spool}/{uid}/{job}")
            os.mkdir(folder := f"{folder}/{pattern.name}")
            for name, source in sources.items():
                os.link(source, f"{folder}/{name}")
