"""pydantic's validators see what the model sent, and run once, as they do in pydantic."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Annotated

import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, PlainValidator, WrapValidator

from trio_agent import create_agent, tool
from trio_agent._schema.compile import compile_schema
from trio_agent._schema.schema import Invalid
from trio_agent._schema.values import to_json
from trio_agent.testing import ScriptedClient

from .test_results import sent
from .test_typed_tools import call


def split(value):
    return value.split(",") if isinstance(value, str) else value


def or_zero(value, handler):
    try:
        return handler(value)
    except pydantic.ValidationError:
        return 0


Numbers = Annotated[list[int], BeforeValidator(split)]


class Post(BaseModel):
    tags: list[str]
    likes: int = 0

    @pydantic.field_validator("tags", mode="before")
    @classmethod
    def split_tags(cls, value):
        return split(value)


class Point(BaseModel):
    x: int
    y: int

    @pydantic.model_validator(mode="before")
    @classmethod
    def from_text(cls, value):
        return dict(zip("xy", split(value), strict=True)) if isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def in_order(self):
        if self.x > self.y:
            raise ValueError("x is above y")
        return self


class Name(BaseModel):
    text: str

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def from_text(cls, value, handler):
        return handler({"text": value} if isinstance(value, str) else value)


class Trimmed(BaseModel, str_strip_whitespace=True):
    text: str = pydantic.Field(max_length=1)


class Plain(BaseModel):
    n: int


@dataclasses.dataclass
class Holder:
    numbers: Numbers


ACCEPTED = [
    (Numbers, "1,2", [1, 2]),
    (Numbers, [1], [1]),
    (Numbers | None, "1", [1]),
    (Numbers | None, None, None),
    (dict[str, Numbers], {"a": "1"}, {"a": [1]}),
    (Holder, {"numbers": "1,2"}, {"numbers": [1, 2]}),
    (Annotated[int, pydantic.Field(gt=1), BeforeValidator(len)], "abc", 3),
    (Annotated[int, BeforeValidator(len), pydantic.Field(gt=1)], "abc", 3),
    (Annotated[int, BeforeValidator(len)] | None, None, None),
    (Annotated[int, AfterValidator(lambda n: n * 2)], 2, 4),
    (Annotated[str, AfterValidator(str.strip), pydantic.Field(max_length=1)], " a ", "a"),
    (Annotated[str, pydantic.StringConstraints(strip_whitespace=True, max_length=1)], " a ", "a"),
    (Trimmed, {"text": " a "}, {"text": "a"}),
    (Annotated[int, WrapValidator(or_zero)], "many", 0),
    (Annotated[int, PlainValidator(len)], [1, 1], 2),
    (Annotated[Plain, BeforeValidator(lambda n: {"n": n})], 1, {"n": 1}),
    (Post, {"tags": "a,b"}, {"tags": ["a", "b"], "likes": 0}),
    (Point, "1,2", {"x": 1, "y": 2}),
    (list[Point | Plain], ["1,2", {"n": 1}], [{"x": 1, "y": 2}, {"n": 1}]),
    (pydantic.create_model("Line", a=(Point, ...)), {"a": "1,2"}, {"a": {"x": 1, "y": 2}}),
    (Name, "Ann", {"text": "Ann"}),
    (pydantic.create_model("Pet", name=(Name, ...)), {"name": "Rex"}, {"name": {"text": "Rex"}}),
]


def echo(hint):
    async def execute(value):
        return [value]

    execute.__annotations__["value"] = hint
    return tool(execute)


@pytest.mark.parametrize(("hint", "given", "expected"), ACCEPTED)
async def test_validators_work_in_parameters_results_and_answers(hint, given, expected):
    assert json.loads((await call(echo(hint), json.dumps({"value": given}))).text) == [expected]
    assert await sent([given], list[hint]) == [expected]
    agent = create_agent(id="agent", output_schema=list[hint])
    run = await agent.run("go", client=ScriptedClient(json.dumps([given])))
    assert to_json(run.output) == [expected]
    assert to_json(compile_schema(hint).validate(given)) == expected


@pytest.mark.parametrize(
    ("hint", "given", "message"),
    [
        (Numbers, "1,x", "$.value: Input should be a valid integer"),
        (Point, "2,1", "$.value: Value error, x is above y"),
        (Point, {"x": 1}, "$.value.y: Field required"),
        (Post, {"tags": "a", "likes": "1"}, '$.value.likes: expected integer, got "1"'),
        (Post, {}, 'the required property "tags"'),
        (Annotated[int, AfterValidator(abs)], "1", '$.value: expected integer, got "1"'),
        (
            Annotated[str, AfterValidator(str.strip), pydantic.Field(max_length=1)],
            "ab",
            "at most 1",
        ),
        (pydantic.create_model("S", a=(Sequence[int], ...)), {"a": ["1"]}, "expected integer"),
    ],
)
async def test_the_model_is_told_what_is_refused_and_nothing_else_is_coerced(hint, given, message):
    told = await call(echo(hint), json.dumps({"value": given}))
    assert told.is_error
    assert message in told.text


def test_the_model_is_still_shown_the_declared_type():
    shown = {"type": "array", "items": {"type": "integer"}}
    assert compile_schema(Numbers).json_schema == shown
    assert echo(Numbers).parameters["properties"]["value"].items() >= shown.items()


def test_an_exception_from_a_validator_is_a_refusal():
    with pytest.raises(Invalid, match="TypeError"):
        compile_schema(Annotated[int, BeforeValidator(len)]).validate(1)
