"""Checks that the config's rules name things that exist, and that some job can reach each."""

from __future__ import annotations

import functools
import grp
import os
import pwd
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase

from gpuhooks.admin.doctor.reach import outranked_by
from gpuhooks.admin.doctor.result import OK, WARN, Result
from gpuhooks.policy.config import Config
from gpuhooks.policy.rules import Match
from gpuhooks.policy.values import nearest, quoted
from gpuhooks.slurm import hostlist
from gpuhooks.slurm.clients import Clients
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.system.errors import Failure

_ANSWER_S = 10.0
_NOUNS = {"qos": "QOS"}


def check_rules(conf: SlurmConf, config: Config) -> Iterator[Result]:
    """These are warnings, since one config may serve several clusters."""
    matches = {f"rule {rule.number} (line {rule.line})": rule.match for rule in config.rules}
    matches.update((f"idle.exempt[{at}]", one) for at, one in enumerate(config.idle.exempt, 1))
    cluster, faults = _Cluster(conf), []
    for label, match in matches.items():
        for fault, fix in cluster.faults(match):
            faults.append(Result(WARN, "rules", f"{label} {fault}", fix))
    for at, label in zip(range(len(config.rules)), matches):
        if earlier := outranked_by(config.rules[at], config.rules[:at]):
            by = " or ".join(f"rule {number}" for number in earlier)
            message = f"no job can reach {label}: {by} matches first"
            faults.append(Result(WARN, "rules", message, "move it above, or delete it"))
    yield from faults
    yield from cluster.unchecked.values()
    if matches and not faults:
        yield Result(OK, "rules", "a job can reach each")


def reaches_node(conf: SlurmConf, match: Match, node: str) -> bool:
    """False only if it is sure that no job on this node can match."""
    return match.fits_node(node) and not _Cluster(conf).is_apart(Match(match.job, (node,)))


class _Cluster:
    """Slurm's daemons are asked once, and only about what slurm.conf does not settle."""

    def __init__(self, conf: SlurmConf) -> None:
        self.conf, self.clients = conf, Clients(conf.path, _ANSWER_S, by_path=True)
        self.unchecked: dict[str, Result] = {}
        self._answers: dict[tuple[str, ...], list[str] | Failure] = {}

    def faults(self, match: Match) -> Iterator[tuple[str, str]]:
        for key, patterns in match.job.items():
            for pattern in patterns:
                known = self._names(key, pattern)
                if known is not None and not _any_fits(known, pattern):
                    near = nearest(pattern, known)
                    fix = f"did you mean {near}?" if near else "correct it"
                    noun = _NOUNS.get(key, key)
                    yield f"names the {noun} {quoted(pattern)}, which this cluster lacks", fix
        for hosts in match.nodes if self._nodes else ():
            if not any(hostlist.contains(hosts, node) for node in self._nodes):
                fix = "correct it, unless they are dynamic nodes"
                yield f"names the nodes {quoted(hosts)}, which slurm.conf lacks", fix
        if match.nodes and self.is_apart(match):
            yield "can match no job: none of its nodes is in its partitions", "correct one of them"

    def _names(self, key: str, pattern: str) -> Collection[str] | None:
        """Those that could match. None if there is no telling."""
        if key == "partition":
            if _any_fits(self._partitions, pattern):
                return self._partitions
            # `scontrol create` makes partitions that slurm.conf lacks.
            made = self._ask("sinfo", "--all", "--noheader", "--format=%R")
            return [*self._partitions, *([] if isinstance(made, Failure) else made)]
        if key in ("account", "qos"):
            return self._in_database(key, pattern)
        look_ups: dict[str, Callable[[str], object]] = {"user": pwd.getpwnam, "group": grp.getgrnam}
        if key not in look_ups or pattern.isdecimal() or not set(pattern).isdisjoint("*?["):
            return None  # a directory service rarely lists all its users
        try:
            look_ups[key](pattern)
        except (KeyError, ValueError):
            return []
        return [pattern]

    def _in_database(self, key: str, pattern: str) -> Collection[str] | None:
        column = "format=name" if key == "qos" else "format=account"
        found = self._ask("sacctmgr", "--noheader", "--parsable2", "show", key, column)
        is_hidden = key == "account" and os.geteuid() != 0 and self.conf.get("PrivateData")
        if not isinstance(found, Failure):
            return None if is_hidden else [name.lower() for name in found]
        message = f"the {_NOUNS.get(key, key)} {quoted(pattern)} is not checked"
        if "slurmdbd" in (self.conf.get("AccountingStorageType") or ""):
            result = Result(WARN, "rules", f"{message}: {found}", "run this where sacctmgr works")
        elif key == "qos":
            return []
        else:
            result = Result(OK, "rules", f"{message}: with no accounting, a job can name any")
        self.unchecked.setdefault(key if result.fix else pattern, result)
        return None

    def _ask(self, *command: str) -> list[str] | Failure:
        if command not in self._answers:
            try:
                lines = self.clients.run(*command).splitlines()
                self._answers[command] = [line.partition("|")[0].strip() for line in lines]
            except Failure as error:
                self._answers[command] = error
        return self._answers[command]

    @functools.cached_property
    def _nodes(self) -> list[str]:
        lists = [names for names in self.conf.all("NodeName") if names.upper() != "DEFAULT"]
        try:
            return [node for names in lists for node in hostlist.expand(names)]
        except Failure:  # the check of this node's name reports it
            return []

    @functools.cached_property
    def _partitions(self) -> dict[str, str]:
        return self.conf.partitions()

    def is_apart(self, match: Match) -> bool:
        """Only where slurm.conf gives the partitions plain host lists."""
        patterns = match.job.get("partition", ())
        lists = [
            hosts
            for name, hosts in self._partitions.items()
            if any(fnmatchcase(name, pattern) for pattern in patterns)
        ]
        try:
            members = {node for hosts in lists for node in hostlist.expand(hosts)}
        except Failure:
            return False
        are_plain = all(lists) and members and members.issubset(self._nodes)  # no ALL, no NodeSet
        exist = any(map(match.fits_node, self._nodes))
        return bool(are_plain) and exist and not any(map(match.fits_node, members))


def _any_fits(names: Collection[str], pattern: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)
