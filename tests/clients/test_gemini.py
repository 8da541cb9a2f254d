"""Gemini's own protocol. The mock checks every request against google-genai's types."""

import json

import attrs
import httpx2
import pytest

from trio_agent import (
    Citation,
    File,
    HostedCall,
    Image,
    Message,
    ModelError,
    ModelRequest,
    Run,
    ToolCall,
    Usage,
    create_agent,
    tool,
)
from trio_agent.clients import open_client

from .native import GEMINI, gemini, mocked, sent
from .server import HELLO, Collector

OLD = "gemini:gemini-2.5-flash"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@tool
async def add(a: int, b: int):
    """Add."""
    return a + b


def call(a, b, **fields):
    return {"functionCall": {"name": "add", "args": {"a": a, "b": b}}, **fields}


THOUGHT = {"text": "Hmm", "thought": True}
CALLS = THOUGHT, call(1, 2, thoughtSignature="c2ln"), call(3, 4)


@pytest.mark.parametrize("streaming", [False, True])
async def test_parallel_calls_go_back_with_their_signature_and_their_results(streaming):
    first = [gemini(part, finish=None) for part in CALLS] + [gemini({"text": ""})]
    agent = create_agent(id="a", tools=[add], instructions="Be brief.")
    async with mocked(GEMINI, first if streaming else gemini(*CALLS), gemini({"text": "10"})) as (
        client,
        bodies,
    ):
        run = await agent.run("Add", client=client)
    assert (run.output, run.usage) == ("10", Usage(20, 10, cost=0, reasoning_tokens=4))
    assert bodies[1]["systemInstruction"] == {"parts": [{"text": "Be brief."}]}
    _, model, results = bodies[1]["contents"]
    for part in model["parts"][1:]:
        del part["functionCall"]["id"]
    assert model == {"role": "model", "parts": list(CALLS)}
    outputs = [part["functionResponse"]["response"] for part in results["parts"]]
    assert outputs == [{"output": "3"}, {"output": "7"}]


async def test_a_stream_publishes_text_thoughts_arguments_and_calls_as_they_come():
    signed = {"text": "", "thoughtSignature": "c2ln"}
    parts = THOUGHT, THOUGHT, {"text": "a"}, {"text": "b"}, signed, call(1, 2)
    calls, pieces, sink = [], [], Collector()
    request = attrs.evolve(
        HELLO, on_tool_call=calls.append, on_tool_arguments=lambda *piece: pieces.append(piece)
    )
    async with mocked(GEMINI, [*(gemini(p, finish=None) for p in parts), gemini()]) as (client, _):
        response = await client.generate(request, sink)
    assert (sink.thought, sink.said, tuple(calls)) == (["Hmm"] * 2, ["a", "b"], response.tool_calls)
    assert pieces == [(calls[0].id, "add", '{"a":1,"b":2}')]
    joined = {"text": "HmmHmm", "thought": True}, {"text": "ab"}, signed, call(1, 2)
    assert (response.native.parts, response.finish_reason) == (joined, "tool_calls")


async def test_a_run_that_paused_on_chat_completions_goes_on_with_its_signature():
    @tool(require_approval=True)
    async def pay():
        """Pay."""

    def respond(request):
        requests.append(request)
        if "generateContent" in request.url.path:
            return httpx2.Response(200, json=gemini({"text": "Paid"}))
        made = {"id": "c1", "function": {"name": "pay", "arguments": "{}"}}
        made["extra_content"] = {"google": {"thought_signature": "c2ln"}}
        return httpx2.Response(200, json={"choices": [{"message": {"tool_calls": [made]}}]})

    requests, agent = [], create_agent(id="a", tools=[pay])
    options = {"api_key": "k", "transport": httpx2.MockTransport(respond)}
    async with open_client(GEMINI, protocol="chat", **options) as client:
        saved = (await agent.run("Pay", client=client)).to_json()
    async with open_client(GEMINI, **options) as client:
        run = await agent.continue_run(Run.from_json(saved), client=client, approvals=["c1"])
    (part,) = json.loads(requests[1].content)["contents"][1]["parts"]
    assert (run.output, part["thoughtSignature"]) == ("Paid", "c2ln")
    assert requests[0].url.path == "/v1beta/openai/chat/completions"


AWKWARD = [
    Message("assistant", "", [ToolCall("a/1", "3d-view", "{}"), ToolCall("b", "add", "{}")]),
    Message("tool", "", (), "a/1", attachments=(Image(b"png", "image/png"),)),
    Message("tool", "No", (), "b", True, (File(b"wav", "audio/wav"),)),
    Message("user", ""),
    Message("assistant", ""),
    Message("user", "Go on"),
]


