from __future__ import annotations

import dataclasses
import enum
import gc
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypeVar
from uuid import UUID

import attrs
import jsonschema_rs
import msgspec
import pydantic
import pytest
from typing_extensions import TypeAliasType, TypedDict

from trio_agent._schema.compile import compile_schema
from trio_agent._schema.schema import Invalid
from trio_agent._schema.values import MAX_DEPTH, to_json

T = TypeVar("T")
UserId = NewType("UserId", int)
Tree = TypeAliasType("Tree", "int | list[Tree]")


class Colour(enum.Enum):
    RED = "red"
    ONE = 1


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass
class Node:
    value: int
    children: list[Node] = dataclasses.field(default_factory=list)


@attrs.frozen
class Cat:
    kind: Literal["cat"]
    _lives: int = attrs.field(default=9, validator=attrs.validators.le(9))


@attrs.frozen
class Dog:
    kind: Literal["dog"]


@dataclasses.dataclass
class Box(Generic[T]):
    items: list[T]


@dataclasses.dataclass
class DateBox(Box[date]):
    pass


@dataclasses.dataclass
class Scaled:
    size: int
    factor: dataclasses.InitVar[int] = 1

    def __post_init__(self, factor):
        self.size *= factor


class Query(TypedDict):
    since: date
    limit: NotRequired[int]


class Pen(TypedDict, total=False):
    area: float
    cat: Cat


class Span(NamedTuple):
    start: date
    days: int = 1


class Folder(pydantic.BaseModel):
    size: int = pydantic.Field(gt=0, alias="Size")
    inside: list[Folder] = []

    @pydantic.field_validator("size")
    @classmethod
    def lucky(cls, size):
        if size == 13:
            raise ValueError("unlucky")
        return size


DAY, TEXT = date(2030, 1, 2), "2030-01-02"


@pytest.mark.parametrize(
    ("hint", "data", "expected"),
    [
        (int, 1.0, 1),
        (float, 1, 1.0),
        (UserId, 1.0, 1),
        (Any, {"a": 1.0}, {"a": 1.0}),
        (list[int], [1, 2.0], [1, 2]),
        (Sequence[date], [TEXT], [DAY]),
        (set[int], [1.0], {1}),
        (frozenset[str], ["a"], frozenset("a")),
        (deque[date], [TEXT], deque([DAY])),
        (tuple[date, ...], [TEXT], (DAY,)),
        (tuple[int, str], [1.0, "a"], (1, "a")),
        (tuple[()], [], ()),
        (dict[int, date], {"-1": TEXT}, {-1: DAY}),
        (dict[Level, Any], {"1": None}, {Level.LOW: None}),
        (Mapping[UUID, str], {str(UUID(int=1)): ""}, {UUID(int=1): ""}),
        (list[Colour], ["red", 1.0], [Colour.RED, Colour.ONE]),
        (Access, 3, Access.READ | Access.WRITE),
        (list[Literal[1, True, Colour.RED]], [1.0, True, "red"], [1, True, Colour.RED]),
        (datetime, "2030-01-02T03:00:00Z", datetime(2030, 1, 2, 3, tzinfo=UTC)),
        (time, "03:00", time(3)),
        (timedelta, "PT1H", timedelta(hours=1)),
        (Decimal, "1.10", Decimal("1.10")),
        (Path, "a/b", Path("a/b")),
        (list[int | str | bool | None], [1.0, "1", True, None], [1, "1", True, None]),
        (list[float | int], [1, 1.0], [1, 1.0]),
        (list[date | str], [TEXT, "soon"], [DAY, "soon"]),
        (list[int] | list[date], [TEXT], [DAY]),
        (list[Cat | Dog], [{"kind": "dog"}, {"kind": "cat"}], [Dog("dog"), Cat("cat")]),
        (Node | None, {"value": 1, "children": [{"value": 2.0}]}, Node(1, [Node(2)])),
        (Tree, [1.0, [[2]]], [1, [[2]]]),
        (Box[date], {"items": [TEXT]}, Box([DAY])),
        (DateBox, {"items": [TEXT]}, DateBox([DAY])),
        (Scaled, {"size": 2, "factor": 3}, Scaled(6)),
        (Query, {"since": TEXT}, {"since": DAY}),
        (Span, [TEXT], Span(DAY)),
        (Folder, {"Size": 1.0, "inside": [{"Size": 2}]}, Folder(Size=1, inside=[Folder(Size=2)])),
        (Annotated[int, pydantic.Field(gt=0)], 1.0, 1),
        (Annotated[int, {"unhashable": []}], 1, 1),
    ],
)
def test_a_type_is_built_from_json_and_survives_a_round_trip(hint, data, expected):
    schema = compile_schema(hint)
    jsonschema_rs.meta.validate(schema.json_schema)
    before = repr(data)
    assert repr(schema.validate(data)) == repr(expected)
    assert repr(data) == before
    assert schema.validate(to_json(expected)) == expected


