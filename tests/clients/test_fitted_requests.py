"""Settings, histories and attachments are sent in the form that the model and provider accept."""

import json
import re

import attrs
import httpx2
import pytest

from trio_agent import File, Image, Message, ModelError, ModelRequest, ToolCall, create_agent, tool
from trio_agent.clients._facts import RULES, Facts

from .sending import mocked, sent
from .server import HELLO, Collector

PDF = File(b"pdf", "application/pdf", name="a.pdf")
WAV = File(b"wav", "audio/x-wav", name="a.wav")
PDF_URL = "data:application/pdf;base64,cGRm"


def asking(**settings):
    return attrs.evolve(HELLO, **settings)


def showing(*attachments):
    return ModelRequest(messages=[Message("user", "Look", attachments=attachments)])


def history(body):
    return body.get("messages") or body["input"]


@tool
async def fetch():
    """Fetch."""
    return PDF


def test_every_rule_names_a_source_and_sets_only_facts_that_exist():
    for rule in RULES:
        assert len(rule.source) > 10
        assert rule.facts.keys() <= attrs.fields_dict(Facts).keys()


@pytest.mark.parametrize("model", ["vllm:m", "ollama:m", "chat:m", "openai:Qwen/Qwen3-8B"])
async def test_a_model_whose_server_only_enforces_the_schema_is_shown_it_too(model):
    body = await sent(model, asking(output_schema={"type": "array", "items": {"type": "integer"}}))
    schema = body["response_format"]["json_schema"]["schema"]
    assert json.loads(body["messages"][0]["content"].partition("Schema: ")[2]) == schema


@pytest.mark.parametrize("model", ["chat:m", "vllm:m", "responses:m", "messages:m"])
async def test_roles_alternate_after_a_failed_turn_or_a_trim(model):
    messages = [
        Message("assistant", "Left over"),
        Message("user", "one"),
        Message("assistant", ""),
        Message("user", "two", attachments=(Image(b"png", "image/png"),)),
        Message("assistant", "Seen"),
        Message("user", "three"),
        Message("user", "four"),
    ]
    turns = history(await sent(model, ModelRequest(messages=messages)))
    roles = ["user", "assistant", "user", "assistant", "user"]
    assert [turn["role"] for turn in turns] == roles[model == "messages:m" :]
    assert re.search("one.*two.*cG5n.*Seen.*three.*four", json.dumps(turns))


@pytest.mark.parametrize("model", ["chat:mistralai/Devstral-Small", "openrouter:mistralai/mixtral"])
async def test_a_mistral_model_gets_its_ids_and_its_order_behind_any_server(model):
    messages = [
        Message("user", "Go"),
        Message("assistant", "", [ToolCall("toolu_01ABC", "f")]),
        Message("tool", "1", tool_call_id="toolu_01ABC"),
        Message("user", "Again"),
    ]
    _, call, result, between, _ = history(await sent(model, ModelRequest(messages=messages)))
    assert re.fullmatch("[a-zA-Z0-9]{9}", result["tool_call_id"])
    assert (call["tool_calls"][0]["id"], between["role"]) == (result["tool_call_id"], "assistant")


@pytest.mark.parametrize(
    ("model", "attachment", "part"),
    [
        ("gemini:m", PDF, {"type": "image_url", "image_url": {"url": PDF_URL}}),
        ("mistral:m", PDF, {"type": "document_url", "document_url": PDF_URL}),
        (
            "openai:gpt-4.1",
            PDF,
            {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF_URL}},
        ),
        ("phaseo:m", PDF, {"type": "input_file", "filename": "a.pdf", "file_data": PDF_URL}),
        (
            "openai:gpt-audio",
            WAV,
            {"type": "input_audio", "input_audio": {"data": "d2F2", "format": "wav"}},
        ),
        (
            "phaseo:m",
            WAV,
            {"type": "input_audio", "input_audio": {"data": "d2F2", "format": "wav"}},
        ),
        ("mistral:voxtral-small", WAV, {"type": "input_audio", "input_audio": "d2F2"}),
        (
            "openai:gpt-6.3-astra",
            WAV,
            {"type": "input_audio", "audio_url": "data:audio/wav;base64,d2F2"},
        ),
        ("openai:gpt-4.1", File(file_id="f"), {"type": "file", "file": {"file_id": "f"}}),
        ("mistral:m", File(file_id="f"), {"type": "file", "file_id": "f"}),
        ("openai:gpt-5.5", File(file_id="f"), {"type": "input_file", "file_id": "f"}),
        (
            "anthropic:m",
            Image(file_id="f"),
            {"type": "image", "source": {"type": "file", "file_id": "f"}},
        ),
        (
            "chat:m",
            File(b"jpg", "image/JPG"),
            {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,anBn"}},
        ),
    ],
)
async def test_an_attachment_goes_in_the_form_that_the_provider_takes(model, attachment, part):
    options = {"protocol": "chat"} if model.startswith("gemini") else {}
    assert history(await sent(model, showing(attachment), **options))[0]["content"][1] == part


