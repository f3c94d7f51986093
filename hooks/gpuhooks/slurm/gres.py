"""gres.conf and a node's Gres=, combined as slurmd combines them before AutoDetect."""

from __future__ import annotations

import os
import re

from gpuhooks.slurm import hostlist
from gpuhooks.slurm.conf import SlurmConf, names_node
from gpuhooks.slurm.conf_file import MIB, Line, read_lines
from gpuhooks.system.data import dataclass, field, replace
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

MAX_DEVICES = 1024  # on one node, MIG slices included

_SHARED = ("mps", "shard")
_AUTODETECT = ("full", "nvml", "rsmi", "oneapi", "nrt", "nvidia", "off")
_COUNT = re.compile(r"([0-9]{1,20})(?:([kmgtp])(?:i?b)?)?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Device:
    """One position in slurmd's gpu list."""

    type: str | None = None
    file: str | None = None  # one path, or MultipleFiles as written
    link: int | None = None  # the place of -1 in Links

    @property
    def files(self) -> list[str]:
        return hostlist.expand(self.file or "")


@dataclass(frozen=True)
class NodeGres:
    """What the two files say about one node's GPUs."""

    path: str  # of gres.conf, which need not exist
    autodetect: str | None
    devices: list[Device]
    counts: dict[str | None, int] | None  # Gres=gpu by type; None if the node is dynamic
    shared_files: list[str] | None  # offered as mps or shard; None: any GPU may be
    shards: int = 0  # in all
    shards_a_file: list[int] = field(default_factory=list)  # for each file that has its own count


def read_gres(conf: SlurmConf, node: str) -> NodeGres:
    path = os.path.join(os.path.dirname(conf.path), "gres.conf")
    lines = read_lines(path, MIB, conf.get("ClusterName")) if os.path.lexists(path) else []
    autodetect, records = _records(lines, node)

    devices: list[Device] = []
    shares: list[list[str]] = []
    shards, shards_a_file, spellings = 0, [], set()
    for line, record in records:
        try:
            if record["name"].lower() == "gpu":
                # slurmd counts Name=GPU, but gives no number to its files.
                spellings.add(record["name"])
                if len(spellings) > 1 and not autodetect:
                    raise InputError("write Name=gpu in lower case on every line")
                devices += _devices(record)
            elif record["name"].lower() in _SHARED:
                shares.append(files := _files(record))
                if record["name"].lower() == "shard" and "count" in record:
                    shards += (count := _count(record["count"]))
                    shards_a_file += [count // len(files) for _ in files]
            _check_size(max(len(devices), sum(map(len, shares))))
        except InputError as error:
            raise line.error(error) from error

    entry = conf.node(node)
    # A dynamic node gets its Gres= on slurmd's command line, and may offer any of GresTypes.
    offer = conf.get("GresTypes") if entry is None else entry.get("gres")
    items = [item.partition("(")[0].split(":") for item in (offer or "").split(",")]
    try:
        counts = None if entry is None else _gpu_counts(items)
        offered = [item[-1] for item in items if item[0].lower() == "shard" and item[1:]]
        shards = sum(_count(count) for count in offered if count[:1].isdigit()) or shards
    except InputError as error:
        raise InputError(f"{conf.path}: Gres= of node {node}: {error}") from error

    shared_files: list[str] | None = [file for files in shares for file in files]
    if not all(shares) or (not shares and any(item[0].lower() in _SHARED for item in items)):
        shared_files = None
    return NodeGres(path, autodetect, devices, counts, shared_files, shards, shards_a_file)


def select(devices: list[Device], counts: dict[str | None, int]) -> list[Device]:
    """The devices that Gres= asks for, type by type. A shortfall is made up without files."""
    chosen: list[Device] = []
    rest = list(devices)
    for gpu_type, count in counts.items():
        if gpu_type is None:
            taken = [replace(device, type=None) for device in rest[:count]]
        else:
            taken = [d for d in rest if (d.type or "").lower() == gpu_type.lower()][:count]
            for device in taken:
                rest.remove(device)
        chosen += taken + [Device(gpu_type)] * (count - len(taken))
    return chosen


def _records(lines: list[Line], node: str) -> tuple[str | None, list[tuple[Line, dict[str, str]]]]:
    """The node's AutoDetect and its records, in the order in which slurmd keeps them."""
    for_all, for_node = [], []
    autodetect: dict[str, str] = {}
    for line in lines:
        pairs = list(line.pairs())
        while pairs and pairs[0][0] == "autodetect":
            autodetect["global"] = _autodetect(line, pairs.pop(0)[1])
        if not pairs:
            continue
        (key, value), record = pairs[0], dict(pairs)
        if key == "name" and "nodename" not in record:
            for_all.append((line, record))
        elif key != "nodename":
            raise line.error("a line starts with NodeName if it has one, else Name or AutoDetect")
        elif names_node(line, value, node):
            if "autodetect" in record:
                method = _autodetect(line, record["autodetect"])
                if autodetect.setdefault("node", method) != method:
                    raise line.error(f"an earlier line gives {node} another AutoDetect")
            if "name" in record:
                for_node.append((line, record))
    chosen = autodetect.get("node", autodetect.get("global"))
    # Lines without NodeName come first, wherever they stand in the file.
    return None if chosen == "off" else chosen, for_all + for_node


def _autodetect(line: Line, value: str) -> str:
    for method in _AUTODETECT:
        if method in value.lower():
            return method
    raise line.error(f"AutoDetect={printable(value, 40)} is none of {', '.join(_AUTODETECT)}")


def _devices(record: dict[str, str]) -> list[Device]:
    files = _files(record)
    if "multiplefiles" in record:
        if "file" in record or "files" in record:
            raise InputError("File and MultipleFiles exclude each other")
        files = [record["multiplefiles"]]
    count = _count(record["count"]) if "count" in record else len(files) or 1
    if files and count != len(files):
        raise InputError(f"Count is {count}, but the files make {len(files)}")
    _check_size(count)
    links = record.get("link", record.get("links", "")).split(",")
    device = Device(record.get("type"), link=links.index("-1") if links.count("-1") == 1 else None)
    return [replace(device, file=file) for file in files] or [device] * count


def _files(record: dict[str, str]) -> list[str]:
    text = record.get("file") or record.get("files") or record.get("multiplefiles", "")
    _check_size(hostlist.count(text))
    return hostlist.expand(text)


def _gpu_counts(items: list[list[str]]) -> dict[str | None, int]:
    counts: dict[str | None, int] = {}
    for name, *fields in items:
        if name != "gpu":
            continue
        # A type may start with a digit (1g.5gb), but then Slurm needs a count after it.
        count = _count(fields.pop()) if fields and fields[-1][:1].isdigit() else 1
        gpu_type = next((word for word in fields if word != "no_consume"), None)
        counts[gpu_type] = counts.get(gpu_type, 0) + count
    if None in counts and len(counts) > 1:
        raise InputError("some GPUs have a type and some have none")
    _check_size(sum(counts.values()))
    return counts


def _count(text: str) -> int:
    match = _COUNT.fullmatch(text)
    if not match:
        raise InputError(f"the count '{printable(text, 40)}' is not a number")
    return int(match[1]) << 10 * " kmgtp".index((match[2] or " ").lower())


def _check_size(count: int) -> None:
    if count > MAX_DEVICES:
        raise InputError(f"more than {MAX_DEVICES} devices on one node")
