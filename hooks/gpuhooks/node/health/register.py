"""What ails each of the node's GPUs. Reading it needs no driver and no lock.

It is in /run, so a reboot empties it. What a reboot does not cure has a copy under /var/lib.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from gpuhooks.policy.health import DEGRADED, SICK
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field, replace
from gpuhooks.system.deadline import Deadline, boot_id, boot_time
from gpuhooks.system.layout import Layout

HEALTHY, UNKNOWN = "healthy", "unknown"
_MAX_BYTES = 2**22
_LOCK_PATIENCE_S = 5.0
_LASTING = (
    "missing", "remap_failed", "remap_count", "retired_pages", "retired_double_bit",
    "sram_threshold", "unrepairable_memory", "nvlink_down", "nvlink_inactive", "pcie_width",
)  # fmt: skip


@dataclass
class Ailment:
    check: str  # a name in the site's table, or such as xid_79
    level: str
    cause: str
    cure: str
    mark: int = 0  # the count that went with it: a cleared ailment returns if that changes
    job_id: str | None = None  # that had the GPU when it began
    since: float = field(default_factory=time.time)
    since_boot_s: float = field(default_factory=boot_time)


@dataclass
class Chart:
    """One GPU's. Of a GPU that was lost before we first saw it, little may be known."""

    uuid: str | None = None
    index: int | None = None
    pci: str | None = None
    ailments: list[Ailment] = field(default_factory=list)
    cleared: list[Ailment] = field(default_factory=list)  # by an admin, though they are still so

    @property
    def name(self) -> str:
        if self.index is not None:
            return f"GPU {self.index}"
        return self.uuid or (f"GPU at {self.pci}" if self.pci else "a GPU")

    @property
    def sick(self) -> list[Ailment]:
        return [ailment for ailment in self.ailments if ailment.level == SICK]

    @property
    def is_gone(self) -> bool:
        """A hook can't find such a GPU, and so can't tell by its UUID whether it is the job's."""
        return any(ailment.check in ("lost", "missing") for ailment in self.sick)

    @property
    def state(self) -> str:
        return SICK if self.sick else DEGRADED if self.ailments else HEALTHY

    def get(self, check: str) -> Ailment | None:
        return next((ailment for ailment in self.ailments if ailment.check == check), None)

    def add(self, new: Ailment) -> None:
        """One that it has already keeps its start and its job."""
        if any((old.check, old.mark) == (new.check, new.mark) for old in self.cleared):
            return
        if old := self.get(new.check):
            old.level, old.cause, old.cure, old.mark = new.level, new.cause, new.cure, new.mark
        else:
            self.lift(new.check)
            self.ailments.append(new)

    def lift(self, *checks: str) -> None:
        self.ailments = [ailment for ailment in self.ailments if ailment.check not in checks]
        self.cleared = [ailment for ailment in self.cleared if ailment.check not in checks]


@dataclass
class Register:
    FORMAT = 1

    format: int = FORMAT
    boot_id: str | None = field(default_factory=boot_id)
    gpus: list[Chart] = field(default_factory=list)

    @property
    def sick(self) -> list[Chart]:
        return [chart for chart in self.gpus if chart.sick]

    def of(self, uuid: str) -> Chart | None:
        return next((chart for chart in self.gpus if chart.uuid == uuid), None)

    def chart(self, uuid: str | None, index: int | None, pci: str | None) -> Chart:
        """Find or begin one. A GPU takes over what was noted under only its address or index."""

        def is_its(chart: Chart) -> bool:
            if chart.uuid and uuid:
                return chart.uuid == uuid
            if chart.pci and pci:
                return chart.pci == pci
            return chart.index == index and (index is not None or chart.name == whose.name)

        whose = Chart(uuid, index, pci)
        its = [chart for chart in self.gpus if is_its(chart)]
        if not its:
            self.gpus.append(whose)
            return whose
        first, *others = its
        for other in others:
            self.gpus = [chart for chart in self.gpus if chart is not other]
            first.uuid, first.pci = first.uuid or other.uuid, first.pci or other.pci
            for ailment in other.ailments:
                first.add(ailment)
        first.uuid, first.pci = uuid or first.uuid, pci or first.pci
        first.index = first.index if index is None else index
        return first

    def tidied(self) -> Register:
        return replace(self, gpus=[chart for chart in self.gpus if chart.ailments or chart.cleared])

    def lasting(self) -> Register:
        def kept(ailments: list[Ailment]) -> list[Ailment]:
            return [replace(each, since_boot_s=0) for each in ailments if each.check in _LASTING]

        charts = [replace(c, ailments=kept(c.ailments), cleared=kept(c.cleared)) for c in self.gpus]
        return Register(gpus=charts).tidied()


def folder(layout: Layout) -> str:
    return f"{layout.private}/health"


def _paths(layout: Layout) -> tuple[str, str]:
    return f"{folder(layout)}/register.json", f"{layout.lib}/health.json"


def _read(path: str) -> Register | None:
    try:
        return schema.read(Register, path, _MAX_BYTES)
    except (FileNotFoundError, schema.Unreadable):  # the next examination finds most of it again
        return None


def load(layout: Layout) -> Register:
    current, lasting = _paths(layout)
    found = _read(current)
    if found and found.boot_id == boot_id():
        return found
    return (found or _read(lasting) or Register()).lasting()


@contextlib.contextmanager
def editing(layout: Layout) -> Iterator[Register]:
    """The lock guards all the files of `folder`, and is never held across a driver call."""
    current, lasting = _paths(layout)
    files.make_folder(layout.run)
    files.make_folder(layout.private, 0o700)
    with files.locked(files.make_folder(folder(layout)), Deadline(_LOCK_PATIENCE_S), folder=True):
        register = load(layout)
        lasted = register.lasting()
        yield register
        if (edited := register.tidied()) != _read(current):
            files.write(current, schema.dumps(edited))
        if (lasts := register.lasting()) != lasted:
            with contextlib.suppress(OSError):  # after a reboot the driver tells of these again
                files.make_folder(layout.lib, 0o700)
                files.write(lasting, schema.dumps(lasts))
