"""What a job asks for, from its comment and its SPANK options. Both are the user's text."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from gpuhooks.policy import values
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.errors import InputError

T = TypeVar("T")

MAX_COMMENT_CHARS = 4096
MAX_NOTICES = 5

# By the field of Settings that each becomes.
SETTINGS: dict[str, Callable[[str], values.Value]] = {
    "clock": values.parse_sm_clock,
    "mem_clock": values.parse_clock,
    "power": values.parse_power,
    "compute_mode": values.parse_compute_mode,
}
FLAGS = ("gpu-mps", "gpu-optional")
NAMES = (
    "gpu-clock",
    "gpu-slowdown",
    "gpu-mem-clock",
    "gpu-power",
    "gpu-compute-mode",
    "gpu-profile",
    "gpu-filter",
    "gpu-sample",
    *FLAGS,
)


@dataclass(frozen=True)
class Wish(Generic[T]):
    text: str  # as typed; it passed the grammar, so it is short and printable
    value: T
    source: str  # option | comment | profile | default | baseline
    profile: str | None = None  # the name of the one that it comes from


@dataclass(frozen=True)
class Request:
    settings: dict[str, Wish[values.Value]] = field(default_factory=dict)
    profile: Wish[str] | None = None
    filter: Wish[str] | None = None
    mps: Wish[bool] | None = None  # only if wanted
    sample: Wish[float] | None = None
    slowdown: Wish[float] | None = None
    declines_auto: bool = False  # by gpu-clock=default, or gpu-slowdown=0
    optional: bool = False
    malformed: list[str] = field(default_factory=list)  # a message for each bad value
    notices: list[str] = field(default_factory=list)

    @property
    def required(self) -> bool:
        asks = (self.settings, self.profile, self.filter, self.mps, self.sample, self.malformed)
        return any(asks) and not self.optional


def request_name(setting: str) -> str:
    return "gpu-" + setting.replace("_", "-")


def parse_request(comment: str, options: Mapping[str, str]) -> Request:
    """Never raises: what is wrong goes into `malformed` or `notices`."""
    given, notices = _collect(comment, options)
    malformed: list[str] = []

    def wish(name: str, parse: Callable[[str], T]) -> Wish[T] | None:
        if name not in given:
            return None
        text, source = given[name]
        try:
            return Wish(text, parse(text), source)
        except InputError as error:
            malformed.append(f"{name}: {error}")
            return None

    settings = {key: wish(request_name(key), parse) for key, parse in SETTINGS.items()}
    clock, slowdown = settings["clock"], wish("gpu-slowdown", values.parse_slowdown)
    declines = bool((clock and clock.value == values.NO_AUTO) or (slowdown and not slowdown.value))
    if declines and clock and clock.value in (values.AUTO, values.NO_AUTO):
        settings["clock"] = None
    mps, optional = (wish(name, values.parse_flag) for name in FLAGS)
    return Request(
        settings={key: value for key, value in settings.items() if value},
        profile=wish("gpu-profile", values.parse_name),
        filter=wish("gpu-filter", values.parse_name),
        mps=mps if mps and mps.value else None,
        sample=wish("gpu-sample", values.parse_sample),
        slowdown=slowdown if slowdown and slowdown.value else None,
        declines_auto=declines,
        optional=bool(optional and optional.value),
        malformed=malformed,
        notices=notices,
    )


def _collect(
    comment: str, options: Mapping[str, str]
) -> tuple[dict[str, tuple[str, str]], list[str]]:
    """Return the text and source of each request, where later words win, and the notices."""
    words = re.split(r"[\s,;]", comment[: MAX_COMMENT_CHARS + 1])
    notices = []
    if len(comment) > MAX_COMMENT_CHARS:
        cut = words.pop()  # half of gpu-clock=1320 is another request
        if "gpu-" in (cut + comment[MAX_COMMENT_CHARS + 1 :]).lower():
            notices.append(f"only the first {MAX_COMMENT_CHARS} characters of the comment are read")

    found = [(*_split(word), "comment") for word in words]
    found += [(name, text, "option") for name, text in options.items()]
    given = {}
    for word, text, source in found:
        name = word.lower()
        if name in FLAGS and text is None:
            given[name] = ("yes", source)
        elif name in NAMES and text is not None:
            given[name] = (text, source)
        elif len(notices) < MAX_NOTICES:
            notice = _ignored(word)
            if notice and notice not in notices:
                notices.append(notice)
    return given, notices


def _split(word: str) -> tuple[str, str | None]:
    name, equals, text = word.partition("=")
    # Quotes that the shell left in, and the dashes of the option with the same name.
    return name.strip("\"'").removeprefix("--"), text.strip("\"'") if equals else None


def _ignored(word: str) -> str | None:
    name = word.lower()
    if name in NAMES:  # perhaps prose, so no reason to stop the job
        return f"{name} has no value and is ignored: write {name}=VALUE, with no blanks"
    if name.startswith("gpu-") or name.replace("_", "-") in NAMES:
        near = values.nearest(name, NAMES, cutoff=0)
        return f"{values.quoted(word)} is not a request and is ignored: the nearest is {near}"
    return None
