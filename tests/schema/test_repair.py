import copy

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from trio_agent._schema.compile import compile_schema
from trio_agent._schema.repair import repair_arguments

from .test_json_schema import VALUES, refusal, schemas

INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
POINT = {"type": "object", "properties": {"x": INTEGER, "y": INTEGER}, "required": ["x"]}


def repaired(schema, value):
    arguments = {"a": value}
    before = copy.deepcopy(arguments)
    result = repair_arguments(arguments, {"properties": {"a": schema}, "$defs": {"point": POINT}})
    assert arguments == before
    return result["a"]


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        (INTEGER, "5", 5),
        ({"type": "number"}, "-1.5", -1.5),
        ({"type": "number", "minimum": 10}, "5", 5),
        ({"type": "boolean"}, "false", False),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "array", "items": INTEGER}, '[1, "2"]', [1, 2]),
        ({"prefixItems": [STRING], "items": INTEGER}, ["1", "2"], ["1", 2]),
        ({"items": [STRING], "additionalItems": INTEGER}, ["1", "2"], ["1", 2]),
        ({"$ref": "#/$defs/point"}, '{"x": "1", "y": null}', {"x": 1}),
        ({"allOf": [{"$ref": "#/$defs/point"}]}, {"x": "1"}, {"x": 1}),
        ({"anyOf": [{"$ref": "#/$defs/point"}, NULL]}, '{"x": "1"}', {"x": 1}),
        ({"oneOf": [INTEGER, {"type": "array"}]}, "5", 5),
        ({"anyOf": [INTEGER, {"type": "number"}]}, "5", 5),
        ({"anyOf": [{"type": "string", "enum": ["all"]}, INTEGER]}, "5", 5),
        ({"type": "integer", "nullable": True}, "5", 5),
        ({"properties": {"a/b ~%": INTEGER}}, {"a/b ~%": "1"}, {"a/b ~%": 1}),
        (
            {"patternProperties": {"^s": STRING}, "additionalProperties": INTEGER},
            {"s": "1", "n": "1"},
            {"s": "1", "n": 1},
        ),
    ],
)
def test_a_mistake_with_one_reading_is_repaired(schema, value, expected):
    assert repr(repaired(schema, value)) == repr(expected)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        *[(INTEGER, value) for value in ("5.5", "007", "five", "", "true", "NaN", 1.5, True, [5])],
        (STRING, 5),
        ({"type": "boolean"}, "1"),
        ({"type": "array"}, "a, b"),
        ({"type": "array"}, 1),
        ({"type": "array"}, "[" * 10_000),
        ({"type": ["string", "integer"]}, "5"),
        ({"anyOf": [INTEGER, STRING]}, "5"),
        ({}, "5"),
        (POINT, {"x": None}),
        ({"properties": {"y": {"type": "integer", "nullable": True}}}, {"y": None}),
        (
            {"anyOf": [POINT, {"properties": {"x": STRING, "y": INTEGER}}]},
            {"x": "1", "y": "2"},
        ),
        ({"$ref": "#/properties/a", **INTEGER}, "x"),
        ({"$ref": "#/nowhere"}, "5"),
        ({"type": 7}, "5"),
    ],
    ids=lambda each: repr(each)[:40],
)
def test_what_is_valid_or_has_no_single_reading_is_left_alone(schema, value):
    assert repr(repaired(schema, value)) == repr(value)


def test_a_null_for_an_optional_parameter_gives_way_to_its_default():
    assert repair_arguments({"x": 1, "y": None}, POINT) == {"x": 1}


def test_a_recursive_union_is_not_searched_once_for_every_path():
    member = {"type": "object", "properties": {"next": {"$ref": "#"}, "n": INTEGER}}
    value, expected = {"n": "1"}, {"n": 1}
    for _ in range(40):  # 2**40 paths
        value, expected = {"next": value}, {"next": expected}
    assert repair_arguments(value, {"anyOf": [member, member | {"title": "b"}]}) == expected


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(schemas(2), st.lists(VALUES, min_size=5, max_size=5))
def test_valid_arguments_are_never_changed(schema, values):
    around = compile_schema({"properties": {"a": schema}}).json_schema
    for value in values:
        if refusal(schema, value) is None:
            assert repr(repair_arguments({"a": value}, around)) == repr({"a": value})
