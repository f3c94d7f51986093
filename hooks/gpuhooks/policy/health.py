"""The config's `health`: how grave each check and each Xid is, and whether a sick GPU drains."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from gpuhooks.system.data import dataclass, field

if TYPE_CHECKING:
    from gpuhooks.policy.document import Node

SICK, DEGRADED, IGNORE = LEVELS = "sick", "degraded", "ignore"
NO_LOG = "off"

# A check is `sick` by default only if the next job would fail, or compute something wrong.
CHECKS = {
    "lost": SICK,
    "missing": SICK,
    "recovery_action": SICK,
    "peer_traffic": DEGRADED,
    "remap_failed": SICK,
    "remap_pending": DEGRADED,
    "remap_count": DEGRADED,
    "retired_pages": SICK,
    "retired_double_bit": DEGRADED,
    "retirement_pending": DEGRADED,
    "ecc": SICK,
    "ecc_contained": DEGRADED,
    "ecc_corrected": DEGRADED,
    "sram_threshold": SICK,
    "unrepairable_memory": SICK,
    "repair_pending": DEGRADED,
    "nvlink_down": SICK,
    "nvlink_inactive": DEGRADED,
    "nvlink_errors": DEGRADED,
    "fabric": SICK,
    "fabric_limited": DEGRADED,
    "pcie_width": DEGRADED,
    "pcie_replays": DEGRADED,
    "slowdown": DEGRADED,
    "old_xid": DEGRADED,
    "unrestored": SICK,
}
_LAST_XID = 999


@dataclass(frozen=True)
class Health:
    drain: bool = True
    kernel_log: str | None = None  # None: the node's own
    # Only what the site has changed.
    checks: dict[str, str] = field(default_factory=dict)
    xids: dict[int, str] = field(default_factory=dict)

    def level(self, check: str) -> str:
        return self.checks.get(check) or CHECKS[check]


def parse_health(node: Node) -> Health:
    fields = node.fields("drain", "kernel_log", "checks", "xids")
    checks = fields["checks"].fields(*CHECKS) if "checks" in fields else {}
    return Health(
        drain="drain" not in fields or fields["drain"].boolean(),
        kernel_log=_kernel_log(fields["kernel_log"]) if "kernel_log" in fields else None,
        checks={name: _level(level) for name, level in checks.items()},
        xids=_xids(fields["xids"]) if "xids" in fields else {},
    )


def _level(node: Node) -> str:
    return IGNORE if node.as_boolean() is False else node.choice(LEVELS)


def _kernel_log(node: Node) -> str | None:
    if node.value is None:
        return None
    if node.as_boolean() is False:
        return NO_LOG
    if not (os.path.isabs(node.text()) and node.text().isprintable()):
        raise node.error("expected an absolute path, or off")
    return os.path.normpath(node.text())


def _xids(node: Node) -> dict[int, str]:
    levels: dict[int, str] = {}
    for key, level in node.mapping().items():
        if not (key.isascii() and key.isdecimal() and len(key) < 9 and 0 < int(key) <= _LAST_XID):
            raise level.error(
                f"expected an Xid from 1 to {_LAST_XID} and its level, as in 94: sick"
            )
        if int(key) in levels:
            raise level.error(f"Xid {int(key)} is given twice")
        levels[int(key)] = _level(level)
    return levels
