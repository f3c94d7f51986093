"""How a hook or the sampler starts the filing step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuhooks.node.site import Site
from gpuhooks.system import schema
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.layout import Layout

if TYPE_CHECKING:
    import subprocess

ROLE = "filing"
SNAPSHOT_AFTER_S = 5.0  # A shorter job reaches the archive only once, as it ends.


@dataclass
class Request:
    site: Site
    # The claims whose records were just closed. The config may have changed since their Prologs.
    closed: dict[str, Site] = field(default_factory=dict)
    hook: str | None = None  # to be counted in the metrics, with the next two
    hook_s: float = 0.0
    refused: bool = False
    retry_all: bool = False  # an admin asks, so no entry waits for its back-off

    def argument(self) -> str:
        return schema.dumps(self).strip()

    def start(self, layout: Layout, *, piped: bool = False) -> subprocess.Popen[bytes]:
        """The process ends once the node's own disks have all, and prints what went wrong."""
        from gpuhooks.system import spawn

        return spawn.detached(ROLE, layout, self.argument(), piped=piped)
