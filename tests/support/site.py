"""What tests look at on a node whose hooks run on simulated GPUs, with or without Slurm."""

import contextlib
import csv
import functools
import gzip
import json
import os
import pwd
import subprocess
import time
from pathlib import Path

import psutil
import yaml

from gpuhooks.hardware.simulator.node import Node
from gpuhooks.policy.config_file import parse_config
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import is_running, read_stat
from support.cluster import SLOWNESS
from support.workers import wait_for_workers

# Slurm's GPU 0 is /dev/nvidia0, which NVML lists as GPU 1, and so on.
MINORS = [2, 0, 3, 1]
ALLOW = {"clock": [345, 1980], "mem_clock": True, "power": [200, 600], "compute_mode": True}
AMD_ALLOW = dict.fromkeys(("clock", "mem_clock", "power", "compute_mode", "mps"), True)
CONFIG = {
    "version": 1,
    "deadline": f"{min(600, 30 * SLOWNESS):g}s",
    "summary": "never",
    "simulate": {"gpus": "4xh100", "minors": MINORS},
    # Under emulation, sampling at the usual rate would leave no time for anything else.
    "capture": {"interval": f"{0.2 * SLOWNESS:g}s"},
    "rules": [{"match": {}, "allow": {**ALLOW, "mps": True}}],
}
_SET_UP = {}


def until(ready, what, timeout=30):
    deadline = time.monotonic() + timeout * SLOWNESS
    while not (value := ready()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def _pids():
    """While the first ones are read, a process may start another and end. So look once more."""
    yield from (first := psutil.pids())
    yield from sorted(set(psutil.pids()).difference(first))


@functools.cache
def _simulate(text):
    return parse_config("gpuhooks.yaml", lambda _: text.encode()).simulate


def as_user(name):
    """Arguments for subprocess that run a command as another account."""
    account = pwd.getpwnam(name) if name else None
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []} if name else {}


def kinds(report):
    return {finding["kind"] for finding in report["findings"]}


def said(report, kind):
    return "\n".join(f["message"] for f in report["findings"] if f["kind"] == kind)


def settings_in(state, model):
    """What a simulated GPU holds that is not its default."""
    values = {
        "clock": (state.gpu_lock, None),
        "mem_clock": (state.memory_lock, None),
        "application": (state.application_clocks, [model.mem_clocks[0], model.sm_clocks[-1]]),
        "power": (state.power_limit_mw / 1000, model.power_limits_w[1]),
        "compute_mode": (state.compute_mode, 0),
    }
    return {name: now for name, (now, usual) in values.items() if now != usual}


