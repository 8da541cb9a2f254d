import copy
import json
import socket
import subprocess
import sys

import jsonschema_rs
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from trio_agent import define_tool
from trio_agent._schema.compile import compile_schema
from trio_agent._schema.dialect import DRAFT_7, DRAFT_2020
from trio_agent._schema.schema import Invalid


def refusal(schema, value):
    try:
        assert compile_schema(schema).validate(value) is value
    except Invalid as error:
        return str(error)
    return None


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


INTEGER = {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (INTEGER, [1, 1.0, 10**30], ["5", True, 1.9, None]),
        ({"enum": [1, False]}, [1, 1.0, False], [True, 0, "1"]),
        ({"const": [0]}, [[0.0]], [[False]]),
        ({"uniqueItems": True}, [[1, True], [[0], [False]], ["1", 1]], [[1, 1.0], [{}, {}]]),
        ({"pattern": "^a$"}, ["a"], ["a\n"]),
        ({"pattern": "^[$]$"}, ["$"], ["Z"]),
        ({"pattern": r"^\d$"}, ["3"], ["٣"]),
        ({"pattern": r"^\p{L}+$"}, ["é"], ["1"]),
        ({"multipleOf": 0.01}, [19.01], [19.011]),
        ({"maximum": 10**30}, [10**30], [10**30 + 1]),
        ({"maxLength": 1}, ["\U0001f600"], ["ab"]),
        ({"type": "string", "format": "email"}, ["no"], [1]),
        ({"$schema": DRAFT_7, "format": "email", "pattern": "o"}, ["no"], ["x"]),
        ({"$schema": DRAFT_7, "contentEncoding": "base64", "type": "string"}, ["%"], [1]),
        ({"type": "object", "default": {"$ref": "urn:nowhere"}}, [{}], [1]),
        (closed(**{'a"{b}\\\n': INTEGER}), [{'a"{b}\\\n': 1}], [{'a"{b}\\\n': ""}, {}]),
        (closed(**{"$ref": INTEGER}), [{"$ref": 1}], [{"$ref": ""}]),
        (
            closed(x={"$ref": "#/$defs/a-b"}, y={"$ref": "#/$defs/a_b"})
            | {"$defs": {"a-b": INTEGER, "a_b": {"type": "string"}}},
            [{"x": 1, "y": ""}],
            [{"x": 1, "y": 1}, {"x": "", "y": ""}],
        ),
        ({"$ref": "#/$defs/n", "maximum": 1, "$defs": {"n": INTEGER}}, [1], [2, 0.5]),
        ({"prefixItems": [INTEGER], "items": False}, [[1]], [[""], [1, 2]]),
        ({"items": [INTEGER], "additionalItems": False}, [[1]], [[""], [1, 2]]),
        ({"dependencies": {"a": ["b"]}, "unevaluatedItems": False}, [{}], [{"a": 1}, [1]]),
        ({"$ref": "#n", "definitions": {"n": {"$id": "#n", **INTEGER}}}, [1], [""]),
        ({"required": ["a"], "additionalProperties": {}}, [{"a": 1}], [{}]),
        ({"items": {"minimum": 0.5, "default": 10**400}}, [[10**400]], [[-(10**400)]]),
        ({"items": {**INTEGER, "default": {"$ref": "urn:nowhere"}}}, [[1]], [[""]]),
        ({"items": {**INTEGER, "$schema": DRAFT_7, "format": "email"}}, [[1.0]], [[""]]),
        (True, [None], []),
        (False, [], [None]),
    ],
)
def test_verdicts_are_right_where_validators_are_known_to_differ(schema, good, bad):
    assert [value for value in good if refusal(schema, value)] == []
    assert [value for value in bad if not refusal(schema, value)] == []


