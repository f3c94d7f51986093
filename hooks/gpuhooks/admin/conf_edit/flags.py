"""PrologFlags: what the hooks need, and what Slurm refuses."""

from __future__ import annotations

_IMPLY_ALLOC = {"alloc", "contain", "x11", "nohold", "forcerequeueonfail", "runinjob"}
_SINCE = {
    **dict.fromkeys(("alloc", "contain", "x11", "nohold", "serial"), ""),
    "deferbatch": "22.05",
    "forcerequeueonfail": "23.02",
    "runinjob": "24.05",
}
OURS = "Alloc,DeferBatch"  # the line that `setup` prints


def names(value: str) -> list[str]:
    return [flag for flag in value.split(",") if flag]


def lacking(value: str, release: str | None = None) -> list[str]:
    """What must be added, so that no job starts before all its nodes' GPUs are set."""
    flags = set(names(value.lower()))
    defers = "deferbatch" in flags
    at_allocation = flags & _IMPLY_ALLOC or (defers and (release or "") >= "26.05")
    return [*([] if at_allocation else ["Alloc"]), *([] if defers else ["DeferBatch"])]


def why_refused(value: str, release: str | None, proctrack: str) -> str | None:
    """Any of these stops every daemon and client."""
    flags = set(names(value.lower()))
    for flag in names(value):
        if flag.lower() not in _SINCE or (release and release < _SINCE[flag.lower()]):
            return f"this Slurm has no flag {flag}"
    if "nohold" in flags and flags & {"contain", "x11", "runinjob"}:
        return "NoHold can't be combined with Contain, X11 or RunInJob"
    if "x11" in flags and proctrack.endswith("linuxproc"):
        return "X11 can't be combined with proctrack/linuxproc"
    return None
