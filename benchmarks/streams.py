"""Times `import` beside awk, and `export` beside DuckDB's own COPY, each at two sizes.

The rows are made up, with readings that vary as much as a busy GPU's.
"""

import argparse
import gzip
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import Row, print_rows

from gpuhooks.records import rows
from support.synthetic import START, write_node

GPUS, NODES, EXPORTED, IMPORTED = 8, 50, 10_000_000, 300_000
IMPORT_RATIO, EXPORT_RATIO, MIB, GROWTH = 15, 3, 500, 12
DMON_HEADER = """\
#Date        Time         gpu    pwr  gtemp  mtemp     sm    mem    enc    dec    jpg    ofa   mclk   pclk
#YYYYMMDD    HH:MM:SS     Idx      W      C      C      %      %      %      %      %      %    MHz    MHz
"""  # noqa: E501
# It is told the columns: guessing them for each file would take it far longer than the copy.
TYPES = {"gpu": "VARCHAR", "event_reasons": "BIGINT", "energy_mj": "BIGINT"}
COLUMNS = {name: TYPES.get(name, "DOUBLE") for name in rows.COLUMNS[rows.SAMPLES]}
COPY = f"""\
import duckdb, sys
options = "skip = 1, header = true, auto_detect = false, columns = {COLUMNS}"
duckdb.execute("COPY (FROM read_csv('%s', %s)) TO '%s'" % (sys.argv[1], options, sys.argv[2]))
"""


def run(*argv):
    """Seconds, CPU seconds and peak MiB."""
    start = time.perf_counter()
    child = subprocess.Popen(list(map(str, argv)), stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    assert not child.returncode, argv
    return time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def gpuhooks(root, *arguments):
    return run(sys.executable, "-m", "gpuhooks", *arguments, "--root", root)


def write_log(path, count):
    """As `nvidia-smi dmon -o DT` prints it."""
    pick = random.Random(1).randrange
    with open(path, "w") as file:
        for second in range(count // GPUS):
            file.write(DMON_HEADER * (second % 5 == 0))
            stamp = time.strftime(" %Y%m%d    %H:%M:%S    ", time.gmtime(START + second))
            for gpu in range(GPUS):
                cells = (pick(100, 700), pick(40, 80), pick(40, 80), pick(101), pick(101))
                cells += (0, 0, 0, 0, 2619, 1980 - 15 * pick(3))
                file.write(f"{stamp}{gpu:4}{''.join(f' {cell:6}' for cell in cells)} \n")


def write_samples(path, seconds):
    pick = random.Random(1).randrange
    with gzip.open(path, "wt", 6) as file:
        file.write(f"{rows.FORMAT_LINE}{','.join(rows.COLUMNS[rows.SAMPLES])}\n")
        for second in range(seconds):
            late_s = pick(200, 230) / 1000
            stamp = f"{START + second + late_s:.3f},{round(second + late_s, 3)}"
            for gpu in range(GPUS):
                counter = 500_000 * second + 10**10 if second % 60 == 0 else ""
                file.write(
                    f"{stamp},GPU-n-{gpu:032x},{pick(400_000, 700_000) / 1000},{pick(60, 70)},"
                    f"{pick(70, 80)},{pick(90, 101)},{pick(30, 60)},0,0,0,0,2619,"
                    f"{1980 - 15 * pick(3)},60000,{4 * pick(2)},{pick(800, 1000) / 10},"
                    f"{pick(400, 600) / 10},{pick(300, 500) / 10},{counter}\n"
                )


def imports(root, count):
    large, small = root / "large.dmon", root / "small.dmon"
    write_log(large, count)
    write_log(small, count // 10)
    rounds = [
        [
            run("awk", "{ sum += $4 } END { print sum }", large),
            *(gpuhooks(root, "import", log, "-o", root / "log.parquet") for log in (large, small)),
        ]
        for _ in range(5)
    ]
    medians = (list(map(statistics.median, zip(*runs))) for runs in zip(*rounds))
    yield from rows_for(f"import of {count:,} rows to Parquet", IMPORT_RATIO, *medians)


def exports(root, count):
    """Job 1 has all the nodes, and job 2 a tenth of them."""
    spool, samples, seconds = root / "var/spool/gpuhooks", root / "samples", count // NODES // GPUS
    write_samples(samples, seconds)
    for job, nodes in ((1, NODES), (2, NODES // 10)):
        for number in range(nodes):
            folder = write_node(spool, job, f"n{number}", seconds, GPUS, rows=False)
            os.link(samples, folder / "samples.csv.gz")
    for form in ("parquet", "csv"):
        out, found = root / f"out.{form}", []
        for job in (None, 1, 2):
            if job:
                found.append(gpuhooks(root, "export", job, "-o", out))
            else:
                found.append(run(sys.executable, "-c", COPY, f"{spool}/*/1/*/*.csv.gz", out))
            out.unlink()
        yield from rows_for(f"export of {count:,} rows to {form}", EXPORT_RATIO, *found)


def rows_for(what, limit, baseline, large, small):
    yield Row(what, large[0], baseline[0], limit, "s")
    yield Row("    its CPU time", large[1], baseline[1], float("inf"), "s")
    yield Row("    beside a tenth of the rows", large[0], small[0], GROWTH, "s")
    yield Row("    its memory, beside the limit", large[2], MIB, 1, "MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the export's rows")
    parser.add_argument("--only", choices=("import", "export"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root, found = Path(folder), []
        os.environ["XDG_STATE_HOME"] = folder
        found += imports(root, IMPORTED) if args.only != "export" else []
        found += exports(root, round(EXPORTED * args.scale)) if args.only != "import" else []
    return print_rows(found)


if __name__ == "__main__":
    sys.exit(main())
