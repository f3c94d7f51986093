"""Times `report` on 512 GPUs for 48 hours.

The records are made up. Each of the 128 nodes has 40 processes and all 691,200 of its samples.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.synthetic import asked, write_node, write_phases

NODES, GPUS, SECONDS, PROCESSES = 128, 4, 48 * 3600, 40
REPORT_S, HTML_BYTES = 2, 5_000_000


def timed(root, *arguments):
    """Seconds, CPU seconds and peak MiB of one command."""
    command = [sys.executable, "-m", "gpuhooks", *map(str, arguments), "--root", root]
    start = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, used = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        assert not child.returncode, errors.read().decode()
    return time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def said(line, met):
    print(line + ("" if met else "  MISSED"), flush=True)
    return met


def write_large_job(spool, job=1):
    fields = {"nodelist": f"n[001-{NODES}]", "node_count": NODES, "activity": True}
    fields["processes"] = ["python3"] * PROCESSES
    fields["slurm"] = asked(SECONDS, NODES, name="large", time_limit_s=4 * SECONDS)
    for number in range(1, NODES + 1):
        slow = 2 if number == 77 else None
        folder = write_node(
            spool, job, f"n{number:03}", SECONDS, GPUS, rows=number == 1, slow=slow, **fields
        )
        if number == 1:
            samples = folder / "samples.csv.gz"
            write_phases(folder, SECONDS)
        else:
            os.link(samples, folder / samples.name)


def reports(root, spool):
    write_large_job(spool)
    page = root / "large.html"
    for name, *options in (
        ["report"],
        ["report --json", "--json"],
        ["report --html", "--html", page],
    ):
        seconds, cpu_s, mib = map(
            statistics.median, zip(*(timed(root, "report", 1, *options) for _ in range(3)))
        )
        line = f"{name:22}{seconds:6.2f} s ({cpu_s:.2f} s of CPU), {mib:.0f} MiB"
        yield said(line, seconds < REPORT_S)
    size = page.stat().st_size
    yield said(f"{'the HTML page':22}{size / 1e6:6.2f} MB", size < HTML_BYTES)


def main():
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        spool = root / "var/spool/gpuhooks"
        os.environ["XDG_STATE_HOME"] = folder
        met = list(reports(root, spool))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
