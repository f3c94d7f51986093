"""Scores `gpu-clock=auto` on a table's programs, in simulated time.

    python benchmarks/governor.py TABLE [--slowdown 5] [--minutes 30] [--noise 2] [--seeds 3]

It exits 1 if the governor slows any program by more than 1.3 times the bound.
"""

import argparse
import math
import sys
from statistics import fmean

from simulated_job import Job, supported_clocks

from gpuhooks.hardware.simulator import curves
from gpuhooks.hardware.simulator.programs import Phase, read_table
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import table


def at_fixed(program, clock):
    """The saving and the slowdown, in percent."""
    row, top = curves.at(program.rows, clock), program.rows[-1]
    return 100 * (1 - row.time * row.power_w / top.power_w), 100 * (row.time - 1)


def best_possible(program, bound):
    """It knows the whole curve, at the table's own clocks."""
    return max(s for row in program.rows if (s := at_fixed(program, row.clock))[1] <= bound)


def best_fixed(programs, bound, by):
    """The one clock that saves most, where the mean or the most of the slowdowns is in bound."""
    scores = {
        mhz: [at_fixed(program, mhz / program.clocks_mhz[-1]) for program in programs]
        for mhz in programs[0].clocks_mhz
    }
    within = [mhz for mhz, its in scores.items() if by(slow for _, slow in its) <= bound]
    best = max(within or [max(scores)], key=lambda mhz: fmean(saved for saved, _ in scores[mhz]))
    return best, scores[best]


def governed(program, args):
    clocks = supported_clocks(program.clocks_mhz[0], program.clocks_mhz[-1])
    ranks = [[[Phase(program.rows, math.inf)]]]
    return [
        Job(ranks, clocks, args.slowdown / 100, args.noise / 100, seed).run(60 * args.minutes)
        for seed in range(args.seeds)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", help="as for `gpuhooks simulate load --table`")
    parser.add_argument("--slowdown", type=float, default=5, help="the bound, in %% (default: 5)")
    parser.add_argument("--minutes", type=float, default=30, help="of each run (default: 30)")
    parser.add_argument(
        "--noise", type=float, default=2, help="%% of each second's speed (default: 2)"
    )
    parser.add_argument("--seeds", type=int, default=3, help="runs of each program (default: 3)")
    args = parser.parse_args()
    if not (0 < args.slowdown <= 50 and args.minutes >= 1 and args.seeds >= 1 and args.noise >= 0):
        parser.error("give a --slowdown up to 50, --minutes and --seeds from 1, --noise from 0")
    try:
        programs = read_table(args.table)
    except (InputError, OSError) as error:
        parser.error(str(error))
    fixed_mhz, fixed = best_fixed([*programs.values()], args.slowdown, fmean)
    safe_mhz, safe = best_fixed([*programs.values()], args.slowdown, max)
    rows, scores = [], []
    for (name, program), its_fixed in zip(programs.items(), fixed):
        runs = governed(program, args)
        scores.append(
            (
                fmean(run.saved_pct for run in runs),
                max(run.slowdown_pct for run in runs),
                fmean(run.claimed_saved_pct for run in runs),
                fmean(run.claimed_slowdown_pct for run in runs),
                *its_fixed,
                *best_possible(program, args.slowdown),
            )
        )
        receipt = runs[0].receipts[0]
        settled = f"{max(run.settled_s for run in runs):.0f}"
        rows.append(
            (name, *(f"{n:.1f}" for n in scores[-1]), settled, receipt.best_mhz or receipt.state)
        )
    rows.append(("Mean", *(f"{fmean(its):.1f}" for its in zip(*scores)), "", ""))
    rows.append(("Most", *(f"{max(its):.1f}" for its in zip(*scores)), "", ""))
    heading = (
        "Program",
        "Saved",
        "Slowed",
        "Receipt: saved",
        "slowed",
        f"{fixed_mhz:g} MHz: saved",
    )
    heading += ("slowed", "Best: saved", "slowed", "Settled s", "At")
    print(f"SIMULATED: {args.minutes:g} min, a bound of {args.slowdown:g} %, probing included.")
    print(f"In percent. Saved is the mean of {args.seeds} runs, and Slowed is the worst of them.")
    if not all(program.has_counters for program in programs.values()):
        print("The table has no counters, so they were made from its times, and are exact.")
    print("\n".join(table([heading, *([*map(str, row)] for row in rows)])))
    print(f"{fixed_mhz:g} MHz is the best fixed clock that keeps the bound on average.")
    saved = fmean(saved for saved, _ in safe)
    print(f"The best that keeps it for every program is {safe_mhz:g} MHz, and saves {saved:.1f} %.")
    return max(score[1] for score in scores) > 1.3 * args.slowdown


if __name__ == "__main__":
    sys.exit(main())
