"""Bedrock's Converse API. The mock checks every request against botocore's service model."""

import json

import attrs
import httpx2
import pytest

from trio_agent import (
    Citation,
    ContextWindowError,
    File,
    HostedCall,
    Image,
    Message,
    ModelError,
    ModelRequest,
    ToolCall,
    Usage,
    create_agent,
)

from .native import (
    CLAUDE,
    LLAMA,
    NOVA,
    converse,
    delta,
    ending,
    frame,
    frames,
    mocked,
    sent,
    start,
    stop,
)
from .server import HELLO, Collector
from .test_gemini import CITY, add

REASONING = {"reasoningContent": {"reasoningText": {"text": "Hmm", "signature": "sig"}}}
BLOCKS = [
    REASONING,
    {"reasoningContent": {"redactedContent": "YWJjZA=="}},
    {"text": "Adding"},
    {"toolUse": {"toolUseId": "c1", "name": "add", "input": {"a": 1, "b": 2}}},
    {"toolUse": {"toolUseId": "c2", "name": "add", "input": {"a": 3, "b": 4}}},
]
EVENTS = [
    ("messageStart", {"role": "assistant"}),
    *(delta(0, reasoningContent={"text": text}) for text in ("H", "mm")),
    delta(0, reasoningContent={"signature": "sig"}),
    *(delta(1, reasoningContent={"redactedContent": data}) for data in ("YWI=", "Y2Q=")),
    *(delta(2, text=text) for text in ("Add", "ing")),
    start(3, toolUse={"toolUseId": "c1", "name": "add"}),
    *(delta(3, toolUse={"input": text}) for text in ('{"a":1,', '"b":2}')),
    stop(3),
    start(4, toolUse={"toolUseId": "c2", "name": "add"}),
    delta(4, toolUse={"input": '{"a":3,"b":4}'}),
    stop(4),
    *ending("tool_use"),
]
CACHE_POINT = {"cachePoint": {"type": "default"}}


@pytest.mark.parametrize("first", [converse(*BLOCKS, stop="tool_use"), frames(*EVENTS)])
async def test_parallel_calls_go_back_with_their_reasoning_and_their_results(first):
    agent = create_agent(id="a", tools=[add], instructions="Be brief.")
    async with mocked(CLAUDE, first, converse({"text": "10"})) as (client, bodies):
        run = await agent.run("Add", client=client)
    assert (run.output, run.usage.total_tokens) == ("10", 30)
    _, assistant, results = bodies[1]["messages"]
    assert assistant["content"] == BLOCKS
    assert results["content"] == [
        {"toolResult": {"toolUseId": "c1", "content": [{"text": "3"}], "status": "success"}},
        {"toolResult": {"toolUseId": "c2", "content": [{"text": "7"}], "status": "success"}},
        CACHE_POINT,
    ]
    assert bodies[1]["system"] == [{"text": "Be brief."}, CACHE_POINT]


@pytest.mark.parametrize("size", [1, 7, 10_000])
async def test_a_stream_publishes_the_same_pieces_however_it_is_cut(size):
    data, seen, sink = b"".join(frames(*EVENTS)), [], Collector()
    request = attrs.evolve(
        HELLO,
        on_tool_call=lambda call: seen.append(call.id),
        on_tool_arguments=lambda *piece: seen.append(piece),
    )
    async with mocked(CLAUDE, [data[at : at + size] for at in range(0, len(data), size)]) as (c, _):
        await c.generate(request, sink)
    assert (sink.thought, sink.said) == (["H", "mm"], ["Add", "ing"])
    assert seen == [
        *(("c1", "add", '{"a":1,'), ("c1", "add", '"b":2}'), "c1"),
        *(("c2", "add", '{"a":3,"b":4}'), "c2"),
    ]


async def test_a_stream_that_is_cut_before_it_says_why_it_stopped_is_an_error():
    pieces = frames(*EVENTS)
    for count in range(len(pieces) - 1):
        async with mocked(CLAUDE, [*pieces[:count], pieces[count][:20]]) as (client, _):
            with pytest.raises(ModelError, match="ended before"):
                await client.generate(HELLO, Collector())


