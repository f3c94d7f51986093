"""Rows that pass in bulk come out as they do one by one, and the same input is refused."""

import gzip
import random
import time

import pytest

from gpuhooks.analysis.convert import dmon, dmon_rows, record_rows
from gpuhooks.cli.main import main
from gpuhooks.records import row_reader, rows
from support.depth import IS_LONG
from support.synthetic import START, write_node

SEEDS = range(600 if IS_LONG else 60)
ODD_CELLS = (
    "", "-", "007", "00.5", "1.50", "1.0", "0.0000", "0.00001", "1.", ".5", "1e3", "-5", "+5",
    " 5", "1_0", "nan", "N/A", "=1+1", " =1", "@a", "a.10", '"a,b"', '"', "é", "٣", "1,2", "1.980",
    "9" * 12 + ".1234", "9" * 19, "0", "0000000000", "9999999999", "\0", "\x0c", "5\r", ";", "#",
    "23:59:60", "24:00:00", "20260230", "a" * 70_000,
)  # fmt: skip


@pytest.fixture
def both_ways(tmp_path, monkeypatch, capsys):
    """Assert that a command gives the same with and without bulk. Return its exit status."""
    import duckdb  # not at collection: it crashes on the matrix's emulated CPU

    monkeypatch.chdir(tmp_path)

    def outcome(arguments, form):
        (path := tmp_path / f"out.{form}").unlink(missing_ok=True)
        status = main([*map(str, arguments), "-o", path.name, "--root", str(tmp_path / "root")])
        written = path.read_bytes() if path.exists() else None
        if written and form == "parquet":
            table = duckdb.sql(f"FROM '{path}'")
            written = table.columns, table.types, table.fetchall()
        return status, capsys.readouterr(), written

    def compare(*arguments, form):
        in_bulk = outcome(arguments, form)
        with monkeypatch.context() as patch:
            patch.setattr(dmon.Reader, "rows_and_blocks", dmon.Reader.rows)
            patch.setattr(dmon_rows.DmonRows, "write_early", lambda *_: False)
            patch.setattr(rows, "read_in_bulk", lambda folder, name, _: rows.read(folder, name))
            assert in_bulk == outcome(arguments, form)
        return in_bulk[0]

    return compare


def spoiled(chance, table, separator, odd_lines):
    for _ in range(chance.choice((0, 1, 1, 3))):
        cells = chance.choice(table)
        cells[chance.randrange(len(cells))] = chance.choice(ODD_CELLS)
    lines = [separator.join(cells) + "\n" for cells in table]
    for _ in range(chance.choice((0, 0, 2))):
        lines.insert(chance.randrange(len(lines) + 1), chance.choice(odd_lines))
    text = "".join(lines)
    return text[: -chance.randrange(1, 9)] if chance.random() < 0.2 else text


def record_text(chance, name):
    def cell(column, second):
        if column == "time":
            return f"{START + second + chance.choice((0, 0.1, 0.25, 0.125)):.3f}"
        if column == "gpu":
            return chance.choice(("", *(f"GPU-n1-{index:032x}" for index in range(3))))
        if column in ("user", "name"):
            return chance.choice(("ada", "python3.11", "pt_main thread"))
        whole = column in ("pid", "event_reasons", "energy_mj") or chance.random() < 0.5
        return str(
            chance.choice(("", chance.randrange(900) if whole else chance.randrange(900) / 8))
        )

    columns = list(rows.COLUMNS[name])
    if chance.random() < 0.1:
        chance.shuffle(columns)
    table = [[cell(column, second) for column in columns] for second in range(30)]
    odd_lines = ("\n", "# a remark\n", f"{START},1\n", "," * 300 + "\n")
    return f"{rows.FORMAT_LINE}{','.join(columns)}\n{spoiled(chance, table, ',', odd_lines)}"


