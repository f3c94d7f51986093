"""The three forms of `gpuhooks ps`: a table, JSON, and fixed columns between pipes."""

from __future__ import annotations

import json

from gpuhooks.admin.processes import user_name
from gpuhooks.admin.ps.live import Process
from gpuhooks.admin.ps.view import View
from gpuhooks.system.text import printable, table, terminal_width

_PIPED_CHARS = 100
_LEAST_COMMAND = 20


def piped(view: View, one_job: bool) -> list[str]:
    """Sites parse this: it must not change. MB is 1,024 KiB, and one character stays one."""
    lines = []
    for process in view.processes:
        command = _command(process)[:_PIPED_CHARS]
        fields = (
            str(process.pid),
            "" if process.cpu_pct is None else f"{process.cpu_pct:.1f}",
            "" if process.rss_kib is None else f"{process.rss_kib / 1024:.2f}",
            _indices(process),
            "".join(char if char.isprintable() and char != "|" else "?" for char in command),
        )
        lines.append("|".join(fields))
    if one_job and (total := view.memory_mib(view.processes[0].job_id)) is not None:
        lines.append(f"Total||{total}||")
    return lines


def as_json(view: View, one_line: bool) -> str:
    rows = [_row(view, process) for process in view.processes]
    return json.dumps(rows, indent=None if one_line else 2)


def _row(view: View, process: Process) -> dict[str, object]:
    uses = sorted(process.uses, key=lambda use: use.nvml_index)
    # An empty list says that it is on no GPU, which takes an answer from every GPU.
    known = bool(uses) or (view.asked_driver and not view.problems)
    return {
        "pid": process.pid,
        "user": None if process.uid is None else user_name(process.uid),
        "name": process.name and printable(process.name),
        "cpu_pct": process.cpu_pct,
        "rss_mib": _rss_mib(process),
        "gpus": [use.uuid for use in uses] if known else None,
        "gpu_memory_mib": _gpu_memory_mib(process),
        "gpu_util_pct": _gpu_util_pct(process),
        "nvml_indices": [use.nvml_index for use in uses] if known else None,
        "kind": process.kind,
        "job_id": process.job_id,
        "step": process.step,
        "command": printable(_command(process), 4096) or None,
        "job_memory_mib": view.memory_mib(process.job_id),
        "simulated": view.simulated,
    }


def tabled(view: View, one_job: bool) -> list[str]:
    columns: dict[str, list[object]] = {}
    for process in view.processes:
        cells: dict[str, object] = {"PID": process.pid}
        if not one_job:
            cells["Job"] = process.job_id or f"({process.kind})"
            cells["User"] = None if process.uid is None else user_name(process.uid)
        cells |= {"Step": process.step, "%CPU": process.cpu_pct, "RSS MiB": _rss_mib(process)}
        if view.asked_driver:
            cells["GPUs"] = _indices(process) or None
            cells |= {"GPU MiB": _gpu_memory_mib(process), "~GPU %": _gpu_util_pct(process)}
        for heading, cell in cells.items():
            columns.setdefault(heading, [heading]).append(cell)
    right = [at for at, name in enumerate(columns) if name not in ("Job", "User", "Step", "GPUs")]
    lines = table(list(zip(*columns.values())), right)

    # The command takes the rest of the line, and loses its end there, as in ps(1).
    last_block = slice(-len(columns["PID"]), None)
    used = max(map(len, lines[last_block])) + 2
    room = max(_LEAST_COMMAND, (terminal_width() or 4096) - used)
    commands = ["Command", *(printable(_command(p), room)[:room] or "-" for p in view.processes)]
    lines[last_block] = [line.ljust(used) + end for line, end in zip(lines[last_block], commands)]
    for job_id in view.memory_bytes:
        total = view.memory_mib(job_id)
        amount = "unknown, as it has no memory cgroup" if total is None else f"{total:,} MiB"
        if one_job or total is not None:
            lines.append(f"Memory of job {job_id}: {amount}")
    return lines


def _command(process: Process) -> str:
    return process.command or ""


def _indices(process: Process) -> str:
    return ",".join(map(str, sorted(use.nvml_index for use in process.uses)))


def _rss_mib(process: Process) -> int | None:
    return None if process.rss_kib is None else process.rss_kib >> 10


def _gpu_memory_mib(process: Process) -> int | None:
    known = [use.memory_mib for use in process.uses if use.memory_mib is not None]
    return sum(known) if known else None


def _gpu_util_pct(process: Process) -> int | None:
    known = [use.util_pct for use in process.uses if use.util_pct is not None]
    return round(sum(known) / len(known)) if known else None
