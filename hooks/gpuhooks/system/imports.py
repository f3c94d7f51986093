"""Keeps a library from importing, at a hook's expense, a module that it will not use."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def postponed(name: str, *functions: str) -> Iterator[None]:
    """Within this, `import name` gets a stand-in, which imports the real one if it is used.

    `functions` can be taken from it, and count as used only when they are called.
    """
    stand_in = types.ModuleType(name)

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def look_up(attribute: str) -> Any:
        if attribute == "__path__":  # asked by `from name import`
            raise AttributeError(attribute)
        withdraw()
        return getattr(__import__(name, fromlist=["*"]), attribute)

    def call(function: str, *args: object, **named: object) -> object:
        return look_up(function)(*args, **named)

    vars(stand_in).update({f: functools.partial(call, f) for f in functions}, __getattr__=look_up)
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        withdraw()
