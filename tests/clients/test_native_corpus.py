"""Gemini and Bedrock against outside data: recorded traffic, real tools and the schema suite."""

import base64
import json
from collections import defaultdict

import attrs
import jsonschema_rs
import pytest

from trio_agent import Message, ModelRequest, Native
from trio_agent.clients._gemini_schema import gemini_schema
from trio_agent.clients._schemas import normalized

from .native import CLAUDE, GEMINI, LLAMA, NOVA, check_gemini_schema, mocked, sent
from .server import HELLO, Collector, connected, whole
from .test_recordings import outcome
from .test_schema_dialects import ODD_SCHEMAS, Spec, check_anthropic, real_tools, record

__all__ = ["real_tools"]
each_model = pytest.mark.parametrize(
    "model", [GEMINI, "vertex:gemini-2.5-pro", CLAUDE, NOVA, LLAMA]
)


def recordings(corpus, protocol):
    paths = sorted((corpus / "wire" / protocol).glob("*.json"))
    assert len(paths) >= 70
    return {path.stem: json.loads(path.read_bytes()) for path in paths}


def replay(recording):
    body = recording.get("body") or base64.b64decode(recording["body_base64"])
    return whole(body, recording["status"], recording["headers"])


@pytest.mark.corpus
@pytest.mark.parametrize(("protocol", "provider"), [("gemini", "vertex"), ("converse", "bedrock")])
async def test_every_recording_gives_its_expected_values(corpus, protocol, provider):
    async with connected(f"{provider}:m") as (client, server):
        for name, recording in recordings(corpus, protocol).items():
            server.replies = [replay(recording)]
            got, expected = await outcome(client, recording), recording["expected"]
            assert {key: got.get(key) for key in expected} == expected, (name, got)


def essentials(history):
    """Yield what a provider checks in its own earlier turns: signatures, names and arguments."""
    for turn in history:
        for part in turn.get("parts") or turn["content"]:
            call = part.get("functionCall") or part.get("function_call") or part.get("toolUse")
            if signature := part.get("thoughtSignature") or part.get("thought_signature"):
                yield base64.urlsafe_b64decode(signature).hex()
            if "reasoningContent" in part:
                yield json.dumps(part, sort_keys=True)
            if call:
                yield json.dumps(
                    [call["name"], call.get("args", call.get("input"))], sort_keys=True
                )


@pytest.mark.corpus
@pytest.mark.parametrize(("protocol", "field"), [("gemini", "contents"), ("converse", "messages")])
async def test_a_reply_goes_back_as_the_next_recorded_request_sent_it(corpus, protocol, field):
    conversations, compared = defaultdict(dict), 0
    for name, recording in recordings(corpus, protocol).items():
        provider, cassette, index, _ = name.split("-", 3)
        conversations[provider, cassette][int(index)] = recording
    for (provider, cassette), turns in conversations.items():
        for index, first in turns.items():
            before, after = first["request"][field], turns.get(index + 1, first)["request"][field]
            if not (theirs := list(essentials(after[len(before) : len(before) + 1]))):
                continue
            model = f"{provider}:{first['model']}"
            async with connected(model, replay(first), prices={}) as (client, server):
                reply = await client.generate(HELLO, Collector() if first["stream"] else None)
            saved = Native(**json.loads(json.dumps(attrs.asdict(reply.native))))
            messages = [
                *HELLO.messages,
                Message("assistant", reply.text, reply.tool_calls, native=saved),
                *(Message("tool", "Done", (), call.id) for call in reply.tool_calls),
            ]
            async with mocked(model) as (client, bodies):
                await client.generate(ModelRequest(messages=messages, tools=[Spec("t", "", {})]))
            assert list(essentials(bodies[0][field])) == theirs, (cassette, index, server.url)
            compared += 1
    assert compared >= 10