@pytest.mark.parametrize(
    ("hint", "data", "message"),
    [
        (int, "5", '$: expected integer, got "5"'),
        (int, True, "$: expected integer, got true"),
        (int, 1.9, "$: expected integer, got 1.9"),
        (str, None, "$: expected string, got null"),
        (bool, "false", '$: expected boolean, got "false"'),
        (float, 10**400, "$: expected a number that fits a float"),
        (Level, True, "got true"),
        (Access, 4, "$: expected flags of Access, got 4"),
        (list[list[date]], [[], [TEXT, "x"]], "$[1][1]: expected a date such as"),
        (deque[date], [TEXT, TEXT, "x", "y"], "$[2]: expected a date such as"),
        (dict[UUID, int], {str(UUID(int=1)): 1, "x": 2}, '$.x: expected a UUID, got "x"'),
        (list[float | None], [None, 1.5, 10**400], "$[2]: expected a number that fits a float"),
        (tuple[str, UUID], ["x", "x"], '$[1]: expected a UUID, got "x"'),
        (dict[str, Decimal], {"a": "1", "b": "NaN"}, "$.b: expected a decimal"),
        (dict[int, str], {"01": ""}, 'unlike "01"'),
        (dict[Path, int], {"a": 1, "a/": 2}, "$: expected keys that all differ"),
        (set[Any], [[]], "$: expected items that a set can hold"),
        (date | None, "x", "$: expected a date such as"),
        (Span, [], "$: expected at least 1 items"),
        (Query, {"since": TEXT, "other": 1}, 'such as ["other"]'),
        (list[Cat], [{"kind": "cat", "_lives": 10}], "$[0]: expected a valid Cat ("),
        (Box[float], {"items": [1, 10**400]}, "$.items[1]: expected a number that fits a float"),
        (Pen, {"area": 10**400}, "$.area: expected a number that fits a float"),
        (Pen, {"cat": {"kind": "cat", "_lives": 10}}, "$.cat: expected a valid Cat ("),
        (Cat | Dog, {"kind": "cat", "_lives": 10}, "$: expected a valid Cat ("),
        (tuple[int, Cat], [1, {"kind": "cat", "_lives": 10}], "$[1]: expected a valid Cat ("),
        (Cat | Dog, {"kind": "cat", "_lives": ""}, '$._lives: expected integer, got ""'),
        (Folder, {"Size": "1"}, '$.Size: expected integer, got "1"'),
        (list[Folder], [{"Size": 13}], "$[0].Size: Value error, unlucky, got 13"),
        (Annotated[int, pydantic.Field(gt=0)], 0, "$: expected a number above 0, got 0"),
    ],
)
def test_nothing_is_coerced_and_a_refusal_says_where(hint, data, message):
    with pytest.raises(Invalid) as caught:
        compile_schema(hint).validate(data)
    assert message in str(caught.value)


def test_a_recursive_type_is_built_to_the_deepest_nesting_that_is_allowed():
    @dataclasses.dataclass
    class Link:
        next: Link | None

    data = None
    for _ in range(MAX_DEPTH):
        data = {"next": data}
    link = compile_schema(Link).validate(data)
    for _ in range(MAX_DEPTH):
        link = link.next
    assert link is None


def test_a_class_validator_is_the_cause_of_the_refusal():
    with pytest.raises(Invalid) as caught:
        compile_schema(list[Cat]).validate([{"kind": "cat", "_lives": 10}])
    assert "must be <= 9" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    "hint",
    [
        list[bytes],
        Callable[[], int],
        type[int],
        dict[float, int],
        set[Node],
        list["Missing"],  # noqa: F821
        Literal[b"a"],
        Annotated[int, msgspec.Meta(gt=0)],
    ],
)
def test_an_unsupported_type_is_a_type_error_at_once(hint):
    with pytest.raises(TypeError):
        compile_schema(hint)


@pytest.mark.parametrize("hint", [Node, Folder])
def test_a_recursive_type_has_defs_and_an_object_at_the_root(hint):
    schema = compile_schema(hint).json_schema
    assert (schema["type"], list(schema["$defs"])) == ("object", [hint.__name__])


def test_recursive_classes_with_one_name_stay_apart():
    outer = globals()["Node"]

    @dataclasses.dataclass
    class Node:
        next: Node | None

    built = compile_schema(tuple[outer, Node]).validate([{"value": 1}, {"next": {"next": None}}])
    assert built == (outer(1), Node(Node(None)))


def test_a_value_as_deep_as_arguments_may_be_is_built():
    @dataclasses.dataclass
    class Link:
        next: Link | Dog | None

    data = None
    for _ in range(100):
        data = {"next": data}
    assert to_json(compile_schema(Link).validate(data)) == data


@dataclasses.dataclass
class Left:
    next: Left | Right | date


@dataclasses.dataclass
class Right:
    next: Left | Right | date


def test_a_bad_leaf_under_members_that_all_match_is_not_retried_on_every_path():
    data = "soon"
    for _ in range(40):  # 2**40 paths
        data = {"next": data}
    with pytest.raises(Invalid, match=r"^\$(\.next){40}: expected a date"):
        compile_schema(Left | Right).validate(data)


def test_a_class_is_not_kept_alive_once_its_schema_has_gone():
    cls = dataclasses.make_dataclass("Passing", [("day", date)])
    assert compile_schema(list[cls]).validate([{"day": TEXT}]) == [cls(DAY)]
    alive = weakref.ref(cls)
    del cls
    gc.collect()
    assert alive() is None
