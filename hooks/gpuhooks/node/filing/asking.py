"""Completes records with what Slurm knows: once as their job starts, and once after its end."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection

from gpuhooks.node.control import wake
from gpuhooks.node.control.index import Index
from gpuhooks.node.filing import backoff
from gpuhooks.node.filing.request import Request
from gpuhooks.node.filing.sink import SLURM, Sink, Undelivered, in_outbox
from gpuhooks.node.logs import Log
from gpuhooks.records import arrays, slurm_facts, store
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.slurm import hostlist
from gpuhooks.slurm.clients import Clients, Silent
from gpuhooks.slurm.conf import find_slurm_conf, read_slurm_conf
from gpuhooks.slurm.facts import Slurm, needs_shards
from gpuhooks.system import files, schema
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import EXPECTED, InputError
from gpuhooks.system.layout import Layout

_AT_START, AGAIN = ".start", "-again"
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 60.0
# The controller forgets a job five minutes after its end, and on an idle node no hook comes.
_STAYS_S = 1800.0
_HEAD_START_S = 2.0  # before the other sinks
_GIVES_UP_S = 7 * 86400.0
_PER_NODE_S = 0.003  # Slurm spreads a wide job's messages that its Epilogs are through


class _Pause:
    def __init__(self) -> None:
        self.seconds, self.until = 0.0, Deadline(0)

    def lengthen(self) -> None:
        self.seconds = min(2 * self.seconds or _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        self.until = Deadline(self.seconds)


class SlurmSink(Sink):
    """It comes before the other sinks, which are offered a record again if the facts come late."""

    purpose, failure_event, lane = "ask Slurm about jobs", "slurm_unanswered", "slurm"

    def __init__(self, layout: Layout, request: Request, log: Log) -> None:
        super().__init__(layout, request)
        self._log = log
        self._outbox, self._tried = Index(layout.outbox), set[str]()

    def ask_about(self, claim_id: str, folder: str, summary: Summary) -> str | None:
        """Queue a question, if this node has one. Return the queue's entry."""
        if claim_id.endswith(AGAIN) or not _has_question(summary):
            return None
        name = claim_id + (_AT_START if summary.state == RUNNING else "") + SLURM
        self._outbox.add(name, folder)
        return f"{self.layout.outbox}/{name}"

    def _due(self) -> list[str]:
        return [
            name
            for entry in in_outbox(self.layout, SLURM)
            if (name := os.path.basename(entry)) not in self._tried
            and (self.request.retry_all or backoff.is_over(entry))
        ]

    def is_due(self) -> bool:
        return bool(self._due())

    def deliver(self) -> None:
        """While the controller is silent, or a job is still completing, stay and ask again."""
        stay, errors, silence = Deadline(_STAYS_S), list[Exception](), _Pause()
        waiting: dict[str, _Pause] = {}
        while stay.left():
            self._tried.update(due := self._due())
            waiting.update({name: _Pause() for name in due})
            if not waiting:
                break
            name = min(waiting, key=lambda name: waiting[name].until.at)
            if left_s := max(silence.until.left(), waiting[name].until.left()):
                time.sleep(min(left_s, _FIRST_PAUSE_S))
                continue
            try:
                if self._is_settled(name):
                    del waiting[name]
                else:
                    waiting[name].lengthen()
                silence = _Pause()
            except Silent as error:  # it would be as silent for the other jobs
                if not silence.seconds:
                    self._log.warning(self.failure_event, error=str(error), retrying=True)
                silence.lengthen()
            except EXPECTED as error:
                errors.append(error)
                del waiting[name]
        if errors:
            raise Undelivered(errors)

    def _is_settled(self, name: str) -> bool:
        entry = f"{self.layout.outbox}/{name}"
        backoff.note_try(entry)
        has_waited_in_vain = time.time() - os.lstat(entry).st_mtime > _GIVES_UP_S
        if is_settled := has_waited_in_vain or self._complete(name, os.readlink(entry)):
            self._outbox.remove(name)
        return is_settled

    def _complete(self, name: str, folder: str) -> bool:
        """Return whether there is no more to learn for now."""
        if not os.path.isdir(folder) or not _has_question(summary := store.load_summary(folder)):
            return True
        path = self.site.slurm_conf or find_slurm_conf(os.environ)
        slurm = Slurm(read_slurm_conf(path), Clients(path))
        if not _is_first_node(summary) and (facts := slurm.without_asking(summary)):
            self._keep(name, folder, summary, facts)
            return True
        if not slurm.may_know(summary):
            return True
        if summary.state != RUNNING:
            time.sleep(_PER_NODE_S * summary.node_count)
        (answer,) = slurm.about([summary])
        if answer.facts and not answer.facts.state:  # these would go stale
            answer.facts.elapsed_s = answer.facts.suspended_s = None
        if answer.facts and answer.facts != summary.slurm:
            self._keep(name, folder, summary, answer.facts)
        return answer.is_all

    def _keep(self, name: str, folder: str, summary: Summary, facts: SlurmFacts) -> None:
        claim_id = name.removesuffix(SLURM).removesuffix(_AT_START)
        path, readers = os.path.join(folder, slurm_facts.FILE), self.site.readers(summary.uid)
        with files.locked(self.layout.lock("open-records"), Deadline(self.site.deadline_s)):
            files.write(path, schema.dumps(facts), readers, sync=summary.state != RUNNING)
            summary.learn(facts)
            arrays.add(os.path.dirname(os.path.dirname(folder)), summary)
            is_filed = not os.path.lexists(f"{self.layout.open_records}/{claim_id}")
            if is_filed:
                files.remove(f"{folder}/{store.ARCHIVED}")
                # Under another name, since a sink may be about to remove its first entry.
                Index(self.layout.open_records).add(claim_id + AGAIN, folder)
        if is_filed:
            Request(self.site).start(self.layout)
        elif facts.shards:
            wake.poke(self.layout)  # the sampler splits a shared GPU's energy by them


def wait_for(entries: Collection[str]) -> None:
    """A prompt answer spares the ledger a second line, and the archive a second copy."""
    Deadline(_HEAD_START_S).poll(lambda: not any(map(os.path.lexists, entries)), every=0.02)


def _has_question(summary: Summary) -> bool:
    if not summary.job_id.isdecimal():  # it is of `gpuhooks run`
        return False
    if needs_shards(summary):
        return True
    facts = summary.slurm
    is_told = facts and (facts.name is not None if summary.state == RUNNING else facts.is_final)
    return not is_told and _is_first_node(summary)


def _is_first_node(summary: Summary) -> bool:
    with contextlib.suppress(InputError):
        return hostlist.first(summary.nodelist or summary.node) == summary.node
    return True
