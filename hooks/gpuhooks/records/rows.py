"""samples.csv and processes.csv: rows that reach the disk at once, within a size limit."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping, Sequence

from gpuhooks.system import files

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


class RowFile:
    def __init__(self, folder: str, name: str, readers: files.Readers, max_bytes: int) -> None:
        self._path = os.path.join(folder, name)
        self._columns = COLUMNS[name]
        self._readers = readers
        self._max_bytes = min(max_bytes, MAX_BYTES)
        self._fd: int | None = None
        self._size = 0
        self._ticks = self._counter_due = 0
        self.thinned = False

    def append(self, lines: str) -> None:
        """Write one tick's rows, unless the file is so full that this tick is thinned out."""
        try:
            if self._fd is None:
                self._fd = files.open_to_append(self._path, self._readers)
                self._size = os.fstat(self._fd).st_size
            if not self._size:
                self._write(self._fd, f"{FORMAT_LINE}{','.join(self._columns)}\n".encode())
            self._ticks += 1
            if self._ticks % self._stride() == 0 or self._has_a_wanted_counter(lines):
                data = lines.encode()
                if self._size + len(data) <= self._max_bytes:
                    self._write(self._fd, data)
                    return
            self.thinned = True
        except OSError:
            self.close()
            raise

    def _stride(self) -> int:
        # Each halving of the room left quarters the rate, so each lasts twice as long.
        halvings = (self._max_bytes // max(1, self._max_bytes - self._size)).bit_length() - 1
        return 1 << 2 * max(0, halvings)

    def _has_a_wanted_counter(self, lines: str) -> bool:
        """Phases are measured between the counter's readings, so those are the last rows to go."""
        if self._columns[-1] != "energy_mj" or self._ticks < self._counter_due:
            return False
        if found := lines.count(",\n") < lines.count("\n"):
            self._counter_due = self._ticks + self._stride()
        return found

    def _write(self, fd: int, data: bytes) -> None:
        if os.write(fd, data) < len(data):
            os.ftruncate(fd, self._size)  # half a row would read as a wrong number
            raise OSError(f"no room for {self._path}")
        self._size += len(data)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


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


def plain_bytes(folder: str) -> int:
    paths = (os.path.join(folder, name) for name in COLUMNS)
    return sum(os.path.getsize(path) for path in paths if os.path.exists(path))


def compress(folder: str, readers: files.Readers) -> None:
    import gzip

    hole = bytes(2**20)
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
            is_users = os.fstat(plain.fileno()).st_uid != os.geteuid()
            while block := plain.read(len(hole)):
                if is_users and block == hole:  # with no ACLs they could add terabytes of it
                    break
                packed.write(block)
        os.unlink(path)
