"""gpuhooks import"""

from __future__ import annotations

import argparse
import collections
import contextlib
import io
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpuhooks.cli import common
from gpuhooks.errors import InputError
from gpuhooks.policy.values import parse_duration
from gpuhooks.records import dmon
from gpuhooks.records.totals import Stat
from gpuhooks.text import table

HELP = "sum up the saved output of nvidia-smi dmon or pmon"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="or - for standard input")
    parser.add_argument(
        "--interval", metavar="TIME", help="dmon's -d (default: from its times, else 1s)"
    )
    parser.add_argument("--json", action="store_true")


@dataclass
class _Gpu:
    samples: int = 0
    power_rows: int = 0  # pmon's rows, in the same file, are no time spent
    stats: dict[str, Stat] = field(default_factory=lambda: collections.defaultdict(Stat))
    steps: collections.Counter[float] = field(default_factory=collections.Counter)
    last: float | None = None
    pids: set[int] = field(default_factory=set)

    def add(self, row: dmon.Row) -> None:
        self.samples += 1
        self.power_rows += "pwr" in row.values
        for name, value in row.values.items():
            if value is not None:
                self.stats[name].add(value)
        if pid := row.values.get("pid"):
            self.pids.add(int(pid))
        if row.seconds is not None and self.last is not None and row.seconds > self.last:
            self.steps[row.seconds - self.last] += 1
        self.last = row.seconds

    def figures(self, index: int, interval_s: float | None) -> dict[str, object]:
        # Times are whole seconds and a file may hold several runs, so go by the usual step.
        known = interval_s or next((step for step, _ in self.steps.most_common(1)), None)
        power, util = self.stats["pwr"].mean, self.stats["sm"].mean
        return {
            "nvml_index": index,
            "samples": self.samples,
            "interval_s": known or 1.0,
            "interval_assumed": known is None,
            "power_mean_w": None if power is None else round(power, 1),
            "energy_j": None if power is None else round(power * self.power_rows * (known or 1), 1),
            "util_mean_pct": None if util is None else round(util, 1),
            "memory_peak_mib": self.stats["fb"].peak,
            "pids": sorted(self.pids),
        }


def run(args: argparse.Namespace) -> int:
    interval_s = parse_duration(args.interval) if args.interval else None
    if interval_s == 0:
        raise InputError("--interval must be more than 0")
    try:
        with contextlib.ExitStack() as stack:
            raw = (
                sys.stdin.buffer if args.file == "-" else stack.enter_context(open(args.file, "rb"))
            )
            gpus = _summed(dmon.read(io.TextIOWrapper(raw, "utf-8-sig"), args.file, common.warn))
    except UnicodeDecodeError:
        raise InputError(f"{args.file}: not UTF-8 text") from None
    except OSError as error:
        raise InputError(f"{args.file}: {error.strerror}") from None
    figures = [gpus[index].figures(index, interval_s) for index in sorted(gpus)]
    if any(gpu["interval_assumed"] and gpu["energy_j"] for gpu in figures):
        common.warn("the rows have no times, so energy assumes one a second (see --interval)")
    if args.json:
        common.print_json({"rows": sum(gpu.samples for gpu in gpus.values()), "gpus": figures})
        return 0
    keys = ("nvml_index", "samples", "power_mean_w", "energy_j", "util_mean_pct", "memory_peak_mib")
    heading = ("GPU", "Samples", "Mean W", "~Joules", "Util %", "Peak MiB")
    common.print_lines(table([heading, *([g[key] for key in keys] for g in figures)], range(6)))
    return 0


def _summed(rows: Iterable[dmon.Row]) -> dict[int, _Gpu]:
    gpus: dict[int, _Gpu] = collections.defaultdict(_Gpu)
    for row in rows:
        gpus[row.gpu].add(row)
    return gpus
