"""The rows of jobs' records, each with its job, node and GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from gpuhooks.analysis.convert import csv_text
from gpuhooks.analysis.convert.plain_rows import PlainRows
from gpuhooks.analysis.convert.table import FROM_DMON, INTEGER, REAL, TEXT, Cell, Part, Table
from gpuhooks.analysis.report.nodes import natural
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import rows, thinning
from gpuhooks.records.rows import number
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_LEADING = {
    "cluster": TEXT, "job_id": TEXT, "array_job_id": TEXT, "array_task_id": TEXT,
    "attempt": INTEGER, "job_name": TEXT, "simulated": INTEGER, "node": TEXT, "nvml_index": INTEGER,
}  # fmt: skip
_TYPES = {
    "gpu": TEXT, "user": TEXT, "name": TEXT,
    "pid": INTEGER, "event_reasons": INTEGER, "energy_mj": INTEGER,
}  # fmt: skip
_READERS: dict[str, Callable[[str], Cell]] = {
    TEXT: str,
    REAL: number,
    INTEGER: lambda text: int(number(text)),
}
_GPM = ("sm_active_pct", "tensor_active_pct", "dram_active_pct")
_LAST_TIME = 2**33

Record = tuple[Run, Summary]


def records_of(runs: Sequence[Run]) -> list[Record]:
    return [
        (run, node) for run in runs for node in sorted(run.nodes, key=lambda n: natural(n.node))
    ]


def first_numbers(records: Sequence[Record]) -> dict[str, int]:
    """dmon's text has no column for the node, so in one file each node's GPUs get new numbers."""
    names = sorted({node.node for _, node in records}, key=natural)
    most = 1 + max((gpu.nvml_index for _, node in records for gpu in node.gpus), default=0)
    return {name: at * most for at, name in enumerate(names)}


def table_of(
    records: Sequence[Record],
    name: str,
    warn: Callable[[str], None],
    numbers: dict[str, int],
) -> Table:
    """`name` is that of the records' file. Only dmon's text has `numbers`."""
    columns = {column: _TYPES.get(column, REAL) for column in rows.COLUMNS[name]}
    seen = (gpu for _, node in records if node.totals for gpu in node.totals.gpus.values())
    has_gpm = any(column in gpu.stats for gpu in seen for column in _GPM)
    readings = [column for column in FROM_DMON.values() if has_gpm or column not in _GPM]

    def parts(plain: PlainRows | None) -> Iterator[Part]:
        for run, node in records:
            yield from _rows(run, node, name, columns, numbers.get(node.node), warn, plain)

    def in_bulk(is_final: bool) -> Iterator[Part]:
        return parts(PlainRows(columns, is_final))

    for_dmon = ["time", "nvml_index", *readings] if name == rows.SAMPLES else []
    table = name.removesuffix(".csv")
    return Table(table, _LEADING | columns, parts(None), for_dmon, in_bulk=in_bulk)


def _rows(
    run: Run,
    node: Summary,
    name: str,
    columns: dict[str, str],
    first_number: int | None,
    warn: Callable[[str], None],
    plain: PlainRows | None,
) -> Iterator[Part]:
    texts = (node.cluster, node.job_id, *run.array_ids, run.name, node.node)
    cluster, job, array, task, job_name, node_name = (text and printable(text) for text in texts)
    constant = [cluster, job, array, task, node.attempt, job_name, int(node.simulated), node_name]
    index = {gpu.uuid: (first_number or 0) + gpu.nvml_index for gpu in node.gpus}
    readers = [(column, _READERS[kind]) for column, kind in columns.items()]
    folder, count = run.folders[node.node], 0
    spacing_s = node.totals.row_spacing_s.get(name, 0) if node.totals else 0
    found: Iterator[dict[str, str] | bytes] = rows.read(folder, name)
    # Each line of dmon's text is taken to stand for the time until the next.
    if is_even := first_number is not None and spacing_s > 0:
        found = thinning.without_peaks(rows.read(folder, name), spacing_s)
    elif plain:

        @functools.lru_cache(512)
        def start(uuid: bytes) -> bytes:
            return csv_text.start([*constant, index.get(uuid.decode())], plain.is_final)

        found = rows.read_in_bulk(folder, name, functools.partial(plain.as_csv, start))
    for row in found:
        if isinstance(row, bytes):
            count += row.count(b"\n")
            yield row
            continue
        count += 1
        try:
            cells = [read(text) if (text := row.get(column)) else None for column, read in readers]
            if not 0 < float(row.get("time", "")) < _LAST_TIME:
                raise ValueError(row["time"])
        except ValueError as error:
            why = printable(str(error), 80)
            raise Failure(f"{printable(folder)}/{name} is damaged in row {count}: {why}") from None
        yield [*constant, index.get(row.get("gpu", "")), *cells]
    where = f"job {job} on {node_name}"
    if node.state == RUNNING:
        rest = "these are its rows so far" if count else "its rows reach the archive at its end"
        warn(f"{where} is running: {rest}")
    elif not count:
        warn(f"{where} has no rows in {name}")
    if count and spacing_s:
        peaks = "are left out" if is_even else "are kept, and raise a plain mean"
        warn(f"{where}: rows were thinned to one in {spacing_s:g} s; the peaks between {peaks}")
    elif count and node.totals and node.totals.thinned and not node.totals.row_spacing_s:
        warn(f"{where}: rows were thinned to stay within the size limit")
    if node.totals and node.totals.rows_lost:
        warn(f"{where}: {node.totals.rows_lost:,} rows could not be written")