@pytest.mark.parametrize("model", [GEMINI, OLD])
async def test_a_history_from_elsewhere_is_made_acceptable(model):
    _, calls, results, user = (await sent(model, ModelRequest(messages=AWKWARD)))["contents"]
    is_recent = model == GEMINI
    assert ["thoughtSignature" in part for part in calls["parts"]] == [is_recent, False]
    viewed, failed = (part["functionResponse"] for part in results["parts"])
    assert ("parts" in viewed, failed["response"]) == (is_recent, {"error": "No"})
    later = [part["inlineData"]["mimeType"] for part in user["parts"] if "inlineData" in part]
    assert later == (["audio/wav"] if is_recent else ["image/png", "audio/wav"])


async def test_a_tool_whose_name_starts_with_a_digit_can_be_offered_and_called():
    @tool(id="3d-view")
    async def view():
        """View."""
        return "seen"

    async with mocked(GEMINI) as (client, bodies):
        await client.generate(attrs.evolve(HELLO, tools=[view]))
    name = bodies[0]["tools"][0]["functionDeclarations"][0]["name"]
    async with mocked(GEMINI, gemini({"functionCall": {"name": name}})) as (client, _):
        assert (await client.generate(HELLO)).tool_calls[0].name == "3d-view"


async def test_attachments_go_as_bytes_addresses_or_uploaded_files():
    attachments = (
        File(b"pdf", "application/pdf"),
        File(b"mp3", "audio/mp3"),
        File("né".encode(), "text/csv", name="c.csv"),
        Image(url="gs://bucket/a.jpg"),
        File(url="https://youtu.be/abc"),
        File(file_id="files/f1", media_type="video/mp4"),
        File(b"zip", "application/zip", name="a.zip"),
    )
    body = await sent(GEMINI, ModelRequest(messages=[Message("user", "", attachments=attachments)]))
    *parts, note = body["contents"][0]["parts"]
    uploaded = "https://generativelanguage.googleapis.com/v1beta/files/f1"
    assert parts == [
        {"inlineData": {"mimeType": "application/pdf", "data": "cGRm"}},
        {"inlineData": {"mimeType": "audio/mpeg", "data": "bXAz"}},
        {"text": "c.csv:\nné"},
        {"fileData": {"fileUri": "gs://bucket/a.jpg", "mimeType": "image/jpeg"}},
        {"fileData": {"fileUri": "https://youtu.be/abc", "mimeType": "video/mp4"}},
        {"fileData": {"fileUri": uploaded, "mimeType": "video/mp4"}},
    ]
    assert "a.zip could not be loaded" in note["text"]


async def test_settings_and_hosted_tools_are_spelt_in_geminis_way():
    extra = {"tools": [{"googleSearch": {}}], "generationConfig": {"topK": 5}}
    settings = {"temperature": 0, "top_p": 0.5, "max_output_tokens": 9, "stop": ["\n"], "seed": 0}
    request = attrs.evolve(HELLO, tools=[add], tool_choice="add", extra_body=extra, **settings)
    body = await sent(GEMINI, request)
    assert body["generationConfig"] == {
        "temperature": 0,
        "topP": 0.5,
        "maxOutputTokens": 9,
        "topK": 5,
        "seed": 0,
        "stopSequences": ["\n"],
        "thinkingConfig": {"includeThoughts": True},
    }
    assert body["toolConfig"] == {
        "functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["add"]},
        "includeServerSideToolInvocations": True,
    }
    assert [list(each) for each in body["tools"]] == [["functionDeclarations"], ["googleSearch"]]


@pytest.mark.parametrize(
    ("model", "effort", "thinking"),
    [
        ("gemini-2.0-flash", "high", None),
        ("gemini-2.5-flash-lite", None, None),
        ("gemini-2.5-flash", "none", {"thinkingBudget": 0}),
        ("gemini-2.5-pro", "none", {"includeThoughts": True, "thinkingBudget": 512}),
        ("gemini-3-flash-preview", "none", {"includeThoughts": True, "thinkingLevel": "MINIMAL"}),
        ("gemini-3.1-pro-preview", "none", {"includeThoughts": True, "thinkingLevel": "LOW"}),
        ("gemini-3.8-flash", "max", {"includeThoughts": True, "thinkingLevel": "HIGH"}),
    ],
)
async def test_an_effort_becomes_the_nearest_that_the_model_accepts(model, effort, thinking):
    body = await sent(f"gemini:{model}", attrs.evolve(HELLO, reasoning_effort=effort))
    assert body.get("generationConfig", {}).get("thinkingConfig") == thinking


@pytest.mark.parametrize(
    ("model", "fields", "is_enforced"),
    [
        (OLD, {}, True),
        (OLD, {"tools": [add]}, False),
        (GEMINI, {"tools": [add]}, True),
        (GEMINI, {"tools": [add], "tool_choice": "required"}, False),
    ],
)
async def test_an_output_schema_is_enforced_where_gemini_allows_it(model, fields, is_enforced):
    body = await sent(model, attrs.evolve(HELLO, output_schema=CITY, **fields))
    assert body["generationConfig"].get("responseJsonSchema") == (CITY if is_enforced else None)
    assert ("city" in str(body.get("systemInstruction"))) is not is_enforced


