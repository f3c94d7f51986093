"""The live screen. Importing this needs rich."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gpuhooks.admin.top.sight import Sight, Source
from gpuhooks.analysis.top import page
from gpuhooks.analysis.top.model import View
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.text import printable

_LOOK_EVERY_S, _DRAW_EVERY_S, _SLOW_S = 4.0, 2.0, 10.0
_LEAST_CELLS = 5  # of a column that may be cut short


def watch(source: Source, sight: Sight, until_it_ends: bool) -> bool:
    """Return whether the job has ended. The screen goes on while a look hangs."""
    console, looking = Console(highlight=False), None
    looked_at, trouble = time.monotonic(), list[str]()
    was_seen = bool(sight.parts)
    # A plain `kill` must give the terminal back too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _keys() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            if looking is None and time.monotonic() >= looked_at + _LOOK_EVERY_S:
                looking, looked_at = Call(source.look), time.monotonic()
            if looking and looking.done(Deadline(0.5)):
                trouble = [f"The last look failed: {looking.error}"] if looking.error else []
                sight, looking = sight if trouble else looking.result(Deadline(0)), None
            elif looking and time.monotonic() > looked_at + _SLOW_S:
                trouble = ["The archive is not answering."]
            if until_it_ends and was_seen and not (sight.parts or sight.warnings):
                return True
            was_seen |= bool(sight.parts)
            view = sight.view()
            view.warnings[:0] = trouble
            live.update(drawn(view, console), refresh=True)
            if select.select(keys, [], [], _DRAW_EVERY_S)[0]:
                typed = os.read(keys[0], 100)
                if not typed or b"q" in typed.lower():
                    return False


@contextlib.contextmanager
def _keys() -> Iterator[list[int]]:
    if not sys.stdin.isatty():
        yield []
        return
    before = termios.tcgetattr(fd := sys.stdin.fileno())
    tty.setcbreak(fd)
    try:
        yield [fd]
    finally:
        with contextlib.suppress(termios.error):  # the terminal is gone
            termios.tcsetattr(fd, termios.TCSADRAIN, before)


def drawn(view: View, console: Console) -> RenderableType:
    """The remarks always have room, and the tables share the rest."""
    title = Text.assemble((page.heading(view), "bold"), ("   q quits", "dim"), no_wrap=True)
    remarks = [Text(remark, "yellow") for remark in page.remarks(view)]
    room = console.height - 1 - sum(len(line.wrap(console, console.width)) for line in remarks)
    tables, parts = page.tables(view), list["RenderableType"]([title, *remarks])
    for at, table in enumerate(tables):
        later = sum(min(len(other.rows) + 2, room // 3) for other in tables[at + 1 :])
        lines = max(1, room - later - 2)
        rows = table.rows if len(table.rows) <= lines else table.rows[: lines - 1]
        parts += [Text(), _grid(table, rows, console.width)]
        if more := len(table.rows) - len(rows):
            parts.append(Text(f"and {more:,} more", "dim"))
        room -= 2 + len(rows) + bool(more)
    return Group(*parts)


def _grid(table: page.Table, rows: list[page.Row], width: int) -> Table:
    """A narrow screen loses the last columns whole: a number that was cut short would mislead."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row.cells] for row in rows]
    grid = Table(box=None, padding=(0, 1, 0, 0), header_style="reverse")
    for at, column in enumerate(zip(table.heads, *cells)):
        needs = max(map(cell_len, column))
        if at in table.loose and width > _LEAST_CELLS:
            sharers = sum(other >= at for other in table.loose)
            needs = min(needs, max(_LEAST_CELLS, (width - 1) // sharers))
        if needs >= width:
            break
        width -= needs + 1
        grid.add_column(
            column[0], width=needs, no_wrap=True, justify="right" if at in table.right else "left"
        )
    for row, texts in zip(rows, cells):
        grid.add_row(*map(Text, texts[: len(grid.columns)]), style=row.style)
    return grid
