"""slurm.conf, read without asking Slurm."""

from __future__ import annotations

import os
from collections.abc import Mapping

from gpuhooks.slurm import hostlist
from gpuhooks.slurm.conf_file import MIB, Line, read_lines
from gpuhooks.slurm.job import DEFAULT_SLURM_CONF
from gpuhooks.system.errors import Failure, InputError

CONFIGLESS_SLURM_CONF = "/run/slurm/conf/slurm.conf"

# 5,000 nodes with a long line each come to about 2 MiB.
MAX_BYTES = 16 * MIB

# The other pairs on such a line describe the record, not the cluster.
RECORDS = {"nodename", "partitionname", "nodeset", "downnodes", "frontendname"}


class SlurmConf:
    def __init__(self, path: str, lines: list[Line]) -> None:
        self.path = path
        self._values: dict[str, list[str]] = {}
        self._nodes: list[tuple[str, Line]] = []
        self._partitions: list[Line] = []
        for line in lines:
            for key, value in line.pairs():
                self._values.setdefault(key, []).append(value)
                if key == "nodename":
                    self._nodes.append((value, line))
                elif key == "partitionname":
                    self._partitions.append(line)
                if key in RECORDS:
                    break

    def get(self, key: str) -> str | None:
        """The last value given for a key, in any letter case."""
        values = self.all(key)
        return values[-1] if values else None

    @property
    def cluster(self) -> str | None:
        return (self.get("ClusterName") or "").lower() or None

    def all(self, key: str) -> list[str]:
        return list(self._values.get(key.lower(), ()))

    @property
    def prolog_flags(self) -> set[str]:
        """As written, in lower case: without the flags that these imply."""
        flags = (self.get("PrologFlags") or "").lower().split(",")
        return {flag.strip() for flag in flags} - {""}

    @property
    def namespace_plugin(self) -> str | None:
        """The one that may give each job its own /dev/shm."""
        named = self.get("NamespaceType") or self.get("JobContainerType") or ""
        return named if named.lower().endswith(("tmpfs", "linux")) else None

    def partitions(self) -> dict[str, str]:
        """The Nodes of each, as written."""
        found, default = {}, ""
        for pairs in (dict(line.pairs()) for line in self._partitions):
            if pairs["partitionname"].upper() == "DEFAULT":
                default = pairs.get("nodes", default)
            else:
                found[pairs["partitionname"]] = pairs.get("nodes", default)
        return found

    def node(self, name: str) -> dict[str, str] | None:
        """The node's pairs over those of NodeName=DEFAULT, by lower-case key. None: not listed."""
        defaults: dict[str, str] = {}
        for names, line in self._nodes:
            if names.upper() == "DEFAULT":
                defaults.update(line.pairs())
            elif names_node(line, names, name):
                return {**defaults, **dict(line.pairs())}
        return None


def find_slurm_conf(
    env: Mapping[str, str], places: tuple[str, ...] = (DEFAULT_SLURM_CONF, CONFIGLESS_SLURM_CONF)
) -> str:
    """For commands run by hand. Hooks are always given SLURM_CONF, on configless nodes too."""
    return env.get("SLURM_CONF") or next(filter(os.path.exists, places), places[0])


def read_slurm_conf(path: str) -> SlurmConf:
    return SlurmConf(path, read_lines(path, MAX_BYTES))


def read_or_empty(path: str) -> SlurmConf:
    try:
        return read_slurm_conf(path)
    except Failure:  # as on a workstation
        return SlurmConf(path, [])


def names_node(line: Line, names: str, node: str) -> bool:
    """Whether a line's NodeName covers this node."""
    if "[" not in names and "," not in names and " " not in names:
        return names == node  # large sites have thousands of these
    try:
        return hostlist.contains(names, node)
    except InputError as error:
        raise line.error(error) from error
