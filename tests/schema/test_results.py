"""A tool that has done its work is not failed for the way in which its result is serialised."""

import dataclasses
import json
import threading
from collections.abc import Sequence
from typing import Annotated, Any

import attrs
import numpy as np
import pydantic
import pytest
from typing_extensions import TypedDict

from trio_agent import SchemaValidationError, define_tool
from trio_agent._schema.schema import Invalid
from trio_agent._schema.values import to_json

from .test_typed_tools import call


async def sent(result, output_schema=None):
    """The JSON that the model gets when a tool returns `result`."""

    async def execute(input):
        return result

    message = await call(define_tool(id="t", output_schema=output_schema, execute=execute), "{}")
    return json.loads(message.text)


@dataclasses.dataclass
class Order:
    price: float
    tags: Sequence[str] = ()
    total: int = dataclasses.field(init=False, default=0)


@dataclasses.dataclass
class RushOrder(Order):
    fee: int = 5


@attrs.define
class Doubled:
    n: int = attrs.field(converter=lambda n: n * 2)
    label: str = attrs.field(init=False, default="twice")


@dataclasses.dataclass
class Seeded:
    seed: dataclasses.InitVar[int]
    value: int = dataclasses.field(init=False)

    def __post_init__(self, seed):
        self.value = seed + 1


class Invoice(pydantic.BaseModel, extra="forbid"):
    cents: Annotated[int, pydantic.AfterValidator(lambda n: n * 100)]
    payer: str = pydantic.Field(serialization_alias="paidBy")
    key: str = pydantic.Field(exclude=True)

    @pydantic.field_serializer("cents")
    def with_unit(self, cents):
        return f"{cents}c"

    @pydantic.computed_field
    def large(self) -> bool:
        return self.cents > 100


def paid_order():
    order = Order(2, ("a",))
    order.total = 7
    return order


@pytest.mark.parametrize(
    ("cls", "instance", "expected"),
    [
        (Order, paid_order(), {"price": 2, "tags": ["a"], "total": 7}),
        (Order, RushOrder(1.5), {"price": 1.5, "tags": [], "total": 0, "fee": 5}),
        (Doubled, Doubled(1), {"n": 2, "label": "twice"}),
        (Seeded, Seeded(1), {"value": 2}),
        (
            Invoice,
            Invoice(cents=2, payer="Ann", key="secret"),
            {"cents": "200c", "paidBy": "Ann", "large": True},
        ),
    ],
)
async def test_the_model_gets_all_of_an_instance_of_the_output_schema(cls, instance, expected):
    assert await sent(instance) == await sent(instance, cls) == expected
    assert await sent(instance, cls | None) == expected
    for many in (list[cls], Sequence[cls], Annotated[list[cls], "Some."]):
        assert await sent([instance], many) == [expected]
    assert await sent((instance,), Sequence[cls]) == [expected]
    assert await sent({"a": instance}, dict[str, cls]) == {"a": expected}

    class Page(TypedDict):
        item: cls
        score: float

    assert await sent({"item": instance, "score": 1}, Page) == {"item": expected, "score": 1}
    box = dataclasses.make_dataclass("Box", [("item", cls)])
    assert await sent(box(instance), box) == {"item": expected}


@pytest.mark.parametrize(
    ("result", "schema", "where"),
    [
        (Order("free"), Order, r"\$\.price"),
        ([Order(1), Order(1, [2])], list[Order], r"\$\[1\]\.tags\[0\]"),
        (Invoice.model_construct(cents=1, payer=3, key=""), Invoice, r"\$"),
        ([], Annotated[list[Invoice], pydantic.Field(min_length=1)], "at least 1"),
    ],
)
async def test_an_instance_with_a_wrong_field_is_still_refused(result, schema, where):
    with pytest.raises(SchemaValidationError, match=where):
        await sent(result, schema)


async def test_a_dict_that_holds_instances_is_built_into_the_output_schema():
    box = dataclasses.make_dataclass("Box", [("item", Order)])
    assert await sent({"item": Order(1.5)}, box) == {"item": {"price": 1.5, "tags": [], "total": 0}}


async def test_a_pydantic_base_model_hides_the_fields_of_a_subclass():
    class User(pydantic.BaseModel):
        name: str

    class StoredUser(User):
        password: str

    user = StoredUser(name="Ann", password="secret")
    assert await sent(user, User) == {"name": "Ann"}
    for many in (list[User], Annotated[list[User], pydantic.Field(min_length=1)]):
        assert await sent([user], many) == [{"name": "Ann"}]


def test_a_computed_field_is_left_out_if_it_is_private_unset_or_not_json():
    @dataclasses.dataclass(eq=False)
    class Node:
        children: list
        parent: Any = dataclasses.field(init=False)
        lock: Any = dataclasses.field(init=False, default_factory=threading.Lock)
        _token: str = dataclasses.field(init=False, default="secret")

    root = Node([Node([]) for _ in range(30)])
    for child in root.children:
        child.parent = root
    assert to_json(root) == {"children": [{"children": []}] * 30}


def test_an_instance_that_contains_itself_is_refused_with_its_path():
    order = Order(1.0, [])
    order.tags.append(order)
    with pytest.raises(Invalid, match=r"^\$\.a.*contains itself"):
        to_json({"a": order})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.str_("a"), "a"),
        (
            [np.float64(0.1), np.float32(0.1), np.float16(0.5), np.longdouble(2)],
            [0.1, 0.1, 0.5, 2.0],
        ),
        (np.arange(4, dtype=np.uint8).reshape(2, 2), [[0, 1], [2, 3]]),
        (np.array([0.1], dtype=np.float32), [0.1]),
        (np.array(1.5), 1.5),
        (np.array([{1}, None], dtype=object), [[1], None]),
        (np.ma.array([1, 2], mask=[False, True]), [1, None]),
        (np.array([(1, "a")], dtype="i4,U1"), [[1, "a"]]),
        (np.array(["2030-01-02"], dtype="datetime64[D]"), ["2030-01-02"]),
        (np.datetime64("2030-01-02T03:00", "ns"), "2030-01-02T03:00:00.000000000"),
        (np.timedelta64(10**9, "ns"), "PT1S"),
        ({np.int64(1): Order(np.float32(2))}, {"1": {"price": 2.0, "tags": [], "total": 0}}),
        (pydantic.create_model("Mean", value=(Any, ...))(value=np.arange(2)), {"value": [0, 1]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_numpy_values_become_numbers_and_lists(value, expected):
    assert repr(to_json({"a": value})) == repr({"a": expected})


async def test_numpy_values_pass_an_output_schema():
    assert await sent(np.arange(2), list[int]) == [0, 1]
    assert await sent({"n": np.int32(1)}, {"properties": {"n": {"type": "integer"}}}) == {"n": 1}


@pytest.mark.parametrize("value", [np.array([1, np.nan]), np.array([1, 2j], dtype=object)])
def test_a_numpy_value_with_no_json_form_is_refused_with_its_path(value):
    with pytest.raises(Invalid, match=r"^\$\.a\[1\]"):
        to_json({"a": value})