def exception(name, message):
    return frame({"message": message}, message_type="exception", exception_type=name)


def refusal(status, name, message):
    headers = {"x-amzn-errortype": f"{name}:http://internal/", "x-amzn-requestid": "R-1"}
    return httpx2.Response(status, json={"message": message}, headers=headers)


@pytest.mark.parametrize(
    ("reply", "cause", "retryable"),
    [
        ([exception("throttlingException", "Too many tokens")], "Too many tokens", True),
        ([exception("modelStreamErrorException", "Oops")], "Oops", True),
        ([exception("validationException", "Bad")], "Bad", False),
        ([frame({}, message_type="error", error_code="E", error_message="Oops")], "E: Oops", True),
        ([frames(delta(0, text="abc"))[0].replace(b"abc", b"abd")], "damaged", True),
        (frames(delta(0, toolUse={"input": "{}"})), "never started", True),
        (converse({"text": "Half"}, stop="malformed_tool_use"), "malformed_tool_use", True),
        ({"Output": {"__type": "UnknownOperationException"}}, "base_url", True),
        (refusal(429, "ThrottlingException", "Too many tokens"), "ThrottlingException", True),
        (refusal(424, "ModelErrorException", "Invalid sequence"), "Invalid sequence", True),
        (refusal(403, "AccessDeniedException", "No access"), "may use this model", False),
    ],
)
async def test_each_failure_says_what_it_is_and_whether_to_retry(reply, cause, retryable):
    async with mocked(CLAUDE, reply) as (client, _):
        with pytest.raises(ModelError, match=cause) as caught:
            await client.generate(HELLO, Collector())
    assert (type(caught.value), caught.value.retryable) == (ModelError, retryable)


async def test_a_full_window_has_its_own_error_and_amazons_request_id():
    reply = refusal(400, "ValidationException", "Input is too long for requested model.")
    async with mocked(CLAUDE, reply) as (client, _):
        with pytest.raises(ContextWindowError) as caught:
            await client.generate(HELLO)
    assert (caught.value.status, caught.value.request_id) == (400, "R-1")


@pytest.mark.parametrize(
    ("reason", "meaning"),
    [
        ("guardrail_intervened", "content_filter"),
        ("content_filtered", "content_filter"),
        ("model_context_window_exceeded", "length"),
        ("a_new_reason", "incomplete"),
    ],
)
async def test_a_blocked_or_unfinished_reply_has_a_finish_reason_that_says_so(reason, meaning):
    async with mocked(NOVA, converse({"text": "Sorry"}, stop=reason)) as (client, _):
        assert (await client.generate(HELLO)).finish_reason == meaning


async def test_a_call_that_the_limit_cut_off_is_not_announced():
    events = *EVENTS[8:10], stop(3), *ending("max_tokens")
    async with mocked(CLAUDE, frames(*events)) as (client, _):
        request = attrs.evolve(HELLO, on_tool_call=pytest.fail)
        assert (await client.generate(request, Collector())).finish_reason == "length"


async def test_cached_tokens_count_as_input_and_have_their_price():
    usage = {"cacheReadInputTokens": 1000, "cacheWriteInputTokens": 100}
    reply = converse({"text": "Hi"})
    reply["usage"] |= usage
    async with mocked(CLAUDE, reply, prices=None) as (client, _):
        got = (await client.generate(HELLO)).usage
    assert attrs.evolve(got, cost=None) == Usage(1110, 5, 1000, cache_write_tokens=100)
    assert got.cost == pytest.approx(1.1 * (10 * 3 + 1000 * 0.3 + 100 * 3.75 + 5 * 15) / 1e6)


PDF = File(b"pdf", "application/pdf", name="My  report (v2).pdf")
AWKWARD = [
    Message("assistant", " ", [ToolCall("a/1", "add", "{}"), ToolCall("b", "add", "{}")]),
    Message("tool", "", (), "a/1", attachments=(Image(b"png", "image/png"), PDF)),
    Message("tool", "No", (), "b", is_error=True),
    Message("user", "", attachments=(PDF, PDF)),
    Message("assistant", ""),
    Message("user", ""),
]


