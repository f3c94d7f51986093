"""For each GPU: what we changed, what was there before, and whether it is dirty."""

from __future__ import annotations

import contextlib
import json
import os

from gpuhooks.hardware.device import Settings, Simulation
from gpuhooks.records.summary import BASELINE, DEFAULT, JOB, PRECEDENCE, InForce
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field, replace
from gpuhooks.system.layout import Layout


@dataclass
class Journal:
    FORMAT = 1

    format: int = 1
    simulation: Simulation | None = None
    holder: str | None = None  # the claim whose settings are, or are about to be, in force
    baseline: Settings = field(default_factory=Settings)
    in_force: Settings = field(default_factory=Settings)
    before: dict[str, list[float]] = field(default_factory=dict)  # by control
    sources: dict[str, str] = field(default_factory=dict)  # of each setting in force
    ceiling_w: float | None = None
    ceiling_by: str | None = None
    over_ceiling: str | None = None  # why the GPU could not be held to it
    # The power limit as we left it, so that any other is someone else's. While it is being
    # changed, this has both the old and the new one.
    left_w: list[float] = field(default_factory=list)
    changed_by_hand: bool = False  # and not back to the default
    # What that change has overruled: the jobs that were running, and the baseline as it was.
    overruled: list[str] = field(default_factory=list)
    overruled_baseline_w: float | None = None

    def with_setting(self, setting: str, carrier: Journal) -> Journal:
        """A copy that has in force what another GPU carries for this one."""
        value = getattr(carrier.in_force, setting)
        sources = self.sources | {setting: carrier.sources.get(setting, DEFAULT)}
        felt = replace(self, in_force=replace(self.in_force, **{setting: value}), sources=sources)
        if setting == "power":
            felt.ceiling_w, felt.ceiling_by = carrier.ceiling_w, carrier.ceiling_by
        return felt

    def timeline_entry(self, at_s: float) -> InForce:
        settings = self.in_force
        # Version 0.1 journalled no sources.
        of_baseline = self.baseline.given().items()
        sources = {
            name: self.sources.get(name) or (BASELINE if (name, value) in of_baseline else JOB)
            for name, value in settings.given().items()
        }
        highest = next((source for source in PRECEDENCE if source in sources.values()), DEFAULT)
        entry = InForce(at_s, highest, sources=sources)
        entry.ceiling_w, entry.ceiling_by = self.ceiling_w, self.ceiling_by
        entry.power_w, entry.compute_mode = settings.power, settings.compute_mode
        if clock := settings.clock:
            entry.clock_min_mhz, entry.clock_mhz = clock.min_mhz, clock.max_mhz
        if clock := settings.mem_clock:
            entry.mem_clock_min_mhz, entry.mem_clock_mhz = clock.min_mhz, clock.max_mhz
        return entry


class Journals:
    def __init__(self, layout: Layout) -> None:
        self._folder = layout.gpus

    def _path(self, uuid: str, kind: str) -> str:
        return os.path.join(self._folder, f"{uuid}.{kind}")

    def _having(self, kind: str) -> list[str]:
        names = (name.rpartition(".") for name in files.names_in(self._folder))
        return [uuid for uuid, _, ending in names if ending == kind]

    def lock(self, uuid: str) -> str:
        return self._path(uuid, "lock")

    def journalled(self) -> list[str]:
        return self._having("json")

    def load(self, uuid: str) -> Journal | None:
        """An empty journal if there is none, and None if it has a `problem`."""
        try:
            return self._read(uuid)
        except schema.Unreadable:
            return None

    def readable(self) -> list[tuple[str, Journal]]:
        return [(uuid, journal) for uuid in self.journalled() if (journal := self.load(uuid))]

    def problem(self, uuid: str) -> str | None:
        try:
            self._read(uuid)
        except schema.Unreadable as error:
            return str(error)
        return None

    def _read(self, uuid: str) -> Journal:
        try:
            return schema.read(Journal, self._path(uuid, "json"), 2**16)
        except FileNotFoundError:
            return Journal()

    def save(self, uuid: str, journal: Journal) -> None:
        files.remove_unfinished(self._folder, uuid)
        if journal.before or journal.holder or journal.baseline or journal.ceiling_w:
            files.write(self._path(uuid, "json"), schema.dumps(journal))
        else:
            files.remove(self._path(uuid, "json"))
            self.take_reloaded(uuid)  # nothing else takes the mark of a die with no power limit

    def mark_lost(self, uuid: str) -> None:
        """An earlier journal is gone, so a later one may take our changes for what was there."""
        os.close(os.open(self._path(uuid, "lost"), os.O_CREAT, 0o600))
        self.mark_dirty(uuid)

    def is_lost(self, uuid: str) -> bool:
        return os.path.exists(self._path(uuid, "lost"))

    def replace_lost(self, uuid: str, journal: Journal) -> None:
        with contextlib.suppress(OSError):  # the mark then stays, for the next reconcile
            self.save(uuid, journal)
            files.remove(self._path(uuid, "lost"))

    def mark_reloaded(self, uuid: str) -> None:
        """The driver has been loaded anew, so nobody has set this GPU's default limit by hand."""
        with contextlib.suppress(OSError):  # the energy counter may tell as well
            os.close(os.open(self._path(uuid, "reloaded"), os.O_CREAT, 0o600))
        # The mark goes with the journal, which a reconcile may be removing at this moment.
        if not os.path.exists(self._path(uuid, "json")):
            self.take_reloaded(uuid)

    def take_reloaded(self, uuid: str) -> bool:
        try:
            os.unlink(self._path(uuid, "reloaded"))
        except OSError:
            return False
        return True

    def dirty(self) -> list[str]:
        return self._having("dirty")

    def mark_dirty(self, uuid: str, stuck: dict[str, str] | None = None) -> None:
        """An empty mark needs no disk space. `stuck` says what a reconcile could not put back."""
        with contextlib.suppress(OSError), open(self._path(uuid, "dirty"), "w") as mark:
            mark.write(json.dumps(stuck) if stuck else "")

    def mark_clean(self, uuid: str) -> None:
        with contextlib.suppress(OSError):  # a mark that stays only costs another reconcile
            os.unlink(self._path(uuid, "dirty"))

    def stuck(self, uuid: str) -> dict[str, str] | None:
        """None if the GPU is clean, and empty if it is dirty but no reconcile has finished."""
        try:
            found = json.loads(files.read(self._path(uuid, "dirty"), 2**16))
        except FileNotFoundError:
            return None
        except (OSError, ValueError):
            return {}
        return found if isinstance(found, dict) else {}
