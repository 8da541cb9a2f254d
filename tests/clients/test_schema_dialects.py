"""Every schema is sent in a form that its provider accepts, and that allows all it did before.

The checkers here restate each provider's rules from its documentation and its error messages.
They share no code with the library.
"""

import json
import random
import re
from typing import Literal, NotRequired

import attrs
import jsonschema_rs
import pydantic
import pytest
from hypothesis import given, settings, strategies as st
from typing_extensions import TypedDict

from trio_agent import create_agent, tool
from trio_agent.clients._schemas import normalized, tool_parameters
from trio_agent.clients._strict import ANTHROPIC_OUTPUT, OPENAI, StrictOutput, strict_output
from trio_agent.clients._text_filters import AnswerFilter

from . import native
from .sending import mocked, sent
from .server import HELLO

FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
COMMON = {"type", "properties", "required", "additionalProperties", "items", "enum", "const"}
COMMON |= {"anyOf", "$ref", "$defs", "description", "title", "format", "pattern"}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}


def nodes(schema):
    if isinstance(schema, dict):
        yield schema
        for keyword in ("properties", "patternProperties", "$defs", "definitions"):
            for each in schema.get(keyword, {}).values():
                yield from nodes(each)
        for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
            for each in schema.get(keyword, ()):
                yield from nodes(each)
        for keyword in ("items", "additionalProperties", "not"):
            yield from nodes(schema.get(keyword))


def has_type(node, name):
    return name in (node["type"] if isinstance(node.get("type"), list) else [node.get("type")])


def check_any(schema):
    assert jsonschema_rs.meta.is_valid({k: v for k, v in schema.items() if k != "$schema"})
    assert schema["type"] == "object"
    assert schema.keys().isdisjoint({"anyOf", "oneOf", "allOf"})


def check_strict(schema, keywords):
    for node in nodes(schema):
        assert node.keys() <= keywords
        assert node.keys() & {"type", "anyOf", "$ref"}
        assert node.get("format", "date") in FORMATS
        if "$ref" in node:
            assert len(node) == 1
            assert node["$ref"].removeprefix("#/$defs/") in schema["$defs"]
        if has_type(node, "object"):
            assert node["additionalProperties"] is False


def check_openai(schema, strict):
    check_any(schema)
    assert "properties" in schema
    assert schema.keys().isdisjoint({"enum", "const", "not"})
    for node in nodes(schema):
        assert not has_type(node, "array") or isinstance(node.get("items"), dict)
        assert r"\p{" not in node.get("pattern", "")
        if strict and has_type(node, "object"):
            assert set(node.get("required", ())) == set(node["properties"])
    if strict:
        check_strict(schema, COMMON | BOUNDS | {"minItems", "maxItems"})


def check_anthropic(schema, strict):
    check_any(schema)
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in schema.get("properties", ()))
    if strict:
        check_strict(schema, COMMON | {"default"})
        optional = [
            set(n.get("properties", ())) - set(n.get("required", ())) for n in nodes(schema)
        ]
        assert sum(map(len, optional)) <= 24
        assert sum("anyOf" in n or isinstance(n.get("type"), list) for n in nodes(schema)) <= 16


CHECKERS = {
    "openai:gpt-4.1": check_openai,
    "openai:gpt-5.5": check_openai,
    "azure:gpt-4.1": check_openai,
    "anthropic:claude-sonnet-5": check_anthropic,
    "openrouter:anthropic/claude-sonnet-4.6": check_anthropic,
    "phaseo:anthropic/claude-sonnet-5": check_anthropic,
    "phaseo:openai/gpt-5.5": check_openai,
    "chat:m": check_openai,
}
each_model = pytest.mark.parametrize("model", CHECKERS)


@attrs.frozen
class Spec:
    id: str
    description: str
    parameters: dict


async def accepted_schemas(model, specs):
    """Send `specs`, check what was sent, and return each tool's schema."""
    schemas = []
    for each in (await sent(model, attrs.evolve(HELLO, tools=specs)))["tools"]:
        each = each.get("function", each)
        schemas.append(each.get("parameters") or each["input_schema"])
        CHECKERS[model](schemas[-1], each.get("strict", False))
        assert not model.startswith("azure") or len(each["description"]) <= 1024
    return schemas


