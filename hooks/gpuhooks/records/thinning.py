"""Which rows a long job keeps: a tick from each window of time, and the peaks between them.

Windows only ever double, so thinning rows twice leaves what thinning them once would.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence

from gpuhooks.system import files

_PEAKS = (
    "power_w", "gpu_temp_c", "mem_temp_c", "memory_used_mib", "cpu_pct", "rss_mib",
    "gpu_memory_mib",
)  # fmt: skip
_WINDOWS = 16  # in a stretch, of which each GPU's highest readings are kept
_MAX_HELD_BYTES = 2**20  # A stretch with more rows than this ends early.

_Line = tuple[int, bytes]  # with its place in the file


class _Stretch:
    """Of one GPU."""

    def __init__(self, peaks: int) -> None:
        self.ticks: dict[float, tuple[float, bool, list[_Line]]] = {}  # by window
        self.highest = [-1.0] * peaks
        self.peaks: dict[int, _Line] = {}


class Thinner:
    """Is given a file's lines in their order, and gives back those to keep, a little later."""

    def __init__(self, columns: Sequence[str], spacing_s: float) -> None:
        self._spacing_s, self._width = spacing_s, len(columns)
        # From the end, since a process's name may have commas.
        self._gpu_at = columns.index("gpu") - len(columns)
        self._peaks_at = [at - len(columns) for at, name in enumerate(columns) if name in _PEAKS]
        self._has_counter = columns[-1] == "energy_mj"
        self._gpus: dict[bytes, _Stretch] = {}
        self._stretch, self._count, self._held_bytes = 0.0, 0, 0

    def add(self, lines: Iterable[bytes]) -> bytes:
        kept = []
        for line in lines:
            cells = line[:-1].split(b",")
            try:
                at_s = float(cells[1])
                readings = [float(cells[at] or -1) for at in self._peaks_at]
            except (IndexError, ValueError):  # the header
                continue
            if len(cells) < self._width or line[-1:] != b"\n":  # A crash tore it.
                continue
            window = at_s // self._spacing_s
            if window // _WINDOWS != self._stretch or self._held_bytes > _MAX_HELD_BYTES:
                kept.append(self.flush())
                self._stretch = window // _WINDOWS
            self._weigh(line, cells, at_s, readings)
        return b"".join(kept)

    def _weigh(self, line: bytes, cells: list[bytes], at_s: float, readings: list[float]) -> None:
        self._count += 1
        if not (gpu := self._gpus.get(cells[self._gpu_at])):
            gpu = self._gpus[cells[self._gpu_at]] = _Stretch(len(readings))
        for at, reading in enumerate(readings):
            if reading > gpu.highest[at]:
                gpu.highest[at], gpu.peaks[at] = reading, (self._count, line)
        # Phases are measured between the counter's readings, so a tick with one comes first.
        window, is_counted = at_s // self._spacing_s, self._has_counter and bool(cells[-1])
        tick = gpu.ticks.get(window)
        if not tick or is_counted > tick[1]:
            tick = gpu.ticks[window] = at_s, is_counted, []
        if tick[0] == at_s:
            tick[2].append((self._count, line))
            self._held_bytes += len(line)

    def flush(self) -> bytes:
        kept: set[_Line] = set()
        for gpu in self._gpus.values():
            even = [line for _, _, lines in gpu.ticks.values() for line in lines]
            kept.update(even)
            for at, peak in gpu.peaks.items():
                cells = (line[:-1].split(b",")[self._peaks_at[at]] for _, line in even)
                if all(float(cell or -1) < gpu.highest[at] for cell in cells):
                    kept.add(peak)
        self._gpus, self._held_bytes = {}, 0
        return b"".join(line for _, line in sorted(kept))


def without_peaks(rows: Iterable[dict[str, str]], spacing_s: float) -> Iterator[dict[str, str]]:
    """The samples that stand for their windows. A peak stands only for its own moment."""
    chosen: dict[str | None, dict[str, str]] = {}
    now = None
    for row in rows:
        try:
            window = float(row.get("elapsed_s", "")) // spacing_s
        except ValueError:
            continue
        if window != now:
            yield from chosen.values()
            chosen, now = {}, window
        first = chosen.setdefault(row.get("gpu"), row)
        if row.get("energy_mj") and not first.get("energy_mj"):
            chosen[row.get("gpu")] = row
    yield from chosen.values()


class Rewrite:
    """A thinned copy of a file that still grows, made a little at a time beside it.

    The file is not touched until the copy is whole, and then one rename replaces it.
    """

    def __init__(self, path: str, head: bytes, thinner: Thinner, until: int) -> None:
        """What comes after the byte `until` stays whole, for a sampler that has to resume."""
        self._path, self._thinner, self._until = path, thinner, until
        folder, name = os.path.split(path)
        self._copy = os.path.join(folder, f".{name}.thinned")
        files.remove(self._copy)
        self._fd = os.open(self._copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._head = head
        self.done = self.size = 0  # bytes of the file, and of the copy

    def advance(self, source: int, step: int, limit: int) -> bool:
        """Read about `step` bytes more. Return False if the copy would pass `limit`."""
        if self.done < self._until:
            block = os.pread(source, min(step, self._until - self.done), self.done)
            block = block[: block.rfind(b"\n") + 1] or block
            self.done += len(block) or step  # Its user may have cut it short.
            data = self._thinner.add(block.splitlines(keepends=True))
            data += self._thinner.flush() if self.done >= self._until else b""
        else:
            data = os.pread(source, step, self.done)
            self.done += len(data) or step
        data, self._head = self._head + data, b""
        if self.size + len(data) > limit and self.done <= self._until:
            return False
        if os.write(self._fd, data) < len(data):
            raise OSError(f"no room to thin {self._path}")
        self.size += len(data)
        return True

    def finish(self, readers: files.Readers) -> None:
        files.grant(self._fd, readers)
        os.fsync(self._fd)
        os.rename(self._copy, self._path)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # What stays is removed when the record is filed.
            try:
                os.close(self._fd)
            finally:
                os.unlink(self._copy)
