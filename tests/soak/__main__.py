"""Pushes short GPU jobs through a real Slurm while all goes wrong, with an upgrade halfway.

Exits 1 if any of its five counts is not zero, if anything leaks or crashes, or if it gets stuck.
The seed fixes the jobs and the order of the mishaps, but not which job each mishap meets.
"""

import argparse
import collections
import contextlib
import math
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil
import pytest

from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline
from soak import costs
from soak.counts import Evidence
from soak.jobs import Jobs
from soak.lab import AMD, GPUS, STEADY, SoakLab
from soak.mishaps import Mishaps
from support import cluster
from support.cluster import SLOWNESS
from support.slurm_site import SET

WAITING = 24  # jobs, so that no GPU waits for the soak
STUCK_S = 240 * SLOWNESS  # Slurm keeps a requeued job for two minutes
PROGRESS_S = 30
ENOUGH_FOR_ALL = 2000  # jobs, in which every feature must have come up
SHOWN = 10


class Stuck(Exception):
    pass


class Soak:
    def __init__(self, lab, disk, seed):
        self._lab, self._disk = lab, disk
        self._jobs, self._mishaps = Jobs(lab, random.Random(seed)), Mishaps(lab, seed)
        self._began = time.monotonic()
        self.faults = collections.defaultdict(list)

    def run(self, count):
        lab, busy_s = self._lab, _busy_s()
        steady = self._jobs.submit_steady()
        lab.wait_for_samples(steady, STEADY, ticks=1)
        try:
            with self._mishaps.happening():
                self._push(count, steady)
        finally:
            (lab.folder / "diary").write_text("".join(f"{e}\n" for e in self._mishaps.diary))
        self._say(
            f"all jobs have ended; the machine's CPU-s for each: {(_busy_s() - busy_s) / count:.2f}"
        )
        self._check_sampler()
        lab.slurm.run("scancel", steady, check=True)
        self._come_to_rest()
        self._judge(count + 1)

    def _say(self, text):
        print(f"{time.monotonic() - self._began:5.0f} s  {text}", flush=True)

    def _push(self, count, steady):
        lab, jobs, mishaps = self._lab, self._jobs, self._mishaps
        ended, moved, said = 0, time.monotonic(), time.monotonic()
        while ended < count:
            with mishaps.controller:
                queue = [row for row in lab.ask("squeue", "-hr", "-o%A|%T|%r") if row[0] != steady]
                if jobs.submitted - len(queue) > ended:
                    ended, moved = jobs.submitted - len(queue), time.monotonic()
                mishaps.running_jobs = [job for job, state, _ in queue if state == "RUNNING"]
                waiting = sum(state == "PENDING" and why != "BeginTime" for _, state, why in queue)
                wanted = min(count, jobs.submitted + WAITING - waiting)
                while jobs.submitted < wanted:
                    jobs.submit(most=count - jobs.submitted)
                is_busy = len(mishaps.running_jobs) >= len(GPUS) or ended >= 0.6 * count
                if ended >= count // 2 and is_busy and not lab.is_upgraded:
                    lab.upgrade()
                    self._say(f"upgraded after {ended} jobs, under {len(mishaps.running_jobs) + 1}")
            mishaps.raise_errors()
            self._disk.count()
            if time.monotonic() - moved > STUCK_S:
                raise Stuck(f"no job has ended for {STUCK_S:.0f} s")
            if time.monotonic() - said > PROGRESS_S:
                said = time.monotonic()
                so_far = f"{len(mishaps.diary)} mishaps, {self._queued()} in the outboxes"
                self._say(f"{ended} of {count} jobs, {so_far}")
            time.sleep(1)

    def _queued(self):
        return sum(len(files.names_in(self._lab.layout(node).outbox)) for node in GPUS)

    def _recover(self):
        for node in GPUS:
            self._lab.cli("recover", node=node, check=False)

    def _check_sampler(self):
        """The one that has run since the upgrade, against a new one with the same job."""
        lab = self._lab
        self._recover()
        if list(lab.changed(STEADY).values()) != [SET]:
            self.faults["other faults"].append(f"the steady job's node has {lab.changed(STEADY)}")
        old, old_fds, old_mib = self._steady_sampler()
        old.kill()
        lab.until(lambda: old not in lab.processes("sampler"), "the sampler to die")
        lab.cli("recover", node=STEADY, check=False)
        _, fds, mib = self._steady_sampler()
        new = f"a new one {len(fds)}, {mib}"
        self._say(f"the sampler has {len(old_fds)} files open and {old_mib} MiB; {new}")
        if len(old_fds) > len(fds):
            self.faults["other faults"].append(f"the sampler leaks descriptors: {old_fds}; {fds}")

    def _steady_sampler(self):
        lab = self._lab
        time.sleep(3 * SLOWNESS)
        (sampler,) = (each for each in lab.processes("sampler") if STEADY in each.cmdline())

        def has_let_go():
            held = sum(sampler.pid in lab.sim(STEADY).clients(gpu) for gpu in range(GPUS[STEADY]))
            return held == 1 and not lab.processes("bridge")

        # It holds an ended job's GPU for seconds, or for a minute if the driver has just failed.
        if not Deadline(90).poll(has_let_go, 0.2):
            self.faults["other faults"].append("the sampler keeps ended jobs' GPUs open")
        # It opens files for a moment at each tick.
        fds = min((time.sleep(0.1) or _open_files(sampler.pid) for _ in range(20)), key=len)
        return sampler, fds, sampler.memory_info().rss >> 20

    def _come_to_rest(self):
        """The lanes yield to jobs, and a summary may wait three minutes for another node."""
        lab, give_up, least = self._lab, math.inf, math.inf

        def left():
            return [*lab.processes(), *(path for node in GPUS for path in lab.leftovers(node))]

        lab.until(lambda: not lab.ask("squeue", "-h"), "the last job to end")
        while time.monotonic() < give_up:
            self._recover()
            if any(time.sleep(1) or not left() for _ in range(20)):
                break
            self._disk.count()
            self._say(f"{(queued := self._queued())} entries wait in the nodes' outboxes")
            if queued < least:
                give_up, least = time.monotonic() + STUCK_S, queued
        self.faults["other faults"] += [f"left behind: {each}" for each in left()]

    def _judge(self, count):
        lab, disk, tally = self._lab, self._disk, self._mishaps.tally()
        calls = costs.calls_to_slurm(lab, own_cancels=tally["cancels"] + 1)
        disk.count()
        evidence = Evidence(lab, self._mishaps)
        records = [record for each in evidence.spool.values() for record in each]
        lines = [line for each in evidence.ledger.values() for line in each]
        features = {
            "reasons for a drain": len(list(evidence.drains())),
            "starts on a GPU": len(evidence.starts),
            "starts with no excuse for a setting": evidence.unexcused_starts(),
            "requeued jobs": sum(len(rows) > 1 for rows in evidence.rows.values()),
            "starts on AMD GPUs": sum(start.node == AMD for start in evidence.starts),
            "jobs whose governor tried a clock": sum(bool(each["clocks"]) for each in records),
            "records with the host's energy": sum("host_energy_j" in line for line in lines),
            "summaries in sacct": sum(bool(rows[-1].comment) for rows in evidence.rows.values()),
            "files of metrics": len(list(lab.metrics.glob("*.prom"))),
        }
        _show("mishaps", tally)
        _show("jobs", collections.Counter(rows[-1].state for rows in evidence.rows.values()))
        _show("met", {"Prologs": sum(map(len, evidence.prologs.values())), **features})
        _show("for each job, files written on the shared disk", disk.writes, count)
        _show("for each job, bytes written there", disk.written_bytes, count)
        _show("for each job, kept there", disk.kept(), count)
        _show("for each job, messages to Slurm", calls, count)

        other = self.faults.pop("other faults", []) + self._mishaps.never_drained
        other += [f"a bug was logged: {crash}" for crash in lab.crashes()]
        hidden = [path for top in ("run", "var") for path in (lab.folder / top).rglob(".*")]
        other += [
            f"an unfinished file: {path}"
            for path in hidden
            if "simulator" not in path.parts and path.name != ".arrays"
        ]
        if len(evidence.rows) != count:
            other.append(f"sacct has {len(evidence.rows)} of the {count} jobs")
        if count >= ENOUGH_FOR_ALL:
            other += [f"there were no {name}" for name, met in features.items() if not met]
        self.faults.update(evidence.counts())
        self.faults["other faults"] = other
        for name, cases in self.faults.items():
            print(f"{name}: {len(cases)}", *cases[:SHOWN], sep="\n    ")
        print(f"calls to Slurm for each job: {sum(calls.values()) / count:.2f}")

    def diagnosis(self):
        lab = self._lab
        parts = [
            lab.slurm.run("squeue", "-o%A %j %T %r %N %M").stdout,
            lab.slurm.run("sinfo", "-Npp", "-o%N %T %E").stdout,
            *map(str, self._mishaps.diary[-SHOWN:]),
        ]
        for process in lab.processes():
            with contextlib.suppress(psutil.Error):
                parts.append(f"{process}: {' '.join(process.cmdline()[4:7])}")
        return "\n".join([*parts, lab.slurm.logs(SHOWN)])