NAMES = st.sampled_from(["a", "b", "a_keys", "a-b", "a_b", "item", "len", "a_len", "if", "A"])
TEXTS = st.sampled_from(["", "a", "ab", "1", "{", "{a}", '"', "'", "\\", "\n", "\0", "é", "%s"])
NUMBERS = st.sampled_from([0, 1, -1, 2, 0.0, 1.0, 0.5, -2.5, 1e-7, 2**53 - 1])
CONSTANTS = st.none() | st.booleans() | NUMBERS | TEXTS
VALUES = st.recursive(
    CONSTANTS | st.sampled_from([10**30, 1e300]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES | TEXTS, inner, max_size=3),
    max_leaves=6,
)
TYPES = st.sampled_from(["array", "boolean", "integer", "null", "number", "object", "string"])


def schemas(depth):
    keywords = {
        "type": TYPES | st.lists(TYPES, min_size=1, max_size=4, unique=True),
        "required": st.lists(NAMES, max_size=2, unique=True),
        "enum": st.lists(CONSTANTS, min_size=1, max_size=4),
        "const": CONSTANTS,
        "default": CONSTANTS,
        "description": TEXTS,
        "uniqueItems": st.booleans(),
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], st.integers(0, 2)),
        **dict.fromkeys(["minProperties", "maxProperties"], st.integers(0, 2)),
    }
    entry = st.one_of([st.tuples(st.just(name), value) for name, value in keywords.items()])
    flat = st.lists(entry, max_size=2).map(dict)
    if not depth:
        return flat
    inner = schemas(depth - 1) | st.booleans()
    single = ["items", "additionalProperties", "contains", "propertyNames", "not", "if", "then"]
    nesting = {
        "properties": st.dictionaries(NAMES | TEXTS, inner, max_size=3),
        **dict.fromkeys([*single, "else"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], st.lists(inner, min_size=1, max_size=3)),
    }
    entry = st.one_of([st.tuples(st.just(name), value) for name, value in nesting.items()])
    return st.builds(dict.__or__, flat, st.lists(entry, max_size=3).map(dict))


@settings(
    derandomize=True, deadline=None, max_examples=250, suppress_health_check=list(HealthCheck)
)
@given(st.data(), schemas(2), st.lists(VALUES, min_size=6, max_size=6))
def test_both_libraries_and_both_drafts_agree_on_the_common_keywords(data, schema, values):
    named = st.fixed_dictionaries(dict.fromkeys(schema.get("properties", ()), CONSTANTS))
    values = [*values, *data.draw(st.lists(named, min_size=3, max_size=3))]
    validate = compile_schema(schema).validate
    judges = [jsonschema_rs.Draft7Validator(schema), jsonschema_rs.Draft202012Validator(schema)]
    for value in values:
        try:
            verdict = validate(value) is value
        except Invalid:
            verdict = False
        assert [judge.is_valid(value) for judge in judges] == [verdict, verdict]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "nullable": True}, [None, "a"], [1]),
        ({"type": "string", "nullable": False}, ["a"], [None]),
        ({"type": "string", "enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
        ({"allOf": [{"$ref": "#/$defs/n"}], "nullable": True}, [None, 1], ["a"]),
        ({"$ref": "#/$defs/n", "nullable": True}, [None, 1], ["a"]),
        ({"oneOf": [{**INTEGER, "minimum": 1, "exclusiveMinimum": True}]}, [2], [1]),
        ({"minimum": 0, "exclusiveMinimum": True}, [0.5], [0]),
        ({"minimum": 0, "exclusiveMinimum": False}, [0], [-1]),
        ({"maximum": 1, "exclusiveMaximum": True}, [0], [1]),
        ({"exclusiveMinimum": True}, [0], []),
        (closed(nullable={"const": True}), [{"nullable": True}], [None, {}]),
        ({"pattern": r"^[\w-.]+$"}, ["a-b.c"], ["a,b", "é"]),
        ({"pattern": r"^[.-\d]+$"}, ["1-2.3"], ["/"]),
        ({"pattern": r"^[\w--]$"}, ["-"], ["."]),
        ({"pattern": r"^{[a-z]+}$"}, ["{a}"], ["a"]),
        ({"pattern": r"^a{2}{{,1}$"}, ["aa{{,1}"], ["aa"]),
        ({"pattern": r"^\<\w+\>$"}, ["<a>"], ["a"]),
        ({"pattern": r"^[\<\e]\@\p\:$"}, ["<@p:", "e@p:"], ["\\@p:"]),
        ({"pattern": r"\Aa\Z"}, ["a"], ["ab"]),
        ({"patternProperties": {r"^[\w-.]+$": INTEGER}}, [{"a-b": 1, ",": ""}], [{"a-b": ""}]),
    ],
)
@pytest.mark.parametrize("declared", [{}, {"$schema": DRAFT_7}])
def test_openapi_draft_4_and_javascript_forms_mean_what_their_authors_meant(
    schema, good, bad, declared
):
    around = closed(a=schema) | {"$defs": {"n": INTEGER}} | declared
    assert [value for value in good if refusal(around, {"a": value})] == []
    assert [value for value in bad if ", got " not in (refusal(around, {"a": value}) or "")] == []


