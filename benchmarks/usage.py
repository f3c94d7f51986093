"""Times `gpuhooks usage` over a million job-node records: 500 nodes for 90 days, 45,000 files.

The records are made up, each with four GPUs, in the lines that the hooks write.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from gpuhooks.records import ledger
from support.ledgers import gpu_of, summary_of

NODES, DAYS, DAY = 500, 90, 86400
TARGET_S = 5
MODELS = ("NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB")
COMMANDS = (
    "usage --by user --sort unused",
    "usage --by job -n 20",
    "usage --by month,model,profile",
    "node n17",
    "node",
)


def write(folder, count):
    """Return the GPU-hours written. One record in a thousand has a second, later line."""
    chance, hours, job = random.Random(1), 0, 0
    first_day = (time.time() // DAY - DAYS) * DAY
    for number in range(NODES):
        (folder / (node := f"n{number}")).mkdir()
        gpus = [gpu_of(node, at, wasted=0.2, name=MODELS[number % 2]) for at in range(4)]
        entry = ledger.entry_for(summary_of(0, gpus, node=node))
        rest = json.dumps(entry.pop("gpus"), separators=(",", ":"))
        for day in range(DAYS):
            lines = []
            while job < count * (number * DAYS + day + 1) // (NODES * DAYS):
                job += 1
                end = round(first_day + (day + chance.uniform(0.01, 0.99)) * DAY, 3)
                seconds, user = round(chance.uniform(60, 7000), 3), chance.randrange(800)
                entry |= {"job_id": str(job), "user": f"user{user}", "account": f"lab{user // 9}"}
                entry |= _figures(chance, end, seconds, user)
                hours += 4 * seconds / 3600
                for later in range(1 if job % 1000 else 2):
                    head = json.dumps(entry | {"written_at": end + later}, separators=(",", ":"))
                    lines.append(f'{head[:-1]},"gpus":{rest}}}\n')
            (folder / node / ledger.file_name(first_day + day * DAY)).write_text("".join(lines))
    return hours


def _figures(chance, end, seconds, user):
    is_eco, start, used = (
        chance.random() < 0.2,
        end - seconds,
        chance.random() * (user % 10 + 1) / 10,
    )
    figures = {"started_at": start, "duration_s": seconds, "elapsed_s": int(seconds)}
    figures |= {"submitted_at": int(start) - 60, "slurm_start": int(start), "slurm_end": int(end)}
    figures |= {
        "gpu_s": 4 * seconds,
        "measured_s": 4 * seconds,
        "unused_s": 4 * seconds * (1 - used),
    }
    figures |= {
        "wasted_s": seconds * (1 - used),
        "energy_j": 4 * seconds * (300 if is_eco else 400),
    }
    figures |= {"util_pct": round(100 * used, 1), "gpu_memory_pct": round(20 + 70 * used, 1)}
    figures |= {"cpu_s": 16 * seconds * used, "given_cpu_s": 32 * seconds}
    figures |= {"peak_mib": chance.randrange(200_000), "given_mib": 256_000}
    return {
        **{name: round(value, 3) for name, value in figures.items()},
        "qos": "long" if seconds > 5000 else "normal",
        "profile": "eco" if is_eco else "(none)",
        "clock": "1320" if is_eco else "unlocked",
    }


def timed(folder, *argv):
    for path in Path(folder).glob("*/*"):  # into the page cache, so that the disk is not timed
        path.read_bytes()
    command = [sys.executable, "-m", "gpuhooks", *argv, "--since", f"{DAYS + 1}d", "--json"]
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([*command, "--ledger", folder], stdout=subprocess.PIPE, check=True)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, cpu_s, json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        hours = write(Path(name), args.records)
        size = sum(path.stat().st_size for path in Path(name).glob("*/*"))
        print(f"{args.records:,} records, {NODES * DAYS:,} files, {size / 2**20:.0f} MiB, cached")
        slowest = 0
        for argv in COMMANDS:
            runs = [timed(name, *argv.split()) for _ in range(args.rounds)]
            seconds, cpu_s = (statistics.median(run[at] for run in runs) for at in (0, 1))
            peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
            print(f"{argv:32}{seconds:5.1f} s, {cpu_s:5.1f} s of CPU, {peak_mib:.0f} MiB so far")
            if total := runs[0][2].get("total"):
                assert total["jobs"] == args.records
                assert abs(total["gpu_hours"] / hours - 1) < 1e-9
                slowest = max(slowest, seconds)
    print(f"The target for usage is {TARGET_S} s")
    return int(slowest >= TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
