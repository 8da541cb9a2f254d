import dataclasses
import functools
from types import SimpleNamespace

import pytest

from trio_agent._schema.compile import compile_schema
from trio_agent._schema.schema import Invalid


class Doubler:
    @classmethod
    def parse(cls, value):
        return value * 2


@pytest.mark.parametrize(
    "spec",
    [
        lambda value: value * 2,
        Doubler,
        Doubler(),
        SimpleNamespace(safe_parse=lambda v: SimpleNamespace(success=True, data=v * 2)),
        SimpleNamespace(safeParse=lambda v: {"success": True, "data": v * 2}, parse=str),
    ],
)
def test_what_a_validator_returns_replaces_the_value(spec):
    schema = compile_schema(spec)
    assert (schema.validate(2), schema.json_schema) == (4, None)
    assert compile_schema(schema) is schema


def test_an_exception_from_a_validator_is_the_cause_of_a_short_refusal():
    error = KeyError("x" * 10**6)

    def check(value):
        raise error

    for spec in (
        check,
        SimpleNamespace(parse=check),
        SimpleNamespace(safe_parse=check),
        SimpleNamespace(safe_parse=lambda value: {"success": False, "error": error}),
    ):
        with pytest.raises(Invalid, match="KeyError") as caught:
            compile_schema(spec).validate(1)
        assert caught.value.__cause__ is error
        assert len(str(caught.value)) < 1100


@pytest.mark.parametrize("outcome", [None, {}, True, {"success": "false"}, {"success": False}])
def test_safe_parse_must_report_success(outcome):
    with pytest.raises(Invalid, match="did not report success"):
        compile_schema(SimpleNamespace(safe_parse=lambda value: outcome)).validate(1)


def test_an_outcome_that_cannot_be_read_is_a_refusal():
    class Outcome:
        @property
        def success(self):
            raise RuntimeError("broken")

    with pytest.raises(Invalid, match="RuntimeError: broken"):
        compile_schema(SimpleNamespace(safe_parse=lambda value: Outcome())).validate(1)


async def later(value):
    return value


class AsyncCallable:
    async def __call__(self, value):
        return value


@pytest.mark.parametrize(
    "spec",
    [
        later,
        functools.partial(later),
        AsyncCallable(),
        SimpleNamespace(parse=later),
        SimpleNamespace(safe_parse=later),
        lambda: None,
        lambda value, context: None,
        None,
        "string",
        [int],
        bytes,
        AsyncCallable,
    ],
)
def test_an_async_validator_or_anything_else_is_a_type_error_at_once(spec):
    with pytest.raises(TypeError):
        compile_schema(spec)


def test_a_coroutine_from_a_plain_function_never_passes_as_the_value():
    with pytest.raises(Invalid, match="coroutine"):
        compile_schema(lambda value: later(value)).validate(1)


def test_a_supported_class_is_a_type_even_if_it_has_parse():
    @dataclasses.dataclass
    class Point(Doubler):
        x: int

    assert compile_schema(Point).validate({"x": 1}) == Point(1)
