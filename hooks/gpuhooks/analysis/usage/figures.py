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


_HELD_S = "least(duration_s, elapsed_s + 1)"
_RATIOS = {
    "unused": ("unused_s", "measured_s"),
    "util": ("util_pct * measured_s", "measured_s"),
    "gpu_memory": ("gpu_memory_pct * gpu_s", "gpu_s"),
    "cpu": ("cpu_s", "given_cpu_s"),
    "memory": (f"peak_mib * {_HELD_S}", f"given_mib * {_HELD_S}"),
    "power": ("energy_j", "greatest(0, gpu_s - coalesce(unmetered_s, 0))"),
}
_LACKS_HOST = "host_energy_j IS NULL OR host_missing_s > 0"
_COUNTED = {
    "incomplete_lines": "incomplete", "simulated_lines": "simulated",
    "saved_partial_lines": "saved_partial", "hostless_lines": _LACKS_HOST,
    "energy_lines": "energy_j > 0", "host_energy_lines": "host_energy_j > 0",
}  # fmt: skip
# What a line adds to its group. Every figure comes from the sums of these and of _PLAIN_TERMS,
# so a row of such sums can stand in for its lines.
_TERMS = {
    **{name: f"if({condition}, 1, 0)::DOUBLE" for name, condition in _COUNTED.items()},
    # A ratio is over the lines that know both.
    **{f"{n}_part": f"if({whole} IS NULL, NULL, {part})" for n, (part, whole) in _RATIOS.items()},
    **{f"{n}_whole": f"if({part} IS NULL, NULL, {whole})" for n, (part, whole) in _RATIOS.items()},
    "unconfirmed_s": "if(unconfirmed, gpu_s, estimated_s)",
    "use_unknown_s": "if(unused_s IS NULL, measured_s, 0)",
    "running_s": "if(running, gpu_s, 0)",
    "hostless_s": f"if({_LACKS_HOST}, gpu_s, 0)",
    "cpus_only_j": "if(host_covers = 'node', 0, host_energy_j)",
    # Quiet time is unused, and lines from before 0.4 have that much.
    "unused_or_wasted_s": "coalesce(unused_s, wasted_s)",
}
_PLAIN_TERMS = (
    "gpu_s", "measured_s", "wasted_s", "unused_s", "unmetered_s", "energy_j", "estimated_j",
    "saved_j", "saved_error_j", "host_energy_j",
)  # fmt: skip
SUMMED = (*_PLAIN_TERMS, *_TERMS)
LISTED_TERMS = ", ".join(f"{sql} AS {name}" for name, sql in _TERMS.items())


def _ratio(name: str) -> str:
    return f"sum({name}_part) / nullif(sum({name}_whole), 0)"


def _any(lines: str) -> str:
    return f"coalesce(sum({lines}) > 0, false)"


def _partial(factor: str, of: str = "energy") -> str:
    return f"{of}_partial OR {_any(f'if({factor} IS NULL, {of}_lines, 0)')}"


_SQL = {
    "gpu_hours": "CASE WHEN count(*) > 0 THEN sum(gpu_s) / 3600 ELSE 0 END",
    "measured_gpu_hours": "coalesce(sum(measured_s), 0) / 3600",
    "wasted_gpu_hours": "CASE WHEN sum(measured_s) > 0 THEN sum(wasted_s) / 3600 END",
    "wasted_pct": "100 * sum(wasted_s) / nullif(sum(measured_s), 0)",
    "energy_kwh": "sum(energy_j) / 3.6e6",
    "unmetered_gpu_hours": "coalesce(sum(unmetered_s), 0) / 3600",
    "cost": "sum(energy_j * price_per_kwh) / 3.6e6",
    "co2_kg": "sum(energy_j * co2_g_per_kwh) / 3.6e9",
    "incomplete_records": "coalesce(sum(incomplete_lines), 0)::BIGINT",
    "simulated": _any("simulated_lines"),
    "energy_partial": "unmetered_gpu_hours > 0",
    "estimated_gpu_hours": "coalesce(sum(unconfirmed_s), 0) / 3600",
    "estimated_kwh": "coalesce(sum(estimated_j), 0) / 3.6e6",
    "unused_gpu_hours": "sum(unused_s) / 3600",
    "unused_pct": f"100 * {_ratio('unused')}",
    "use_unknown_gpu_hours": "coalesce(sum(use_unknown_s), 0) / 3600",
    "gpu_util_pct": _ratio("util"),
    "gpu_memory_pct": _ratio("gpu_memory"),
    "cpu_pct": f"100 * {_ratio('cpu')}",
    "memory_pct": f"100 * {_ratio('memory')}",
    "mean_power_w": _ratio("power"),
    "kwh_per_gpu_hour": "mean_power_w / 1000",
    "gpu_hours_per_job": "gpu_hours / nullif(jobs, 0)",
    # So a job whose energy is unknown does not count as one that used none.
    "kwh_per_job": "kwh_per_gpu_hour * gpu_hours_per_job",
    "cost_partial": f"cost IS NOT NULL AND ({_partial('price_per_kwh')})",
    "co2_partial": f"co2_kg IS NOT NULL AND ({_partial('co2_g_per_kwh')})",
    "running_gpu_hours": "coalesce(sum(running_s), 0) / 3600",
    "saved_kwh": "sum(saved_j) / 3.6e6",
    "saved_error_kwh": "sum(saved_error_j) / 3.6e6",
    "saved_partial": _any("saved_partial_lines"),
    "host_energy_kwh": "sum(host_energy_j) / 3.6e6",
    "host_energy_partial": f"host_energy_kwh IS NOT NULL AND {_any('hostless_lines')}",
    "host_unmetered_gpu_hours": "coalesce(sum(hostless_s), 0) / 3600",
    "host_cpus_only_kwh": "coalesce(sum(cpus_only_j), 0) / 3.6e6",
    "host_cost": "sum(host_energy_j * price_per_kwh) / 3.6e6",
    "host_co2_kg": "sum(host_energy_j * co2_g_per_kwh) / 3.6e9",
    "host_cost_partial": f"host_cost IS NOT NULL AND ({_partial('price_per_kwh', 'host_energy')})",
    "host_co2_partial": f"host_co2_kg IS NOT NULL AND ({_partial('co2_g_per_kwh', 'host_energy')})",
}
NAMES = [field.name for field in fields(Figures)]
_LEAST_UNUSED = "CASE WHEN sum(measured_s) > 0 THEN sum(unused_or_wasted_s) END"


def selected(jobs: str) -> str:
    """For a query of the terms, given how to count its jobs. It has the NAMES and more."""
    every = {"jobs": jobs, **_SQL, "least_unused_s": _LEAST_UNUSED}
    return ", ".join(f"{sql} AS {name}" for name, sql in every.items())