class Site:
    """The folder holds slurm.conf, gpuhooks.yaml, the launchers in hooks/, and run/ and var/."""

    crashes_are_expected = False
    simulate = CONFIG["simulate"]

    def __init__(self, folder, installation, **config):
        self.folder, self.installation = folder, installation
        self.config_path = folder / "gpuhooks.yaml"
        self.hooks = folder / "hooks"
        self.spool = folder / "var/spool/gpuhooks"
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "GPUHOOKS_ROOT": str(folder)}
        self.configure(**config)
        self.conf_lines = self._set_up()

    def _set_up(self):
        """`gpuhooks setup` runs for an installation's first site. Later ones get a copy."""
        if self.installation not in _SET_UP:
            lines = self.cli("setup", self.hooks).stdout
            texts = {path.name: path.read_text() for path in self.hooks.iterdir()}
            _SET_UP[self.installation] = str(self.folder), lines, texts
        first, lines, texts = _SET_UP[self.installation]
        self.hooks.mkdir(0o755, exist_ok=True)
        for name, text in texts.items():
            (self.hooks / name).write_text(text.replace(first, str(self.folder)))
            (self.hooks / name).chmod(0o755)
        return lines.replace(first, str(self.folder))

    def configure(self, **changes):
        """Write the default config with these keys changed. None leaves a key out."""
        keys = {**CONFIG, "simulate": self.simulate, **changes}
        self.config = {key: value for key, value in keys.items() if value is not None}
        new = self.config_path.with_suffix(".new")
        new.write_text(yaml.safe_dump(self.config))
        new.chmod(0o644)
        new.rename(self.config_path)

    def cli(self, *argv, node="n1", user=None, env=None, check=True, **options):
        base = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8", "SLURMD_NODENAME": node}
        base["XDG_STATE_HOME"] = str(self.folder / "xdg")
        done = subprocess.run(
            [self.installation.gpuhooks, *map(str, argv)],
            env={**base, **self.env, **(env or {})},
            cwd="/",
            capture_output=True,
            text=True,
            timeout=120 * SLOWNESS,
            **as_user(user),
            **options,
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def report(self, job, *options, user=None):
        return json.loads(self.cli("report", job, "--json", *options, user=user).stdout)

    def layout(self, node="n1"):
        return Layout(str(self.folder), node)

    def sim(self, node="n1"):
        spec = self.config.get("simulate", self.simulate)
        return Node(_simulate(json.dumps({"simulate": spec})).at(self.layout(node).simulator, node))

    def index(self, minor, node="n1"):
        return self.sim(node).minors.index(minor)

    def uuid(self, minor, node="n1"):
        return self.sim(node).uuids[self.index(minor, node)]

    def changed(self, node="n1"):
        """By minor, whatever the simulated driver holds that is not its default."""
        sim = self.sim(node)
        each = (settings_in(sim.state(index), card.model) for index, card in enumerate(sim.cards))
        return {minor: differs for minor, differs in zip(sim.minors, each) if differs}

    def written(self, node="n1"):
        """The minors of the GPUs that any setter has reached."""
        sim = self.sim(node)
        return {sim.minors[index] for index, _ in sim.writes()}

    def sick(self, node="n1"):
        """By UUID, why `status` calls a GPU sick."""
        status = json.loads(self.cli("status", "--json", node=node, check=False).stdout)
        return {a["uuid"]: a["cause"] for a in status["ailments"] if a["level"] == "sick"}

    def events(self, node="n1"):
        wait_for_workers(self.layout(node).events)
        log = self.folder / f"var/log/gpuhooks/{node}.log"
        *lines, _being_written = (log.read_text() if log.exists() else "").split("\n")
        return [json.loads(line) for line in lines]

    def logged(self, node="n1"):
        return {event["event"] for event in self.events(node)}

    def records(self, job):
        return sorted(self.spool.glob(f"*/{job}/*"))

    def rows(self, job, name="samples.csv"):
        """The rows of the job's latest record, running or closed."""
        for path in self.records(job)[-1:]:
            for opener, suffix in ((gzip.open, ".gz"), (open, "")):
                with contextlib.suppress(OSError), opener(path / f"{name}{suffix}", "rt") as file:
                    whole = (line for line in file if line[0] != "#" and line[-1] == "\n")
                    return list(csv.DictReader(whole))
        return []

    def processes(self, role=None):
        """Our hooks and helpers that are still running for this folder."""
        found = []
        for pid in _pids():
            with contextlib.suppress(OSError, psutil.Error):
                # Tests poll this, and psutil takes five times as long.
                with open(f"/proc/{pid}/cmdline", "rb") as file:
                    argv = os.fsdecode(file.read()).split("\0")
                ours = any("gpuhooks.entry" in w or w.endswith("mps_control.py") for w in argv)
                here = any(f"{word}/".startswith(f"{self.folder}/") for word in argv)
                if ours and here and (role is None or role in argv):
                    found.append(psutil.Process(pid))
        return found

    def leftovers(self, node="n1"):
        """State that should be gone once the node's last job has ended."""
        at = self.layout(node)
        folders = (at.claims, at.ended, at.gpus, at.verdicts, at.drop, at.mps, at.events)
        paths = [p for f in (*folders, at.open_records, at.outbox) for p in Path(f).glob("*")]
        kept = (".lock", ".json") if "baseline" in self.config else (".lock",)
        return [path for path in paths if path.suffix not in kept]

    def crashes(self):
        """The tracebacks that any node of this folder has logged or counted."""
        counted = [json.loads(p.read_text()) for p in self.folder.glob("run/*/*/*/crashes.json")]
        lines = [x for p in self.folder.glob("var/log/*/*.log") for x in p.read_text().splitlines()]
        logged = [line for line in lines if '"exception": "Traceback' in line]
        return logged or [crash for each in counted for crash in each["latest"]]

    def assert_no_crash(self):
        assert self.crashes_are_expected or self.crashes() == [], self.crashes()

    def assert_at_rest(self, *nodes):
        until(lambda: not self.processes(), "our processes to end")
        for node in nodes or ["n1"]:
            # A process has no command line in the middle of an exec, so one may have been missed.
            Deadline(5).poll(lambda node=node: not (self.leftovers(node) or self.processes()), 0.05)
            assert self.leftovers(node) == [], self.leftovers(node)
            assert "baseline" in self.config or self.changed(node) == {}
            tracebacks = [event for event in self.events(node) if "exception" in event]
            assert tracebacks == [], tracebacks

    def end_processes(self):
        killed = []
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.Error, OSError):
                    killed.append((process.pid, read_stat(process.pid).start_ticks))
                    process.kill()
            time.sleep(0.02)
        # A process loses its command line before its last thread has closed its files.
        Deadline(2).poll(lambda: not any(is_running(*process) for process in killed))
