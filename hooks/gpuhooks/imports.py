"""Keeps a library from importing, at a hook's expense, a module that it will not use."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator


@contextlib.contextmanager
def postponed(name: str) -> Iterator[None]:
    """Within this, `import name` gets a stand-in, which imports the real one if it is used."""
    stand_in = types.ModuleType(name)

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def look_up(attribute: str) -> object:
        withdraw()
        return getattr(__import__(name, fromlist=["*"]), attribute)

    vars(stand_in)["__getattr__"] = look_up
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        withdraw()
