"""Gemini's and Bedrock's replies, and mock servers that check requests as those APIs do.

The checks use the official SDKs' types, and restate the rules of each API's documentation.
"""

import contextlib
import functools
import itertools
import json
import re
import struct
import zlib

import httpx2

from trio_agent.clients import Price, open_client

from .server import sse

GEMINI = "gemini:gemini-3-flash-preview"
CLAUDE = "bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0"
NOVA = "bedrock:us.amazon.nova-pro-v1:0"
LLAMA = "bedrock:us.meta.llama4-maverick-17b-instruct-v1:0"


def gemini(*parts, finish="STOP", **fields):
    candidate = {"content": {"role": "model", "parts": list(parts)}, **fields}
    counts = {"promptTokenCount": 10, "candidatesTokenCount": 3, "thoughtsTokenCount": 2}
    return {"candidates": [{**candidate, "finishReason": finish}], "usageMetadata": counts}


def converse(*blocks, stop="end_turn"):
    message = {"role": "assistant", "content": list(blocks)}
    usage = {"inputTokens": 10, "outputTokens": 5}
    return {"output": {"message": message}, "stopReason": stop, "usage": usage}


def frame(payload, **headers):
    """One message of Amazon's binary event stream."""
    head = b""
    for name, value in headers.items():
        name = f":{name.replace('_', '-')}".encode()
        head += bytes([len(name)]) + name + struct.pack("!BH", 7, len(value)) + value.encode()
    data = json.dumps(payload).encode()
    message = struct.pack("!II", 16 + len(head) + len(data), len(head))
    message += struct.pack("!I", zlib.crc32(message)) + head + data
    return message + struct.pack("!I", zlib.crc32(message))


def frames(*events):
    return [frame(payload, message_type="event", event_type=name) for name, payload in events]


def delta(index, **fields):
    return "contentBlockDelta", {"contentBlockIndex": index, "delta": fields}


def start(index, **fields):
    return "contentBlockStart", {"contentBlockIndex": index, "start": fields}


def stop(index):
    return "contentBlockStop", {"contentBlockIndex": index}


def ending(reason="end_turn"):
    usage = {"inputTokens": 10, "outputTokens": 5}
    return ("messageStop", {"stopReason": reason}), ("metadata", {"usage": usage})


def check_gemini(body):
    from google.genai import types

    fields = {"contents", "systemInstruction", "tools", "toolConfig", "generationConfig"}
    assert body.keys() <= fields | {"continuationToken", "cachedContent", "safetySettings"}
    for content in [*body["contents"], body.get("systemInstruction", {})]:
        types.Content.model_validate_json(json.dumps(content))
    types.GenerationConfig.model_validate(config := body.get("generationConfig", {}))
    types.ToolConfig.model_validate(body.get("toolConfig", {}))
    check_gemini_schema(config.get("responseJsonSchema", {}))
    for tool in body.get("tools", ()):
        types.Tool.model_validate(tool)
        for function in tool.get("functionDeclarations", ()):
            assert re.fullmatch(r"[a-zA-Z_][\w.:-]{0,127}", function["name"])
            assert function["parametersJsonSchema"]["type"] == "object"
            check_gemini_schema(function["parametersJsonSchema"])
    assert body["contents"][0]["role"] == "user"
    calls = []
    for content in body["contents"]:
        parts = content["parts"]
        assert parts
        results = [part["functionResponse"] for part in parts if "functionResponse" in part]
        assert [(each.get("id"), each["name"]) for each in results] == calls
        assert len(results) in (0, len(parts))
        made = [part["functionCall"] for part in parts if "functionCall" in part]
        calls = [(each.get("id"), each["name"]) for each in made]


GEMINI_KEYWORDS = {"$defs", "$ref", "type", "format", "title", "description", "enum", "items"}
GEMINI_KEYWORDS |= {"prefixItems", "minItems", "maxItems", "minimum", "maximum", "anyOf", "oneOf"}
GEMINI_KEYWORDS |= {"properties", "additionalProperties", "required"}


