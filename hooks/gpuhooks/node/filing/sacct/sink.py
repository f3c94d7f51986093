"""The sink that runs the errands of all the node's finished jobs, side by side in one lane."""

from __future__ import annotations

import contextlib
import functools
import os
import time

from gpuhooks.node.filing import backoff
from gpuhooks.node.filing.asking import AGAIN
from gpuhooks.node.filing.log import FilingLog
from gpuhooks.node.filing.request import Request
from gpuhooks.node.filing.sacct import errand
from gpuhooks.node.filing.sacct.figures import Part
from gpuhooks.node.filing.sacct.merge import Look, Outcome, merge
from gpuhooks.node.filing.sink import SACCT, OutboxSink, in_outbox, record_of
from gpuhooks.node.site import Site, config_now, is_disabled
from gpuhooks.records import store
from gpuhooks.records.ledger_folders import shared_folder
from gpuhooks.records.summary import Summary
from gpuhooks.slurm.admin_comments import has_slurmdbd
from gpuhooks.slurm.clients import Clients, Silent
from gpuhooks.slurm.conf import find_slurm_conf, read_slurm_conf
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import EXPECTED, report_crash
from gpuhooks.system.layout import Layout

_TICK_S = 0.5
_STAYS_S = 240.0  # then a record that fails is left to later hooks, and to `recover`
_GIVES_UP_S = 7 * 86400.0


class SacctSink(OutboxSink):
    suffix, purpose, failure_event = SACCT, "put summaries into sacct", "sacct_failed"
    lane = "sacct"
    _silence = Deadline(0)
    _complaint = ""

    def __init__(self, layout: Layout, request: Request) -> None:
        super().__init__(layout, request)
        self._log = FilingLog(layout, self.site.log)
        # On a disk that has turned read-only, an entry's own times can't tell of its last try.
        self._resting: dict[str, Deadline] = {}

    def wants(self, folder: str, summary: Summary, site: Site) -> bool:
        return site.sacct and summary.job_id.isdecimal()

    def offer(self, claim_id: str, folder: str, summary: Summary, site: Site) -> None:
        if not claim_id.endswith(AGAIN):  # the job's row tells how it ended
            super().offer(claim_id, folder, summary, site)

    def _due(self, suffix: str) -> list[str]:
        """On a busy node the lane may never end, so it takes up again what it has left."""
        self._resting = {entry: rest for entry, rest in self._resting.items() if rest.left()}
        return [
            entry
            for entry in set(in_outbox(self.layout, suffix)).difference(self._resting)
            if (self.request.retry_all and entry not in self._tried)
            or (backoff.is_over(entry) and (entry not in self._tried or _age_s(entry) > _STAYS_S))
        ]

    def deliver(self) -> None:
        running: dict[str, tuple[Deadline, errand.Steps]] = {}
        look = Deadline(0)
        while True:
            if not (running and look.left()):
                for entry in map(self._take_up, set(self._due(SACCT)).difference(running)):
                    running[entry] = Deadline(0), self._steps(entry)
                look = Deadline(_TICK_S)
            if not running:
                break
            entry = min(running, key=lambda entry: running[entry][0].at)
            due, steps = running[entry]
            if due.left():
                time.sleep(due.within(_TICK_S).left())
                continue
            del running[entry]
            try:
                if (pause_s := self._advance(entry, steps)) is not None:
                    running[entry] = Deadline(pause_s), steps
            except EXPECTED as error:  # told at once, since the lane may go on for long
                self._resting[entry] = Deadline(_STAYS_S)
                self._log.error(self.failure_event, entry=entry, error=str(error))
            except Exception as error:
                report_crash(error)

    def _advance(self, entry: str, steps: errand.Steps) -> float | None:
        """Return the pause before its next step, if this process is to make one."""
        backoff.note_try(entry)
        try:
            pause_s = next(steps)
        except StopIteration:
            pass
        else:
            if pause_s is not None:
                return pause_s
            if (age_s := _age_s(entry)) < _GIVES_UP_S:
                return max(_TICK_S, age_s / 2) if 0 <= age_s < _STAYS_S else None
            self._log.warning("sacct_given_up", record=record_of(entry))
        files.remove(entry)
        self._tried.discard(entry)
        return None

    def _steps(self, entry: str) -> errand.Steps:
        folder = record_of(entry)
        if not folder or not os.path.isdir(folder) or not self._is_wanted():
            return None
        summary = store.load_summary(folder)
        conf = read_slurm_conf(self._slurm_conf)
        if not has_slurmdbd(conf):  # `doctor` says so
            return None
        head_start_s = errand.SITES_SCRIPT_S if conf.get("EpilogSlurmctld") else errand.ROW_S
        shared = shared_folder(self.site.archive, self.site.ledger)
        with contextlib.suppress(_SwitchedOff):
            look = functools.partial(self._merge, folder)
            outcome = yield from errand.errand(summary, shared, look, head_start_s)
            if outcome in (Outcome.REQUEUED, Outcome.TAKEN):
                self._log.info("sacct_skipped", job=summary.job_id, why=outcome.value)
        return None

    def _merge(
        self, folder: str, own: Summary, parts: dict[str, Part], nodes: list[str], again: bool
    ) -> Look | None:
        if self._silence.left():  # it would be as silent for this job
            return None
        if not self._is_wanted():
            raise _SwitchedOff
        store.add_slurm_facts(folder, own)
        began = time.monotonic()
        try:
            look = merge(Clients(self._slurm_conf), own, parts, nodes, again)
        except EXPECTED as error:
            if isinstance(error, Silent):
                self._silence = Deadline(max(_TICK_S, time.monotonic() - began))
            if self._complaint != str(error):
                self._log.warning(self.failure_event, job=own.job_id, error=str(error))
            self._complaint = str(error)
            return None
        self._complaint = ""
        return look

    def _is_wanted(self) -> bool:
        config = config_now(self.layout, self.site)
        return config.sacct and config.mode != "off" and not is_disabled(self.layout)

    @property
    def _slurm_conf(self) -> str:
        return self.site.slurm_conf or find_slurm_conf(os.environ)


class _SwitchedOff(Exception):
    pass


def _age_s(entry: str) -> float:
    try:
        return time.time() - os.lstat(entry).st_mtime
    except FileNotFoundError:
        return 0
