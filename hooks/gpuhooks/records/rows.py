"""samples.csv and processes.csv: rows that reach the disk at once, within a size limit."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING

from gpuhooks.system import files
from gpuhooks.system.errors import Failure

if TYPE_CHECKING:
    from gpuhooks.records.thinning import Rewrite

FORMAT_LINE = "# gpuhooks format 1\n"
SAMPLES, PROCESSES = "samples.csv", "processes.csv"
COLUMNS = {
    SAMPLES: (
        "time", "elapsed_s", "gpu", "power_w", "gpu_temp_c", "mem_temp_c", "util_pct",
        "mem_util_pct", "enc_pct", "dec_pct", "jpg_pct", "ofa_pct", "mem_clock_mhz",
        "sm_clock_mhz", "memory_used_mib", "event_reasons", "sm_active_pct", "tensor_active_pct",
        "dram_active_pct", "energy_mj",
    ),
    PROCESSES: (
        "time", "elapsed_s", "pid", "user", "name", "cpu_pct", "rss_mib", "gpu",
        "gpu_memory_mib", "gpu_util_pct",
    ),
}  # fmt: skip
MAX_BYTES = 4 * 2**30  # of one file, whatever the config allows
_VALUES = COLUMNS[SAMPLES][3:-1]
# Parts of a file's limit. It may also gain the 0.02 between the first two while it is copied.
_THIN_AT, _THINNED_BY, _THIN_TO = 0.6, 0.62, 0.36
_LEAST_STEP, _MOST_STEP = 2**15, 2**18  # bytes that are thinned in one tick
_PAUSE_TICKS = 600
_MOST_SPACING_S = 2**24


class RowFile:
    """Every tick is written. As the file fills up, `thin` replaces it with a sparser one."""

    def __init__(
        self,
        folder: str,
        name: str,
        readers: files.Readers,
        max_bytes: int,
        interval_s: float,
        spacing_s: float | None = None,
    ) -> None:
        """`spacing_s` is that to which an earlier sampler has thinned the file."""
        self._path = os.path.join(folder, name)
        self._columns, self._head = COLUMNS[name], _head(name)
        self._readers = readers
        self._max_bytes = min(max_bytes, MAX_BYTES)
        self._fd: int | None = None
        self._size = self._tick_bytes = self._pause_ticks = 0
        self._rewrite: Rewrite | None = None
        self._next_spacing_s = spacing_s or 2 * interval_s
        self.spacing_s, self.thinned = spacing_s, False

    def append(self, lines: str) -> bool:
        """Write one tick's rows. Return whether the limit left room for them."""
        data = lines.encode()
        try:
            if self._fd is None:
                self._fd = files.open_to_append(self._path, self._readers)
                self._size = os.fstat(self._fd).st_size
            if not self._size:
                self._write(self._fd, self._head)
            self._tick_bytes = len(data)
            # An earlier release, a disk with no room for the copy or a tiny limit can fill it up.
            if has_room := self._size + len(data) <= self._max_bytes:
                self._write(self._fd, data)
            else:
                self.thinned = True
            return has_room
        except OSError:
            self.close()
            raise

    def thin(self) -> None:
        """Do a tick's share of the work, if the file is full enough for that."""
        if self._fd is None or self._size <= _THIN_AT * self._max_bytes:
            return
        self._pause_ticks -= 1
        if self._pause_ticks > 0:
            return
        try:
            self._advance(self._fd)
        except OSError:
            self._end_rewrite()
            self._pause_ticks = _PAUSE_TICKS
            raise

    def _advance(self, fd: int) -> None:
        from gpuhooks.records import thinning  # few jobs get this far

        if not self._rewrite:
            thinner = thinning.Thinner(self._columns, self._next_spacing_s)
            self._rewrite = thinning.Rewrite(self._path, self._head, thinner, self._size)
        rewrite, left = self._rewrite, self._size - self._rewrite.done
        # It must be through before the file and its copy together pass the limit.
        room = max(1, (_THINNED_BY * self._max_bytes - self._size) / 2)
        step = min(max(_LEAST_STEP, int(self._tick_bytes * (2 + left / room))), _MOST_STEP)
        step = max(step, 4 * self._tick_bytes)
        if not rewrite.advance(fd, step, int(_THIN_TO * self._max_bytes)):
            self._end_rewrite()
            if self._next_spacing_s < _MOST_SPACING_S:
                self._next_spacing_s *= 2
            else:  # The limit is too small for even a few ticks.
                self._pause_ticks = _PAUSE_TICKS
        elif rewrite.done >= self._size:
            rewrite.finish(self._readers)
            self.spacing_s, self.thinned = self._next_spacing_s, True
            self.close()

    def _end_rewrite(self) -> None:
        if self._rewrite:
            self._rewrite.close()
            self._rewrite = None

    def _write(self, fd: int, data: bytes) -> None:
        if os.write(fd, data) < len(data):
            os.ftruncate(fd, self._size)  # half a row would read as a wrong number
            raise OSError(f"no room for {self._path}")
        self._size += len(data)

    def close(self) -> None:
        self._end_rewrite()
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


