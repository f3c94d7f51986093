"""A node's state at the controller: read it, drain the node, and resume it."""

from __future__ import annotations

import re

from gpuhooks.slurm.clients import Clients
from gpuhooks.system.data import dataclass
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_OUT_OF_SERVICE = {"DRAIN", "DOWN", "FAIL"}
# A resume would call off a reboot or a power-down, and is refused for an invalid registration.
_IN_TRANSIT = re.compile("NOT_RESPONDING|INVALID_REG|REBOOT|POWER")
# What the controller adds to a reason by itself, as the node goes down and comes back.
_ADDED = re.compile(r"( : (Not responding|reboot issued|reboot timed out))+$")


@dataclass(frozen=True)
class NodeState:
    flags: frozenset[str]  # with the base state, as in IDLE+DRAIN
    reason: str  # as it was given
    slurmd_started_at: int  # by the node's clock, or 0

    @property
    def is_out_of_service(self) -> bool:
        return bool(self.flags & _OUT_OF_SERVICE)

    def is_back(self, booted_at: float) -> bool:
        """Resumed before its slurmd has registered, a node goes down as unexpectedly rebooted."""
        return self.slurmd_started_at >= booted_at and not any(map(_IN_TRANSIT.match, self.flags))


def look_up(clients: Clients, node: str) -> NodeState:
    text = clients.run(
        "scontrol", "-a", "show", "node", node, variables={"SLURM_TIME_FORMAT": "%s"}
    )
    if not (state := re.search(r"(?m)^ +State=(\S+)", text)):
        raise Failure(f"scontrol shows no state of {node}: {printable(text, 200)}")
    reason = re.search(r"(?m)^ +Reason=(.*?)( \[[^]]*@[^]]*\])?$", text)
    started = re.search(r" SlurmdStartTime=([0-9]+)", text)
    return NodeState(
        flags=frozenset(state[1].replace("*", "+NOT_RESPONDING").split("+")),
        reason=_ADDED.sub("", reason[1]) if reason else "",
        slurmd_started_at=int(started[1]) if started else 0,
    )


def drain(clients: Clients, node: str, reason: str) -> None:
    clients.run("scontrol", "update", f"nodename={node}", "state=drain", f"reason={reason}")


def resume(clients: Clients, node: str) -> None:
    clients.run("scontrol", "update", f"nodename={node}", "state=resume")
