"""One look at the node: the processes that the caller may see, with the driver's figures."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpuhooks.admin.ps import live
from gpuhooks.admin.ps.live import Process
from gpuhooks.hardware.survey import Survey, Surveyor
from gpuhooks.hardware.vendors import has_simulator
from gpuhooks.node.control import public
from gpuhooks.node.control.public import PublicClaim
from gpuhooks.system import files
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout
from gpuhooks.system.text import printable

if TYPE_CHECKING:  # a look mostly does without the config, and its imports
    from gpuhooks.policy.config import Config

_ClaimsByLayout = list[tuple[Layout, dict[str, PublicClaim]]]  # the node's own comes first


@dataclass(frozen=True)
class Query:
    job_id: str | None  # None: all jobs, and GPU processes of no job
    job_name: str | None  # as the caller wrote it, such as 4242_7
    ask_driver: bool
    timeout_s: float


@dataclass
class View:
    processes: list[Process]
    memory_bytes: dict[str, int | None]  # by job id
    problems: list[str]  # the driver's
    asked_driver: bool
    simulated: bool

    def remarks(self) -> list[str]:
        remarks = [f"GPU figures are missing: {printable(why)}" for why in self.problems]
        if self.simulated and self.processes:
            remarks.append("these GPUs are simulated")
        return remarks

    def memory_mib(self, job_id: str | None) -> int | None:
        total = self.memory_bytes.get(job_id or "")
        return None if total is None else total >> 20


class Viewer:
    def __init__(self, layout: Layout, query: Query, load_config: Callable[[], Config]) -> None:
        self._query, self._load_config = query, load_config
        self._layouts = [layout, *_own_runs(layout.node)]
        # Where no hook has run under this name, it may not be the one that slurmd has.
        named = os.path.isdir(layout.run) or layout.node == os.environ.get("SLURMD_NODENAME")
        self._watcher = live.Watcher(layout.node if named else None, self._is_mps_server)
        self._surveyor = functools.cache(lambda simulator: Surveyor(simulator, query.timeout_s))

    def _is_mps_server(self, pid: int) -> bool:
        from gpuhooks.node.capture.mps_servers import is_server

        simulated = any(has_simulator(layout.simulator) for layout in self._layouts)
        return is_server(pid, self._layouts, simulated=simulated)

    def look(self) -> View:
        query = self._query
        by_layout = [(layout, public.read(layout)) for layout in self._layouts]
        claims = {name: claim for _, found in by_layout for name, claim in found.items()}
        simulators = self._simulators(by_layout) if query.ask_driver else set()
        for simulator in simulators:
            self._surveyor(simulator).start()
        processes = self._watcher.in_jobs(claims, query.job_id)
        surveys = [self._surveyor(simulator).finish() for simulator in simulators]

        uses = [use for survey in surveys for use in survey.uses]
        # Inside a job's cgroup the driver shows only that job's GPUs, and numbers them from 0.
        indices = {uuid: at for claim in claims.values() for uuid, at in claim.nvml_indices.items()}
        for use in uses:
            use.nvml_index = indices.get(use.uuid, use.nvml_index)
        self._watcher.add_gpus(processes, uses, strays=query.job_id is None)

        shown = [process for process in processes if self._may_see(process, claims)]
        if query.job_id and processes and not shown:
            raise Failure(
                f"job {query.job_name} is another user's: only they and the admins see its rows"
            )
        jobs = {process.job_id for process in shown if process.job_id}
        return View(
            processes=sorted(shown, key=_order),
            memory_bytes=live.job_memory_bytes(shown),
            problems=_problems(surveys, [claims[job] for job in jobs if job in claims]),
            asked_driver=query.ask_driver,
            simulated=any(simulators),
        )

    def _simulators(self, by_layout: _ClaimsByLayout) -> set[str | None]:
        """The folders of the simulated drivers to ask. None stands for the real one."""
        (node, on_node), job_id = by_layout[0], self._query.job_id
        found = set()
        for layout, claims in by_layout:
            for name, claim in claims.items():
                simulator = layout.simulator if claim.simulated else None
                if name == job_id:
                    return {simulator}
                if job_id is None or layout is node:
                    found.add(simulator)
        if not on_node:  # only now is the config worth its cost
            simulated = has_simulator(node.simulator) and self._load_config().simulate
            found.add(node.simulator if simulated else None)
        return found

    def _may_see(self, process: Process, claims: dict[str, PublicClaim]) -> bool:
        claim = claims.get(process.job_id or "")
        if os.geteuid() in (0, process.uid, claim.uid if claim else None):
            return True
        # The claim's word holds while the group can't be looked up.
        return bool(claim and claim.admin_gid in (os.getegid(), *os.getgroups())) or self._is_admin

    @functools.cached_property
    def _is_admin(self) -> bool:
        from gpuhooks.node.site import admin_gid

        config = self._load_config()
        if not (config.path and os.path.exists(config.path) and os.stat(config.path).st_uid == 0):
            return False  # only the site's config counts
        return admin_gid(config) in (os.getegid(), *os.getgroups())


def _problems(surveys: list[Survey], claims: list[PublicClaim]) -> list[str]:
    if not surveys or any(survey.problems for survey in surveys):
        return [problem for survey in surveys for problem in survey.problems]
    seen = {uuid for survey in surveys for uuid in survey.uuids}
    unseen = {at for claim in claims for uuid, at in claim.nvml_indices.items() if uuid not in seen}
    return [f"GPU {at} can't be seen from here, as from another job" for at in sorted(unseen)]


def _order(process: Process) -> tuple[bool, int, str, int]:
    job = process.job_id or ""
    return not job, len(job), job, process.pid


def _own_runs(node: str) -> list[Layout]:
    """Each `gpuhooks run` that has no share in the node's state keeps its own, in such a folder."""
    parent = os.environ.get("TMPDIR") or "/tmp"
    try:
        names = files.names_in(parent)
    except PermissionError:
        return []
    layouts = [Layout(f"{parent}/{name}", node) for name in names if name.startswith("gpuhooks-")]
    return [run for run in layouts if os.path.isdir(run.verdicts) and _is_only_ours(run.root)]


def _is_only_ours(folder: str) -> bool:
    try:
        status = os.lstat(folder)
    except FileNotFoundError:  # that run has just ended
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077
