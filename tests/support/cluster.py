"""A private Slurm on loopback, run as root from a temporary folder.

with public_folder() as folder, Cluster(folder, "Prolog=/path/to/prolog") as cluster:
    job_id = cluster.sbatch("--gres=gpu:2", script="hostname", user="nobody")
    assert cluster.wait(job_id)["JobState"] == "COMPLETED", cluster.logs()
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import pwd
import random
import re
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil

from gpuhooks.system import files
from support.cgroups import reserve

# Every time-out given to this module is multiplied by it.
SLOWNESS = float(os.environ.get("GPUHOOKS_TEST_SLOWNESS", "1"))

NODES = ("n1", "n2")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PACKAGES = {
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "slurmdbd": "slurmdbd",
    "mariadbd": "mariadb-server-core",
    "sbatch": "slurm-client",
    "munged": "munge",
    "cc": "gcc",
    "make": "make",
    "setpriv": "util-linux",
}
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY"}
NVIDIA_MAJOR, DRM_MAJOR = 195, 226
PORT_STEP = 10
JOBS_A_PORT = 2000  # keeps ids under Slurm's limit of 2**26

SLURM_CONF = """\
ClusterName=lab
SlurmctldHost=localhost({address})
SlurmctldPort={port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge/socket
StateSaveLocation={folder}/slurmctld
SlurmdSpoolDir={folder}/slurmd/%n
SlurmctldPidFile={folder}/slurmctld/pid
SlurmdPidFile={folder}/slurmd/%n.pid
SlurmctldLogFile={folder}/slurm-log/slurmctld.log
SlurmdLogFile={folder}/slurm-log/%n.log
FirstJobId={first_job_id}
MailProg=/bin/true
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
ReturnToService=2
KillWait={kill_wait}
MessageTimeout={message_timeout}
BatchStartTimeout={message_timeout}
MinJobAge=3600
ProctrackType=proctrack/{proctrack}
TaskPlugin=task/{task}
GresTypes={gres_types}
NodeName=DEFAULT CPUs=16 Gres={node_gres}
{nodes}
PartitionName=p Nodes=ALL Default=YES
PartitionName=other Nodes=ALL
{extra_conf}
"""

ACCOUNTING_CONF = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost={address}
AccountingStoragePort={port}
AccountingStoragePass={folder}/munge/socket
"""
SLURMDBD_CONF = """\
DbdHost=localhost
DbdAddr={address}
DbdPort={port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge/socket
LogFile={folder}/slurm-log/slurmdbd.log
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=localhost
StorageUser=root
"""

T = TypeVar("T")


@functools.cache
def missing() -> str | None:
    """Why no cluster can start here, or None if one can."""
    absent = [name for tool, name in PACKAGES.items() if not shutil.which(tool, path=PATH)]
    if not any(Path(top, "include/slurm/spank.h").exists() for top in ("/usr", "/usr/local")):
        absent.append("libslurm-dev")
    if absent:
        return f"install Debian's {', '.join(absent)}, and run the tests as root"
    if os.geteuid() != 0:
        return "root is needed to start slurmd"
    with public_folder() as folder:
        try:
            _make_device(folder / "nvidia0", 0)
        except PermissionError:
            return "the right to make device files (CAP_MKNOD) is needed"
    if subprocess.run([*_on_loopback(), "true"], capture_output=True, timeout=60).returncode:
        return f"give the host name {socket.gethostname()} a loopback address in /etc/hosts"
    return None


@functools.cache
def in_memory() -> str | None:
    """As a node's /run is. On a disk, each of the hooks' renames waits for a flush."""
    with contextlib.suppress(OSError):
        shm = os.statvfs("/dev/shm")
        if not shm.f_flag & (os.ST_NODEV | os.ST_NOEXEC) and shm.f_bavail * shm.f_frsize > 2**31:
            return "/dev/shm" if files.has_acls("/dev/shm") else None
    return None


@contextlib.contextmanager
def public_folder() -> Iterator[Path]:
    """A temporary folder that every user can enter, which pytest's own are not."""
    with tempfile.TemporaryDirectory(prefix="gpuhooks-", dir=in_memory()) as name:
        os.chmod(name, 0o755)
        yield Path(name)


class Cluster:
    def __init__(
        self,
        folder: Path,
        extra_conf: str = "",
        gres_conf: str | None = None,
        node_gres: str = "gpu:4",
        cgroups: bool = True,
        plugstack: str | None = None,
        accounting: bool = False,
        nodes: Mapping[str, str] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        """`nodes` has more of each node's line. `settings` replace lines of slurm.conf."""
        self.folder = folder
        self.nodes = nodes or dict.fromkeys(NODES, "")
        self._settings = settings or {}
        self.conf = folder / "slurm.conf"
        self.work = folder / "work"
        self.env = {"PATH": PATH, "SLURM_CONF": str(self.conf), "LC_ALL": "C.UTF-8"}
        self.cgroups = cgroups  # start() clears it where they can't be had
        self._extra_conf = extra_conf
        self._gres_conf = (
            "Name=gpu File=@/nvidia[0-3]" if gres_conf is None else gres_conf
        ).replace("@/", f"{folder}/dev/")
        self._node_gres = node_gres
        self._plugstack = plugstack
        self._accounting = accounting
        self._logs = folder / "slurm-log"
        self._hurry = folder / "slurmctld" / "hurry"
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Cluster:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        try:
            port = self._undo.enter_context(_free_ports(3 + len(self.nodes)))
            # Clusters see each other's processes, and a cgroup is named by node and job alone.
            job_ids = range(port * JOBS_A_PORT, (port + PORT_STEP) * JOBS_A_PORT)
            self._lay_out(job_ids)
            self._configure(port, job_ids[0])
            self._start_munged()
            if self._accounting:
                self._start_accounting(port + 1 + len(self.nodes))
            self._start_slurmctld()
            self._undo.callback(self._end_steps)
            for node in self.nodes:
                self._start_slurmd(node)
                self._undo.callback(self._end, node)
            self.wait_idle()
            self._undo.callback(self.cancel_jobs)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._undo.close()

    @functools.cached_property
    def version(self) -> tuple[int, ...]:
        """Such as (22, 5, 8)."""
        text = subprocess.check_output(["slurmd", "-V"], env=self.env, text=True, timeout=60)
        return tuple(int(part) for part in re.findall(r"\d+", text)[:3])

    def popen(
        self,
        *argv: object,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> subprocess.Popen[str]:
        """Start a command in the work folder, with `env` on top of the cluster's variables."""
        account = pwd.getpwnam(user or "root")
        name = account.pw_name
        become = ["setpriv", f"--reuid={name}", f"--regid={account.pw_gid}", "--init-groups"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [*_on_loopback(), *(become if user else []), *map(str, argv)],
            cwd=self.work,
            env={**self.env, "USER": name, "HOME": str(self.work), **(env or {})},
            encoding="utf-8",
            errors="replace",
            **{**pipes, **options},
        )

    def run(
        self,
        *argv: object,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float = 60,
        check: bool = False,
    ) -> subprocess.CompletedProcess[str]:
        with self.popen(*argv, user=user, env=env) as process:
            try:
                out, err = process.communicate(timeout=timeout * SLOWNESS)
            except subprocess.TimeoutExpired:
                raise TimeoutError(f"{argv} did not end\n{self.logs()}") from None
            finally:
                process.kill()
        if check and process.returncode:
            raise AssertionError(f"{argv} exited {process.returncode}\n{out}{err}\n{self.logs()}")
        return subprocess.CompletedProcess(argv, process.returncode, out, err)

    def sbatch(
        self, *args: object, script: str, user: str | None = None, exported: Sequence[str] = ()
    ) -> str:
        """Submit a script, which needs no #! line, and return the job's id.

        `exported` is NAME=VALUE for the job. With --export, slurmd would start a login shell,
        which the tests' users don't have, and Slurm 26.05 then requeues the job.
        """
        sbatch = ("env", *exported, shutil.which("sbatch", path=PATH), "--parsable")
        with tempfile.NamedTemporaryFile("w", dir=self.work, suffix=".sh") as file:
            file.write(script if script.startswith("#!") else f"#!/bin/sh\n{script}\n")
            file.flush()
            os.chmod(file.name, 0o644)
            # Not --output: in a heterogeneous job that would go to the last component.
            env = {"SBATCH_OUTPUT": f"{self.work}/%j.out"}
            done = self.run(*sbatch, *args, file.name, user=user, env=env, check=True)
        return done.stdout.strip()

    def output(self, job_id: str) -> str:
        """What the batch job has written so far, without srun's word that it waits for its turn.

        On a busy machine, a step can start before the controller has heard of the last one's end.
        """
        path = self.work / f"{job_id}.out"
        text = path.read_text(errors="replace") if path.exists() else ""
        waits = r"^srun: (.* step creation (temporarily|still) disabled|Step created for ).*\n"
        return re.sub(waits, "", text, flags=re.MULTILINE)

    def job(self, job_id: str) -> dict[str, str]:
        """`scontrol show job`; of a heterogeneous job or an array, the part with this id."""
        jobs = self._show_jobs(job_id)
        return next((job for job in jobs if job["JobId"] == job_id), jobs[0])

    def wait(self, job_id: str, timeout: float = 60) -> dict[str, str]:
        """Wait until every part of the job has ended and its Epilogs have run."""

        def ended() -> bool:
            parts = self._show_jobs(job_id)
            if any("requeued_held" in part["Reason"] for part in parts):
                raise AssertionError(f"job {job_id} could not start, and is held\n{self.logs()}")
            return all(part["JobState"] in ENDED for part in parts)

        self.until(ended, f"job {job_id} to end", timeout)
        return self.job(job_id)

    def wait_idle(self, timeout: float = 60) -> None:
        idle = dict.fromkeys(self.nodes, "idle")
        self.until(lambda: self.node_states() == idle, "idle nodes", timeout)

    def until(self, ready: Callable[[], T], what: str, timeout: float = 60) -> T:
        """Poll for a true value. Fails with the logs on a time-out, or when a daemon dies."""
        deadline = time.monotonic() + timeout * SLOWNESS
        pause = 0.02
        while not (value := ready()):
            for name, daemon in self._daemons.items():
                if daemon.poll() is not None:
                    raise AssertionError(f"{name} exited {daemon.returncode}\n{self.logs()}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"gave up waiting for {what}\n{self.logs()}")
            time.sleep(pause * SLOWNESS)
            pause = min(pause * 1.3, 0.1)
        return value

    def node_states(self) -> dict[str, str]:
        lines = self.run("sinfo", "--noheader", "--Node", "--format=%N %T", check=True).stdout
        return dict(line.split() for line in lines.splitlines())

    def time_out(self, job_id: str) -> None:
        """Have the controller end the job at its time limit, within about three seconds."""
        self.until(lambda: self.job(job_id)["JobState"] == "RUNNING", f"job {job_id} to start")
        # A job with no limit never times out, whatever its end time.
        self.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=60", check=True)
        # An end time that has passed by the time it arrives is refused.
        update = ("scontrol", "update", f"JobId={job_id}", "EndTime=now")
        self.until(lambda: self.run(*update).returncode == 0, "the new end time")
        self._hurry.touch()
        try:
            self.until(lambda: self.job(job_id)["JobState"] != "RUNNING", "the time-out")
        finally:
            self._hurry.unlink()

    def restart_slurmd(self, node: str) -> None:
        """Its jobs go on running."""
        self._end(node)
        log = self._logs / f"{node}.log"
        starts = log.read_bytes().count(b"slurmd started on")
        self._start_slurmd(node)
        self.until(
            lambda: log.read_bytes().count(b"slurmd started on") > starts, f"{node} to start"
        )

    @contextlib.contextmanager
    def paused(self, daemon: str) -> Iterator[None]:
        self._daemons[daemon].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._daemons[daemon].send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def controller_down(self) -> Iterator[None]:
        """It answers nothing, and new clients give up on it after a second."""
        text = self.conf.read_text()
        self.conf.write_text(re.sub(r"(?m)^MessageTimeout=.*", "MessageTimeout=1", text))
        try:
            with self.paused("slurmctld"):
                yield
        finally:
            self.conf.write_text(text)

    @contextlib.contextmanager
    def accounting_out_of_reach(self) -> Iterator[None]:
        """New clients are sent to the next of this cluster's ports, on which nothing listens."""
        text = self.conf.read_text()
        port = re.findall(r"AccountingStoragePort=(\d+)", text)[0]
        self.conf.write_text(text.replace(f"Port={port}", f"Port={int(port) + 1}"))
        try:
            yield
        finally:
            self.conf.write_text(text)

    def logs(self, lines: int = 40) -> str:
        """The end of each daemon's log."""
        dead = [name for name, daemon in self._daemons.items() if daemon.poll() is not None]
        paths = [*sorted(self._logs.glob("*.log")), *(self._logs / f"{n}.stderr" for n in dead)]
        parts = []
        for path in paths:
            text = path.read_text(errors="replace").splitlines()
            # 22.05 complains at length of a PMIx library that nothing here needs.
            kept = [line for line in text if "pmix" not in line.lower()]
            if kept:
                parts += [f"--- {path.name}", *kept[-lines:]]
        return "\n".join(parts)

    def _show_jobs(self, job_id: str) -> list[dict[str, str]]:
        text = self.run("scontrol", "--oneliner", "show", "job", job_id, check=True).stdout
        # A name or a comment may have newlines.
        return [_fields(part) for part in re.split(r"(?m)^(?=JobId=)", text)[1:]]

    def _lay_out(self, job_ids: range) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o755)
        for parent in self.folder.resolve().parents:
            if not parent.stat().st_mode & stat.S_IXOTH:
                raise ValueError(f"other users can't enter {parent}: use public_folder()")
        spools = [f"slurmd/{node}" for node in self.nodes]
        for name in ("dev", "munge", "slurm-log", "slurmctld", "slurmd", *spools, "work"):
            (self.folder / name).mkdir(exist_ok=True)
            (self.folder / name).chmod(0o1777 if name == "work" else 0o755)
        for minor in range(8):  # more than a node has, for a gres.conf with gaps
            _make_device(self.folder / "dev" / f"nvidia{minor}", minor)
            _make_device(self.folder / "dev" / f"renderD{128 + minor}", 128 + minor, DRM_MAJOR)
        if self.cgroups:
            try:
                self._confine(job_ids)
            except OSError:
                if os.environ.get("GPUHOOKS_TEST_NEEDS_CGROUPS"):  # they are what is under test
                    raise
                self.cgroups = False

    def _confine(self, job_ids: range) -> None:
        cgroups = reserve(self.folder, list(self.nodes), job_ids, timeout=20 * SLOWNESS)
        self._write("cgroup.conf", self._undo.enter_context(cgroups))

    def _configure(self, port: int, first_job_id: int) -> None:
        address = _host_address() or "127.0.0.1"
        conf = SLURM_CONF.format(
            folder=self.folder,
            address=address,
            port=port,
            first_job_id=first_job_id,
            kill_wait=round(2 * SLOWNESS),
            message_timeout=min(round(20 * SLOWNESS), 100),
            proctrack="cgroup" if self.cgroups else "linuxproc",
            task="cgroup" if self.cgroups else "none",
            gres_types=",".join(dict.fromkeys(re.findall(r"(?:^|,)(\w+)", self._node_gres))),
            node_gres=self._node_gres,
            nodes="\n".join(
                f"NodeName={node} NodeHostname=localhost NodeAddr={address} Port={port + offset}"
                + (more and f" {more}")
                for offset, (node, more) in enumerate(self.nodes.items(), start=1)
            ),
            extra_conf=self._extra_conf,
        )
        for key, value in self._settings.items():
            conf = re.sub(f"(?m)^{key}=.*", f"{key}={value}", conf)
        self._write("slurm.conf", conf)
        self._write("gres.conf", self._gres_conf)
        self._write("plugstack.conf", self._plugstack or "")
        if not self.cgroups:
            # slurmd loads a cgroup plugin even so. 22.05 can't disable it; v1 stays inert.
            plugin = "disabled" if self.version >= (24, 11) else "cgroup/v1"
            unused = self.folder / "no-cgroup"
            unused.mkdir(exist_ok=True)
            self._write("cgroup.conf", f"CgroupPlugin={plugin}\nCgroupMountpoint={unused}")

    def _write(self, name: str, text: str) -> None:
        (self.folder / name).write_text(text + "\n")
        (self.folder / name).chmod(0o644)

    def _start_munged(self) -> None:
        home = self.folder / "munge"
        (home / "key").touch(mode=0o600)
        (home / "key").write_bytes(os.urandom(128))
        files = [f"--{name}-file={home / name}" for name in ("key", "pid", "seed")]
        where = [f"--socket={home}/socket", "--origin=127.0.0.1"]
        self._spawn("munged", ["munged", "--foreground", "--force", *where, *files])
        self._undo.callback(self._end, "munged")
        self.until((home / "socket").exists, "munged to start")

    def _start_accounting(self, port: int) -> None:
        """The database has no accounts, so it listens only in a folder that is closed to users."""
        (data := self.folder / "mariadb").mkdir(0o700)
        # If slurmdbd has to make the database, MariaDB 11.8's client then refuses every result.
        (data / "slurm_acct_db").mkdir()
        options = ["--skip-networking", "--skip-grant-tables", "--innodb-log-file-size=8M"]
        where = [f"--datadir={data}", f"--socket={data}/socket", "--user=root"]
        self._spawn("mariadbd", ["mariadbd", "--no-defaults", *where, *options])
        self._undo.callback(self._end, "mariadbd")
        values = {"folder": self.folder, "address": _host_address() or "127.0.0.1", "port": port}
        self._write("slurm.conf", self.conf.read_text() + ACCOUNTING_CONF.format(**values))
        self._write("slurmdbd.conf", SLURMDBD_CONF.format(**values))
        (self.folder / "slurmdbd.conf").chmod(0o600)
        self.until((data / "socket").exists, "mariadbd to start")
        self._spawn("slurmdbd", ["env", f"MYSQL_UNIX_PORT={data}/socket", "slurmdbd", "-D"])
        self._undo.callback(self._end, "slurmdbd")
        self.until(lambda: _listens(self._daemons["slurmdbd"].pid), "slurmdbd to start")
        self.run("sacctmgr", "--immediate", "add", "cluster", "lab", check=True)

    def _start_slurmctld(self) -> None:
        library = self._hurry.with_suffix(".so")
        source = Path(__file__).with_name("hurry.c")
        flags = ["-shared", "-fPIC", f'-DHURRY="{self._hurry}"']
        self.run("cc", *flags, "-o", library, source, check=True)
        self._spawn("slurmctld", ["env", f"LD_PRELOAD={library}", "slurmctld", "-D", "-c"])
        self._undo.callback(self._end, "slurmctld")
        # A slurmd that finds no controller sleeps before it tries again.
        self.until(lambda: _listens(self._daemons["slurmctld"].pid), "slurmctld to start")

    def _start_slurmd(self, node: str) -> None:
        self._spawn(node, ["slurmd", "-D", "-N", node])

    def _spawn(self, name: str, argv: list[str]) -> None:
        with (self._logs / f"{name}.stderr").open("ab") as log:
            self._daemons[name] = subprocess.Popen(
                [*_on_loopback(), *argv],
                cwd=self._logs,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C must leave them up for stop() to cancel jobs
            )

    def _end(self, name: str) -> None:
        if daemon := self._daemons.pop(name, None):
            # The controller and munged take seconds to shut down, and have nothing worth saving.
            if name in self.nodes:
                daemon.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    daemon.wait(10 * SLOWNESS)
            elif daemon.poll() is None:
                os.killpg(daemon.pid, signal.SIGKILL)
            daemon.kill()
            daemon.wait(10 * SLOWNESS)

    def cancel_jobs(self) -> None:
        def queued() -> list[str]:
            return self.run("squeue", "--noheader", "--format=%A", timeout=10).stdout.split()

        with contextlib.suppress(AssertionError, TimeoutError):  # _end_steps has the last word
            if jobs := queued():
                self.run("scancel", *jobs, timeout=10)
                self.until(lambda: not queued(), "jobs to end", timeout=20)

    def _end_steps(self) -> None:
        """A slurmstepd outlives its slurmd by design. Ours are those that write to our logs."""
        logs = {str(self._logs.resolve() / f"{node}.log") for node in self.nodes}
        for process in psutil.process_iter(["name"]):
            with contextlib.suppress(psutil.Error):
                if process.info["name"] == "slurmstepd" and any(
                    file.path in logs for file in process.open_files()
                ):
                    for member in [*process.children(recursive=True), process]:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            member.kill()


def _make_device(path: Path, minor: int, major: int = NVIDIA_MAJOR) -> None:
    """For a regular file, slurmd starts but sets none of a job's GPU variables."""
    if not path.exists():
        os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
        path.chmod(0o666)


def _fields(line: str) -> dict[str, str]:
    _, *parts = re.split(r"(?:^| )([A-Z][\w:/]*)=", line)
    return {key: value.strip() for key, value in zip(parts[::2], parts[1::2])}


def _listens(pid: int) -> bool:
    process = psutil.Process(pid)
    # psutil 6 renamed it.
    connections = getattr(process, "net_connections", None) or process.connections
    return any(link.status == psutil.CONN_LISTEN for link in connections("tcp"))


@functools.cache
def _host_address() -> str | None:
    """The address of this host's name, if it is on loopback."""
    with contextlib.suppress(OSError):
        address = socket.gethostbyname(socket.gethostname())
        if address.startswith("127."):
            return address
    return None


def _on_loopback() -> list[str]:
    """Under NoInAddrAny the daemons and srun listen on the address of the host's name."""
    if _host_address():
        return []
    return ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]


@contextlib.contextmanager
def _free_ports(count: int) -> Iterator[int]:
    """The first of a run of free ports, below those that the kernel hands out by itself."""
    for first in random.SystemRandom().sample(range(20000, 32000, PORT_STEP), 100):
        with socket.socket(socket.AF_UNIX) as lease:
            try:
                lease.bind(f"\0gpuhooks-test-{first}")  # keeps other clusters off them
                for port in range(first, first + count):
                    socket.create_server((_host_address() or "127.0.0.1", port)).close()
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                continue
            yield first
            return
    raise OSError("no free ports on loopback")
