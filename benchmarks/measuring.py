"""What the benchmarks share: interleaved rounds, and a row beside its baseline."""

import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.cluster import public_folder
from support.installation import Installation
from support.node import SimulatedNode


class Row(NamedTuple):
    what: str
    ours: float
    baseline: float
    limit: float  # on the ratio
    unit: str = "ms"  # given in seconds


def timed(argv, env):
    start = time.perf_counter()
    subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return time.perf_counter() - start


def interleaved(one_round, rounds):
    """The median of each figure that `one_round` returns, after a round for warming up."""
    results = [one_round(100 + number) for number in range(1 + rounds)][1:]
    return {name: statistics.median(result[name] for result in results) for name in results[0]}


@contextlib.contextmanager
def simulated_node():
    with (
        public_folder() as installed,
        public_folder() as folder,
        SimulatedNode(folder, Installation(installed)) as node,
    ):
        yield node


def print_rows(rows):
    """Return whether any is over its limit."""
    missed = False
    print(f"{'':56}{'Ours':>10}{'Baseline':>10}{'':7}{'Ratio':>6}{'Limit':>7}")
    for row in rows:
        scale, ratio = 1000 if row.unit == "ms" else 1, row.ours / row.baseline
        figures = f"{row.ours * scale:10,.1f}{row.baseline * scale:10,.1f} {row.unit:6}"
        verdict = "  MISSED" * (ratio > row.limit)
        print(f"{row.what:56}{figures}{ratio:6.2f}{row.limit:7g}{verdict}", flush=True)
        missed |= ratio > row.limit
    return missed
