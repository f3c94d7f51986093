"""Claims: which job holds which GPUs, with all that is needed to undo its settings.

A claim is a folder. The Prolog makes it first and fills it later; ending it is one rename, so
that a Prolog which wakes up after its job has ended finds nowhere to write.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Optional

from gpuhooks.hardware.device import Settings
from gpuhooks.node.control import verdict
from gpuhooks.node.control.journal import Journal, Journals
from gpuhooks.node.site import Site
from gpuhooks.policy.plan import Policing
from gpuhooks.records.summary import GpuRecord, Summary
from gpuhooks.slurm.job import Job
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout

_LOCK_PATIENCE_S = 30


@dataclass
class ClaimedGpu:
    uuid: str
    settings: Settings = field(default_factory=Settings)
    baseline: Optional[Settings] = None  # None: this job does not enforce one
    shareable: bool = False
    passive: bool = False  # only watches: it is not counted among the GPU's claims
    journal: Optional[Journal] = None  # a spare, should the GPU's own be torn
    mig: bool = False  # the job has slices of it
    nvml_index: Optional[int] = None
    gpu_instance_ids: list[int] = field(default_factory=list)  # of those slices


@dataclass
class Claim:
    format: int
    id: str
    job: Job
    site: Site
    holds: list[ClaimedGpu] = field(default_factory=list)
    summary: Optional[Summary] = None  # None: this job leaves no record
    record: str = ""
    started: bool = False  # the Prolog has done its part, and the sampler may begin
    counted: bool = False  # the energy counters were read at its end
    run_in_job: bool = False  # under PrologFlags=RunInJob the Epilog's exit code is always 0
    follows_same_id: bool = False  # it evicted an earlier attempt, whose Epilog may yet come
    policing: Policing = field(default_factory=Policing)

    @property
    def readers(self) -> files.Readers:
        return files.Readers(self.job.uid, self.site.admin_gid)

    @property
    def sampled(self) -> bool:
        return self.started and bool(self.gpus)

    @property
    def gpus(self) -> dict[str, GpuRecord]:
        return {gpu.uuid: gpu for gpu in self.summary.gpus} if self.summary else {}

    def hold(self, uuid: str) -> ClaimedGpu | None:
        return next((hold for hold in self.holds if hold.uuid == uuid), None)


def claim_id(job_id: str, born: int) -> str:
    """`born` is when the Prolog's process started, in clock ticks since boot."""
    return f"{job_id}.{born}"


def split_id(claim: str) -> tuple[str, int]:
    job_id, _, born = claim.rpartition(".")
    return job_id, int(born) if born.isdecimal() else 0


def _decode(text: bytes) -> Claim | None:
    with contextlib.suppress(ValueError):
        return schema.loads(Claim, text)
    return None


class Claims:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.journals = Journals(layout)
        self._given_up: set[str] = set()  # ended, though the disk would not have it
        self._decoded: dict[bytes, Claim | None] = {}

    def lock(self, seconds: float = _LOCK_PATIENCE_S) -> contextlib.AbstractContextManager[None]:
        """Held only briefly, and never across a driver call."""
        return files.locked(self.layout.claims, Deadline(seconds), folder=True)

    def lock_one(self, claim: str, patience: Deadline) -> contextlib.AbstractContextManager[None]:
        """Held by whoever opens or closes the claim's record."""
        return files.locked(self.folder(claim), patience, folder=True)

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
        live = os.path.join(self.layout.claims, claim)
        return live if os.path.isdir(live) else os.path.join(self.layout.ended, claim)

    def _read(self, claim: str) -> bytes:
        for parent in (self.layout.claims, self.layout.ended):
            with contextlib.suppress(OSError):
                return files.read(f"{parent}/{claim}/claim.json", 2**24)
        return b""

    def load(self, claim: str) -> Claim | None:
        """None if it is torn, or its Prolog has not filled it."""
        return _decode(self._read(claim))

    def live(self) -> list[Claim]:
        """Each reconcile asks twice, so a claim is decoded again only if its file has changed."""
        texts = [self._read(name) for name in self.live_ids()]
        known = self._decoded
        self._decoded = known = {text: known.get(text) or _decode(text) for text in texts}
        return [claim for text in texts if (claim := known[text])]

    def on(self, uuid: str) -> list[tuple[Claim, ClaimedGpu]]:
        pairs = ((claim, claim.hold(uuid)) for claim in self.live())
        return [(claim, hold) for claim, hold in pairs if hold and not hold.passive]

    def save(self, claim: Claim) -> None:
        files.write(os.path.join(self.folder(claim.id), "claim.json"), schema.dumps(claim))

    @contextlib.contextmanager
    def editing(self, claim_id: str) -> Iterator[Claim | None]:
        """Yield a live claim under the lock and save it. Yield None if it has ended."""
        with self.lock():
            claim = self.load(claim_id) if self.is_live(claim_id) else None
            yield claim
            if claim:
                self.save(claim)

    def affected_by(self, claim_id: str) -> list[str]:
        """The GPUs whose settings depend on this claim, even if it is torn."""
        claim = self.load(claim_id)
        holds = claim.holds if claim else []
        found = {hold.uuid for hold in holds if hold.settings or hold.baseline}
        for uuid in self.journals.journalled():
            journal = self.journals.load(uuid)
            held = claim is None or claim.hold(uuid)
            if (journal.holder == claim_id) if journal else held:
                found.add(uuid)
        for hold in holds:  # a sharer's request lapses when this one comes, and returns after
            if not hold.passive and any(other.settings for _, other in self.on(hold.uuid)):
                found.add(hold.uuid)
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
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                files.remove(f"{folder}/{name}")
            os.rmdir(folder)
