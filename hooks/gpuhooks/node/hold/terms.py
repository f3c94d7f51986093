"""What a hold keeps, and until when. Its process has these terms as its arguments."""

from __future__ import annotations

from dataclasses import dataclass

ROLE = "hold"


@dataclass(frozen=True)
class Terms:
    nvml_index: int
    uuid: str
    memory_mib: int
    until: float  # Unix time
    simulator: str | None  # its folder

    def arguments(self) -> list[str]:
        numbers = (self.nvml_index, self.uuid, self.memory_mib, f"{self.until:.1f}")
        return [*map(str, numbers), self.simulator or ""]

    @classmethod
    def parse(cls, index: str, uuid: str, mib: str, until: str, simulator: str = "") -> Terms:
        if not 0 < float(until) < 2**33:
            raise ValueError(until)
        return cls(int(index), uuid, int(mib), float(until), simulator or None)


def terms_in(argv: list[str]) -> Terms | None:
    """Anyone can give a process this name and these arguments, so they may be nonsense."""
    arguments = argv[argv.index(ROLE) + 1 :] if ROLE in argv else []
    if len(arguments) not in (4, 5):
        return None
    try:
        return Terms.parse(*arguments)
    except ValueError:
        return None
