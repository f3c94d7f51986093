"""What can be wrong with a simulated GPU, and what mends it."""

from __future__ import annotations

from collections.abc import Mapping

from gpuhooks.hardware.simulator.models import Model
from gpuhooks.system.errors import InputError

CURES = ("reset", "reboot", "replace")  # each mends all that those before it do
OFF_THE_BUS = 15


class Ill:
    def __init__(self, cure: str, typical: int, meaning: str) -> None:
        self.cure, self.typical, self.meaning = cure, typical, meaning


ILLS = {
    "xid": Ill("reset", 95, "raise this Xid"),
    "lost": Ill("reboot", OFF_THE_BUS, "every call fails: 15 is off the bus, 16 needs a reset"),
    "missing": Ill("reboot", 1, "the driver does not count it"),
    "recovery_action": Ill("reset", 1, "1 reset, 2 reboot, 3 peers, 4 drain and reset, 5 IMEX"),
    "remap_failed": Ill("replace", 1, "a row could not be remapped"),
    "remap_pending": Ill("reset", 1, "a remapped row waits for a reset"),
    "remapped_rows": Ill("replace", 512, "rows remapped for uncorrectable errors"),
    "retired_single_bit": Ill("replace", 63, "pages retired, before Ampere"),
    "retired_double_bit": Ill("replace", 16, "likewise"),
    "retirement_pending": Ill("reset", 1, "a retired page waits for a reset"),
    "ecc": Ill("reset", 1, "so many more uncorrectable errors"),
    "ecc_corrected": Ill("reset", 60_000_000, "corrected errors"),
    "ecc_aggregate": Ill("replace", 7, "uncorrectable errors from before the last reset"),
    "sram_threshold": Ill("replace", 1, "the SRAM has had too many errors"),
    "unrepairable_memory": Ill("replace", 1, "the memory is beyond repair"),
    "repair_pending": Ill("reset", 1, "a channel's repair waits for a reset"),
    "nvlinks_down": Ill("reset", 1, "so many links are down"),
    "nvlink_errors": Ill("reset", 5, "replays"),
    "nvlink_crc_errors": Ill("reset", 100_000, "CRC errors"),
    "fabric_state": Ill("reboot", 1, "1 not started, 2 in progress, 3 complete"),
    "fabric_status": Ill("reboot", 999, "the error that its start ended with"),
    "fabric_mask": Ill("reboot", 1, "1 low bandwidth, 16 an unhealthy route"),
    "pcie_width": Ill("replace", 8, "lanes, of 16"),
    "pcie_replays": Ill("reset", 100_000, "replays"),
    "slowdown": Ill("replace", 0x48, "clock event reasons: 8 any, 64 heat, 128 power brake"),
}
OF_AMD = ("lost", "missing", "ecc", "ecc_corrected", "slowdown")
_OF_PAGES = {29: "retired_single_bit", 30: "retired_double_bit", 31: "retirement_pending"}
_OF_ROWS = {143: "remapped_rows", 144: "remap_pending", 145: "remap_failed"}
_OF_LINKS = {38: "nvlink_crc_errors", 52: "nvlink_errors"}
FIELDS = {**_OF_PAGES, **_OF_ROWS, **_OF_LINKS, 91: "nvlinks", 230: "recovery_action"}


def parse_ill(text: str) -> tuple[str, int | None]:
    name, equals, value = text.lower().replace("-", "_").partition("=")
    if name not in ILLS:
        raise InputError(f"can't simulate '{text[:80]}': `gpuhooks simulate sicken` lists the ills")
    if equals and not (value.isascii() and value.isdecimal() and len(value) < 10):
        raise InputError(f"'{text[:80]}' needs a whole number of at most 9 digits after the =")
    return name, int(value) if equals else None


def value_of(model: Model, ills: Mapping[str, int] | None, name: str) -> int:
    when_well = {
        "nvlinks": model.nvlinks,
        "nvlinks_down": 0 if model.nvlinks_are_wired else model.nvlinks,
        "fabric_state": 3 if model.has_fabric else 0,
        "pcie_width": 16,
    }
    return (ills or {}).get(name, when_well.get(name, 0))


def field(model: Model, ills: Mapping[str, int] | None, number: int, is_sliced: bool) -> int | None:
    """None: it is not supported."""
    remaps = "Remapped" not in model.unsupported
    if (number in _OF_PAGES and remaps) or (number in _OF_ROWS and (is_sliced or not remaps)):
        return None
    return value_of(model, ills, FIELDS[number])


def left_by(cure: str, ills: Mapping[str, int] | None) -> dict[str, int] | None:
    stronger = CURES[CURES.index(cure) + 1 :]
    return {name: n for name, n in (ills or {}).items() if ILLS[name].cure in stronger} or None