def test_the_model_is_shown_a_boolean_bound_in_its_modern_form():
    schema = compile_schema(closed(a={"minimum": 0, "exclusiveMinimum": True}))
    assert schema.json_schema == closed(a={"exclusiveMinimum": 0})


def test_a_schema_that_declares_draft_4_is_read_as_that():
    bound = {"minimum": 0, "exclusiveMinimum": True}
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", **bound}
    assert (refusal(schema, 1), refusal(schema, 0)) == (None, "$: expected a number above 0, got 0")


@pytest.mark.corpus
def test_every_real_tool_compiles_and_can_refuse_a_call(corpus):
    tools = json.loads((corpus / "real-tools" / "tools.json").read_text(encoding="utf-8"))
    assert len(tools) == 643
    for tool in tools:
        schema = tool["inputSchema"]
        define_tool(id="tool", parameters=schema, execute=False)
        assert bool(refusal(schema, {})) == bool(schema.get("required")), tool["name"]


@pytest.mark.parametrize("depth", range(1, 30, 3))
def test_a_schema_of_any_depth_is_enforced(depth):
    for wrap, hold in [
        (lambda s: {"items": s}, lambda v: [v]),
        (lambda s: {"additionalProperties": s}, lambda v: {"a": v}),
        (lambda s: {"anyOf": [s]}, lambda v: v),
    ]:
        schema, good, bad = INTEGER, 1, ""
        for _ in range(depth):
            schema, good, bad = wrap(schema), hold(good), hold(bad)
        assert refusal(schema, good) is None
        assert refusal(schema, bad).endswith('expected integer, got ""')


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "strng"},
        {"type": str},
        {"type": []},
        {"required": "a"},
        {"required": ["a", "a"]},
        {"properties": {"a": "string"}},
        {"properties": {"a": {"required": True}}},
        {"minLength": -1},
        {"minimum": float("nan")},
        {"anyOf": []},
        {"pattern": "("},
        {"$ref": "#/$defs/missing"},
        {"$schema": "urn:unknown"},
        {"$schema": 7},
        {"$schema": DRAFT_2020, "items": [{}]},
    ],
)
def test_an_invalid_schema_is_refused_at_definition(schema):
    with pytest.raises(ValueError, match="invalid JSON Schema") as caught:
        compile_schema(schema)
    assert not isinstance(caught.value, Invalid)


