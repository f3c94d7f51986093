"""Dataclasses to JSON and back, with types checked on the way in."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import typing
from typing import Any, TypeVar, Union

T = TypeVar("T")


def dumps(value: object) -> str:
    return json.dumps(value, default=vars, allow_nan=False, separators=(",", ":")) + "\n"


def loads(kind: type[T], text: str | bytes) -> T:
    """Raise ValueError if `text` is not a `kind`. Unknown keys are a later release's: ignored."""
    try:
        return decode(kind, json.loads(text))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def decode(kind: type[T], data: object) -> T:
    return typing.cast(T, _decode(kind, data, kind.__name__))


_hints = functools.cache(typing.get_type_hints)


def _decode(kind: Any, data: Any, where: str) -> Any:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is Union:  # Optional is the only union stored
        return None if data is None else _decode(args[0], data, where)
    if origin is list and isinstance(data, list):
        return [_decode(args[0], item, where) for item in data]
    if origin is dict and isinstance(data, dict):
        return {args[0](key): _decode(args[1], item, where) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        hints = _hints(kind)
        fields = {key: _decode(hints[key], data[key], key) for key in hints if key in data}
        try:
            return kind(**fields)
        except TypeError:
            raise ValueError(f"{where} lacks a required key") from None
    if type(data) is int and abs(data) < 2**64 and kind in (int, float):
        return data
    if type(data) is float and kind is float and math.isfinite(data):
        return data
    if type(data) is kind and kind in (str, bool):
        return data
    raise ValueError(f"{where} has a value of the wrong type")
