"""Slurm hooks that set, measure, log and restore each job's GPUs, and a Python API to them.

with gpuhooks.phase("epoch") as p:
    train()
    p.count(images=50_000)
print(p.energy_j, p.duration_s)
"""

# Every hook runs this file, so it imports nothing. __init__.pyi has the types.
__version__ = "0.6.2"
_HOMES = {
    "phase": "api.phases",
    "current_phase": "api.phases",
    "Phase": "api.phases",
    "report": "api.reports",
    "JobReport": "analysis.report.model",
    "Failure": "system.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpuhooks' has no attribute {name!r}")
    globals()[name] = found = getattr(__import__(f"gpuhooks.{_HOMES[name]}", fromlist=[name]), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
