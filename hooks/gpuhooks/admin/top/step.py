"""With no archive: the caller's running jobs, each through one step that streams its records."""

from __future__ import annotations

import base64
import contextlib
import os
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass

from gpuhooks.admin.top.sight import Sight, aged
from gpuhooks.analysis.top import jobs
from gpuhooks.analysis.top.model import Process
from gpuhooks.records import energy, snapshot
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.snapshot import JobOnNode
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.records.totals import Totals
from gpuhooks.slurm import job_rows, stream
from gpuhooks.slurm.clients import Clients
from gpuhooks.slurm.job_rows import JobRow
from gpuhooks.system import schema
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_MAX_JOBS = 8
_STARTS_S, _ANSWERS_S, _ENDS_S = 20, 0.5, 5.0
_OPTIONS = (
    "--overlap", "--ntasks-per-node=1", "--gres=none", "--mem=0", "--cpu-bind=none", "--mpi=none",
    "--chdir=/", "--label", "--input=all", "--kill-on-bad-exit=0", "--wait=0",
    f"--immediate={_STARTS_S}", f"--job-name={stream.NAME}",
)  # fmt: skip


class StepSource:
    def __init__(self, slurm_conf: str, spool: str, job: str | None, is_admin: bool) -> None:
        rows = _own_running(Clients(slurm_conf, by_path=True), job)
        self._warnings = []
        if is_admin and not (job and rows):
            self._warnings.append("With no archive, top can show only your own jobs.")
        if len(rows) > _MAX_JOBS:
            raise Failure(
                f"with no archive, top adds a step to each job, and shows at most {_MAX_JOBS}: "
                f"name one of these {len(rows)}"
            )
        self._is_one = job is not None and len(rows) == 1
        self._steps = [_Step(row, slurm_conf, spool) for row in rows]
        self._patience = Deadline(_STARTS_S + _ENDS_S)

    def look(self) -> Sight:
        for step in self._steps:
            step.ask()
        if self._patience.left():
            self._patience.poll(lambda: all(step.is_settled for step in self._steps), 0.05)
            self._patience = Deadline(0)
        else:
            time.sleep(_ANSWERS_S)
        troubles = [trouble for step in self._steps if (trouble := step.trouble())]
        heard = [each for step in self._steps for each in step.heard()]
        if troubles and not any(step.has_answered for step in self._steps):
            raise Failure(troubles[0])
        parts = [part for each in heard for part in aged([each.part], time.monotonic() - each.at)]
        processes = {each.part.node: each.processes for each in heard} if self._is_one else None
        return Sight(parts, processes, [*self._warnings, *troubles])

    def close(self) -> None:
        for step in self._steps:
            step.hang_up()
        patience = Deadline(_ENDS_S)
        for step in self._steps:
            step.wait(patience)


def _own_running(clients: Clients, job: str | None) -> list[JobRow]:
    """Slurm lets nobody else start a step in a job, not even root."""
    options = ("-ahr", "--states=RUNNING", f"--user={os.getuid()}", "--format=%A %F %F_%K")
    listed = [line.split() for line in clients.run("squeue", *options).splitlines()]
    ids = {names[0] for names in listed if names and job in (None, *names)}
    rows = job_rows.queued(clients, ids) if ids else []
    return [row for row in rows if row.job_id in ids and (job or _has_gres(row))]


def _has_gres(row: JobRow) -> bool:
    return any("gres" in text for text in (row.allocated, *(row.requested or {}).values()))


@dataclass
class _Heard:
    part: JobOnNode
    processes: list[Process]
    at: float


