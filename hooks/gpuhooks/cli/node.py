"""gpuhooks node"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from gpuhooks.analysis.usage import peers
from gpuhooks.analysis.usage.ledgers import Records, Row
from gpuhooks.cli import common, period
from gpuhooks.policy.purpose import Purpose
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import paint, printable, table

HELP = "compare a node's GPUs with the others of their model, from the ledger; for admins"
EXAMPLE = """\
gpuhooks node n17
gpuhooks node n17 --since 7d --json"""
_COMPARED = {
    "loaded_clock_mhz": "Clock MHz",
    "loaded_temperature_c": "Temp C",
    "throttled_pct": "Throttled %",
    "power_capped_pct": "Capped %",
    "faults": "Faults",
    "failed_restores": "Failed restores",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NODE", help="default: this node")
    period.add_options(parser)
    parser.add_argument("--json", action="store_true", help="the figures and the findings")


def run(args: argparse.Namespace) -> int:
    node, when, config = (
        args.name or args.node,
        period.given(args),
        common.config(args, Purpose.READING),
    )
    folders = period.node_folders(args, config)
    records, scope = Records("node", [f for _, f in folders], when), period.scope(args, config)
    if node not in (name for name, _ in folders):
        hint = " ".join(scope) or "`gpuhooks usage --by node` lists those that it has."
        raise Failure(f"the ledger has no node {printable(node, 80)}. {hint}")
    records.load(peers.COLUMNS, common.warn)
    if not (gpus := peers.compare(records, node)):
        raise Failure(f"no GPU job ended on {node} {period.describe(when)}; try an earlier --since")
    if args.json:
        about = {"format": 1, "node": node, **vars(when), "damaged_lines": records.damaged_lines}
        common.print_json({**about, "gpus": gpus})
    else:
        simulated = " (simulated)" * any(gpu["simulated"] for gpu in gpus)
        print(f"Node {node}, jobs that ended {period.describe(when)}{simulated}")
        _print(gpus)
        common.print_lines(scope)
    return int(any(gpu["findings"] for gpu in gpus))


def _print(gpus: Sequence[Row]) -> None:
    indexes = [gpu["nvml_index"] for gpu in gpus]

    def label(gpu: Row) -> str:  # a GPU that was replaced has its successor's index
        index = gpu["nvml_index"]
        return f"{index} {gpu['uuid'][:12]}" if indexes.count(index) > 1 else str(index)

    for name, count in dict.fromkeys((gpu["name"], gpu["peers"]["gpus"]) for gpu in gpus):
        others = f"in brackets, the median of its peers ({count})" if count else "it has no peers"
        print(printable(f"{name}: {others}"))
        rows: list[Sequence[object]] = [("GPU", "Jobs", "Loaded h", *_COMPARED.values())]
        for gpu in gpus:
            if (gpu["name"], gpu["peers"]["gpus"]) == (name, count):
                pairs = (f"{_whole(gpu[key])} ({_whole(gpu['peers'][key])})" for key in _COMPARED)
                rows.append((label(gpu), gpu["jobs"], f"{gpu['loaded_hours']:.1f}", *pairs))
        common.print_lines(table(rows, right=range(1, len(rows[0]))))
    found = [f"GPU {label(gpu)}: {each['message']}" for gpu in gpus for each in gpu["findings"]]
    common.print_lines([paint(printable(line), "yellow") for line in found] or ["No findings"])


def _whole(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}"
