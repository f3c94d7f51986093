"""gpuhooks.data behaves as the standard dataclasses, which type checkers take it for."""

import dataclasses
from typing import ClassVar

import pytest

from gpuhooks.system import data


@pytest.fixture(params=[dataclasses, data], ids=["standard", "ours"])
def module(request):
    return request.param


@pytest.fixture
def point(module):
    @module.dataclass(frozen=True)
    class Point:
        x: int
        y: int = 2
        tags: tuple = module.field(default_factory=tuple)
        note: str = module.field(default="", compare=False)

    return Point


def test_fields_keep_their_order_and_defaults(point):
    assert [*vars(point(note="n", x=1)).items()] == [
        ("x", 1),
        ("y", 2),
        ("tags", ()),
        ("note", "n"),
    ]
    assert repr(point(1, 3)).endswith("Point(x=1, y=3, tags=(), note='')")


@pytest.mark.parametrize(
    ("args", "named"), [((), {}), ((1,), {"z": 1}), ((1,), {"x": 1}), ((1, 2, (), "", 5), {})]
)
def test_wrong_arguments_are_refused(point, args, named):
    with pytest.raises(TypeError):
        point(*args, **named)


def test_a_frozen_one_is_a_value(point):
    assert point(1) == point(1, note="other") != point(1, 3)
    assert point(1) != (1, 2, ())
    assert len({point(1), point(1), point(2)}) == 2
    with pytest.raises(AttributeError):
        point(1).x = 2


@pytest.mark.parametrize("replace", [dataclasses.replace, data.replace])
def test_either_replace_takes_either_kind(point, replace):
    assert vars(replace(point(1, note="n"), y=5)) == {"x": 1, "y": 5, "tags": (), "note": "n"}


def test_a_mutable_one_has_its_own_defaults_and_no_hash(module):
    @module.dataclass
    class Bag:
        items: list = module.field(default_factory=list)

        def __post_init__(self):
            self.items.append("first")

    assert (Bag().items, Bag().items) == (["first"], ["first"])
    assert dataclasses.asdict(Bag()) == {"items": ["first"]}
    with pytest.raises(TypeError):
        hash(Bag())


@pytest.mark.parametrize("default", [[], {}, set()])
@pytest.mark.parametrize("in_a_field", [False, True])
def test_a_mutable_default_is_refused(module, default, in_a_field):
    with pytest.raises(ValueError, match="mutable default"):

        @module.dataclass
        class Bag:
            items: object = module.field(default=default) if in_a_field else default


def test_what_only_the_standard_module_can_do_is_refused(point):
    class Child(point):
        z: int = 0

    class Counted:
        count: "ClassVar[int]" = 0

    class Compared:
        x: int

        def __eq__(self, other):
            return True

    for kind in (Child, Counted, Compared):
        with pytest.raises(TypeError, match="needs the standard dataclass"):
            data.dataclass(kind)
