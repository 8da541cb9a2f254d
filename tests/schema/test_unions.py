"""A union never turns an answer that was meant for one member into another, emptier one."""

import dataclasses
import json
from datetime import date
from typing import Annotated, Literal

import attrs
import jsonschema_rs
import pydantic
import pytest
from typing_extensions import TypeAliasType, TypedDict

from trio_agent._schema.compile import compile_output_schema, compile_schema
from trio_agent._schema.schema import Invalid
from trio_agent._schema.values import to_json, validate_value


def model(name, fields):
    return pydantic.create_model(name, **{key: (hint, ...) for key, hint in fields.items()})


def dataclass(name, fields):
    return dataclasses.make_dataclass(name, list(fields.items()))


def pydantic_dataclass(name, fields):
    return pydantic.dataclasses.dataclass(dataclass(name, fields))


def attrs_class(name, fields):
    return attrs.make_class(name, {key: attrs.field(type=hint) for key, hint in fields.items()})


KINDS = [model, dataclass, pydantic_dataclass, attrs_class, TypedDict]
FIELDS = {"price": int, "date": date}
GOOD = {"price": 250, "date": "2025-01-10"}
FAULTY = [
    (GOOD | {"price": 249.99}, "price"),
    (GOOD | {"date": "January 10, 2025"}, "date"),
    ({"prize": 250}, "pri"),
]
Flight, NoFlight = model("Flight", FIELDS), model("NoFlight", {})


def named(kind, data):
    return {"result": {"kind": kind, "data": data}}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("empty_first", [True, False])
def test_an_answer_is_the_member_that_it_names_or_the_only_one_that_it_fits(kind, empty_first):
    flight, empty = kind("Flight", FIELDS), kind("NoFlight", {})
    schema = compile_output_schema(empty | flight if empty_first else flight | empty)
    expected = flight(price=250, date=date(2025, 1, 10))
    assert schema.validate(named("Flight", GOOD)) == schema.validate(GOOD) == expected
    assert schema.validate(named("NoFlight", {})) == empty()
    assert validate_value(schema, expected) is expected
    for answer, fault in FAULTY:
        with pytest.raises(Invalid, match=rf'"Flight".*As Flight, \$.*{fault}'):
            schema.validate(answer)
        with pytest.raises(Invalid, match=rf"^\$\.result\.data.*{fault}"):
            schema.validate(named("Flight", answer))
    with pytest.raises(Invalid, match="no additional properties"):
        schema.validate(named("NoFlight", GOOD))


PLACES = {
    "alone": (lambda a, b: a | b, lambda data: data),
    "in lists": (lambda a, b: list[a] | list[b], lambda data: [data]),
    "optional": (lambda a, b: dict[str, a | b | None], lambda data: {"key": data}),
    "dataclass field": (lambda a, b: dataclass("Trip", {"x": a | b}), lambda data: {"x": data}),
    "model field": (lambda a, b: model("Trip", {"x": a | b}), lambda data: {"x": data}),
    "model in model": (
        lambda a, b: model("Trip", {"default": model("Leg", {"type": list[a | b]})}),
        lambda data: {"default": {"type": [data]}},
    ),
    "wrapped": (
        lambda a, b: dataclass("A", {"x": a}) | dataclass("B", {"x": b}),
        lambda data: {"x": data},
    ),
    "constrained": (
        lambda a, b: Annotated[a | b, pydantic.Field(description="A flight.")],
        lambda data: data,
    ),
}


@pytest.mark.parametrize("kind", [model, dataclass, pydantic_dataclass, TypedDict])
@pytest.mark.parametrize("place", PLACES)
def test_an_empty_member_swallows_nothing_wherever_the_union_is(kind, place):
    make_hint, wrap = PLACES[place]
    schema = compile_schema(make_hint(kind("NoFlight", {}), kind("Flight", FIELDS)))
    assert to_json(schema.validate(wrap(GOOD))) == wrap(GOOD)
    assert to_json(schema.validate(wrap({}))) == wrap({})
    for answer, fault in FAULTY:
        with pytest.raises(Invalid, match=fault):
            schema.validate(wrap(answer))


def test_a_model_still_ignores_or_keeps_unknown_keys_where_nothing_can_be_lost():
    class Open(pydantic.BaseModel, extra="allow"):
        name: str

    assert compile_schema(Flight | None).validate(GOOD | {"seat": 1}).price == 250
    assert compile_schema(Open | Flight).validate({"name": "a", "seat": 1}).seat == 1
    compile_schema(model("Trip", {"x": Flight | NoFlight}))
    assert NoFlight.model_validate(GOOD) == NoFlight()


def test_members_with_the_same_fields_must_be_named():
    yes, no = dataclass("Yes", {"why": str}), dataclass("No", {"why": str})
    schema = compile_output_schema(yes | no)
    assert schema.validate(named("No", {"why": "late"})) == no("late")
    assert validate_value(schema, no("late")) == no("late")
    with pytest.raises(Invalid, match="could be Yes or No"):
        schema.validate({"why": "late"})
    with pytest.raises(Invalid, match=r'KIND is one of \["Yes","No"\]'):
        schema.validate(named("Maybe", {"why": "late"}))


@dataclasses.dataclass
class Tree:
    children: list["Tree"]


@pytest.mark.parametrize(
    "spell", [lambda u: u, lambda u: Annotated[u, "text"], lambda u: TypeAliasType("Answer", u)]
)
def test_the_model_is_shown_an_object_that_names_every_member(spell):
    schema = compile_output_schema(spell(list[Flight] | Tree | NoFlight | str | None))
    shown = jsonschema_rs.validator_for(schema.json_schema)
    assert schema.json_schema["type"] == "object"
    assert "$comment" not in json.dumps(schema.json_schema)
    answers = {"list[Flight]": [GOOD], "Tree": {"children": [{"children": []}]}, "NoFlight": {}}
    for name, data in (answers | {"str": "text", "None": None}).items():
        assert shown.is_valid(named(name, data))
        assert not shown.is_valid(named(name, 1))
        assert to_json(schema.validate(named(name, data))) == data


@pytest.mark.parametrize("hint", [Flight, Flight | None, int | str, Flight | Literal["none"]])
def test_an_output_with_one_structured_type_needs_no_name(hint):
    assert compile_output_schema(hint).json_schema == compile_schema(hint).json_schema
