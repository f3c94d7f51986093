"""Dataclasses to JSON and back, with types checked on the way in."""

from __future__ import annotations

import functools
import json
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, TypeVar

from gpuhooks.system import files
from gpuhooks.system.errors import Failure

T = TypeVar("T")
_Decoder = Callable[[Any, str], Any]  # of a value, and the name to complain under
_MAX_VALUES = 1_000_000  # each can take fifty times as much room in memory as in the file
_MAX_SHAPES = 256  # of one class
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


def dumps_with_tail(value: object, *keys: str) -> str:
    """The member that `keys` lead to comes last, after a tab, where `read` can stop.

    To any other reader it is the same JSON, and one line. No other tab is in it, as text has its
    own escaped.
    """
    members = dict(vars(value))
    last = members.pop(keys[0])
    gap, tail = ("", dumps_with_tail(last, *keys[1:])) if keys[1:] else ("\t", dumps(last))
    return f'{dumps(members)[:-2]},{gap}"{keys[0]}":{tail[:-1]}}}\n'


def read(kind: type[T], path: str, limit: int, tail: Sequence[str] = ()) -> T:
    """Raise FileNotFoundError if there is no such file, and Unreadable for any other trouble.

    With `tail`, the keys that `dumps_with_tail` had, that member is left unread if it is so marked.
    """
    try:
        data = files.read(path, limit, until=b"\t" if tail else b"")
        if tail and (at := data.find(b"\t") - 1) >= 0:
            mark = f',\t"{tail[-1]}":'.encode()
            is_marked = mark.startswith(data[at : at + len(mark)])  # the block may end in it
            data = data[:at] + b"}" * len(tail) if is_marked else files.read(path, limit)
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
            if numbers and set(map(type, data)) == numbers and _are_sound(data):
                return data
            return [item(each, where) for each in data]
        return {key_type(name): item(each, where) for name, each in data.items()}

    return decode_items


def _are_sound(numbers: Iterable[float]) -> bool:
    """If this can't say so at once, each has to be checked."""
    try:
        return sum(map(abs, numbers)) < 2**64
    except OverflowError:
        return False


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
    # For each row of keys and types that has passed: where its numbers are, and what it nests.
    shapes: dict[tuple[object, ...], tuple[list[bool], list[str]]] = {}
    is_plain = not hasattr(kind, "__post_init__")

    def instance(data: Any, where: str) -> Any:
        if type(data) is not dict:
            raise _wrong(where)
        if newest and type(found := data.get("format")) is int and found > newest:
            raise NewerFormat(f"has format {found}, which needs a newer gpuhooks")
        if known := shapes.get(shape := (*data, *map(type, data.values()))):
            is_number, nested = known
            if _are_sound(compress(data.values(), is_number)):
                (values := vars(made := object.__new__(kind))).update(data)
                for key in nested:
                    values[key] = fields[key](data[key], key)
                return made
        if not fields:  # only now, as a hook meets few of the classes that a record can hold
            hints = kind.__annotations__.items()
            fields.update({key: _decoder(kind.__module__, text) for key, text in hints})
        values = {key: fields[key](item, key) for key, item in data.items() if key in fields}
        try:
            made = kind(**values)
        except TypeError:
            raise ValueError(f"{where} lacks a required key") from None
        if is_plain and len(shapes) < _MAX_SHAPES and list(data) == list(fields):
            nested = [key for key, item in data.items() if type(item) in (list, dict)]
            shapes[shape] = [type(item) in (int, float) for item in data.values()], nested
        return made

    return instance
