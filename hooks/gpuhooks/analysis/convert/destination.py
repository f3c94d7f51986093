"""Where, and in which format, `export` and `import` write their rows."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuhooks.analysis.convert import dmon_text, writers
from gpuhooks.analysis.convert.table import Table
from gpuhooks.system.errors import InputError
from gpuhooks.system.output import replacing
from gpuhooks.system.text import printable

FORMATS = ("csv", "dmon", "sqlite", "parquet")
_BY_ENDING = {
    ".csv": "csv", ".dmon": "dmon", ".txt": "dmon", ".log": "dmon", ".parquet": "parquet",
    ".db": "sqlite", ".sqlite": "sqlite", ".sqlite3": "sqlite",
}  # fmt: skip


@dataclass(frozen=True)
class Destination:
    path: str  # A dash is standard output.
    format: str
    # These two are for SQLite alone.
    append: bool = False
    table: str | None = None

    @property
    def scratch(self) -> str | None:
        """A folder for temporary files as large as the output, or None for the usual one."""
        path = self.path
        folder = os.path.dirname(os.path.realpath(path))
        is_plain = path != "-" and (os.path.isfile(path) or not os.path.exists(path))
        return folder if is_plain and os.access(folder, os.W_OK) else None

    def write(self, table: Table, warn: Callable[[str], None]) -> None:
        if self.format == "sqlite":
            self.write_database([table], warn)
            return
        with replacing(self.path) as file:
            if self.format == "parquet":
                writers.write_parquet(table, file, self.scratch)
            elif self.format == "dmon" and table.run_keys:
                writers.write_text(table, file)
            elif self.format == "dmon":
                dmon_text.write(table, file)
            else:
                writers.write_csv(table, file)

    def write_database(self, tables: Sequence[Table], warn: Callable[[str], None]) -> None:
        """Of several tables, `table` is the first part of each name."""
        prefix = f"{self.table}_" if self.table else ""
        named = {prefix + table.name: table for table in tables}
        if self.table and len(tables) == 1:
            named = {self.table: tables[0]}
        if count := writers.write_sqlite(named, self.path, self.append):
            warn(f"{count:,} rows of the same runs were there already, and are replaced")


def choose(path: str, form: str | None, append: bool, table: str | None) -> Destination:
    """Settle the format, and refuse what can't work before any row is read."""
    for_sqlite = append or table is not None
    form = form or _format_of(path, for_sqlite)
    if form != "sqlite" and for_sqlite:
        raise InputError("--append and --table are for --format sqlite")
    if table is not None and not (table and table.isprintable()):
        raise InputError("--table needs a name of printable characters")
    needs_file = form == "sqlite" or (form == "parquet" and sys.stdout.isatty())
    if needs_file and path == "-":
        raise InputError(f"--format {form} needs a file: add -o FILE")
    return Destination(path, form, append, table)


def _format_of(path: str, for_sqlite: bool) -> str:
    if named := _BY_ENDING.get(os.path.splitext(path)[1].lower()):
        return named
    if for_sqlite:
        return "sqlite"
    if path == "-":
        return "csv"
    name = printable(path)
    raise InputError(f"{name} names no format: add --format csv, dmon, sqlite or parquet")