@pytest.mark.parametrize(
    ("model", "attachment"),
    [
        *((name, PDF) for name in ("groq:m", "vllm:m", "ollama:m", "azure:gpt-4.1", "deepseek:m")),
        ("chat:meta-llama/Llama-3.3-70B", PDF),
        ("openai:gpt-4.1", File(url="https://example.com/a.pdf")),
        ("openai:gpt-4.1", Image(file_id="a.png")),
        ("anthropic:m", WAV),
        ("anthropic:m", Image(b"pdf", "image/tiff", name="a.tiff")),
        ("openrouter:anthropic/claude-opus-5", File(b"pdf", "application/zip", name="a.zip")),
    ],
)
async def test_the_model_is_told_of_an_attachment_that_cannot_be_sent(model, attachment, caplog):
    text = json.dumps(history(await sent(model, showing(attachment))))
    assert re.search(r"a\.\w+ could not be loaded for you", text)
    assert not re.search("cGRm|d2F2", text)
    assert "an attachment was not sent" in caplog.text


async def test_a_run_goes_on_when_an_unknown_server_refuses_a_tools_pdf():
    call = {"id": "a", "function": {"name": "fetch"}}
    refusal = httpx2.Response(400, json={"error": {"message": "Unknown part type: file"}})
    script = {"choices": [{"message": {"tool_calls": [call]}}]}, refusal, "Done"
    async with mocked("chat:m", *script) as (client, bodies):
        run = await create_agent(id="a", tools=[fetch]).run("Read", client=client)
    assert run.output == "Done"
    assert ["cGRm" in json.dumps(body) for body in bodies] == [False, True, False]
    assert "a.pdf could not be loaded" in json.dumps(bodies[2])


async def test_the_refusal_of_one_bad_file_does_not_stop_later_ones_being_sent():
    message = "Invalid input_file: this model does not support file type .zip"
    refusal = httpx2.Response(400, json={"error": {"message": message}})
    async with mocked("responses:m", refusal, "Done") as (client, bodies):
        with pytest.raises(ModelError, match="zip"):
            await client.generate(showing(File(b"zip", "application/zip")))
        await client.generate(showing(PDF))
    assert "cGRm" in json.dumps(bodies[1])


@pytest.mark.parametrize("model", ["chat:m", "responses:m", "messages:m"])
async def test_a_text_file_reaches_the_model_decoded_or_not_at_all(model):
    body = await sent(model, showing(File("né".encode("utf-16"), "text/csv")))
    assert "né" in json.dumps(body, ensure_ascii=False)
    broken = File(b"n\xe9", "text/csv", name="a.csv")
    with pytest.raises(ModelError, match=r"Cannot decode a\.csv as utf-8"):
        await sent(model, showing(broken))
    result = Message("tool", tool_call_id="a", attachments=(broken,))
    assert "unknown encoding" in json.dumps(await sent(model, ModelRequest(messages=[result])))


@pytest.mark.parametrize(
    ("model", "limit", "streams"),
    [
        ("claude-sonnet-5-5", None, True),
        ("claude-sonnet-5-5", 21_333, False),
        ("claude-opus-4-1-20250805", 10_000, True),
    ],
)
async def test_a_long_claude_reply_is_streamed_inside_a_plain_run(model, limit, streams):
    async with mocked(f"anthropic:{model}", "Done") as (client, bodies):
        run = await create_agent(id="a", max_output_tokens=limit).run("Go", client=client)
    assert (run.output, bodies[0]["stream"]) == ("Done", streams)


SUMMARIZED = {"type": "adaptive", "display": "summarized"}


@pytest.mark.parametrize(
    ("model", "wanted", "thinking", "effort"),
    [
        ("claude-opus-5-5", "none", SUMMARIZED, "low"),
        ("claude-fable-5", "none", SUMMARIZED, "low"),
        ("claude-sonnet-5-6", "none", SUMMARIZED, "low"),
        ("claude-sonnet-5-5", "none", {"type": "between_tools"}, None),
        ("claude-opus-5", "none", {"type": "disabled"}, None),
        ("claude-haiku-5-5", "none", {"type": "disabled"}, None),
        ("claude-sonnet-4-20250514", "none", {"type": "disabled"}, None),
        ("claude-opus-5", None, SUMMARIZED, None),
        ("claude-opus-4-8", None, None, None),
        ("claude-opus-4-8", "minimal", SUMMARIZED, "low"),
        ("claude-opus-4-6", "xhigh", {"type": "adaptive"}, "high"),
    ],
)
async def test_claude_gets_the_nearest_thinking_that_it_accepts(model, wanted, thinking, effort):
    body = await sent(f"anthropic:{model}", asking(reasoning_effort=wanted))
    assert (body.get("thinking"), body.get("output_config", {}).get("effort")) == (thinking, effort)