class _Step:
    def __init__(self, row: JobRow, slurm_conf: str, spool: str) -> None:
        self._row, self._nodes, self._spool = row, row.node_count or 1, spool
        self._by_task: dict[bytes, _Heard | None] = {}
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        # The caller's own SLURM_* and SRUN_* variables would shape the step.
        env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        env |= {"PATH": os.environ.get("PATH", "") + ":/usr/bin:/bin", "SLURM_CONF": slurm_conf}
        size = f"--jobid={row.job_id}", f"--nodes={self._nodes}", f"--ntasks={self._nodes}"
        folder = f"{spool}/{os.getuid()}/{row.job_id}"
        self._srun = subprocess.Popen(
            ["srun", *size, *_OPTIONS, "/bin/sh", "-c", stream.SCRIPT, stream.NAME, folder],
            env=env,
            cwd="/",
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            # Ctrl-C would have it kill the step. It ends by itself when its input closes.
            start_new_session=True,
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def ask(self) -> None:
        assert self._srun.stdin
        with contextlib.suppress(BrokenPipeError):  # the step has ended
            self._srun.stdin.write(b"\n")

    @property
    def is_settled(self) -> bool:
        return len(self._by_task) >= self._nodes or not self._listener.is_alive()

    @property
    def has_answered(self) -> bool:
        return bool(self._by_task)

    def heard(self) -> list[_Heard]:
        """A step ends with its job."""
        return [*filter(None, self._by_task.copy().values())] if self._listener.is_alive() else []

    def trouble(self) -> str | None:
        if self._by_task:
            if self.heard() or not self._listener.is_alive():
                return None
            return f"job {self._row.job_id} has no running record in {self._spool} on its nodes"
        said = " ".join(os.fsdecode(os.pread(self._complaints.fileno(), 1000, 0)).split())
        why = said or "its nodes did not answer; a firewall may keep them from reaching srun"
        return printable(f"can't look into job {self._row.job_id}: {why}")

    def _listen(self) -> None:
        """Each line has its task's number. A site's TaskProlog may print lines of its own."""
        assert self._srun.stdout
        begun: dict[bytes, list[bytes]] = {}
        with open(self._srun.stdout.fileno(), "rb", closefd=False) as lines:
            for line in lines:
                task, _, text = line.strip().partition(b": ")
                if text == stream.BEGIN.encode():
                    begun[task] = []
                elif task in begun and text == stream.END.encode():
                    self._by_task[task] = self._running_among(b"".join(begun.pop(task)))
                elif task in begun:
                    begun[task].append(text)

    def _running_among(self, sent: bytes) -> _Heard | None:
        """A crash may have left the record of an earlier attempt open."""
        found = []
        with contextlib.suppress(ValueError):
            for files in base64.b64decode(sent).split(b"\n\n"):
                with contextlib.suppress(ValueError):  # it was closed as it was read
                    found.append(self._heard_in(*files.split(b"\n", 3)) if files else None)
        return min(filter(None, found), key=lambda heard: heard.part.age_s, default=None)

    def _heard_in(self, *lines: bytes) -> _Heard | None:
        boot_id, uptime, summary, rest = lines
        totals, _, facts = rest.partition(b"\n")
        record, row = schema.loads(Summary, summary), self._row
        if record.state != RUNNING or record.boot_id not in (None, boot_id.decode()):
            return None
        record.learn(schema.loads(SlurmFacts, facts) if facts else SlurmFacts())
        record.name, record.array_job_id = row.name, row.array_job_id
        record.array_task_id = row.array_task_id
        energy.add_totals(record, so_far := schema.loads(Totals, totals))
        # Both are on the node's own clock.
        age_s = float(uptime.partition(b" ")[0]) - record.started_boot_s - so_far.elapsed_s
        part = snapshot.job_on_node(record, "", max(0, age_s))
        return _Heard(part, jobs.processes_of(record), time.monotonic())

    def hang_up(self) -> None:
        assert self._srun.stdin
        self._srun.stdin.close()

    def wait(self, patience: Deadline) -> None:
        """Only an srun that never reached its nodes is killed: that would count as a failure."""
        try:
            self._srun.wait(patience.left())
        except subprocess.TimeoutExpired:
            if not self._by_task:
                self._srun.terminate()
