"""What a study found. The page, the CSV, the plot and `sweep report --json` are made from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Union

from gpuhooks.analysis.json_form import JsonObject, fields_of
from gpuhooks.records.sweep import Point
from gpuhooks.study.sweep.intervals import CONFIDENCE

FORMAT = 1
MEASURED = "measured"  # as a value of --node-watts
FIGURES = (
    "observed_clock_mhz", "time_s", "time_ci_s", "energy_j", "energy_ci_j", "power_mean_w",
    "edp_js", "time_change_pct", "energy_change_pct", "time_change_low_pct",
    "time_change_high_pct", "energy_change_low_pct", "energy_change_high_pct", "energy_error_j",
)  # fmt: skip


@dataclass(frozen=True)
class Question:
    phase: str | None = None
    max_slowdown_pct: float = 5.0
    node_watts: float = 0.0
    keep_spoiled: bool = False
    host_measured: bool = False  # Each run's own host energy counts, in place of `node_watts`.

    @property
    def has_host(self) -> bool:
        return self.host_measured or bool(self.node_watts)


@dataclass(frozen=True)
class MeanMetric:
    value: float
    per_joule: float | None  # An amount has only this,
    per_watt: float | None  # and a rate only this.
    kind: str  # amount | rate


@dataclass(frozen=True)
class Measured:
    """A setting, and the means of its usable runs."""

    point: Point
    runs: int
    spoiled_runs: int
    observed_clock_mhz: float | None
    time_s: float
    time_ci_s: float | None  # The confidence interval is the mean, give or take this.
    energy_j: float
    energy_ci_j: float | None
    power_mean_w: float
    edp_js: float
    time_change_pct: float  # Against the reference.
    energy_change_pct: float
    metrics: dict[str, MeanMetric]
    job_ids: list[str]
    # The confidence intervals of the two changes. The reference has none, nor has a single run.
    time_change_low_pct: float | None = None
    time_change_high_pct: float | None = None
    energy_change_low_pct: float | None = None
    energy_change_high_pct: float | None = None
    energy_error_j: float | None = None  # The mean of the runs' own, which only a phase has.
    host_energy_j: float | None = None  # The measured mean, whether or not `energy_j` has it.

    def to_dict(self) -> JsonObject:
        data = fields_of(self)
        del data["point"]
        return {"setting": str(self.point), **self.point.columns(), **data}


@dataclass(frozen=True)
class Unmeasured:
    """A setting that has no usable run."""

    point: Point
    spoiled_runs: int

    def to_dict(self) -> JsonObject:
        """It has the same keys as a measured one."""
        return {
            "setting": str(self.point),
            **self.point.columns(),
            "runs": 0,
            "spoiled_runs": self.spoiled_runs,
            **dict.fromkeys(FIGURES),
            "metrics": {},
            "job_ids": [],
            "host_energy_j": None,
        }


Setting = Union[Measured, Unmeasured]


@dataclass(frozen=True)
class Optimum:
    setting: Measured
    edges: list[str]  # The ends of the range that it lies on, such as "the lowest clock".

    def to_dict(self) -> JsonObject:
        return {**self.setting.to_dict(), "on_edge": bool(self.edges)}


@dataclass(frozen=True)
class Optima:
    reference: Measured  # The highest setting that is measured. An unlocked clock is the highest.
    least_energy: Optimum
    best_edp: Optimum
    best_within_slowdown: Optimum

    def by_name(self) -> dict[str, Optimum]:
        return {
            "least_energy": self.least_energy,
            "best_edp": self.best_edp,
            "best_within_slowdown": self.best_within_slowdown,
        }


@dataclass(frozen=True)
class SpoiledRun:
    setting: str
    source: str
    job_id: str | None
    reasons: list[str]


@dataclass(frozen=True)
class StudyRun:
    """One run that has ended, whether it counts or not."""

    point: Point
    source: str  # Such as "job 4242" or "line 7".
    job_id: str | None
    repeat: int | None  # From 1. A table does not tell, and a warm-up run has 0.
    used: bool  # It is in its setting's means.
    spoiled: list[str]  # The reasons, if any.
    outlier: bool  # It is far from its setting's other runs, but still counts.
    started_at: float | None
    time_s: float | None
    energy_j: float | None  # With the rest of the nodes, as in the means.
    energy_error_j: float | None
    observed_clock_mhz: float | None
    nodes: list[str]
    gpus: list[str]  # Such as n1:0.
    gpu_uuids: list[str]
    metrics: dict[str, float]
    host_energy_j: float | None = None

    def to_dict(self) -> JsonObject:
        data = fields_of(self)
        del data["point"]
        return {"setting": str(self.point), **self.point.columns(), **data}


@dataclass(frozen=True)
class Study:
    question: Question
    group: dict[str, str]  # Which of a table's experiments this is.
    swept: list[str]  # The fields of a Point that were varied.
    simulated: bool
    estimate: bool
    runs: int
    waiting: int
    replaced: int  # Earlier jobs that `sweep submit` has run again.
    settings: list[Setting]  # From the lowest to the highest.
    optima: Optima | None  # None if no setting is measured.
    spoiled: list[SpoiledRun]
    warnings: list[str]
    each_run: list[StudyRun]  # In the order of the sweep, or of the table.
    gpu_models: list[str]  # These two are of the runs that are used, and empty for a table.
    energy_covers: list[str]  # board | module
    host_energy_source: str | None = None  # These two are as in a job's report.
    host_energy_covers: str | None = None

    @property
    def measured(self) -> list[Measured]:
        return [setting for setting in self.settings if isinstance(setting, Measured)]

    @property
    def has_intervals(self) -> bool:
        return any(setting.time_ci_s is not None for setting in self.measured)

    def to_dict(self) -> JsonObject:
        no_optima = dict.fromkeys(("reference", "least_energy", "best_edp", "best_within_slowdown"))
        return {
            "format": FORMAT,
            **fields_of(self.question),
            "confidence": CONFIDENCE,
            "group": dict(self.group),
            "swept": list(self.swept),
            "simulated": self.simulated,
            "estimate": self.estimate,
            "runs": self.runs,
            "waiting": self.waiting,
            "replaced": self.replaced,
            "settings": [setting.to_dict() for setting in self.settings],
            **(fields_of(self.optima) if self.optima else no_optima),
            "spoiled": [fields_of(run) for run in self.spoiled],
            "warnings": list(self.warnings),
            "gpu_models": list(self.gpu_models),
            "energy_covers": list(self.energy_covers),
            "host_energy_source": self.host_energy_source,
            "host_energy_covers": self.host_energy_covers,
            "each_run": [run.to_dict() for run in self.each_run],
        }
