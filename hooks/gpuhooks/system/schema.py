"""Dataclasses to JSON and back, with types checked on the way in."""

from __future__ import annotations

import functools
import json
import math
import sys
import typing
from collections.abc import Callable
from typing import Any, TypeVar, Union

from gpuhooks.system import files
from gpuhooks.system.errors import Failure

T = TypeVar("T")
_Decoder = Callable[[Any, str], Any]  # of a value, and the name to complain under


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
        return loads(kind, files.read(path, limit))
    except FileNotFoundError:
        raise
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None


def unreadable(path: str, error: OSError | ValueError) -> Unreadable:
    if isinstance(error, OSError):
        return Unreadable(f"{path}: {error.strerror}")
    return Unreadable(f"{path} {'' if isinstance(error, NewerFormat) else 'is damaged: '}{error}")


def decode(kind: type[T], data: object) -> T:
    return typing.cast(T, _decoder(typing.cast(Any, kind))(data, kind.__name__))


def _wrong(where: str) -> ValueError:
    return ValueError(f"{where} has a value of the wrong type")


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is None:
        return _scalar(kind) if kind in (int, float, str, bool) else _instance(kind)
    inner = _decoder(args[-1 if origin is dict else 0])

    def container(data: Any, where: str) -> Any:
        if origin is Union:  # Optional is the only union stored
            return None if data is None else inner(data, where)
        if type(data) is not origin:
            raise _wrong(where)
        if origin is list:
            return [inner(item, where) for item in data]
        return {args[0](key): inner(item, where) for key, item in data.items()}

    return container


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


def _instance(kind: type) -> _Decoder:
    fields: dict[str, _Decoder] = {}
    newest = getattr(kind, "FORMAT", None)

    def instance(data: Any, where: str) -> Any:
        if type(data) is not dict:
            raise _wrong(where)
        if newest and type(found := data.get("format")) is int and found > newest:
            raise NewerFormat(f"has format {found}, which needs a newer gpuhooks")
        if not fields:  # only now, as a hook meets few of the classes that a claim can hold
            hints = kind.__annotations__.items()
            fields.update({key: _annotated(kind.__module__, text) for key, text in hints})
        values = {key: fields[key](item, key) for key, item in data.items() if key in fields}
        try:
            return kind(**values)
        except TypeError:
            raise ValueError(f"{where} lacks a required key") from None

    return instance


@functools.cache
def _annotated(module: str, text: str) -> _Decoder:
    """typing.get_type_hints does the same, at several times the cost."""
    return _decoder(eval(text, vars(sys.modules[module])))