def _open_files(pid):
    found = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.append(str(fd.readlink()))
    return sorted(found)


def _busy_s():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def _show(title, counts, jobs=None):
    shown = {
        name: f"{n / jobs:,.3f}".rstrip("0").rstrip(".") if jobs else n
        for name, n in counts.items()
    }
    print(
        f"{title}:", "; ".join(f"{n} {name}" for name, n in sorted(shown.items())) or "not counted"
    )


def _soak(folder, count, seed):
    """Return whether all was well."""
    lab = SoakLab(folder)
    with costs.SharedDisk(lab.archive).mounted() as disk, lab.running():
        soak = Soak(lab, disk, seed)
        try:
            soak.run(count)
        except Exception:
            traceback.print_exc()
            print(soak.diagnosis())
            return False
    lines = (f"{name}: {case}\n" for name, cases in soak.faults.items() for case in cases)
    (folder / "faults").write_text("".join(lines))
    return not any(soak.faults.values())


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", metavar="DIR", help="copy the logs and the nodes' state there")
    args = parser.parse_args()
    if not 2 <= args.jobs < (most := cluster.JOBS_A_PORT * cluster.PORT_STEP):
        parser.error(f"--jobs must be from 2 to {most - 1}")
    if lacking := cluster.missing():
        sys.exit(f"soak: {lacking}")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    began, is_well = time.monotonic(), False
    folder = Path(tempfile.mkdtemp(prefix="gpuhooks-soak-", dir=cluster.in_memory()))
    folder.chmod(0o755)
    print(f"{args.jobs} jobs on simulated GPUs with seed {args.seed}, in {folder}", flush=True)
    try:
        is_well = _soak(folder, args.jobs, args.seed)
    except pytest.skip.Exception as lacking:
        print(f"soak: {lacking}")
    except KeyboardInterrupt:
        print("interrupted")
    if args.logs:
        for name in ("run", "var", "slurm-log"):
            subprocess.run(["cp", "-a", folder / name, f"{args.logs}/"], check=False)
    if is_well:
        shutil.rmtree(folder)
    verdict = "passed" if is_well else f"FAILED, and {folder} is kept"
    print(f"after {time.monotonic() - began:.0f} s the soak {verdict}")
    return int(not is_well)


if __name__ == "__main__":
    sys.exit(main())