def test_an_export_is_the_same(both_ways, tmp_path, monkeypatch):
    monkeypatch.setattr(row_reader, "_BULK_BLOCK", 400)
    spool, statuses = tmp_path / "root/var/spool/gpuhooks", []
    folder = write_node(spool, 7, "n1", name='=a,"b"', rows=False)
    for seed in SEEDS:
        chance = random.Random(seed)
        name = chance.choice(list(rows.COLUMNS))
        packed = gzip.compress(record_text(chance, name).encode())
        (folder / f"{name}.gz").write_bytes(packed[: -9 if seed % 10 == 9 else None])
        option, form = f"--{name.removesuffix('.csv')}", "csv" if seed % 6 else "parquet"
        statuses.append(both_ways("export", 7, option, form=form))
    assert min(statuses.count(0), statuses.count(1)) > len(SEEDS) / 4


def log_text(chance):
    """Some logs pass midnight, or the end of summer time."""
    stamps = chance.choice(([], ["time"], ["date", "time"], ["date", "time"]))
    separator, gpus = chance.choice(("    ", "    ", ", ")), chance.choice((1, 2, 3))
    now = chance.choice((START, START + 12 * 3600 - 20, 1_792_890_000 - 20))
    steps, text = chance.choice(((1,), (1, 1, 1, 0, 2), (45,), (1, 1, 1, 1, -5, 4000))), ""
    for _ in range(chance.choice((1, 1, 2))):
        names = chance.sample(["pwr", "sm", "fb", "temp", "gtemp", "elapsed_s"], 3)
        names = ["pwr", "sm", "fb"] if chance.random() < 0.5 else names
        header, table = "#" + separator.join([*stamps, "gpu", *names]) + "\n", []
        for _ in range(40):
            now += chance.choice(steps)
            stamp = time.strftime("%Y%m%d %H:%M:%S", time.localtime(now)).split()[2 - len(stamps) :]
            for gpu in range(gpus):
                cells = (chance.choice(("-", "0", str(chance.randrange(700)))) for _ in names)
                table += [[*stamp, str(gpu), *cells]] * (chance.random() < 0.98)
        odd_lines = (header, header, "\n", "^C\n", "Unable to read\n", f"{dmon.SIMULATED}\n")
        text += header + spoiled(chance, table, separator, odd_lines)
    return text


def test_an_import_is_the_same(both_ways, tmp_path, monkeypatch):
    monkeypatch.setattr(dmon, "BLOCK_LINES", 12)
    options = ([], [], ["--start=2026-10-24T23:00"], ["--interval=300ms"])
    statuses = []
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "GMT0BST,M3.5.0/1,M10.5.0")
            time.tzset()
            for seed in SEEDS:
                chance = random.Random(seed)
                (tmp_path / "=log").write_text(log_text(chance))
                form = ("parquet", "csv", "dmon", "csv", "csv")[seed % 5]
                statuses.append(
                    both_ways("import", "=log", "--json", *chance.choice(options), form=form)
                )
    finally:
        time.tzset()
    assert min(statuses.count(0), statuses.count(2)) > len(SEEDS) / 4


def test_a_column_that_comes_late_reaches_the_parquet_file(both_ways, tmp_path):
    text = "# gpu pwr\n" + "0 100\n" * 3000 + "# gpu pwr sm\n0 100 5\n"
    (tmp_path / "log").write_text(text)
    assert both_ways("import", "log", form="parquet") == 0


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_plain_rows_do_not_go_through_python_one_by_one(cli, tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    write_node(tmp_path / "root/var/spool/gpuhooks", 7, "n1", seconds=2500, gpus=4)
    cli("export", 7, "-o", "log.dmon")
    head, units, *lines, _ = (tmp_path / "log.dmon").read_text().splitlines(keepends=True)
    pages = (head + units + "".join(lines[at : at + 40]) for at in range(0, len(lines), 40))
    (tmp_path / "log.dmon").write_text("".join(pages))
    cells, taken, take = [], [], dmon.Reader._take
    monkeypatch.setitem(record_rows._READERS, "REAL", cells.append)
    monkeypatch.setattr(dmon.Reader, "_take", lambda *its: taken.append(1) or take(*its))
    cli("export", 7, "-o", f"all.{form}")
    assert "2500" in cli("import", "log.dmon", "-o", f"log.{form}").out
    assert (cells, len(taken)) == ([], dmon.BLOCK_LINES)