def check_gemini_schema(root):
    visited = set()

    def check(node, required_path):
        """`required_path` has the references that were followed since an optional property."""
        assert node.keys() <= GEMINI_KEYWORDS
        assert node.get("format", "date") in ("date", "date-time", "time")
        assert all(type(each) in (str, int, float) and each != "" for each in node.get("enum", ()))
        assert set(node.get("required", ())) <= node.get("properties", {}).keys()
        assert "array" not in node.get("type", ()) or "items" in node
        if reference := node.get("$ref"):
            assert all(keyword.startswith("$") for keyword in node)
            assert reference not in required_path
            if (path := (*required_path, reference)) not in visited:
                visited.add(path)
                check(root["$defs"][reference.removeprefix("#/$defs/")], path)
        for name, each in node.get("properties", {}).items():
            check(each, required_path if name in node.get("required", ()) else ())
        inner = [node.get("items"), node.get("additionalProperties"), *node.get("prefixItems", ())]
        for each in [*inner, *node.get("anyOf", ()), *node.get("oneOf", ())]:
            if each not in (None, True, False):
                check(each, required_path)

    check(root, ())


@functools.cache
def converse_shape():
    import botocore.session

    service = botocore.session.get_session().get_service_model("bedrock-runtime")
    return service.operation_model("Converse").input_shape


def check_shape(value, shape):
    """botocore's own validator leaves out enums, patterns and upper bounds."""
    rules = shape.metadata
    if shape.type_name == "structure" and not shape.is_document_type:
        assert set(shape.required_members) <= value.keys() <= shape.members.keys(), shape.name
        assert len(value) == 1 or not shape.is_tagged_union, shape.name
        for name, each in value.items():
            check_shape(each, shape.members[name])
    elif shape.type_name in ("list", "string", "blob"):
        assert isinstance(value, list if shape.type_name == "list" else str), shape.name
        assert rules.get("min", 0) <= len(value) <= rules.get("max", len(value)), shape.name
        assert value in rules.get("enum", [value]), shape.name
        assert "pattern" not in rules or re.fullmatch(rules["pattern"], value), shape.name
        for each in value if shape.type_name == "list" else ():
            check_shape(each, shape.member)


def check_converse(body):
    check_shape({"modelId": "m", **body}, converse_shape())
    messages, calls, names = body["messages"], [], []
    for message, role in zip(messages, itertools.cycle(["user", "assistant"])):
        blocks = message["content"]
        assert (message["role"], bool(blocks)) == (role, True)
        results = [block["toolResult"] for block in blocks if "toolResult" in block]
        assert [result["toolUseId"] for result in results] == calls
        calls = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]
        assert not calls or "toolConfig" in body
        if any("document" in block for block in blocks):
            assert any("text" in block for block in blocks)
            assert not results
        for block in [*blocks, *(each for result in results for each in result["content"])]:
            assert block.get("text", "x").strip()
            names += [block["document"]["name"]] if "document" in block else []
    assert len(names) == len(set(names))
    assert all(re.fullmatch(r"[A-Za-z0-9()\[\]-]+( [A-Za-z0-9()\[\]-]+)*", name) for name in names)
    for tool in body.get("toolConfig", {}).get("tools", ()):
        schema = tool["toolSpec"]["inputSchema"]["json"]
        assert schema["type"] == "object"
        assert schema.keys().isdisjoint({"anyOf", "oneOf", "allOf"})


@contextlib.asynccontextmanager
async def mocked(model, *script, **options):
    """Yield a client, and the list of bodies that it sends. Each body is checked first.

    Each reply in `script` is a body, an `httpx2.Response`, or a list of events or of frames. The
    last one repeats.
    """
    is_bedrock = model.startswith("bedrock:")
    bodies, script = [], list(script or [(converse if is_bedrock else gemini)({"text": "OK"})])

    async def chunks(pieces):
        for piece in pieces:
            yield piece if is_bedrock else sse(piece)

    def respond(request):
        bodies.append(json.loads(request.content))
        (check_converse if is_bedrock else check_gemini)(bodies[-1])
        reply = script.pop(0) if len(script) > 1 else script[0]
        if isinstance(reply, list):
            kind = "application/vnd.amazon.eventstream" if is_bedrock else "text/event-stream"
            return httpx2.Response(200, content=chunks(reply), headers={"content-type": kind})
        return httpx2.Response(200, json=reply) if isinstance(reply, dict) else reply

    options = {"prices": Price(0, 0), "transport": httpx2.MockTransport(respond), **options}
    async with open_client(model, "http://127.0.0.1:1", "not-a-key", **options) as client:
        yield client, bodies


async def sent(model, request, **options):
    """Return the body that is sent for `request`."""
    async with mocked(model, **options) as (client, bodies):
        await client.generate(request)
    return bodies[0]
