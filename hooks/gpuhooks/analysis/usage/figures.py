"""What `gpuhooks usage` says of a group of records, and how DuckDB works it out."""

from __future__ import annotations

from dataclasses import dataclass, fields

from gpuhooks.analysis.json_form import JsonObject

_NUMBERS = (
    "gpu_s", "measured_s", "wasted_s", "unused_s", "unmetered_s", "estimated_s", "energy_j",
    "estimated_j", "util_pct", "gpu_memory_pct", "cpu_s", "given_cpu_s", "peak_mib", "given_mib",
    "saved_j", "saved_error_j", "host_energy_j", "host_missing_s",
)  # fmt: skip
_FLAGS = ("incomplete", "running", "saved_partial")
COLUMNS = {**dict.fromkeys(_NUMBERS, "DOUBLE"), **dict.fromkeys(_FLAGS, "BOOLEAN")}
COLUMNS["host_covers"] = "VARCHAR"


@dataclass
class Figures:
    """A field is its key in the JSON. New ones go last, so that the CSV's columns stay in place."""

    jobs: int
    gpu_hours: float | None
    measured_gpu_hours: float
    wasted_gpu_hours: float | None
    wasted_pct: float | None
    energy_kwh: float | None
    unmetered_gpu_hours: float
    cost: float | None
    co2_kg: float | None
    incomplete_records: int
    simulated: bool
    energy_partial: bool
    estimated_gpu_hours: float
    estimated_kwh: float
    unused_gpu_hours: float | None
    unused_pct: float | None
    use_unknown_gpu_hours: float  # They are measured, but their lines are from before 0.4.
    gpu_util_pct: float | None
    gpu_memory_pct: float | None
    cpu_pct: float | None
    memory_pct: float | None
    mean_power_w: float | None  # Of one GPU.
    kwh_per_gpu_hour: float | None
    gpu_hours_per_job: float | None
    kwh_per_job: float | None
    cost_partial: bool
    co2_partial: bool
    running_gpu_hours: float
    saved_kwh: float | None  # The governors' estimate, for the GPUs. It can be negative.
    saved_error_kwh: float | None
    saved_partial: bool
    host_energy_kwh: float | None  # The jobs' part of what their nodes drew besides the GPUs.
    host_energy_partial: bool
    host_unmetered_gpu_hours: float  # Those of the records that lack it, or some of it.
    host_cpus_only_kwh: float  # The part whose meter has no more than the CPUs and their memory.
    host_cost: float | None
    host_co2_kg: float | None
    host_cost_partial: bool
    host_co2_partial: bool

    def to_dict(self) -> JsonObject:
        return {name: round(v, 9) if isinstance(v, float) else v for name, v in vars(self).items()}


def _ratio(part: str, whole: str) -> str:
    """Over the lines that know both."""
    return (
        f"sum(if({whole} IS NULL, NULL, {part})) "
        f"/ nullif(sum(if({part} IS NULL, NULL, {whole})), 0)"
    )


def _partial(factor: str, of: str = "energy") -> str:
    return f"{of}_partial OR coalesce(bool_or({of}_j > 0 AND {factor} IS NULL), false)"


_LACKS_HOST = "host_energy_j IS NULL OR host_missing_s > 0"
_SQL = {
    "gpu_hours": "CASE WHEN count(*) > 0 THEN sum(gpu_s) / 3600 ELSE 0 END",
    "measured_gpu_hours": "coalesce(sum(measured_s), 0) / 3600",
    "wasted_gpu_hours": "CASE WHEN sum(measured_s) > 0 THEN sum(wasted_s) / 3600 END",
    "wasted_pct": "100 * sum(wasted_s) / nullif(sum(measured_s), 0)",
    "energy_kwh": "sum(energy_j) / 3.6e6",
    "unmetered_gpu_hours": "coalesce(sum(unmetered_s), 0) / 3600",
    "cost": "sum(energy_j * price_per_kwh) / 3.6e6",
    "co2_kg": "sum(energy_j * co2_g_per_kwh) / 3.6e9",
    "incomplete_records": "count(incomplete OR NULL)",
    "simulated": "coalesce(bool_or(simulated), false)",
    "energy_partial": "unmetered_gpu_hours > 0",
    "estimated_gpu_hours": "coalesce(sum(if(unconfirmed, gpu_s, estimated_s)), 0) / 3600",
    "estimated_kwh": "coalesce(sum(estimated_j), 0) / 3.6e6",
    "unused_gpu_hours": "sum(unused_s) / 3600",
    "unused_pct": f"100 * {_ratio('unused_s', 'measured_s')}",
    "use_unknown_gpu_hours": "coalesce(sum(if(unused_s IS NULL, measured_s, 0)), 0) / 3600",
    "gpu_util_pct": _ratio("util_pct * measured_s", "measured_s"),
    "gpu_memory_pct": _ratio("lines.gpu_memory_pct * gpu_s", "gpu_s"),
    "cpu_pct": f"100 * {_ratio('cpu_s', 'given_cpu_s')}",
    "memory_pct": f"100 * {_ratio('peak_mib * held_s', 'given_mib * held_s')}",
    "mean_power_w": _ratio("energy_j", "greatest(0, gpu_s - coalesce(unmetered_s, 0))"),
    "kwh_per_gpu_hour": "mean_power_w / 1000",
    "gpu_hours_per_job": "gpu_hours / nullif(jobs, 0)",
    # So a job whose energy is unknown does not count as one that used none.
    "kwh_per_job": "kwh_per_gpu_hour * gpu_hours_per_job",
    "cost_partial": f"cost IS NOT NULL AND ({_partial('price_per_kwh')})",
    "co2_partial": f"co2_kg IS NOT NULL AND ({_partial('co2_g_per_kwh')})",
    "running_gpu_hours": "coalesce(sum(if(running, gpu_s, 0)), 0) / 3600",
    "saved_kwh": "sum(saved_j) / 3.6e6",
    "saved_error_kwh": "sum(saved_error_j) / 3.6e6",
    "saved_partial": "coalesce(bool_or(lines.saved_partial), false)",
    "host_energy_kwh": "sum(host_energy_j) / 3.6e6",
    "host_energy_partial": f"host_energy_kwh IS NOT NULL AND count(({_LACKS_HOST}) OR NULL) > 0",
    "host_unmetered_gpu_hours": f"coalesce(sum(if({_LACKS_HOST}, gpu_s, 0)), 0) / 3600",
    "host_cpus_only_kwh": "coalesce(sum(if(host_covers = 'node', 0, host_energy_j)), 0) / 3.6e6",
    "host_cost": "sum(host_energy_j * price_per_kwh) / 3.6e6",
    "host_co2_kg": "sum(host_energy_j * co2_g_per_kwh) / 3.6e9",
    "host_cost_partial": f"host_cost IS NOT NULL AND ({_partial('price_per_kwh', 'host_energy')})",
    "host_co2_partial": f"host_co2_kg IS NOT NULL AND ({_partial('co2_g_per_kwh', 'host_energy')})",
}
NAMES = [field.name for field in fields(Figures)]
# Quiet time is unused, and lines from before 0.4 have that much.
_LEAST_UNUSED = "CASE WHEN sum(measured_s) > 0 THEN sum(coalesce(unused_s, wasted_s)) END"


def selected(jobs: str) -> str:
    """For a query of the view `lines`, given how to count its jobs. It has the NAMES and more."""
    every = {"jobs": jobs, **_SQL, "least_unused_s": _LEAST_UNUSED}
    return ", ".join(f"{sql} AS {name}" for name, sql in every.items())
