"""Times `report` and `jobs` with a job of 1,000 nodes, `top` on 500 nodes, and a large `prune`.

The records and snapshots are made up. Each command also runs on a tenth of its input.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import Row, interleaved, print_rows, timed

from support.crowds import write_old_records, write_snapshots, write_wide_job
from support.synthetic import write_node

SPOOL = "var/spool/gpuhooks"
GROWTH, REPORT_MIB = 12, 300


def gpuhooks(root, *arguments):
    return [sys.executable, "-m", "gpuhooks", *map(str, arguments), "--root", root]


def side_by_side(rounds, **commands):
    return interleaved(lambda _: {k: timed(argv, None) for k, argv in commands.items()}, rounds)


def measured(argv):
    """Seconds and peak MiB of one run."""
    start = time.perf_counter()
    child = subprocess.Popen(argv, stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    assert not child.returncode
    return time.perf_counter() - start, used.ru_maxrss / 1024


def wide_job(folder, scale):
    nodes = int(1000 * scale)
    shapes = {"wide": (nodes, 1000), "few": (nodes, 10), "tenth": (nodes // 10, 1000)}
    for name, shape in {**shapes, "one": (1, 1000)}.items():
        write_wide_job(folder / name / SPOOL, 1, *shape)
        for job in range(2, 21):
            write_node(folder / name / SPOOL, job, "n1", 3600, 4, rows=False)
    runs = [{name: measured(gpuhooks(folder / name, "report", 1)) for name in shapes} for _ in "ab"]
    (wide_s, mib), (few_s, _), (tenth_s, _) = (min(run[name] for run in runs) for name in shapes)
    yield Row(f"report, {nodes:,} nodes of 1,000 processes, to 10 each", wide_s, few_s, 1.5)
    yield Row("  its memory, to the limit", mib, REPORT_MIB, 1, "MiB")
    yield Row("  to a tenth of the nodes", wide_s, tenth_s, GROWTH)

    jobs = {name: gpuhooks(folder / name, "jobs") for name in ("wide", "tenth", "one")}
    first = {name: timed(argv, None) for name, argv in jobs.items()}
    again = side_by_side(5, wide=jobs["wide"], one=jobs["one"])
    yield Row("jobs with that job, again, to a one-node job", again["wide"], again["one"], 1.5)
    yield Row("  the first time, to the same", first["wide"], again["one"], 1.5)
    yield Row("  the first time, to a tenth of the nodes", first["wide"], first["tenth"], GROWTH)


def top(folder, scale):
    """Only root and the admins are shown the snapshots."""
    nodes, commands = int(500 * scale), {"python": [sys.executable, "-c", "pass"]}
    for name, count in (("top", nodes), ("tenth", nodes // 10)):
        (archive := folder / name).mkdir()
        (config := folder / f"{name}.yaml").write_text(
            f"version: 1\nadmin_group: '{os.getegid()}'\npaths: {{archive: {archive}}}\n"
        )
        commands[name] = gpuhooks(folder, "top", "--config", config)
        commands.setdefault("cat", ["cat", *write_snapshots(archive, count, 8)])
    shown = subprocess.run(commands["top"], capture_output=True, text=True, check=True).stdout
    assert shown.startswith(f"{8 * nodes} jobs"), shown[:200]
    took = side_by_side(7, **commands)
    what = f"top, {8 * nodes:,} jobs, to cat and Python's start"
    yield Row(what, took["top"], took["cat"] + took["python"], 10)
    yield Row("  to a tenth of the nodes", took["top"], took["tenth"], GROWTH)


def prune(folder, scale):
    records = int(100_000 * scale)
    write_old_records(folder / "all" / SPOOL, records)
    write_old_records(folder / "tenth" / SPOOL, records // 10)
    took = side_by_side(
        1,
        # The records share their files, which without this option du would have to remember.
        du=["du", "-s", "--count-links", folder / "all" / SPOOL],
        **{name: gpuhooks(folder / name, "prune", "--dry-run") for name in ("all", "tenth")},
    )
    yield Row(f"prune --dry-run, {records:,} records, to du", took["all"], took["du"], 3)
    yield Row("  to a tenth of the records", took["all"], took["tenth"], GROWTH)


def main():
    parts = {"report": wide_job, "top": top, "prune": prune}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--scale", type=float, default=1, help="of the inputs, as in 0.1")
    args, rows = parser.parse_args(), []
    for name in [args.only] if args.only else parts:
        folder = Path(tempfile.mkdtemp())
        # An installed package has its bytecode, whatever this checkout has.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        os.environ.update(XDG_STATE_HOME=str(folder), XDG_CACHE_HOME=str(folder))
        try:
            rows += parts[name](folder, args.scale)
        finally:
            shutil.rmtree(folder)
    return int(print_rows(rows))


if __name__ == "__main__":
    sys.exit(main())
