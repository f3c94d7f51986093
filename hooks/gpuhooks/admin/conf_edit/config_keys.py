"""The keys that `enable` sets in gpuhooks.yaml, edited as text so that the comments stay."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from gpuhooks.admin.conf_edit import marks
from gpuhooks.system.errors import InputError

Key = tuple[str, str]  # a section, and a name in it
ARCHIVE, SACCT = ("paths", "archive"), ("accounting", "sacct")
_KEYS = (ARCHIVE, SACCT)


def has(text: str, key: Key) -> bool:
    return key in _read(text)[0]


def with_key(path: str, text: str, key: Key, value: str) -> str:
    """`text` is a sound config. Our earlier edits are undone and made anew, lest they pile up."""
    with contextlib.suppress(yaml.YAMLError):
        values, rest = _read(text)
        if values.get(key) == value:
            return text
        new: str | None = without_keys(text)
        wanted = {**values, key: value}
        for each in (each for each in _KEYS if each in wanted):
            new = None if new is None else _with(new, each, wanted[each])
        if new and _read(new) == (wanted, rest):
            return new
    raise InputError(f"can't edit {path} safely: set {'.'.join(key)} in it, and run this again")


def _with(text: str, key: Key, value: str) -> str | None:
    is_plain = re.fullmatch(r"[\w/.+-]+", value, re.ASCII)
    written = value if is_plain else json.dumps(value, ensure_ascii=False)
    values, rest = _read(text)
    for new in itertools.chain([text], _edits(text, key, written)):
        with contextlib.suppress(yaml.YAMLError):
            if _read(new) == ({**values, key: value}, rest):
                return new
    return None


def without_keys(text: str) -> str:
    """Nothing else may change, though the admin may have put more keys under our `paths:`."""

    def keep_heading(line: str, _words: str, replaced: str) -> str | None:
        return line if line.strip() == "paths:" else None

    for undone in (marks.undo(text), marks.undo(text, keep_heading)):
        with contextlib.suppress(yaml.YAMLError):
            if _read(undone)[1] == _read(text)[1]:
                return undone
    return text


def _read(text: str) -> tuple[dict[Key, str], Any]:
    """Those of our keys that it has, and all else."""
    data: object = next(filter(None, yaml.load_all(text, yaml.BaseLoader)), {})
    if not isinstance(data, dict):
        return {}, data
    values = {}
    for section, name in _KEYS:
        keys = data.get(section)
        keys = data[section] = dict(keys) if isinstance(keys, dict) else {}
        if name in keys:
            values[section, name] = keys.pop(name)
    return values, data


def _edits(text: str, key: Key, value: str) -> Iterator[str]:
    """Ways to set the key, the best first."""
    section, pair = key[0], f"{key[1]}: {value}"
    for top in (node for node in yaml.compose_all(text) if isinstance(node, yaml.MappingNode)):
        keys = _find(top, section)
        if keys is None and top.flow_style:
            yield _splice(text, top.start_mark.index + 1, 0, f"{section}: {{{pair}}}, ")
        elif keys is None:
            indent = " " * top.start_mark.column
            lines = [f"{indent}{section}:", f"{indent}  {pair}"]
            # In place of the shipped file's heading, so that the keys under it can be uncommented.
            if heading := re.search(rf"(?m)^#{section}:", text):
                yield _instead_of(text, heading.start(), lines)
            yield marks.add(text, len(marks.split(text[: top.end_mark.index])), lines)
        elif not isinstance(keys, yaml.MappingNode):  # it is null
            yield _set(text, keys, f"{{{pair}}}")
        elif old := _find(keys, key[1]):
            yield _set(text, old, value)
        elif keys.flow_style:
            yield _splice(text, keys.start_mark.index + 1, 0, f"{pair}, ")
        else:
            first = keys.value[0][0].start_mark
            line = f"{' ' * first.column}{pair}"
            yield marks.add(text, text.count("\n", 0, first.index), [line])


def _find(mapping: yaml.MappingNode, name: str) -> yaml.Node | None:
    return next((value for key, value in mapping.value if key.value == name), None)


def _set(text: str, node: yaml.Node, value: str) -> str:
    length = node.end_mark.index - node.start_mark.index
    return _splice(text, node.start_mark.index, length, value if length else f" {value}")


def _splice(text: str, index: int, length: int, new: str) -> str:
    lines = marks.split(text[:index] + new + text[index + length :])
    line = lines[text.count("\n", 0, index)].rstrip("\r\n")
    return "".join(lines) if marks.has_marks(line) else _instead_of(text, index, [line])


def _instead_of(text: str, index: int, new: list[str]) -> str:
    at = text.count("\n", 0, index)
    return marks.add(marks.set_aside(text, range(at, at + 1), marks.WAS), at + 1, new)
