"""YAML as a tree of text that knows its file, line and key.

Scalars are never typed: YAML 1.1 would make `off` a boolean, and 0x20B010DE and 1:30 integers.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from gpuhooks.policy.values import quoted, suggestion
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

T = TypeVar("T")

MAX_BYTES = 1 << 20
MAX_VALUES = 50_000  # with aliases expanded
MAX_DEPTH = 32

_UNSEEN = {
    b"\t": "; indent with blanks, not tabs",
    "\u00a0".encode(): "; replace the no-break space on this line or the one before",
}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Node:
    file: str
    line: int
    key: str  # the way here: rules[2].allow.clock, with lists counted from 1
    value: str | list[Node] | dict[str, Node] | None

    def error(self, problem: str) -> InputError:
        key = f" {printable(self.key, 200)}:" if self.key else ""
        return InputError(f"{printable(self.file)}, line {self.line}:{key} {problem}")

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self._expected("a single value")
        if self.value.startswith(("\u201c", "\u2018")):
            raise self.error(f"{quoted(self.value)} has typographic quotes: write plain ones")
        return self.value

    def parse(self, parser: Callable[[str], T]) -> T:
        text = self.text()
        try:
            return parser(text)
        except InputError as error:
            raise self.error(str(error)) from None

    def choice(self, choices: Collection[str]) -> str:
        text = self.text()
        if text.lower() not in choices:
            raise self.error(f"unknown value {quoted(text)}: {suggestion(text, choices)}")
        return text.lower()

    def as_boolean(self) -> bool | None:
        return _BOOLEANS.get(self.value.lower()) if isinstance(self.value, str) else None

    def boolean(self) -> bool:
        value = self.as_boolean()
        if value is None:
            raise self._expected("true or false")
        return value

    def integer(self, least: int = 0) -> int:
        text = self.text()
        digits = text.removeprefix("-")
        if not (digits.isascii() and digits.isdecimal() and len(digits) < 11):
            raise self._expected("a whole number")
        if int(text) < least:
            raise self.error(f"must be at least {least}")
        return int(text)

    def items(self) -> list[Node]:
        if self.value is not None and not isinstance(self.value, list):
            raise self._expected("a list")
        return self.value or []

    def one_or_more(self) -> list[Node]:
        if self.value == []:
            raise self.error("the list is empty")
        return self.value if isinstance(self.value, list) else [self]

    def mapping(self) -> dict[str, Node]:
        if self.value is not None and not isinstance(self.value, dict):
            raise self._expected("keys and values")
        return self.value or {}

    def fields(self, *known: str, required: Collection[str] = ()) -> dict[str, Node]:
        """Return the values under the spellings in `known`; the file may use _ or -."""
        spellings = {name.replace("-", "_"): name for name in known}
        found: dict[str, Node] = {}
        for key, node in self.mapping().items():
            name = spellings.get(key.replace("-", "_"))
            if name is None:
                raise node.error(f"unknown key: {suggestion(key, known)}")
            if name in found:
                raise node.error(f"duplicate key, first on line {found[name].line}")
            found[name] = node
        for name in required:
            if name not in found:
                raise self.error(f"the key {name} is missing")
        return found

    def _expected(self, kind: str) -> InputError:
        if isinstance(self.value, str):
            return self.error(f"expected {kind}, not {quoted(self.value)}")
        if self.value is None:
            return self.error(f"expected {kind}, but there is no value")
        found = "a list" if isinstance(self.value, list) else "keys and values"
        return self.error(f"expected {kind}, not {found}")


def read_bounded(path: str) -> bytes:
    """Read a file, or standard input for -, stopping one byte past MAX_BYTES."""
    if path == "-":
        return sys.stdin.buffer.read(MAX_BYTES + 1)
    with open(path, "rb") as file:
        return file.read(MAX_BYTES + 1)


def file_label(path: str) -> str:
    return "standard input" if path == "-" else printable(path)


def read_file(path: str, read: Callable[[str], bytes] = read_bounded) -> bytes:
    try:
        data = read(path)
    except OSError as error:
        raise InputError(f"can't read {file_label(path)}: {error.strerror or error}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{file_label(path)} is larger than the limit of 1 MiB")
    return data


def parse_documents(
    data: bytes, file: str, first_line: int = 1, *, last_wins: bool = False
) -> list[Node]:
    """Return the documents that hold something. A repeated key is an error unless `last_wins`."""
    import yaml  # a node with no config never needs it

    try:
        events = yaml.parse(data, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        return _Builder(file, first_line, last_wins, events).documents()
    except yaml.reader.ReaderError as error:
        line = first_line + data.count(b"\n", 0, error.position)
        problem = f"not UTF-8 text ({error.reason})"
    except yaml.MarkedYAMLError as error:
        line = first_line + (error.problem_mark.line if error.problem_mark else 0)
        problem = f"not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            problem += f", {error.context} from line {first_line + error.context_mark.line}"
        # The parser often stumbles one line after the character that nobody can see.
        near = b"".join(data.splitlines()[: line - first_line + 1][-2:])
        problem += "".join(hint for unseen, hint in _UNSEEN.items() if unseen in near)
    raise Node(file, line, "", None).error(printable(problem))


@dataclass
class _Builder:
    """Builds from the parser's events, so that a bomb is refused before it takes time or stack."""

    file: str
    first_line: int
    last_wins: bool
    events: Iterator[Any]
    anchors: dict[str, Node] = field(default_factory=dict)
    values: int = 0
    aliased_chars: int = 0

    def documents(self) -> list[Node]:
        starts = (event for event in self.events if _kind(event) == "DocumentStart")
        nodes = [self._node(next(self.events), "", 0) for _ in starts]
        return [node for node in nodes if node.value is not None]

    def _node(self, event: Any, key: str, depth: int, line: int | None = None) -> Node:
        here = Node(self.file, line or self.first_line + event.start_mark.line, key, None)
        self._count(here, depth)
        value: str | list[Node] | dict[str, Node] | None
        if _kind(event) == "Alias":
            if event.anchor not in self.anchors:
                raise here.error(f"no anchor {quoted(event.anchor)}: quote text that starts with *")
            value = self.anchors[event.anchor].value
            self._count_within(self.anchors[event.anchor], here, depth)
        elif event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            raise here.error(f"unknown tag {quoted(event.tag)}: quote text that starts with !")
        elif _kind(event) == "Scalar":
            null = not event.style and event.value in ("", "~", "null", "Null", "NULL")
            value = None if null else event.value
        elif _kind(event) == "SequenceStart":
            items = enumerate(self._until("SequenceEnd"), 1)
            value = [self._node(item, f"{key}[{number}]", depth + 1) for number, item in items]
        else:
            value = self._mapping(here, depth + 1)
        node = Node(self.file, here.line, key, value)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _mapping(self, parent: Node, depth: int) -> dict[str, Node]:
        found: dict[str, Node] = {}
        for event in self._until("MappingEnd"):
            label = self._node(event, parent.key, depth)
            name = label.text()
            key = f"{parent.key}.{name[:80]}" if parent.key else name[:80]
            node = self._node(next(self.events), key, depth, label.line)
            if name in found and not self.last_wins:
                raise node.error(f"duplicate key, first on line {found[name].line}")
            found[name] = node
        if "<<" in found:
            for merged in found.pop("<<").one_or_more():
                for name, node in merged.mapping().items():
                    found.setdefault(name, node)
        return found

    def _until(self, end: str) -> Iterator[Any]:
        while _kind(event := next(self.events)) != end:
            yield event

    def _count_within(self, node: Node, alias: Node, depth: int) -> None:
        if isinstance(node.value, str):
            self.aliased_chars += len(node.value)
            if self.aliased_chars > MAX_BYTES:
                raise alias.error("aliases expand to more than 1 MiB")
        elif node.value:
            for child in node.value.values() if isinstance(node.value, dict) else node.value:
                self._count(alias, depth + 1)
                self._count_within(child, alias, depth + 1)

    def _count(self, node: Node, depth: int) -> None:
        self.values += 1
        if self.values > MAX_VALUES:
            raise node.error(f"more than {MAX_VALUES:,} values, with aliases expanded")
        if depth > MAX_DEPTH:
            raise node.error(f"nested more than {MAX_DEPTH} deep")


def _kind(event: object) -> str:
    return type(event).__name__.removesuffix("Event")