async def accepted_schemas(model, specs):
    """Send `specs` to a mock that checks them, and return each tool's schema."""
    body = await sent(model, attrs.evolve(HELLO, tools=specs))
    if "contents" in body:
        return [each["parametersJsonSchema"] for each in body["tools"][0]["functionDeclarations"]]
    tools = [each["toolSpec"] for each in body["toolConfig"]["tools"]]
    for each in tools if model == CLAUDE else ():
        check_anthropic(each["inputSchema"]["json"], each.get("strict", False))
    assert model == CLAUDE or not any("strict" in each for each in tools)
    return [each["inputSchema"]["json"] for each in tools]


@pytest.mark.corpus
@each_model
async def test_every_real_tool_is_accepted_and_allows_all_that_it_did(real_tools, model):
    for start in range(0, len(real_tools), 20):  # With more tools, Claude gets none as strict.
        specs, examples = zip(*real_tools[start : start + 20], strict=True)
        for schema, values in zip(await accepted_schemas(model, specs), examples, strict=True):
            is_valid = jsonschema_rs.validator_for(schema, validate_formats=False).is_valid
            assert all(map(is_valid, values)), schema


@pytest.mark.corpus
def test_every_valid_value_of_the_json_schema_suite_stays_valid_for_gemini(corpus):
    checked = 0
    for path in sorted((corpus / "json-schema-suite").glob("**/draft2020-12/*.json")):
        for case in json.loads(path.read_bytes()) if path.stem != "vocabulary" else ():
            if isinstance(case["schema"], dict):
                check_gemini_schema(schema := gemini_schema(normalized(case["schema"])))
                is_valid = jsonschema_rs.Draft202012Validator(schema).is_valid
                values = [test["data"] for test in case["tests"] if test["valid"]]
                assert all(map(is_valid, values)), (path.name, case["description"])
                checked += len(values)
    assert checked > 500


NODE, JSON = {"$ref": "#/$defs/Node"}, {"$ref": "#/$defs/Json"}
GEMINI_ODD_SCHEMAS = [
    (
        record(a=NODE) | {"$defs": {"Node": record(next={"anyOf": [NODE, {"type": "null"}]})}},
        [{"a": {"next": {"next": None}}}],
    ),
    (
        record(a=JSON) | {"$defs": {"Json": {"type": ["array", "string"], "items": JSON}}},
        [{"a": [["x"]]}],
    ),
    (record(a=NODE | {"description": "A"}) | {"$defs": {"Node": {}}}, [{"a": 1}]),
    (record(a={"enum": ["", "x", None, True]}, b={"const": 1}), [{"a": None, "b": 1}]),
    (record(a={"type": "string", "format": "uri", "pattern": "^h"}), [{"a": "http://a"}]),
    (record(a={}) | {"required": ["a", "unlisted"]}, [{"a": 1, "unlisted": 2}]),
    (
        record(a={}) | {"patternProperties": {"^x": {}}, "additionalProperties": False},
        [{"a": 1, "x1": 2}],
    ),
]


@each_model
async def test_an_odd_tool_is_accepted_and_allows_all_that_it_did(model):
    odd = ODD_SCHEMAS + GEMINI_ODD_SCHEMAS
    schemas = await accepted_schemas(model, [Spec(f"{n}", "", s) for n, (s, _) in enumerate(odd)])
    for schema, (_, values) in zip(schemas, odd, strict=True):
        assert "a" in schema["properties"]
        assert all(map(jsonschema_rs.validator_for(schema).is_valid, values)), schema
    assert not jsonschema_rs.is_valid(schemas[2], {"a": "x"})
    assert not jsonschema_rs.is_valid(schemas[-4], {"a": None, "b": 2})


@pytest.mark.parametrize("schema", [schema for schema, _ in GEMINI_ODD_SCHEMAS])
def test_geminis_checker_refuses_an_odd_tool_as_it_was_written(schema):
    with pytest.raises(AssertionError):
        check_gemini_schema(schema)