def sample(schema, root, rng, depth=0):
    """A value that is likely, though not certain, to be valid."""
    if not isinstance(schema, dict) or depth > 6 or rng.random() < 0.02:
        return rng.choice([None, 1, "a", [], {}, True])
    if "$ref" in schema:
        target = root
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        return sample(target, root, rng, depth + 1)
    if "const" in schema or "enum" in schema:
        return rng.choice(schema.get("enum") or [schema.get("const")])
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return sample(
            {**schema, "anyOf": 0, "oneOf": 0, **rng.choice(options)}, root, rng, depth + 1
        )
    kind = schema.get("type")
    match rng.choice(kind) if isinstance(kind, list) else kind:
        case "object":
            fields, required = schema.get("properties", {}), schema.get("required", ())
            names = [name for name in fields if name in required or rng.random() < 0.5]
            value = {name: sample(fields[name], root, rng, depth + 1) for name in names}
            return value | ({"extra": 1} if rng.random() < 0.2 else {})
        case "array":
            size = schema.get("minItems", 0) + rng.randrange(2)
            return [sample(schema.get("items"), root, rng, depth + 1) for _ in range(size)]
        case "string":
            return rng.choice(["x" * schema.get("minLength", 1), "AS1", "G"])
        case "integer" | "number":
            return schema.get("minimum", schema.get("maximum", 1))
        case "boolean":
            return rng.random() < 0.5
    return None


@pytest.fixture(scope="module")
def real_tools(corpus):
    """Each real tool, with arguments that its own schema allows."""
    rng, rows = random.Random(0), []
    for number, each in enumerate(json.loads((corpus / "real-tools/tools.json").read_bytes())):
        schema = each["inputSchema"]
        is_draft_4 = '"exclusiveMinimum": true' in json.dumps(schema)
        validator = jsonschema_rs.Draft4Validator if is_draft_4 else jsonschema_rs.validator_for
        is_valid = validator(schema, validate_formats=False).is_valid
        values = [value for _ in range(30) if is_valid(value := sample(schema, schema, rng))]
        rows.append((Spec(f"t{number}", each["description"] or "", schema), values))
    assert len(rows) == 643
    assert all(values for _, values in rows)
    return rows


@pytest.mark.corpus
@each_model
async def test_every_real_tool_is_accepted_and_allows_all_that_it_did(real_tools, model):
    for start in range(0, len(real_tools), 20):  # With more tools, Claude gets none as strict.
        specs, examples = zip(*real_tools[start : start + 20], strict=True)
        for schema, values in zip(await accepted_schemas(model, specs), examples, strict=True):
            is_valid = jsonschema_rs.validator_for(schema, validate_formats=False).is_valid
            assert all(map(is_valid, values)), schema


@pytest.mark.corpus
@pytest.mark.parametrize(
    ("dialect", "check"), [(OPENAI, check_openai), (ANTHROPIC_OUTPUT, check_anthropic)]
)
def test_real_schemas_as_outputs_are_in_the_strict_dialect(real_tools, dialect, check):
    outputs = [strict_output(spec.parameters, dialect) for spec, _ in real_tools]
    for output in filter(None, outputs):
        check(output.schema, strict=True)
    assert sum(map(bool, outputs)) > 500


@pytest.mark.corpus
def test_every_valid_value_of_the_json_schema_suite_stays_valid(corpus):
    checked = 0
    for path in sorted((corpus / "json-schema-suite").glob("**/*.json")):
        if not {"draft7", "draft2020-12"} & {path.parent.name} or path.stem == "vocabulary":
            continue
        for case in json.loads(path.read_bytes()):
            if not isinstance(schema := case["schema"], dict):
                continue
            if path.parent.name == "draft7":
                schema = {"$schema": "http://json-schema.org/draft-07/schema#", **schema}
            anywhere = jsonschema_rs.Draft202012Validator(normalized(schema))
            check_openai(parameters := tool_parameters(schema), strict=False)
            at_root = jsonschema_rs.Draft202012Validator(parameters)
            for value in (test["data"] for test in case["tests"] if test["valid"]):
                assert anywhere.is_valid(value), (path.name, case["description"])
                assert not isinstance(value, dict) or at_root.is_valid(value), case["description"]
                checked += 1
    assert checked > 1000


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
ODD_SCHEMAS = [
    ({"anyOf": [record(a=TEXT), record(b=NUMBER)]}, [{"a": "x"}, {"b": 1}, {"a": 5, "b": 1}]),
    ({"oneOf": [record(a=TEXT), record(a=NUMBER)]}, [{"a": "x"}, {"a": 1}]),
    ({"allOf": [record(a=TEXT), record(b=NUMBER)]}, [{"a": "x", "b": 1}]),
    (
        {
            **record(a=TEXT),
            "anyOf": [{"required": ["b"]}, {"required": ["c"]}],
            "not": record(z={}),
        },
        [{"a": "x", "c": 1}],
    ),
    ({"$ref": "#/definitions/A", "definitions": {"A": record(a=TEXT)}}, [{"a": "x"}]),
    ({"anyOf": [record(a=TEXT), record(b={"$ref": "#/anyOf/0/properties/a"})]}, [{"b": "x"}]),
    (record(a={"type": "array"}), [{"a": [1, "x"]}]),
    (record(a={"type": ["array", "null"], "items": True}), [{"a": None}, {"a": [{}]}]),
    (record(a={"type": "array", "items": [TEXT, NUMBER]}), [{"a": ["x", 1, None]}]),
    (record(a={"type": "array", "prefixItems": [TEXT, NUMBER], "items": False}), [{"a": ["x", 1]}]),
    (record(a={**NUMBER, "minimum": 1, "exclusiveMinimum": True}), [{"a": 2}]),
    (record(a={**TEXT, "enum": ["x"], "nullable": True}), [{"a": None}, {"a": "x"}]),
    (record(a={"oneOf": [{**TEXT, "pattern": r"^\p{L}$"}, {"const": "1"}]}), [{"a": "1"}]),
    (record(a={"type": "any", "required": True, "description": None}), [{"a": 1}]),
    (
        {**record(a=TEXT, **{"$filter[]": TEXT}), "additionalProperties": False},
        [{"a": "x", "$filter[]": "y"}],
    ),
]