async def test_turning_thinking_off_by_hand_leaves_no_request_for_a_summary():
    off = {"thinking": {"type": "disabled"}}
    assert off.items() <= (await sent("anthropic:claude-opus-5", HELLO, extra_body=off)).items()


@pytest.mark.parametrize(
    ("model", "wanted", "reasoning"),
    [
        ("openai:gpt-5.5", None, {"summary": "auto"}),
        ("openai:gpt-5.5", "none", {"effort": "none"}),
        ("openai:gpt-5.5", "minimal", {"effort": "low", "summary": "auto"}),
        ("openai:gpt-6-astra", "none", {"effort": "low", "summary": "auto"}),
        ("responses:gpt-5-mini", "none", {"effort": "minimal", "summary": "auto"}),
        ("responses:gpt-4.1", "none", None),
        ("responses:m", "turbo", {"effort": "turbo"}),
        ("phaseo:openai/gpt-5.4", None, None),
        ("phaseo:openai/gpt-5.4", "low", {"effort": "low", "summary": "auto"}),
        ("phaseo:anthropic/claude-sonnet-5.5", "none", {"effort": "low"}),
    ],
)
async def test_responses_gets_an_accepted_effort_and_a_summary(model, wanted, reasoning):
    assert (await sent(model, asking(reasoning_effort=wanted))).get("reasoning") == reasoning


async def test_an_organization_that_may_not_have_summaries_still_gets_its_answer():
    message = "Your organization must be verified to generate reasoning summaries."
    refusal = httpx2.Response(
        400, json={"error": {"message": message, "param": "reasoning.summary"}}
    )
    async with mocked("openai:gpt-5.5", refusal, "Done") as (client, bodies):
        assert (await client.generate(HELLO)).text == "Done"
    assert ["summary" in json.dumps(body) for body in bodies] == [True, False]


@pytest.mark.parametrize(
    ("model", "effort", "is_sent"),
    [
        ("anthropic:claude-opus-5", "none", False),
        ("anthropic:claude-haiku-4-5", None, True),
        ("anthropic:claude-haiku-4-5", "low", False),
        ("openai:gpt-5.5", None, False),
        ("openai:gpt-5.5", "none", True),
        ("openai:gpt-5.4", None, True),
        ("chat:m", "high", True),
    ],
)
async def test_a_temperature_that_would_be_refused_is_left_out_with_a_warning(
    model, effort, is_sent, caplog
):
    body = await sent(model, asking(temperature=0, reasoning_effort=effort))
    assert ("temperature" in body, "temperature was not sent" in caplog.text) == (
        is_sent,
        not is_sent,
    )


@pytest.mark.parametrize(
    ("model", "leads"),
    [
        ("openai:gpt-6.2-sol", True),
        ("azure:gpt-6.3-astra", True),
        ("phaseo:openai/gpt-6.2-astra", True),
        ("openai:gpt-6.1-sol", False),
    ],
)
async def test_instructions_that_would_not_be_cached_lead_the_input(model, leads):
    body = await sent(model, asking(instructions="Be brief."))
    assert ("instructions" not in body, body["input"][0]["content"] == "Be brief.") == (
        leads,
        leads,
    )


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("openai:gpt-4.1", {"parallel_tool_calls": False, "stop": ["END", "\n"], "seed": 7}),
        ("mistral:m", {"parallel_tool_calls": False, "stop": ["END", "\n"], "random_seed": 7}),
        ("openai:o3", {"parallel_tool_calls": False, "seed": 7}),
        ("responses:m", {"parallel_tool_calls": False}),
        (
            "anthropic:m",
            {
                "stop_sequences": ["END"],
                "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
            },
        ),
    ],
)
async def test_stop_seed_and_parallel_calls_have_each_providers_spelling(model, fields, caplog):
    request = asking(tools=[fetch], parallel_tool_calls=False, stop=["END", "\n"], seed=7)
    async with mocked(model, "One END two") as (client, bodies):
        assert (await client.generate(request)).text == "One "
        await client.generate(request, sink := Collector())
    assert "".join(sink.said) == "One "
    assert {
        k: v for k, v in bodies[0].items() if re.search("stop|seed|parallel|choice", k)
    } == fields
    assert caplog.text.count("seed was not sent") == ("seed" not in str(fields))


async def test_chat_completions_is_not_told_about_parallel_calls_without_tools():
    assert "parallel_tool_calls" not in await sent("chat:m", asking(parallel_tool_calls=False))


async def test_one_client_fits_the_same_history_to_each_model():
    request = showing(PDF)
    async with mocked("chat:gpt-4.1") as (client, bodies):
        for model in (None, "qwen3", None):
            await client.generate(attrs.evolve(request, model=model))
    assert ["cGRm" in json.dumps(body) for body in bodies] == [True, False, True]