@pytest.mark.parametrize("tools", [[add], []])
@pytest.mark.parametrize("model", [CLAUDE, NOVA, LLAMA, "bedrock:writer.palmyra-x4-v1:0"])
async def test_a_history_from_elsewhere_is_made_acceptable(model, tools):
    text = json.dumps(await sent(model, ModelRequest(messages=AWKWARD, tools=tools)))
    assert (text.count("cGRm"), text.count("cG5n")) == (3, 1)
    has_status = bool(tools) and model in (CLAUDE, NOVA)
    assert ('"status": "error"' in text, "Error: No" in text) == (has_status, not has_status)
    assert ("cachePoint" in text) == (model in (CLAUDE, NOVA))


async def test_a_model_that_takes_nothing_beside_a_result_gets_a_reply_in_between():
    history = [*AWKWARD[:1], Message("tool", "1", (), "a/1"), *AWKWARD[2:3], *HELLO.messages]
    request = ModelRequest(messages=history, tools=[add])
    assert [len((await sent(model, request))["messages"]) for model in (CLAUDE, LLAMA)] == [3, 5]


async def test_attachments_go_as_bytes_or_s3_addresses_and_the_model_is_told_of_others():
    attachments = (
        Image(url="s3://bucket/a.jpg"),
        File(b"mp3", "audio/mp3"),
        File(b"mov", "video/quicktime"),
        File("né".encode(), "text/csv", name="c.csv"),
        Image(url="https://example.com/a.png"),
        PDF,
    )
    body = await sent(NOVA, ModelRequest(messages=[Message("user", "", attachments=attachments)]))
    _, *blocks, note, document = body["messages"][0]["content"]
    assert blocks == [
        {"image": {"format": "jpeg", "source": {"s3Location": {"uri": "s3://bucket/a.jpg"}}}},
        {"audio": {"format": "mp3", "source": {"bytes": "bXAz"}}},
        {"video": {"format": "mov", "source": {"bytes": "bW92"}}},
        {"text": "c.csv:\nné"},
    ]
    assert "example.com/a.png could not be loaded" in note["text"]
    assert document["document"]["name"] == "My report (v2) pdf (1)"


async def test_settings_are_spelt_in_converses_way():
    settings = {"temperature": 0, "top_p": 0.5, "max_output_tokens": 9, "stop": ["END"]}
    extra = {"inferenceConfig": {"topP": None}, "cachePoint": None}
    body = await sent(NOVA, attrs.evolve(HELLO, extra_body=extra, **settings))
    assert body == {
        "inferenceConfig": {"temperature": 0, "maxTokens": 9, "stopSequences": ["END"]},
        "messages": [{"role": "user", "content": [{"text": "Hello"}]}],
    }


async def test_a_stop_sequence_holds_for_a_model_that_cannot_be_given_one():
    async with mocked("bedrock:qwen.qwen3-32b-v1:0", converse({"text": "a.b"})) as (client, bodies):
        assert (await client.generate(attrs.evolve(HELLO, stop=["."]))).text == "a"
    assert "inferenceConfig" not in bodies[0]


