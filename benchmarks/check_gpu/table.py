"""A check, the ways in which it compares two figures, and the table of them all."""

from typing import NamedTuple

PASS, FAIL = "pass", "FAIL"


class Check(NamedTuple):
    what: str
    ours: str
    independent: str
    limit: str
    result: str

    @property
    def has_failed(self):
        return self.result.startswith(FAIL)


class Skip(Exception):
    """The rest of a subject can't be checked on this node."""


class Failed(Exception):
    """The rest of a subject can't be checked, because a step of it went wrong."""


def judged(what, ours, independent, limit, passed):
    return Check(what, shown(ours), shown(independent), limit, PASS if passed else FAIL)


def skipped(what, why):
    return Check(what, "", "", "", f"skipped: {why}")


def failed(what, why):
    return Check(what, "", "", "", f"{FAIL}: {why}")


def same(what, ours, theirs, source):
    return judged(what, ours, f"{shown(theirs)} ({source})", "equal", ours == theirs)


def expected(what, ours, wanted):
    """For behaviour, of which there is no second measurement."""
    return judged(what, ours, "", shown(wanted), ours == wanted)


def near(what, ours, theirs, source, unit, *, by=0, percent=0):
    passed = ours is not None and abs(ours - theirs) <= by + abs(theirs) * percent / 100
    limit = "±" + " + ".join([f"{by:g} {unit}"] * bool(by) + [f"{percent:g} %"] * bool(percent))
    return judged(what, f"{shown(ours)} {unit}", f"{shown(theirs)} ({source})", limit, passed)


def at_most(what, ours, theirs, source, unit, *, times):
    figure = f"{shown(ours)} {unit} ({ours / theirs:.2f}x)"
    passed = ours <= theirs * times
    return judged(what, figure, f"{shown(theirs)} ({source})", f"{times:g}x", passed)


def shown(value):
    if value is None:
        return "unknown"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
    if isinstance(value, dict):
        return shown([f"{key}:{each}" for key, each in sorted(value.items())])
    if isinstance(value, (list, set)):
        each = sorted(value) if isinstance(value, set) else value
        return " ".join(map(shown, each)) or "none"
    return str(value)


def lines(checks_by_subject):
    rows = [Check("Check", "gpuhooks", "Independent", "Limit", "Result")]
    for subject, checks in checks_by_subject.items():
        rows += [check._replace(what=f"{subject}: {check.what}") for check in checks]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
