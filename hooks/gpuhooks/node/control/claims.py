"""Claims: which job has which GPUs, with all that is needed to undo its settings.

A claim is a folder. The Prolog makes it first and fills it later; ending it is one rename, so
that a Prolog which wakes up after its job has ended finds nowhere to write.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpuhooks.hardware.device import Settings
from gpuhooks.node.control import verdict
from gpuhooks.node.control.drafts import CLAIM, Drafts, is_format_1, read_state
from gpuhooks.node.control.journal import Journal, Journals
from gpuhooks.node.site import Site
from gpuhooks.policy.plan import Governing, Policing
from gpuhooks.records.summary import Note, Summary
from gpuhooks.slurm.job import Job
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.deadline import Deadline, TimedOut
from gpuhooks.system.layout import Layout

if TYPE_CHECKING:
    from gpuhooks.node.control.orders import Orders

FORMAT = 2
_LOCK_PATIENCE_S = 30
_MAX_NOTES = 20


@dataclass
class ClaimedGpu:
    uuid: str
    settings: Settings = field(default_factory=Settings)
    baseline: Settings | None = None  # None: this job does not enforce one
    shareable: bool = False
    passive: bool = False  # the job only watches: it is not counted among the GPU's claims
    recorded: bool = False  # the job's record has this GPU
    journal: Journal | None = None  # a spare, should the GPU's own be torn
    mig: bool = False  # the job has slices of it
    nvml_index: int | None = None
    gpu_instance_ids: list[int] = field(default_factory=list)  # of those slices
    carriers: dict[str, str] = field(default_factory=dict)  # by setting: the GPU with its control


@dataclass
class Claim:
    FORMAT = FORMAT

    format: int
    id: str
    job: Job
    site: Site
    gpus: list[ClaimedGpu] = field(default_factory=list)
    record: str = ""  # its folder in the spool; empty if this job leaves no record
    started: bool = False  # the Prolog has done its part, and the sampler may begin
    run_in_job: bool = False  # under PrologFlags=RunInJob the Epilog's exit code is always 0
    follows_same_id: bool = False  # it evicted an earlier attempt, whose Epilog may yet come
    policing: Policing = field(default_factory=Policing)
    ended_boot_s: float | None = None  # the job is over, and its Epilog waits for the driver
    governing: Governing | None = None
    # GPUs that are not the job's, but carry a control of one that is. Only their baseline counts.
    neighbours: list[ClaimedGpu] = field(default_factory=list)

    @property
    def readers(self) -> files.Readers:
        return self.site.readers(self.job.uid)

    @property
    def recorded_gpus(self) -> dict[str, ClaimedGpu]:
        return {gpu.uuid: gpu for gpu in self.gpus if gpu.recorded}

    @property
    def sampled(self) -> bool:
        return self.started and bool(self.recorded_gpus)

    @property
    def follows_config(self) -> bool:
        """False for a `gpuhooks run` that has a config of its own."""
        return not self.job.runner_pid or self.site.config_path is not None

    def governs(self, uuid: str) -> bool:
        return self.governing is not None and uuid in self.governing.gpus

    def gpu(self, uuid: str) -> ClaimedGpu | None:
        return next((gpu for gpu in self.gpus if gpu.uuid == uuid), None)


def claim_id(job_id: str, born: int) -> str:
    """`born` is when the Prolog's process started, in clock ticks since boot."""
    return f"{job_id}.{born}"


def split_id(claim: str) -> tuple[str, int]:
    job_id, _, born = claim.rpartition(".")
    return job_id, int(born) if born.isdecimal() else 0


def _decode(text: bytes) -> Claim:
    if is_format_1(data := json.loads(text)):
        from gpuhooks.node.control import format_1

        data = format_1.claim_in(data)
    return schema.decode(Claim, data)


def _decode_if_whole(text: bytes) -> Claim | None:
    try:
        return _decode(text)
    except ValueError:
        return None


