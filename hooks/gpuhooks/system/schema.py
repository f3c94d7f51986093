"""Dataclasses to JSON and back, with types checked on the way in."""

from __future__ import annotations

import functools
import json
import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from gpuhooks.system import files
from gpuhooks.system.errors import Failure

T = TypeVar("T")
_Decoder = Callable[[Any, str], Any]  # of a value, and the name to complain under
_MAX_VALUES = 1_000_000  # each can take fifty times as much room in memory as in the file
_SCALARS: dict[str, type] = {kind.__name__: kind for kind in (int, float, str, bool)}


class NewerFormat(ValueError):
    """The `format` key is above the `FORMAT` of the class that it was to be read as."""


class Unreadable(Failure):
    """A stored file that is there, but can't be used. The message names it and says why."""


def dumps(value: object) -> str:
    return json.dumps(value, default=vars, allow_nan=False, separators=(",", ":")) + "\n"


def loads(kind: type[T], text: str | bytes) -> T:
    """Raise ValueError if `text` is not a `kind`. Unknown keys are a later release's: ignored."""
    try:
        return decode(kind, json.loads(text))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def read(kind: type[T], path: str, limit: int) -> T:
    """Raise FileNotFoundError if there is no such file, and Unreadable for any other trouble."""
    try:
        data = files.read(path, limit)
        if len(data) > _MAX_VALUES and _values_in(data) > _MAX_VALUES:
            raise ValueError(f"it has more than the limit of {_MAX_VALUES:,} values")
        return loads(kind, data)
    except FileNotFoundError:
        raise
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None


def _values_in(data: bytes) -> int:
    """Text doesn't count by what it holds, or a job could make its own record unreadable."""
    pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * _MAX_VALUES + 2)
    return max(len(pieces) // 2, sum(map(b"".join(pieces[::2]).count, b",[{")))


def unreadable(path: str, error: OSError | ValueError) -> Unreadable:
    if isinstance(error, OSError):
        return Unreadable(f"{path}: {error.strerror}")
    return Unreadable(f"{path} {'' if isinstance(error, NewerFormat) else 'is damaged: '}{error}")


def decode(kind: type[T], data: object) -> T:
    any_kind: Any = kind
    decoded: T = _instance(any_kind)(data, kind.__name__)
    return decoded


def _wrong(where: str) -> ValueError:
    return ValueError(f"{where} has a value of the wrong type")


@functools.cache
def _decoder(module: str, annotation: str) -> _Decoder:
    """It reads the annotation's text: `typing` would cost a hook a millisecond or two."""
    if annotation.endswith(" | None"):  # the only union stored
        some = _decoder(module, annotation.removesuffix(" | None"))
        return lambda data, where: None if data is None else some(data, where)
    outer, _, inside = annotation.removesuffix("]").partition("[")
    if not inside:
        named = _SCALARS.get(outer) or vars(sys.modules[module])[outer]
        return _scalar(named) if outer in _SCALARS else _instance(named)
    key, _, inside = inside.partition(", ") if outer == "dict" else ("str", "", inside)
    container, key_type = {"list": list, "dict": dict}[outer], _SCALARS[key]
    item = _decoder(module, inside)
    numbers = {_SCALARS[inside]} if inside in ("int", "float") else None

    def decode_items(data: Any, where: str) -> Any:
        if type(data) is not container:
            raise _wrong(where)
        if container is list:
            # A wide job has half a million numbers in its series, so they are checked all at once.
            if numbers and set(map(type, data)) == numbers and sum(map(abs, data)) < 2**64:
                return data
            return [item(each, where) for each in data]
        return {key_type(name): item(each, where) for name, each in data.items()}

    return decode_items


def _scalar(kind: type) -> _Decoder:
    def scalar(data: Any, where: str) -> Any:
        found = type(data)
        if found is int:
            fits = kind in (int, float) and abs(data) < 2**64
        else:
            fits = found is kind and (found is not float or math.isfinite(data))
        if not fits:
            raise _wrong(where)
        return data

    return scalar


@functools.cache
def _instance(kind: Any) -> _Decoder:
    fields: dict[str, _Decoder] = {}
    newest = getattr(kind, "FORMAT", None)

    def instance(data: Any, where: str) -> Any:
        if type(data) is not dict:
            raise _wrong(where)
        if newest and type(found := data.get("format")) is int and found > newest:
            raise NewerFormat(f"has format {found}, which needs a newer gpuhooks")
        if not fields:  # only now, as a hook meets few of the classes that a record can hold
            hints = kind.__annotations__.items()
            fields.update({key: _decoder(kind.__module__, text) for key, text in hints})
        values = {key: fields[key](item, key) for key, item in data.items() if key in fields}
        try:
            return kind(**values)
        except TypeError:
            raise ValueError(f"{where} lacks a required key") from None

    return instance