@each_model
async def test_an_odd_tool_is_accepted_and_allows_all_that_it_did(model):
    specs = [Spec(f"t{n}", "d" * 1100, schema) for n, (schema, _) in enumerate(ODD_SCHEMAS)]
    schemas = await accepted_schemas(model, specs)
    for schema, (_, values) in zip(schemas, ODD_SCHEMAS, strict=True):
        assert "a" in schema["properties"]
        assert all(map(jsonschema_rs.validator_for(schema).is_valid, values)), schema
    assert not jsonschema_rs.is_valid(schemas[1], {"a": []})
    assert not jsonschema_rs.is_valid(schemas[2], {"a": "x"})
    assert not jsonschema_rs.is_valid(schemas[-1], {"a": "x", "$filter[]": 1})


@pytest.mark.parametrize("number", [0, 1, 2, 3, 4, 6, 7, 8, 10, 12, 13])
def test_the_checker_refuses_an_odd_tool_as_it_was_written(number):
    with pytest.raises((AssertionError, KeyError)):
        check_openai(ODD_SCHEMAS[number][0], strict=False)


async def test_a_tuple_parameter_has_items_that_name_its_types():
    @tool
    async def place(at: tuple[str, int]):
        """Place."""

    (schema,) = await accepted_schemas("openai:gpt-4.1", [place])
    assert schema["properties"]["at"]["items"] == {"anyOf": [TEXT, NUMBER]}


async def test_a_description_that_is_too_long_for_azure_moves_into_the_schema():
    (schema,) = await accepted_schemas("azure:gpt-4.1", [Spec("t", "d" * 1100, record())])
    assert schema["description"] == "d" * 1100


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=0, default=9)
    toys: list[str] = pydantic.Field(default_factory=list, max_length=3)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    name: str = pydantic.Field(min_length=1)
    friend: Cat | None = pydantic.Field(default=None, description="If any")


class Note(TypedDict):
    title: NotRequired[str]
    at: tuple[str, int]


def output_format(body):
    if "response_format" in body:
        return body["response_format"]["json_schema"]
    return {"strict": True, **(body.get("text") or body["output_config"])["format"]}


# The type, the answers in OpenAI's and in Anthropic's dialect, and the value that they mean.
OUTPUTS = [
    (Cat, {"kind": "cat", "lives": None, "toys": None}, {"kind": "cat"}, Cat(kind="cat")),
    (list[int], {"value": [1, 2]}, {"value": [1, 2]}, [1, 2]),
    (Literal["yes", 0], {"value": "yes"}, {"value": "yes"}, "yes"),
    (
        Cat | Dog,
        {"result": {"kind": "Dog", "data": {"kind": "dog", "name": "Rex", "friend": None}}},
        {"result": {"kind": "Dog", "data": {"kind": "dog", "name": "Rex"}}},
        Dog(kind="dog", name="Rex"),
    ),
    (Note, {"title": None, "at": ["a", 1]}, {"at": ["a", 1]}, {"at": ("a", 1)}),
]