class Claims:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.journals = Journals(layout)
        self.drafts = Drafts(layout)
        self._given_up: set[str] = set()  # ended, though the disk would not have it
        self._decoded: dict[bytes, Claim | None] = {}

    def lock(self, seconds: float = _LOCK_PATIENCE_S) -> contextlib.AbstractContextManager[None]:
        """Held only briefly, and never across a driver call."""
        return files.locked(self.layout.claims, Deadline(seconds), folder=True)

    def lock_one(self, claim: str, patience: Deadline) -> contextlib.AbstractContextManager[None]:
        """Held by whoever opens or closes the claim's record."""
        return files.locked(self.folder(claim), patience, folder=True)

    def capture_lock(self, claim: str) -> str:
        """The sampler holds this file's lock until it has saved the job's last totals."""
        return f"{self.folder(claim)}/capture.lock"

    def wait_for_sampler(self, claim: str, patience: Deadline) -> None:
        """If it is slow, or /run has no room for its lock, the totals saved so far will do."""
        with contextlib.suppress(TimedOut, OSError):
            os.close(files.lock(self.capture_lock(claim), patience))

    def begin(self, claim: str) -> None:
        self.layout.create()
        files.make_folder(os.path.join(self.layout.claims, claim), 0o700)

    def live_ids(self) -> list[str]:
        return [name for name in files.names_in(self.layout.claims) if name not in self._given_up]

    def ended_ids(self) -> list[str]:
        return files.names_in(self.layout.ended)

    def is_live(self, claim: str) -> bool:
        return claim not in self._given_up and os.path.isdir(f"{self.layout.claims}/{claim}")

    def folder(self, claim: str) -> str:
        return self.layout.claim_folder(claim)

    def load(self, claim: str) -> Claim | None:
        """None if its Prolog has not filled it, or if it has a `problem`."""
        return _decode_if_whole(read_state(self.layout, claim, CLAIM))

    def problem(self, claim: str) -> str | None:
        """Why a claim's file is refused, if there is one and it is."""
        path = f"{self.folder(claim)}/{CLAIM}"
        try:
            _decode(files.read(path, 2**24))
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            return str(schema.unreadable(path, error))
        return None

    def live(self) -> list[Claim]:
        """Each reconcile asks twice, so a claim is decoded again only if its file has changed."""
        texts = [read_state(self.layout, name, CLAIM) for name in self.live_ids()]
        known = self._decoded
        self._decoded = known = {text: known.get(text) or _decode_if_whole(text) for text in texts}
        return [claim for text in texts if (claim := known[text])]

    def on(self, uuid: str) -> list[tuple[Claim, ClaimedGpu]]:
        pairs = ((claim, claim.gpu(uuid)) for claim in self.live())
        return [(claim, gpu) for claim, gpu in pairs if gpu and not gpu.passive]

    def carried_for_others(self, uuid: str, holder: str) -> set[str]:
        """The settings that this GPU carries for the GPUs of jobs other than this one."""
        gpus = (gpu for claim in self.live() if claim.id != holder for gpu in claim.gpus)
        pairs = (pair for gpu in gpus if not gpu.passive for pair in gpu.carriers.items())
        return {setting for setting, carrier in pairs if carrier == uuid}

    def held_by_torn_claims(self) -> set[str]:
        """Unknown means alive: such a job keeps its settings until its Epilog."""
        torn = {name for name in self.live_ids() if self.load(name) is None}
        return {uuid for uuid, journal in self.journals.readable() if journal.holder in torn}

    def orders(self) -> Orders | None:
        """None on most nodes, whose hooks are spared that module."""
        try:
            if not os.stat(self.layout.orders).st_size:
                return None
        except FileNotFoundError:
            return None
        from gpuhooks.node.control import orders

        return orders.load(self.layout)

    def save(self, claim: Claim) -> None:
        if claim.format < FORMAT and (draft := self.drafts.load(claim.id)):
            self.drafts.save(claim.id, draft)  # until now it was inside the claim
        claim.format = FORMAT
        files.write(f"{self.folder(claim.id)}/{CLAIM}", schema.dumps(claim))

    @contextlib.contextmanager
    def editing_draft(self, claim_id: str) -> Iterator[Summary | None]:
        """With the lock held: yield a live job's draft, if it has one, and then save it."""
        draft = self.drafts.load(claim_id) if self.is_live(claim_id) else None
        yield draft
        if draft:
            self.drafts.save(claim_id, draft)

    def note(self, claim_id: str, kind: str, message: str) -> None:
        """With the lock held: add a finding to a live job's record, unless it has that one."""
        with self.editing_draft(claim_id) as draft:
            notes = draft.notes if draft else []
            if len(notes) < _MAX_NOTES and all(note.message != message for note in notes):
                notes.append(Note(time.time(), kind, message))

    def affected_by(self, claim_id: str) -> list[str]:
        """The GPUs whose settings depend on this claim, even if it is torn."""
        claim = self.load(claim_id)
        gpus = claim.gpus if claim else []
        found = {gpu.uuid for gpu in gpus if gpu.settings or gpu.baseline}
        for uuid in self.journals.journalled():
            journal = self.journals.load(uuid)
            may_be_its = claim is None or claim.gpu(uuid)
            if (journal.holder == claim_id) if journal else may_be_its:
                found.add(uuid)
        # A sharer's request lapses when this one comes, and returns after.
        for gpu in [*gpus, *(claim.neighbours if claim else [])]:
            if not gpu.passive and any(other.settings for _, other in self.on(gpu.uuid)):
                found.add(gpu.uuid)
        return sorted(found)

    def end(self, claim_id: str) -> list[str]:
        """With the lock held: end a claim, and return the GPUs that now need a reconcile."""
        affected = self.affected_by(claim_id)
        if self.is_live(claim_id):
            for uuid in affected:
                self.journals.mark_dirty(uuid)
            try:
                os.rename(self.folder(claim_id), os.path.join(self.layout.ended, claim_id))
            except OSError:
                self._given_up.add(claim_id)
        verdict.remove(self.layout, claim_id)
        return affected

    def forget(self, claim_id: str) -> None:
        folder = os.path.join(self.layout.ended, claim_id)
        with contextlib.suppress(OSError):  # whatever is left, the next hook tries again
            # The claim goes first, so that none is left to close a record without its draft.
            for name in sorted(os.listdir(folder), key=lambda name: name != CLAIM):
                files.remove(f"{folder}/{name}")
            os.rmdir(folder)