def _head(name: str) -> bytes:
    return f"{FORMAT_LINE}{','.join(COLUMNS[name])}\n".encode()


def safe_cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip()[:1] in ("=", "+", "-", "@"):
        return f"\\x{ord(value[0]):02x}{value[1:]}"  # a spreadsheet would run it as a formula
    return value


def cell(text: str) -> str:
    """Printable text from a job, as one cell."""
    text = str(safe_cell(text))
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text


@functools.lru_cache(4096)  # most readings repeat
def number(text: str) -> int | float:
    """Raise ValueError for anything that SQLite and Parquet can't hold as a number."""
    value = int(text) if text.isdecimal() else float(text)
    if not -(2**63) < value < 2**63:  # NaN fails this too
        raise ValueError(text)
    return value


def sample_cells(uuid: str, values: Mapping[str, float | None], energy_mj: int | None) -> str:
    """A row of samples.csv, from its third column on."""
    cells = [*map(values.get, _VALUES), energy_mj]
    return f"{uuid},{','.join(map(str, cells)).replace('None', '')}"


def read(
    folder: str,
    name: str,
    first_lines: int | None = None,
    near: Sequence[tuple[float, float]] | None = None,
) -> Iterator[dict[str, str]]:
    """A record's whole rows, whether it is running or closed. An empty cell is unknown.

    `near` has windows of `elapsed_s`, in order and apart. Outside them most rows are passed over.
    """
    from gpuhooks.records import row_reader  # the sampler only writes

    return row_reader.read(os.path.join(folder, name), MAX_BYTES, first_lines, near)


def read_in_bulk(
    folder: str, name: str, bulk: Callable[[list[str], str], bytes | None]
) -> Iterator[dict[str, str] | bytes]:
    from gpuhooks.records import row_reader

    return row_reader.read_in_bulk(os.path.join(folder, name), MAX_BYTES, bulk)


def plain_bytes(folder: str) -> int:
    paths = (os.path.join(folder, name) for name in COLUMNS)
    return sum(os.path.getsize(path) for path in paths if os.path.exists(path))


def compress(folder: str, readers: files.Readers) -> None:
    import gzip

    for name in COLUMNS:
        path = os.path.join(folder, name)
        if not os.path.exists(path):
            continue
        files.remove_unfinished(folder, name)
        with (
            open(path, "rb") as plain,
            files.replacing(path + ".gz", readers, sync=True) as fd,
            open(fd, "wb", closefd=False) as out,
            gzip.GzipFile(name, "wb", 6, out) as packed,
        ):
            spacing_s = _spacing_s(folder, name)
            packed.writelines(_thinned(plain, name, spacing_s) if spacing_s else _blocks(plain))
        os.unlink(path)


def _spacing_s(folder: str, name: str) -> float | None:
    from gpuhooks.records import store

    try:
        totals = store.load(folder).totals
    except Failure:  # The rows are still worth packing.
        return None
    return totals.row_spacing_s.get(name) if totals else None


def _blocks(plain: IO[bytes]) -> Iterator[bytes]:
    hole, is_users = bytes(2**20), os.fstat(plain.fileno()).st_uid != os.geteuid()
    while block := plain.read(len(hole)):
        if is_users and block == hole:  # with no ACLs they could add terabytes of it
            break
        yield block + plain.readline(2**16)


def _thinned(plain: IO[bytes], name: str, spacing_s: float) -> Iterator[bytes]:
    """The rows since the sampler last thinned the file get the spacing of all the others."""
    from gpuhooks.records.thinning import Thinner

    thinner = Thinner(COLUMNS[name], spacing_s)
    yield _head(name)
    for block in _blocks(plain):
        yield thinner.add(block.splitlines(keepends=True))
    yield thinner.flush()
