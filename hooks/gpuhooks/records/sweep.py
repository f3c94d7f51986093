"""sweep.json: a sweep's runs, and the job that each became. It is the user's own file."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field

from gpuhooks.system import files, schema
from gpuhooks.system.errors import InputError

FILE, FORMAT = "sweep.json", 2  # Format 1 had no memory clock, unlocked clock or warm-up run.
FOLDER_VARIABLE, RUN_VARIABLE = "GPUHOOKS_SWEEP_DIR", "GPUHOOKS_SWEEP_RUN"
DONE, FAILED = "done", "failed"
WARM_UP = 0  # as a repeat
_MAX_BYTES, MAX_KEPT_RUNS = 16 * 2**20, 50_000


@dataclass(frozen=True)
class Point:
    """One setting of a sweep. What is not swept is None."""

    clock_mhz: float | None = None
    power_limit_w: float | None = None
    power_limit_pct: float | None = None
    mem_clock_mhz: float | None = None
    unlocked: bool = False  # The SM clock is swept, but left to the driver in this setting.

    def requests(self) -> dict[str, str]:
        found = {} if self.clock_mhz is None else {"gpu-clock": f"{self.clock_mhz:g}"}
        if self.mem_clock_mhz is not None:
            found["gpu-mem-clock"] = f"{self.mem_clock_mhz:g}"
        if self.power_limit_w is not None:
            found["gpu-power"] = f"{self.power_limit_w:g}"
        if self.power_limit_pct is not None:
            found["gpu-power"] = f"{self.power_limit_pct:g}%"
        return found

    def swept(self) -> dict[str, float]:
        """An unlocked clock has no value, so it is not among these."""
        return {name: value for name in UNITS if (value := getattr(self, name)) is not None}

    def columns(self) -> dict[str, float | None]:
        """Every setting of one sweep has the same keys here. An unlocked clock is None."""
        return {"clock_mhz": None, **self.swept()} if self.unlocked else {**self.swept()}

    def rank(self) -> tuple[float, ...]:
        """For sorting. An unlocked clock comes after the highest locked one."""
        return tuple(math.inf if value is None else value for value in self.columns().values())

    def __str__(self) -> str:
        return ", ".join(
            "default" if value is None else f"{value:g} {UNITS[name]}"
            for name, value in self.columns().items()
        )


UNITS = {
    "clock_mhz": "MHz",
    "mem_clock_mhz": "MHz memory",
    "power_limit_w": "W",
    "power_limit_pct": "%",
}


@dataclass
class Trial:
    point: Point
    repeat: int  # from 1, or WARM_UP
    job_id: str | None = None
    submitted_at: float | None = None
    outcome: str | None = None  # done | failed; None until it is known
    earlier_job_ids: list[str] = field(default_factory=list)  # which this one replaced

    @property
    def label(self) -> str:
        """Fit for a file's name."""
        parts = str(self.point).replace(" ", "").replace("%", "pct").split(",")
        return "-".join([*parts, "warm-up" if self.is_warm_up else str(self.repeat)])

    @property
    def is_warm_up(self) -> bool:
        return self.repeat == WARM_UP


@dataclass
class Sweep:
    format: int
    command: list[str]
    script_sha256: str | None
    where: str  # slurm | local
    options: list[str]  # for sbatch, or for `gpuhooks run`
    seed: int
    trials: list[Trial] = field(default_factory=list)  # in the order in which they run
    nodes: str | None = None  # that --same-nodes keeps to


def load(folder: str) -> Sweep:
    path = os.path.join(folder, FILE)
    try:
        sweep = schema.read(
            Sweep, os.path.realpath(path) if os.path.islink(path) else path, _MAX_BYTES
        )
    except FileNotFoundError:
        raise InputError(f"{folder} has no {FILE}: name the folder of `sweep submit`") from None
    except schema.Unreadable as error:
        raise InputError(str(error)) from None
    if len(sweep.trials) > MAX_KEPT_RUNS:
        raise InputError(f"{path} has more than the limit of {MAX_KEPT_RUNS:,} runs")
    if sweep.format > FORMAT:
        raise InputError(f"{path} has format {sweep.format}, which needs a newer gpuhooks")
    axes = {tuple(trial.point.columns()) for trial in sweep.trials}
    if len(axes) != 1 or () in axes or all(trial.is_warm_up for trial in sweep.trials):
        raise InputError(f"{path} is damaged: its runs do not sweep the same settings")
    return sweep


def save(folder: str, sweep: Sweep) -> None:
    sweep.format = FORMAT
    files.write(os.path.join(folder, FILE), schema.dumps(sweep), mode=0o666, sync=True)
