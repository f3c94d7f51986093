"""`paths.archive` in gpuhooks.yaml, edited as text so that the admin's comments stay."""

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


def with_archive(path: str, text: str, archive: str) -> str:
    """`text` is a sound config."""
    is_plain = re.fullmatch(r"[\w/.+-]+", archive, re.ASCII)
    value = archive if is_plain else json.dumps(archive, ensure_ascii=False)
    with contextlib.suppress(yaml.YAMLError):
        original, rest = without_archive(text), _read(text)[1]
        for new in itertools.chain((text, original), _edits(original, value)):
            with contextlib.suppress(yaml.YAMLError):
                if _read(new) == (archive, rest):
                    return new
    raise InputError(f"can't edit {path} safely: set paths.archive in it, and run this again")


def without_archive(text: str) -> str:
    """Nothing else may change, though the admin may have put more keys under our `paths:`."""

    def keep_heading(line: str, _words: str, replaced: str) -> str | None:
        return line if line.strip() == "paths:" else None

    for undone in (marks.undo(text), marks.undo(text, keep_heading)):
        with contextlib.suppress(yaml.YAMLError):
            if _read(undone)[1] == _read(text)[1]:
                return undone
    return text


def _read(text: str) -> tuple[str | None, Any]:
    """The archive, and all else."""
    data: object = next(filter(None, yaml.load_all(text, yaml.BaseLoader)), {})
    if not isinstance(data, dict):
        return None, data
    paths = data.pop("paths", None)
    paths = dict(paths) if isinstance(paths, dict) else {}
    return paths.pop("archive", None), (data, paths)


def _edits(text: str, value: str) -> Iterator[str]:
    """Ways to set the key, the best first."""
    for top in (node for node in yaml.compose_all(text) if isinstance(node, yaml.MappingNode)):
        paths = _find(top, "paths")
        if paths is None and top.flow_style:
            yield _splice(text, top.start_mark.index + 1, 0, f"paths: {{archive: {value}}}, ")
        elif paths is None:
            indent = " " * top.start_mark.column
            lines = [f"{indent}paths:", f"{indent}  archive: {value}"]
            # In place of the shipped file's heading, so that the keys under it can be uncommented.
            if heading := re.search(r"(?m)^#paths:", text):
                yield _instead_of(text, heading.start(), lines)
            yield marks.add(text, len(marks.split(text[: top.end_mark.index])), lines)
        elif not isinstance(paths, yaml.MappingNode):  # it is null
            yield _set(text, paths, f"{{archive: {value}}}")
        elif old := _find(paths, "archive"):
            yield _set(text, old, value)
        elif paths.flow_style:
            yield _splice(text, paths.start_mark.index + 1, 0, f"archive: {value}, ")
        else:
            first = paths.value[0][0].start_mark
            line = f"{' ' * first.column}archive: {value}"
            yield marks.add(text, text.count("\n", 0, first.index), [line])


def _find(mapping: yaml.MappingNode, name: str) -> yaml.Node | None:
    return next((value for key, value in mapping.value if key.value == name), None)


def _set(text: str, node: yaml.Node, value: str) -> str:
    length = node.end_mark.index - node.start_mark.index
    return _splice(text, node.start_mark.index, length, value if length else f" {value}")


def _splice(text: str, index: int, length: int, new: str) -> str:
    lines = marks.split(text[:index] + new + text[index + length :])
    return _instead_of(text, index, [lines[text.count("\n", 0, index)].rstrip("\r\n")])


def _instead_of(text: str, index: int, new: list[str]) -> str:
    at = text.count("\n", 0, index)
    return marks.add(marks.set_aside(text, range(at, at + 1), marks.WAS), at + 1, new)