@pytest.mark.parametrize(
    ("complaint", "field"),
    [
        ("Unknown name \"id\" at 'contents[1].parts[0].function_call'", '"id"'),
        ("Thinking_config.include_thoughts is only enabled when thinking is", "includeThoughts"),
        ("The schema produces a constraint that has too many states", "responseJsonSchema"),
    ],
)
async def test_a_field_that_we_added_is_left_out_when_refused(complaint, field):
    refusal = httpx2.Response(400, json={"error": {"message": complaint}})
    async with mocked(GEMINI, refusal, gemini({"text": "{}"})) as (client, bodies):
        await client.generate(ModelRequest(messages=AWKWARD, output_schema=CITY))
    assert [field in json.dumps(body) for body in bodies] == [True, False]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}, "PROHIBITED_CONTENT"),
        ({"candidates": [{"finishReason": "SAFETY"}]}, "SAFETY"),
        (gemini({"text": "Half"}, call(1, 2), finish="RECITATION"), "RECITATION"),
    ],
)
async def test_a_blocked_reply_is_no_answer_and_runs_no_call(reply, cause, streaming):
    calls = []
    async with mocked(GEMINI, [reply] if streaming else reply) as (client, bodies):
        request = attrs.evolve(HELLO, on_tool_call=calls.append)
        response = await client.generate(request, Collector())
        assert (response.finish_reason, calls) == ("content_filter", [])
        assert cause in str(response.response_meta)
        run = await create_agent(id="a", tools=[add]).run("Hi", client=client)
    assert (run.status, run.stop_reason, len(bodies)) == ("stopped", "content_filter", 2)


@pytest.mark.parametrize(("reason", "meaning"), [("MAX_TOKENS", "length"), ("NEW", "incomplete")])
async def test_half_an_answer_has_a_finish_reason_that_says_so(reason, meaning):
    async with mocked(GEMINI, gemini({"text": "Half"}, finish=reason)) as (client, _):
        assert (await client.generate(HELLO)).finish_reason == meaning


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (gemini(finish="MALFORMED_FUNCTION_CALL"), "MALFORMED_FUNCTION_CALL"),
        ([gemini({"text": "Half"}, finish=None)], "ended before"),
        ([gemini({"text": "a"}, finish=None), {"error": {"code": 503, "message": "Busy"}}], "Busy"),
        ({"candidates": [{"content": {"parts": "text"}}]}, "malformed"),
        ({}, "malformed"),
    ],
)
async def test_a_failed_or_unfinished_reply_is_an_error_worth_retrying(reply, cause):
    async with mocked(GEMINI, reply) as (client, _):
        with pytest.raises(ModelError, match=cause) as caught:
            await client.generate(HELLO)
    assert caught.value.retryable


async def test_a_stream_that_comes_as_a_json_array_is_read():
    array = httpx2.Response(200, json=[gemini({"text": "a"}, finish=None), gemini({"text": "b"})])
    async with mocked(GEMINI, array) as (client, _):
        assert (await client.generate(HELLO, Collector())).text == "ab"


async def test_a_long_reply_is_continued_with_its_token():
    first = gemini({"text": "a"}, finish="CONTINUATION", continuationToken="dG9r")
    async with mocked(GEMINI, first, gemini({"text": "b"})) as (client, bodies):
        response = await client.generate(HELLO)
    assert (response.text, response.finish_reason, response.usage.input_tokens) == (
        "ab",
        "stop",
        20,
    )
    assert bodies[1] == bodies[0] | {"continuationToken": "dG9r"}


async def test_searches_and_code_are_hosted_calls_and_sources_are_citations():
    sources = [{"web": {"uri": f"https://example.com/{n}", "title": n}} for n in "ab"]
    support = {"segment": {"startIndex": 6, "endIndex": 11}, "groundingChunkIndices": [1]}
    grounding = {"webSearchQueries": ["q"], "groundingChunks": sources}
    reply = gemini(
        {"executableCode": {"id": "x", "language": "PYTHON", "code": "1"}},
        {"codeExecutionResult": {"id": "x", "outcome": "OUTCOME_OK"}},
        {"text": "Olá! Olá."},
        groundingMetadata=grounding | {"groundingSupports": [support]},
    )
    async with mocked(GEMINI, reply) as (client, _):
        response = await client.generate(HELLO)
    code = {"language": "PYTHON", "code": "1"}
    assert response.hosted_calls == (
        HostedCall("x", "code_execution", code, {"outcome": "OUTCOME_OK"}),
        HostedCall("search", "google_search", {"queries": ["q"]}, sources),
    )
    assert response.citations == (
        Citation("https://example.com/b", "b", start=5, end=9),
        Citation("https://example.com/a", "a"),
    )
    assert response.tool_calls == ()
