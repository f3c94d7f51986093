"""Turns a typed result into the dicts and lists that `--json` prints."""

from __future__ import annotations

import dataclasses
from typing import Any

JsonObject = dict[str, Any]
_SCALARS = (float, int, str, type(None))


def fields_of(instance: Any) -> JsonObject:
    """A dataclass's fields, in their order. A value that has a `to_dict` is given by that."""
    names = (field.name for field in dataclasses.fields(instance))
    return {name: _plain(getattr(instance, name)) for name in names}


def _plain(value: object) -> object:
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, (list, tuple)):
        return [item if isinstance(item, _SCALARS) else _plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.to_dict() if hasattr(value, "to_dict") else fields_of(value)
