"""What a CSV of `sweep report` or `export` says of itself, so that nothing in it is guessed."""

from __future__ import annotations

from gpuhooks.records.sweep import UNITS
from gpuhooks.study.sweep.cells import Row
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.system.errors import InputError


def is_ours(header: list[str]) -> bool:
    return "gpuhooks_version" in header or {"sweep", "run", "warm_up", "used"} <= {*header}


def columns(header: list[str]) -> dict[str, str]:
    names = {"time": "time_s", "energy": "energy_j", "memclock": "mem_clock_mhz"}
    return {role: name for role, name in names.items() if name in header}


def experiments(header: list[str], rows: list[Row]) -> list[int]:
    """The columns ahead of the setting, and those that tell sweeps or phases apart."""
    by = list(range(next((at for at, name in enumerate(header) if name in UNITS), 0)))
    for at, name in enumerate(header):
        if name in ("source", "sweep", "phase") and len({row[at] for _, row in rows}) > 1:
            by += [] if at in by else [at]
    return by


def complete(runs: list[Measurement], header: list[str], rows: list[Row], adds_host: bool) -> None:
    for run, (_, row) in zip(runs, rows):
        named = dict(zip(header, row))
        run.simulated, run.estimate = named.get("simulated") == "1", named.get("estimate") == "1"
        if named.get("used") == "0":
            run.spoiled = [named.get("why_spoiled") or "its sweep did not count it"]
        if phase := named.get("option_phase"):
            run.group["phase"] = phase
        run.gpu_models = [name for name in named.get("gpu_model", "").split("; ") if name]
        run.host_energy_source = named.get("host_source") or None
        run.host_energy_covers = named.get("host_covers") or None
        if not named.get("option_node_watts", "").strip("0.,"):
            run.energy_covers = sorted({"board", "module"} & {*named.get("covers", "").split()})
        elif adds_host:
            raise InputError("its energy has the node's in it already: leave out --node-watts")
        else:
            run.host_energy_j = run.host_energy_source = run.host_energy_covers = None
