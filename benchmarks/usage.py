"""Times `gpuhooks usage` over ten million job-node records: 500 nodes for 90 days, 45,000 files.

The baseline is a tenth of the records, in as many files, with no cache. Each question is timed
after one other has filled the cache, and today's files grow before every run.

The records are made up, each with four GPUs, in the lines that the hooks write. Ids rise with time.
One job in ten has two nodes, and one in a thousand is requeued and ends again a day later. One
record in a thousand has a second, later line. Ten million take 15 GB in the temporary folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
from measuring import Row, print_rows

from gpuhooks.analysis.usage.days import SETTLED_S
from gpuhooks.records import ledger
from support.ledgers import gpu_of, summary_of

NODES, DAYS, DAY = 500, 90, 86400
MODELS = ("NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB")
ALL = f"--since {DAYS + 1}d"
FIRST = f"usage --by user --sort unused {ALL}"
NODE = "node --since 7d"
QUESTIONS = (
    FIRST,
    f"usage --by account {ALL}",
    f"usage --by month,model,profile {ALL}",
    f"usage --by job -n 20 {ALL}",
    "usage --by user --since 80d",
    "usage --by account,user --since 60d --until 30d",
)
# Whole numbers, with their unit as an exponent, are printed several times as fast as fractions.
FIGURES = {
    "job_id": ('"{}"', "job"), "attempt": ("{}", "again"), "started_at": ("{}e-3", "ended - ms"),
    "duration_s": ("{}e-3", "ms"), "user": ('"user{}"', "who"), "account": ('"lab{}"', "who // 9"),
    "node_count": ("{}", "if(is_wide, '2', 'null')"), "elapsed_s": ("{}", "ms // 1000"),
    "qos": ('"{}"', "if(ms > 5000000, 'long', 'normal')"),
    "submitted_at": ("{}", "(ended - ms) // 1000 - 60"), "slurm_end": ("{}", "ended // 1000"),
    "slurm_start": ("{}", "(ended - ms) // 1000"), "gpu_s": ("{}e-3", "4 * ms"),
    "measured_s": ("{}e-3", "4 * ms"), "unused_s": ("{}e-3", "4 * ms * (1000 - used) // 1000"),
    "wasted_s": ("{}e-3", "ms * (1000 - used) // 1000"), "util_pct": ("{}e-1", "used"),
    "energy_j": ("{}e-3", "4 * ms * if(is_eco, 300, 400)"), "given_cpu_s": ("{}e-3", "32 * ms"),
    "gpu_memory_pct": ("{}e-1", "200 + used * 7 // 10"), "given_mib": ("{}", "256000"),
    "cpu_s": ("{}e-3", "16 * ms * used // 1000"), "peak_mib": ("{}", "hash(line) % 200000"),
    "profile": ('"{}"', "if(is_eco, 'eco', '(none)')"), "written_at": ("{}e-3", "ended + later"),
    "clock": ('"{}"', "if(is_eco, '1320', 'unlocked')"),
}  # fmt: skip


class Ledger:
    def __init__(self, folder, count):
        self.folder, self.per_file = folder / "ledger", max(1, -(-count // (NODES * DAYS)))
        self.records = self.per_file * NODES * DAYS
        self.env = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache")}
        self.first_day = int(time.time() // DAY) - DAYS + 1
        with (
            duckdb.connect(config={"threads": 1}) as self._db,
            ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
        ):
            self.hours = sum(pool.map(self._write_node, range(NODES)))
        self.jobs_added = 0
        time.sleep(SETTLED_S)

    def _write_node(self, number):
        """Return the GPU-hours written."""
        (folder := self.folder / (node := f"n{number}")).mkdir(parents=True)
        gpus = [gpu_of(node, at, wasted=0.2, name=MODELS[number // 2 % 2]) for at in range(4)]
        entry = ledger.entry_for(summary_of(0, gpus, node=node))
        rest = f',"gpus":{json.dumps(entry.pop("gpus"), separators=(",", ":"))}}}\n'.encode()
        fixed = {name: value for name, value in entry.items() if name not in FIGURES}
        parts = [f"'{json.dumps(fixed, separators=(',', ':'))[:-1]}'"]
        for name, (form, sql) in FIGURES.items():
            before, after = form.split("{}")
            parts.append(f"""',"{name}":{before}', {sql}, '{after}'""")
        per_file, a_day, hours = self.per_file, self.per_file * NODES, 0
        with self._db.cursor() as db:
            days = db.execute(f"""
                WITH drawn AS (
                    SELECT range AS turn, turn * {NODES} + {number} AS line,
                        turn // {per_file} AS day, hash(turn, {number // 2}) % 19 < 2 AS is_wide,
                        line - if(is_wide, {number % 2}, 0) AS first_line,
                        (day > 0 AND hash(first_line, 'again') % 1000 = 0)::INTEGER AS again,
                        first_line - again * {a_day} AS job,
                        (hash(job, 'who') % 800)::BIGINT AS who, hash(job, 'eco') % 5 = 0 AS is_eco,
                        60000 + (hash(first_line, 'ms') % 6940000)::BIGINT AS ms,
                        (hash(line, 'use') % 1000)::BIGINT * (who % 10 + 1) // 10 AS used,
                        ({self.first_day} + day)::BIGINT * {DAY * 1000}
                            + first_line % {a_day} * {DAY * 1000} // {a_day} AS ended
                    FROM range({per_file * DAYS})
                )
                SELECT day, encode(string_agg(concat({", ".join(parts)}), chr(10)) || chr(10)),
                    sum(if(later = 0, 4 * ms, 0)) / 3.6e6
                FROM (SELECT *, unnest(if(line % 1000 = 7, [0, 1], [0])) AS later FROM drawn)
                GROUP BY day
            """).fetchall()
        for day, heads, its_hours in days:
            path = folder / ledger.file_name((self.first_day + day) * DAY)
            path.write_bytes(heads.replace(b"\n", rest))
            hours += its_hours
        return hours

    def grow(self):
        """A job of one GPU-hour ends on each node."""
        for number in range(NODES):
            self.jobs_added += 1
            job, node = self.records + self.jobs_added, f"n{number}"
            entry = ledger.entry_for(summary_of(job, [gpu_of(node, 0)], node=node))
            with open(self.folder / node / ledger.file_name(time.time()), "a") as file:
                file.write(json.dumps(entry, separators=(",", ":")) + "\n")
        self.hours += NODES

    def ask(self, question):
        """Return the seconds and the MiB that it took."""
        argv = [sys.executable, "-m", "gpuhooks", *question.split(), "--ledger", self.folder]
        start = time.perf_counter()
        with subprocess.Popen([*argv, "--json"], stdout=subprocess.PIPE, env=self.env) as child:
            output = child.stdout.read()
            used = os.wait4(child.pid, 0)[2]
        seconds, answer = time.perf_counter() - start, json.loads(output)
        if question.startswith("node"):
            assert len(answer["gpus"]) == 4 * NODES
        elif ALL in question:
            assert abs(answer["total"]["gpu_hours"] / self.hours - 1) < 1e-9
        cpu_s, mib = used.ru_utime + used.ru_stime, used.ru_maxrss / 1024
        figures = f"{seconds:5.1f} s, {cpu_s:5.1f} s of CPU, {mib:5,.0f} MiB"
        print(f"{self.records:>10,}  {question:56}{figures}", flush=True)
        return seconds, mib

    def ask_again(self, question):
        self.grow()
        return self.ask(question)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        small = Ledger(Path(name), args.records // 10)
        baseline, baseline_mib = min(small.ask(f"{FIRST} --no-cache") for _ in range(2))
        filling, _ = small.ask(FIRST)
        again, _ = small.ask_again(FIRST)
        small_node, _ = small.ask(f"{NODE} --no-cache")
    with tempfile.TemporaryDirectory() as name:
        large = Ledger(Path(name), 10 * small.records)
        large_filling, filling_mib = large.ask(FIRST)
        runs = {question: large.ask_again(question) for question in QUESTIONS}
        size = sum(path.stat().st_size for path in Path(name).glob("cache/*/*/*"))
        print(f"The cache has {size / 2**20:,.0f} MiB")
        node, _ = large.ask(f"{NODE} --no-cache")
        large.ask(NODE)
        node_again, _ = large.ask_again(NODE)
    mib = max(filling_mib, *(its for _, its in runs.values()))
    return print_rows([
        *(Row(question, seconds, baseline, 1, "s") for question, (seconds, _) in runs.items()),
        Row("usage, the most memory", mib, baseline_mib, 1.5, "MiB"),
        Row("usage, ten times the records, the first time", large_filling, filling, 12, "s"),
        Row("usage, ten times the records, again", runs[FIRST][0], again, 12, "s"),
        Row("node, ten times the records, with no cache", node, small_node, 12, "s"),
        Row("node on a week, again, beside no cache", node_again, node, 1, "s"),
    ])  # fmt: skip


if __name__ == "__main__":
    sys.exit(main())