@each_model
async def test_a_model_a_list_or_a_union_is_a_strict_output_and_comes_back_as_itself(model):
    for wanted, for_openai, for_anthropic, value in OUTPUTS:
        answer = for_openai if CHECKERS[model] is check_openai else for_anthropic
        agent = create_agent(id="a", output_schema=wanted)
        async with mocked(model, json.dumps(answer)) as (client, bodies):
            assert (await agent.run("Go", client=client)).output == value
            async with agent.stream("Go", client=client) as stream:
                text = "".join([piece async for piece in stream.text()])
                run = await stream.result()
        *_, whole = [partial async for partial in stream.partial_output()]
        assert pydantic.TypeAdapter(wanted).validate_python(whole) == value
        assert (run.output, text, len(bodies)) == (value, run.messages[-1].text, 2)
        form = output_format(bodies[0])
        assert form["strict"]
        CHECKERS[model](form["schema"], strict=True)
        assert jsonschema_rs.is_valid(form["schema"], answer)


async def test_gemini_and_bedrock_enforce_the_wrapper_of_a_union():
    agent = create_agent(id="a", output_schema=Cat | Dog)
    answer = {"result": {"kind": "Cat", "data": {"kind": "cat"}}}
    schemas = []
    for model, write in ((native.GEMINI, native.gemini), (native.CLAUDE, native.converse)):
        async with native.mocked(model, write({"text": json.dumps(answer)})) as (client, bodies):
            assert (await agent.run("Go", client=client)).output == Cat(kind="cat")
        if model == native.GEMINI:
            schemas.append(bodies[0]["generationConfig"]["responseJsonSchema"])
        else:
            structure = bodies[0]["outputConfig"]["textFormat"]["structure"]
            schemas.append(json.loads(structure["jsonSchema"]["schema"]))
    check_anthropic(schemas[1], strict=True)
    for schema in schemas:
        assert jsonschema_rs.is_valid(schema, answer)
        assert not jsonschema_rs.is_valid(schema, {"result": answer["result"] | {"kind": "Dog"}})


async def test_a_constraint_that_claude_cannot_enforce_is_described_and_still_validated():
    answers = '{"kind": "cat", "lives": -1}', '{"kind": "cat", "lives": 1}'
    async with mocked("openrouter:anthropic/claude-opus-5", *answers) as (client, bodies):
        run = await create_agent(id="a", output_schema=Cat).run("Go", client=client)
    lives = output_format(bodies[0])["schema"]["properties"]["lives"]
    assert (lives["description"], run.output.lives) == ('{"minimum":0}', 1)


@pytest.mark.parametrize(
    "model", ["phaseo:anthropic/claude-opus-5", "openrouter:anthropic/claude-opus-5"]
)
async def test_a_mapping_that_claude_could_only_leave_empty_is_asked_for_in_words(model):
    schema = {"type": "object", "additionalProperties": NUMBER}
    text = json.dumps(await sent(model, attrs.evolve(HELLO, output_schema=schema)))
    assert ("json_schema" in text, "JSON Schema" in text) == (False, True)


async def test_a_server_that_ignores_the_wrapper_is_still_understood():
    async with mocked("chat:m", "[1, 2]") as (client, _):
        run = await create_agent(id="a", output_schema=list[int]).run("Go", client=client)
    assert run.output == [1, 2]


def test_a_null_that_is_a_real_value_for_its_name_is_never_taken_for_an_omission():
    inner = {"type": "object", "properties": {"a": TEXT}}
    assert strict_output(record(a={"type": ["string", "null"]}, b=inner), OPENAI) is None


NAMES = st.sampled_from(["gone", "kept", 'a"\\', "{,}"])
VALUES = st.recursive(
    st.none() | st.integers() | st.text('n"\\,:{}[]é', max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=10,
)


def without_gone(value):
    if isinstance(value, dict):
        return {k: without_gone(v) for k, v in value.items() if (k, v) != ("gone", None)}
    return [without_gone(each) for each in value] if isinstance(value, list) else value


@settings(derandomize=True, deadline=None, max_examples=150)
@given(VALUES, st.booleans(), st.sampled_from([None, 1]), st.integers(1, 9))
def test_an_answer_is_restored_alike_however_it_is_cut(value, wrapped, indent, size):
    if not wrapped and not isinstance(value, dict):
        value = {"kept": value}
    text = json.dumps({"value": value} if wrapped else value, indent=indent)
    output = StrictOutput({}, "value", frozenset({"gone"}))
    whole, cut = AnswerFilter(print, (), output), AnswerFilter(print, (), output)
    pieces = [cut.feed(text[at : at + size]) for at in range(0, len(text), size)]
    restored = whole.feed(text) + whole.close()
    assert "".join(pieces) + cut.close() == restored
    assert json.loads(restored) == without_gone(value)
