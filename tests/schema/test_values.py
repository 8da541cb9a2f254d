import collections
import dataclasses
import enum
import math
import sys
import types
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from uuid import UUID

import attrs
import pydantic
import pytest
from hypothesis import given, settings, strategies as st

from trio_agent._core.jsontext import deeper_than, dumps, loads
from trio_agent._schema.schema import Invalid
from trio_agent._schema.values import to_json


class Colour(enum.StrEnum):
    RED = "red"


class Level(enum.IntEnum):
    LOW = 1


class Corner(enum.Enum):
    ORIGIN = (0, 0)


class Pair(NamedTuple):
    a: int
    b: Any


@attrs.frozen
class Animal:
    name: "Unresolvable"  # noqa: F821


@attrs.frozen
class Dog(Animal):
    tricks: int


@dataclasses.dataclass
class Kennel:
    animal: Animal
    lock: object = dataclasses.field(init=False, default_factory=object)


class Model(pydantic.BaseModel):
    some_value: Any = pydantic.Field(alias="someValue")


class Text(str):
    pass


class Real(float):
    pass


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([Colour.RED, Level.LOW], ["red", 1]),
        ([Colour.RED, Level.LOW, Corner.ORIGIN], ["red", 1, [0, 0]]),
        ((Text("a"), Real(0.5), True), ["a", 0.5, True]),
        (Pair(1, {3, 2}), [1, [2, 3]]),
        (Kennel(Dog("Rex", 2)), {"animal": {"name": "Rex", "tricks": 2}}),
        (datetime(2030, 1, 2, 3, tzinfo=UTC), "2030-01-02T03:00:00+00:00"),
        ([date(2030, 1, 2), time(3), timedelta(1, 5)], ["2030-01-02", "03:00:00", "P1DT5S"]),
        ([Decimal("1.10"), Path("a"), PurePosixPath("b")], ["1.10", "a", "b"]),
        ({1: 1, Colour.RED: 2, UUID(int=0): 3}, {"1": 1, "red": 2, str(UUID(int=0)): 3}),
        (types.MappingProxyType({"a": collections.deque([1])}), {"a": [1]}),
        (collections.Counter("aa"), {"a": 2}),
        (Model(someValue=[date(2030, 1, 2)]), {"someValue": ["2030-01-02"]}),
        ("a\ud800", "a\ufffd"),
        ({"\udc00": ["\ud83d\ude00"]}, {"\ufffd": ["\U0001f600"]}),
        (10**4299, 10**4299),
    ],
    ids=lambda value: type(value).__name__,
)
def test_python_values_become_plain_json(value, expected):
    assert repr(to_json(value)) == repr(expected)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "type object"),
        (Kennel, "the class Kennel"),
        (Colour, "the class Colour"),
        (Model, "the class Model"),
        (b"abc", "type bytes"),
        (bytearray(), "type bytearray"),
        (iter([1]), "type list_iterator"),
        (math.nan, "finite number, got nan"),
        (-math.inf, "finite number, got -inf"),
        (Decimal("NaN"), "finite number"),
        (Model(someValue=[math.nan]), "finite number"),
        (Model(someValue=object()), "cannot be read"),
        (CYCLE, "contains itself"),
        (nested(5000), "200 levels"),
        (10**4300, "integer of at most"),
        (-(10**4299), "integer of at most"),
        ({1: 1, "1": 2}, 'two keys are both "1"'),
        (dict.fromkeys(["\ud800", "\ud801"]), "two keys"),
        ({(1, 2): 1}, "key, got a value of type tuple"),
        ({True: 1}, "key, got a value of type bool"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_not_json_is_refused_with_its_path(value, message):
    with pytest.raises(Invalid, match=rf"^\$\.a\[1\].*{message}"):
        to_json({"a": [0, value]})


def test_nesting_stops_at_exactly_200_levels():
    assert to_json(nested(200)) == to_json((nested(199),)) == nested(200)
    with pytest.raises(Invalid, match="200 levels"):
        to_json(nested(201))


def test_the_copy_shares_nothing_and_a_repeat_is_no_cycle():
    shared = [1]
    for value in ([shared, shared], (shared, shared)):
        first, second = to_json(value)
        assert first == second == shared
        assert len({id(first), id(second), id(shared)}) == 3


JSON = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None)
@given(JSON)
def test_json_is_unchanged_by_the_quick_copy_and_by_the_slow_one(value):
    assert repr(to_json(value)) == repr(to_json((value,))[0]) == repr(value)
    assert loads(dumps(to_json(value))) == value


def depth(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


TRICKY = st.text('"\\[]{}é', max_size=4)


@settings(derandomize=True, deadline=None)
@given(st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner)))
def test_depth_is_exact_whatever_brackets_and_quotes_the_strings_hold(value):
    for limit in range(depth(value) + 2):
        assert deeper_than(limit, value, dumps(value)) == (depth(value) > limit)


def test_long_text_is_shared_and_does_not_slow_the_data_beside_it():
    text, rows, called = "x" * 5000, [{"n": n} for n in range(1000)], []
    sys.setprofile(lambda frame, event, argument: called.append(event))
    try:
        copy = to_json({"text": text, "rows": rows})
    finally:
        sys.setprofile(None)
    assert (copy["text"] is text, copy["rows"] == rows, copy["rows"] is rows) == (True, True, False)
    assert called.count("call") < 20
    assert to_json({1: text + "\ud800", "pair": (1, 2)}) == {"1": text + "\ufffd", "pair": [1, 2]}
    with pytest.raises(Invalid, match=r"\$\.rows\[0\]: expected a finite"):
        to_json({"text": text, "rows": [float("nan")]})
