"""What one check found."""

from __future__ import annotations

from dataclasses import dataclass

OK, WARN, FAIL = "ok", "warn", "fail"
AS_ROOT = "run `gpuhooks doctor` as root"
ENABLE = "run `gpuhooks enable`"
MAKE_TRUSTED = "chown root and chmod go-w that path"


@dataclass(frozen=True)
class Result:
    level: str
    check: str
    message: str
    fix: str | None = None