@pytest.mark.parametrize("keyword", ["$ref", "$dynamicRef", "$schema"])
def test_nothing_is_fetched(keyword, tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for address in (file.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"):
            with pytest.raises(ValueError, match="invalid JSON Schema"):
                compile_schema({keyword: address})
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("extra", [{}, {"oneOf": [{"minProperties": 0}]}])
def test_the_schema_and_the_value_are_left_alone_and_later_changes_have_no_effect(extra):
    spec = {"properties": {"a": {"type": "integer", "default": 1}}, **extra}
    original = copy.deepcopy(spec)
    schema = compile_schema(spec)
    assert spec == schema.json_schema == original
    spec["properties"]["a"]["type"] = "string"
    assert schema.validate({}) == {}
    with pytest.raises(Invalid, match="expected integer"):
        schema.validate({"a": ""})
    assert schema.json_schema == original


CAT = closed(kind={"const": "cat"}, lives=INTEGER)
DOG = closed(kind={"const": "dog"}, name={"type": "string"})


@pytest.mark.parametrize(
    ("schema", "value", "message"),
    [
        (closed(a={"items": INTEGER}), {"a": [1, "2"]}, '$.a[1]: expected integer, got "2"'),
        (closed(**{"a b": {"minimum": 2}}), {"a b": 1}, '$["a b"]: expected at least 2, got 1'),
        (closed(a=INTEGER), {}, '$: expected the required property "a", got {}'),
        (closed(), {"x": 1}, '$: expected no additional properties such as ["x"], got {"x":1}'),
        ({"enum": ["a", "b"]}, "c", '$: expected one of ["a","b"], got "c"'),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "", '$: expected integer or null, got ""'),
        ({"oneOf": [CAT, DOG]}, {"kind": "dog", "name": 1}, "$.name: expected string, got 1"),
        (
            closed(**{"a/b %": {"anyOf": [{"type": "null"}, {"items": INTEGER}]}}),
            {"a/b %": [""]},
            '$["a/b %"][0]: expected integer, got ""',
        ),
        (
            {"oneOf": [INTEGER, {"minimum": 0}]},
            1,
            '$: expected a value that matches exactly one schema of "oneOf", got 1',
        ),
        (
            closed(a={"anyOf": [INTEGER]}, b={"$ref": "#/properties/a/anyOf/0"}),
            {"a": 1, "b": ""},
            '$.b: expected integer, got ""',
        ),
    ],
)
def test_a_refusal_gives_the_path_what_was_expected_and_what_came(schema, value, message):
    assert refusal(schema, value) == message


@pytest.mark.parametrize(
    "value",
    ["x" * 10**6, {"k" * 10**6: ""}, {"k": [""] * 300_000}, dict.fromkeys(map(str, range(10**5)))],
    ids=["text", "key", "items", "keys"],
)
def test_a_large_value_makes_a_short_message(value):
    numbers = {"type": "object", "additionalProperties": {"type": "array", "items": INTEGER}}
    assert len(refusal({"anyOf": [numbers, closed()]}, value)) < 2000


def test_a_fault_deep_in_a_recursive_union_is_found_without_trying_every_path():
    members = [{"properties": {"next": {"$ref": "#"}}, "type": "object", "title": t} for t in "ab"]
    value = 1
    for _ in range(60):  # 2**60 paths
        value = {"next": value}
    assert refusal({"anyOf": members}, value).endswith(".next.next: expected object, got 1")


@pytest.mark.parametrize(
    ("hint", "value", "needed"),
    [
        ("list[int]", [1], ["cattrs", "fastjsonschema"]),
        ("dict[str, list[str] | None]", {"a": ["b"]}, ["cattrs", "fastjsonschema"]),
    ],
)
def test_a_tool_imports_only_the_libraries_it_needs_and_only_when_called(hint, value, needed):
    script = f"""if True:
        import sys
        from trio_agent._schema.compile import compile_schema
        from trio_agent._schema.signature import read_signature

        def add(name: str, numbers: {hint}, scale: float = 1.0):
            "Add."

        slow = {{"cattrs", "docstring_parser", "fastjsonschema", "jsonschema_rs", "pydantic"}}
        signature = read_signature(add, lambda hint: False)
        validate = compile_schema(signature.parameters).validate
        print(sorted(slow & set(sys.modules)))
        signature.build(validate({{"name": "n", "numbers": {value}}}))
        print(sorted(slow & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"[]\n{needed}\n"
