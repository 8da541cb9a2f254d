"""What is sent."""

import itertools
import json
import typing

import attrs
import pytest

from trio_agent import (
    File,
    Image,
    Message,
    ModelRequest,
    Run,
    ToolCall,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.clients._chat import ChatCodec
from trio_agent.clients._schemas import normalized
from trio_agent.clients._strict import ANTHROPIC_OUTPUT, OPENAI, is_strict, strict_output

from .replies import CALLS, HISTORY, PROTOCOLS, SIGNATURE, TEXT, answer, body
from .sending import sent
from .server import HELLO, connected, whole

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
ATTACHMENTS = (
    Image(b"png", "image/png"),
    Image(url="https://example.com/a.png"),
    File(b"pdf", "application/pdf", name="a.pdf"),
    File(url="https://example.com/b.pdf"),
    File("né".encode(), "text/csv", name="c.csv"),
)
UPLOADS = (File(file_id="file-doc"), Image(file_id="file-img"), File(b"wav", "audio/x-wav"))


@tool
async def add(a: int, b: int):
    """Add."""
    return a + b


@tool
async def search(query: str, limit: int = 3):
    """Search."""


def conforms(value, hint):
    """Whether `value` is of an SDK's request type, with no field that the type does not list."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hasattr(hint, "__required_keys__"):
        fields = typing.get_type_hints(hint, include_extras=True)
        required = {key for key in fields if typing.get_origin(fields[key]) is typing.Required}
        return (
            isinstance(value, dict)
            and required <= value.keys() <= fields.keys()
            and all(conforms(item, fields[key]) for key, item in value.items())
        )
    if origin in (typing.Required, typing.Annotated):
        return conforms(value, arguments[0])
    if origin is typing.Literal:
        return value in arguments
    if origin in (typing.Union, type(int | str)):
        return any(conforms(value, option) for option in arguments)
    if origin is dict:
        return isinstance(value, dict)
    if origin is not None:
        return isinstance(value, list) and all(conforms(item, arguments[0]) for item in value)
    return isinstance(value, hint)


def request_type(protocol):
    if protocol == "chat":
        from openai.types.chat.completion_create_params import CompletionCreateParams as Params
    elif protocol == "responses":
        from openai.types.responses.response_create_params import ResponseCreateParams as Params
    else:
        from anthropic.types.message_create_params import MessageCreateParams as Params
    return Params


@each_protocol
async def test_a_request_with_everything_is_of_the_official_sdks_type(protocol):
    calls = [ToolCall("a", "add", {"a": 1}), ToolCall("b", "add")]
    request = ModelRequest(
        instructions="Be brief.",
        messages=[
            Message("user", "Look", attachments=ATTACHMENTS),
            Message("assistant", "Adding", calls),
            Message("tool", "3", tool_call_id="a", attachments=ATTACHMENTS),
            Message("tool", "no", tool_call_id="b", is_error=True),
        ],
        tools=[add, search],
        max_output_tokens=99,
        tool_choice="add",
        reasoning_effort="high",
        output_schema=CITY,
        parallel_tool_calls=False,
        stop=["END"],
        seed=7,
    )
    request.messages[2] = attrs.evolve(request.messages[2], attachments=ATTACHMENTS + UPLOADS)
    model = {"chat": "m", "responses": "gpt-6.2-sol", "messages": "claude-opus-5"}[protocol]
    value = await sent(f"{protocol}:{model}", request, streaming=True)
    if protocol == "chat":  # Only OpenAI gets a format beside tools, and it takes no file by URL.
        alone = await sent("chat:m", attrs.evolve(request, tools=()))
        value |= {key: alone[key] for key in ("response_format", "messages")}
    assert conforms(value, request_type(protocol))
    text = json.dumps(value, ensure_ascii=False)
    for piece in ("cG5n", "a.png", "cGRm", "b.pdf", "né"):
        assert text.count(piece) == 2
    assert "file-doc" in text
    assert ('"file-img"' in text, "d2F2" in text) == (protocol != "chat", protocol != "messages")
    for piece in ("Be brief.", "parallel_tool", "99", '"high"', '"json_schema"', '"city"'):
        assert piece in text
    value[HISTORY[protocol]][-1]["surprise"] = 1
    assert not conforms(value, request_type(protocol))


@pytest.mark.parametrize("model", ["chat:m", "phaseo"])
async def test_attachments_that_a_result_cannot_hold_follow_all_the_results(model):
    messages = [
        Message("assistant", "", [ToolCall("a", "f"), ToolCall("b", "f")]),
        Message("tool", "", tool_call_id="a", attachments=ATTACHMENTS[:1]),
        Message("tool", "2", tool_call_id="b"),
    ]
    value = await sent(model, ModelRequest(messages=messages))
    *_, first, second, attached = value.get("messages") or value["input"]
    assert [item.get("tool_call_id") or item["call_id"] for item in (first, second)] == ["a", "b"]
    assert attached["role"] == "user"
    assert "data:image/png;base64,cG5n" in json.dumps(attached)


AWKWARD = ModelRequest(
    messages=[
        Message("user", "one"),
        Message("assistant", ""),
        Message("user", " "),
        Message("assistant", "", [ToolCall("functions.f:0/" * 9, "a b.c", "[1")]),
        Message("tool", "", tool_call_id="functions.f:0/" * 9),
        Message("user", "two"),
    ]
)


async def test_an_awkward_history_is_made_acceptable_to_anthropic():
    first, second, third = (await sent("messages:m", AWKWARD))["messages"]
    assert [block["text"] for block in first["content"]] == ["one", "(empty)"]
    (call,) = second["content"]
    assert (call["name"], call["input"], call["id"].isalnum()) == ("a_b_c", {}, True)
    assert [block["type"] for block in third["content"]] == ["tool_result", "text"]
    assert third["content"][0]["tool_use_id"] == call["id"]


async def test_an_awkward_history_is_made_acceptable_to_mistral():
    value = await sent("mistral:m", AWKWARD, streaming=True)
    messages = value["messages"]
    assert [m["role"] for m in messages] == ["user", "assistant", "tool", "assistant", "user"]
    call_id = messages[1]["tool_calls"][0]["id"]
    assert (len(call_id), call_id.isalnum(), messages[2]["tool_call_id"]) == (9, True, call_id)
    assert "stream_options" not in value


async def test_another_providers_calls_get_what_gemini_and_deepseek_demand():
    assert (await sent("deepseek:m", AWKWARD))["messages"][1]["reasoning_content"] == ""
    (call,) = (await sent("gemini:m", AWKWARD, protocol="chat"))["messages"][1]["tool_calls"]
    assert call["extra_content"]["google"]["thought_signature"].startswith("skip_")


@each_protocol
@pytest.mark.parametrize("streaming", [False, True])
async def test_reasoning_goes_back_in_place_and_the_same_after_a_save(protocol, streaming):
    manual = define_tool(id="add", execute=False)
    agent = create_agent(id="a", tools=[manual])
    replies = answer(protocol, calls=CALLS[:1]), answer(protocol)
    async with connected(f"{protocol}:m", *replies) as (client, server):
        if streaming:
            async with agent.stream("Add", client=client) as stream:
                paused = await stream.result()
        else:
            paused = await agent.run("Add", client=client)
        for run in (Run.from_json(paused.to_json()), paused):
            await agent.continue_run(run, client=client, tool_outputs={"call_a": 3})
    _, loaded, live = server.requests
    assert loaded.raw == live.raw
    if protocol == "chat":
        (detail,) = live.json["messages"][1]["reasoning_details"]
        assert (detail["text"], detail["signature"]) == ("Hmm", SIGNATURE)
    elif protocol == "responses":
        assert live.json["input"][1:4] == body(protocol, calls=CALLS[:1])["output"]
    else:
        assert live.json["messages"][1]["content"] == body(protocol, calls=CALLS[:1])["content"]
    assert all(item.raw_provider_item for item in paused.items)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(PROTOCOLS, repeat=2)))
async def test_a_conversation_moves_to_another_provider_without_the_reasoning(first, second):
    agent = create_agent(id="a", tools=[add])
    async with (
        connected(f"{first}:m", answer(first, calls=CALLS), answer(first)) as (one, _),
        connected(f"{second}:m", answer(second)) as (other, server),
    ):
        run = await agent.run("Add", client=one)
        await agent.run("Again", client=other, history=run.messages)
    text = server.requests[0].raw.decode()
    assert SIGNATURE not in text
    assert "Hmm" not in text
    assert (text.count(TEXT), text.count("call_a"), text.count("call_b")) == (2, 2, 2)


@each_protocol
async def test_a_mended_call_overrules_what_the_provider_wrote(protocol):
    async with connected(f"{protocol}:m", answer(protocol, calls=CALLS[:1])) as (client, server):
        reply = await client.generate(HELLO)
        calls = [ToolCall("mended", "add", {"z": 9})]
        turn = Message("assistant", reply.text, calls, native=reply.native)
        await client.generate(attrs.evolve(HELLO, messages=[*HELLO.messages, turn]))
    text = server.requests[1].raw.decode().replace("\\", "")
    assert all(piece in text for piece in (SIGNATURE, '"mended"', '{"z":9}'))
    assert '"call_a"' not in text


@each_protocol
async def test_over_50_turns_each_request_starts_with_the_bytes_of_the_last(protocol):
    turns = [answer(protocol, calls=[(f"c{n}", "add", {"a": n, "b": 1})]) for n in range(50)]
    agent = create_agent(id="a", tools=[add], instructions="Add up.", max_steps=51)
    async with connected(f"{protocol}:m", *turns, answer(protocol)) as (client, server):
        await agent.run("Go", client=client)
    assert (len(server.requests), server.connections) == (51, 1)
    for earlier, later in itertools.pairwise(server.requests):
        assert later.raw.startswith(earlier.raw.removesuffix(b"]}") + b",")
    if protocol == "messages":
        value = server.requests[-1].json
        assert (
            value["cache_control"] == value["system"][0]["cache_control"] == {"type": "ephemeral"}
        )


async def test_each_message_and_tool_is_encoded_once(monkeypatch):
    encoded = []

    def counting(method):
        return lambda self, value, *rest: encoded.append(value) or method(self, value, *rest)

    for name in ("message", "tool"):
        monkeypatch.setattr(ChatCodec, name, counting(getattr(ChatCodec, name)))
    turns = [answer("chat", calls=[(f"c{n}", "add", {"a": n, "b": 1})]) for n in range(10)]
    async with connected("chat:m", *turns, answer("chat")) as (client, _):
        await create_agent(id="a", tools=[add]).run("Go", client=client)
    assert len(encoded) == 1 + 1 + 2 * 10


@each_protocol
async def test_a_tool_is_strict_only_where_its_schema_allows(protocol):
    async def flags(**options):
        value = await sent(f"{protocol}:m", attrs.evolve(HELLO, tools=[add, search]), **options)
        return [spec.get("function", spec).get("strict", False) for spec in value["tools"]]

    assert await flags() == [True, False]
    assert await flags(strict=False) == [False, False]


def holding(field, **more):
    return {**CITY, "properties": {"city": field}, **more}


@pytest.mark.parametrize(
    "field",
    [
        True,
        {},
        {"type": "object"},
        {"type": "object", "additionalProperties": {"type": "string"}},
        {"type": "array"},
        {"type": "string", "minLength": 1},
        {"type": "string", "format": "iri"},
        {"type": "object", "enum": [{}]},
        {"type": "string", "enum": ['5" disk']},
        {"const": "a\nb", "type": "string"},
        {"type": ["string", "null"], "enum": ["a", None]},
        {"oneOf": [{"type": "string"}]},
        {"$ref": "#/definitions/x"},
    ],
)
def test_a_schema_that_a_provider_would_refuse_is_not_strict(field):
    assert not is_strict(normalized(holding(field)), OPENAI)


def test_recursion_is_strict_for_openai_but_not_for_anthropic():
    node = holding({"type": "array", "items": {"$ref": "#/$defs/Node"}})
    schema = {**node, "$defs": {"Node": node}}
    assert is_strict(schema, OPENAI)
    assert strict_output(schema, ANTHROPIC_OUTPUT) is None


@each_protocol
async def test_an_output_schema_that_the_provider_cannot_take_is_asked_for_in_words(protocol):
    request = attrs.evolve(HELLO, output_schema={"type": "array"})
    text = json.dumps(await sent(f"{protocol}:m", request))
    assert "json_schema" not in text
    assert r"JSON Schema: {\"type\":\"array\"}" in text


@pytest.mark.parametrize(
    ("model", "thinking"),
    [
        ("claude-haiku-4-5", {"type": "enabled", "budget_tokens": 2048}),
        ("claude-opus-4-6", {"type": "adaptive"}),
    ],
)
async def test_reasoning_effort_takes_the_form_that_the_claude_model_knows(model, thinking):
    value = await sent(f"anthropic:{model}", attrs.evolve(HELLO, reasoning_effort="low"))
    assert value["thinking"] == thinking


@pytest.mark.parametrize(
    ("model", "tools", "enforced"),
    [
        ("openai:gpt-5", [add], True),
        ("openai:gpt-4-turbo", [], False),
        ("groq:openai/gpt-oss-120b", [], True),
        ("groq:qwen/qwen3.8-27b", [], True),
        ("groq:llama-3.3-70b-versatile", [], False),
        ("deepseek:m", [], False),
        *((f"{name}:m", [], True) for name in ("chat", "ollama", "mistral", "openrouter")),
        *((f"{name}:m", [add], False) for name in ("chat", "ollama", "mistral", "openrouter")),
    ],
)
async def test_a_format_is_sent_only_where_it_works_and_shuts_no_tool_out(model, tools, enforced):
    value = await sent(model, attrs.evolve(HELLO, tools=tools, output_schema=CITY))
    assert ("response_format" in value) is enforced
    is_shown = not enforced or model in ("chat:m", "ollama:m")
    assert ("JSON Schema" in value["messages"][0]["content"]) is is_shown


async def test_a_fine_tuned_model_is_given_nothing_strict():
    request = attrs.evolve(HELLO, tools=[add])
    assert "strict" not in json.dumps(await sent("openai:ft:gpt-4.1:me", request))


def test_a_schema_is_strict_up_to_openais_published_limits():
    def wide(size):
        fields = {f"field_{number}": {"type": "string"} for number in range(size)}
        return {**CITY, "properties": fields, "required": list(fields)}

    assert [is_strict(wide(size), OPENAI) for size in (4999, 5001)] == [True, False]
    choices = [holding({"type": "integer", "enum": list(range(size))}) for size in (1000, 1001)]
    assert [is_strict(schema, OPENAI) for schema in choices] == [True, False]


async def test_claude_is_given_required_properties_before_optional_ones():
    schema = {**CITY, "properties": {"note": {"type": "string"}, **CITY["properties"]}}
    value = await sent("anthropic:m", attrs.evolve(HELLO, output_schema=schema))
    assert list(value["output_config"]["format"]["schema"]["properties"]) == ["city", "note"]


async def test_groq_is_asked_in_words_for_a_schema_when_it_streams():
    request = attrs.evolve(HELLO, output_schema=CITY)
    value = await sent("groq:openai/gpt-oss-120b", request, streaming=True)
    assert "response_format" not in value
    assert "JSON Schema" in value["messages"][0]["content"]


@pytest.mark.parametrize(
    ("model", "field"),
    [("chat:llama", "max_tokens"), ("chat:o3", "max_completion_tokens")],
)
async def test_the_output_limit_has_the_name_that_the_model_knows(model, field):
    assert (await sent(model, attrs.evolve(HELLO, max_output_tokens=9)))[field] == 9


async def test_a_claude_model_that_may_think_unasked_has_room_for_it():
    assert (await sent("anthropic:claude-opus-5", HELLO))["max_tokens"] == 32_000
    assert (await sent("messages:other", HELLO))["max_tokens"] == 8192


async def test_asking_to_include_more_keeps_the_encrypted_reasoning():
    wanted = ["reasoning.encrypted_content", "web_search_call.results"]
    for include in (wanted, wanted[1:]):
        value = await sent("responses:m", HELLO, extra_body={"include": include})
        assert value["include"] == wanted


async def test_phaseo_gets_its_preset_routing_plugins_and_gateway_tools():
    extra = {
        "provider": {"order": ["openai"]},
        "plugins": [{"id": "response-healing"}],
        "tools": [{"type": "gateway:datetime"}],
        "reasoning": {"summary": "auto"},
        "temperature": None,
    }
    request = attrs.evolve(HELLO, model="@slug", tools=[add], reasoning_effort="low", temperature=1)
    value = await sent("phaseo", request, extra_body=extra)
    assert [spec["type"] for spec in value.pop("tools")] == ["function", "gateway:datetime"]
    assert value == {
        "model": "@slug",
        "stream": False,
        "provider": {"order": ["openai"]},
        "plugins": [{"id": "response-healing"}],
        "reasoning": {"effort": "low", "summary": "auto"},
        "input": [{"type": "message", "role": "user", "content": "Hello"}],
    }


async def test_a_paused_anthropic_turn_is_sent_back_and_finished_as_one_reply():
    hosted = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    paused = {**body("messages", "Searching."), "stop_reason": "pause_turn"}
    paused["content"].append(hosted)
    async with connected("messages:m", whole(paused), answer("messages")) as (client, server):
        reply = await client.generate(HELLO)
    assert server.requests[1].json["messages"][1]["content"] == paused["content"]
    assert (reply.text, reply.finish_reason) == (f"Searching.\n\n{TEXT}", "stop")
    assert reply.usage.input_tokens == 20


@pytest.mark.parametrize(("model", "kept"), [("phaseo", True), ("responses:m", False)])
async def test_reasoning_that_ends_a_reply_goes_back_only_where_it_is_accepted(model, kept):
    last = {"type": "reasoning", "id": "rs_effort", "summary": [], "encrypted_content": "x"}
    value = body("responses")
    value["output"].append(last)
    async with connected(model, whole(value)) as (client, server):
        run = await create_agent(id="a").run("Hi", client=client)
        await client.generate(ModelRequest(messages=run.messages))
    assert (last in server.requests[1].json["input"]) is kept