@pytest.mark.parametrize(
    ("model", "effort", "fields"),
    [
        (CLAUDE, "low", {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        (
            "bedrock:global.anthropic.claude-opus-4-7",
            "high",
            {
                "thinking": {"type": "adaptive", "display": "summarized"},
                "output_config": {"effort": "high"},
            },
        ),
        ("bedrock:openai.gpt-oss-120b-1:0", "max", {"reasoning_effort": "high"}),
        (LLAMA, "high", None),
    ],
)
async def test_an_effort_is_spelt_in_the_models_own_way(model, effort, fields):
    body = await sent(model, attrs.evolve(HELLO, reasoning_effort=effort))
    assert body.get("additionalModelRequestFields") == fields


@pytest.mark.parametrize(
    ("model", "fields", "choice", "own_choice"),
    [
        (NOVA, {"tool_choice": "add"}, {"tool": {"name": "add"}}, None),
        (CLAUDE, {"tool_choice": "required"}, {"any": {}}, None),
        (CLAUDE, {"tool_choice": "none"}, None, {"type": "none"}),
        (
            CLAUDE,
            {"parallel_tool_calls": False},
            None,
            {"type": "auto", "disable_parallel_tool_use": True},
        ),
        (LLAMA, {"tool_choice": "add"}, None, None),
    ],
)
async def test_a_tool_choice_is_given_as_the_model_takes_it(model, fields, choice, own_choice):
    body = await sent(model, attrs.evolve(HELLO, tools=[add], **fields))
    assert body["toolConfig"].get("toolChoice") == choice
    assert body.get("additionalModelRequestFields", {}).get("tool_choice") == own_choice
    assert ("Reply with a call" in str(body)) == (model == LLAMA)


async def test_a_model_with_no_way_to_forbid_calls_is_offered_no_tools():
    request = ModelRequest(messages=AWKWARD, tools=[add], tool_choice="none")
    assert "toolConfig" not in await sent(NOVA, request)


async def test_an_output_schema_is_enforced_where_the_model_can_and_else_asked_for():
    request = attrs.evolve(HELLO, output_schema=CITY)
    structure = (await sent(CLAUDE, request))["outputConfig"]["textFormat"]["structure"]
    assert json.loads(structure["jsonSchema"]["schema"]) == CITY | {"additionalProperties": False}
    body = await sent(NOVA, request)
    assert ("outputConfig" in body, "city" in body["system"][0]["text"]) == (False, True)


@pytest.mark.parametrize(
    ("complaint", "field"),
    [
        ("extraneous key [cachePoint] is not permitted", "cachePoint"),
        ("This model doesn't support the status field.", "status"),
        ("This model doesn't support the outputConfig field.", "outputConfig"),
        ("This model doesn't support the strict field.", "strict"),
    ],
)
async def test_a_field_that_we_added_is_left_out_when_refused(complaint, field):
    replies = refusal(400, "ValidationException", complaint), converse({"text": "{}"})
    async with mocked(CLAUDE, *replies) as (client, bodies):
        await client.generate(ModelRequest(messages=AWKWARD, tools=[add], output_schema=CITY))
    assert [field in json.dumps(body) for body in bodies] == [True, False]


async def test_reasoning_goes_back_only_to_a_model_that_takes_it():
    async with mocked(CLAUDE, converse(REASONING, {"text": "Hi"})) as (client, bodies):
        history = (await create_agent(id="a").run("Hi", client=client)).messages
        for model in (None, NOVA.removeprefix("bedrock:")):
            await client.generate(ModelRequest(model, messages=[*history, *HELLO.messages]))
    assert ["reasoningContent" in str(body) for body in bodies] == [False, True, False]


async def test_bedrocks_own_tools_are_hosted_calls_and_its_sources_are_citations():
    use = {"toolUseId": "h", "name": "nova_grounding", "type": "server_tool_use"}
    events = (
        delta(0, text="Looking."),
        start(1, toolUse=use),
        delta(1, toolUse={"input": '{"query":"q"}'}),
        stop(1),
        start(2, toolResult={"toolUseId": "h"}),
        delta(2, toolResult=[{"text": "found"}]),
        delta(3, text="Yes."),
        delta(3, citation={"location": {"web": {"url": "https://example.com"}}}),
        *ending(),
    )
    async with mocked(NOVA, frames(*events)) as (client, _):
        response = await client.generate(HELLO, sink := Collector())
    assert response.text == "".join(sink.said) == "Looking.\n\nYes."
    hosted = HostedCall("h", "nova_grounding", {"query": "q"}, [{"text": "found"}])
    assert (response.hosted_calls, response.tool_calls) == ((hosted,), ())
    assert response.citations == (Citation("https://example.com", start=10, end=14),)
