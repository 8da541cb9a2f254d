"""Addresses, keys, prices and fallback. Providers' own addresses get a mock transport."""

import sys

import attrs
import httpx2
import pytest

from trio_agent import ContextWindowError, ModelError, Usage, create_agent
from trio_agent.clients import FallbackClient, Price, open_client
from trio_agent.clients._chat import ChatCodec
from trio_agent.testing import ScriptedClient

from .replies import body
from .sending import mocked
from .server import HELLO


async def exchange(model, reply=None, request=HELLO, **options):
    seen = []

    def handle(request):
        seen.append(request)
        protocol = request.url.path.rpartition("/")[2].replace("completions", "chat")
        return httpx2.Response(200, json={**body(protocol), **(reply or {})})

    async with open_client(model, transport=httpx2.MockTransport(handle), **options) as client:
        response = await client.generate(request)
    return seen[0], response


@pytest.mark.parametrize(
    ("provider", "url"),
    [
        ("openai", "https://api.openai.com/v1/chat/completions"),
        ("anthropic", "https://api.anthropic.com/v1/messages"),
        ("phaseo", "https://api.phaseo.app/v1/responses"),
        ("cerebras", "https://api.cerebras.ai/v1/chat/completions"),
        ("deepseek", "https://api.deepseek.com/chat/completions"),
        ("groq", "https://api.groq.com/openai/v1/chat/completions"),
        ("mistral", "https://api.mistral.ai/v1/chat/completions"),
        ("openrouter", "https://openrouter.ai/api/v1/chat/completions"),
        ("xai", "https://api.x.ai/v1/chat/completions"),
    ],
)
async def test_a_providers_key_goes_to_its_own_address_and_no_other(provider, url, monkeypatch):
    variable = f"{provider.upper()}_API_KEY"
    with pytest.raises(ModelError, match=variable):
        open_client(f"{provider}:m")
    monkeypatch.setenv(variable, "the-key\n")
    request, _ = await exchange(f"{provider}:m")
    assert request.url == url
    assert request.headers.get("x-api-key") or request.headers["authorization"] == "Bearer the-key"
    for elsewhere in ("https://example.com/v1", url.replace("https", "http")):
        request, _ = await exchange(f"{provider}:m", base_url=elsewhere)
        assert "the-key" not in repr(request.headers.raw)


@pytest.mark.parametrize(
    ("model", "protocol", "path"),
    [
        *((model, None, "completions") for model in ("gpt-4o", "gpt-5", "gpt-5.2", "o3", "x-pro")),
        *(
            (model, None, "responses")
            for model in ("gpt-5.4-mini", "gpt-5.10", "gpt-6-sol", "o3-pro", "gpt-5.1-codex")
        ),
        ("gpt-6-sol", "chat", "completions"),
    ],
)
async def test_an_openai_model_is_reached_on_an_api_where_it_can_call_tools(model, protocol, path):
    options = {"api_key": "k", "protocol": protocol}
    as_default, _ = await exchange(f"openai:{model}", **options)
    as_asked, _ = await exchange(
        "openai:other", request=attrs.evolve(HELLO, model=model), **options
    )
    assert as_default.url == as_asked.url
    assert as_asked.url.path.endswith(path)


async def test_an_address_in_the_environment_gets_the_key_beside_it(monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.example.com/")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "k")
    request, _ = await exchange("azure:deployment", protocol="responses")
    assert request.url == "https://mine.example.com/openai/v1/responses"
    assert request.headers["authorization"] == "Bearer k"


async def test_an_anthropic_token_is_sent_as_a_bearer(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "t")
    request, _ = await exchange("anthropic:m", extra_headers={"Anthropic-Version": "2026-10-21"})
    assert request.headers["authorization"] == "Bearer t"
    assert request.headers.get_list("anthropic-version") == ["2026-10-21"]


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/"])
async def test_the_messages_address_works_with_or_without_v1(path):
    request, _ = await exchange("messages:m", base_url=f"http://example.com{path}?x=1")
    assert request.url == "http://example.com/v1/messages?x=1"


async def test_a_codecs_path_with_no_leading_slash_does_not_change_the_host():
    class Relative(ChatCodec):
        path = "chat/completions"

    sent, _ = await exchange("acme:m", base_url="https://api.example.com", protocol=Relative)
    assert sent.url == "https://api.example.com/chat/completions"


async def test_a_models_name_may_hold_a_colon():
    request, _ = await exchange("ollama:qwen3:8b")
    assert b'"model":"qwen3:8b"' in request.content


async def test_a_key_function_may_be_async_and_its_failure_is_a_model_error():
    async def key():
        return "fresh"

    request, _ = await exchange("openai:m", api_key=key)
    assert request.headers["authorization"] == "Bearer fresh"
    for bad in (lambda: 1 / 0, lambda: None, lambda: "a\r\nb: c"):
        with pytest.raises(ModelError, match="api_key function"):
            await exchange("openai:m", api_key=bad)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "gpt-5"}, "provider:model"),
        ({"base_url": None}, "pass base_url"),
        ({"base_url": "localhost:8080"}, "base_url must be"),
        ({"base_url": "http://a/b c"}, "base_url must be"),
        ({"base_url": "http://a:b"}, "base_url must be"),
        ({"base_url": "http://me:hunter2@a"}, "no credentials"),
        ({"api_key": "hunter2\r\nx: y"}, "one line"),
        ({"api_key": 5}, "api_key"),
        ({"extra_headers": {"a": "hunter2\nx"}}, "one line"),
        ({"extra_headers": {"Content-Length": "1"}}, "cannot be set"),
        ({"extra_body": {"messages": []}}, "cannot set 'messages'"),
        ({"extra_body": {"a": object()}}, "JSON"),
        ({"timeout": float("nan")}, "timeout"),
        ({"max_concurrency": 0}, "max_concurrency"),
        ({"protocol": "grpc"}, "protocol"),
        ({"prices": {"m": 3}}, "prices"),
    ],
)
def test_a_wrong_argument_fails_at_once_by_name(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause) as caught:
        open_client(**{"model": "chat:m", "base_url": "http://example.com", **options})
    assert "hunter2" not in str(caught.value)


async def test_cost_is_the_providers_then_the_applications_then_the_tables(monkeypatch):
    async def cost(model="gpt-4o-2024-08-06", prices=None, **more):
        usage = {"prompt_tokens": 1000, "completion_tokens": 100, **more}
        reply = {"model": model, "usage": usage}
        return (await exchange("openai:alias", reply, api_key="k", prices=prices))[1].usage.cost

    assert await cost(prices=Price(1, 2), cost=0) == 0
    assert await cost(cost_in_usd_ticks=10**9) == 0.1
    upstream = {"upstream_inference_cost": 2}
    assert await cost(cost=0.5, cost_details=upstream, is_byok=True) == 2.5
    assert await cost(cost=2, cost_details=upstream, is_byok=False) == 2
    assert await cost(prices={"alias": Price(1, 2)}) == 0.0012
    assert await cost() == 0.0035
    assert await cost("unheard-of") is None
    monkeypatch.setitem(sys.modules, "genai_prices.data", None)
    assert await cost() is None


@pytest.mark.parametrize("broken", [lambda: None, lambda *args, **kwargs: object()])
async def test_a_change_in_the_price_library_loses_no_reply(monkeypatch, caplog, broken):
    monkeypatch.setattr("genai_prices.calc_price", broken)
    async with mocked("openai:gpt-4.1", "Paid", prices=None) as (client, _):
        replies = [await client.generate(HELLO) for _ in range(2)]
    assert [(reply.text, reply.usage.cost) for reply in replies] == [("Paid", None)] * 2
    assert caplog.text.count("genai-prices failed") == 1


SEARCHES = [{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "find")]


@pytest.mark.parametrize(
    ("model", "fields", "counts", "extra_cost"),
    [
        ("openai:gpt-5.5", {"service_tier": "priority"}, {}, 0.012),
        ("openai:gpt-5.5", {"output": SEARCHES}, {}, 0.01),
        ("openai:gpt-5.5", {"tool_usage": {"web_search": {"num_requests": 3}}}, {}, 0.03),
        ("anthropic:claude-opus-5", {}, {"server_tool_use": {"web_search_requests": 2}}, 0.02),
        ("anthropic:claude-opus-5", {}, {"speed": "fast"}, 0.01375),
        (
            "anthropic:claude-opus-5",
            {},
            {"cache_creation": {"ephemeral_1h_input_tokens": 1000}},
            0.00375,
        ),
    ],
)
async def test_the_tables_cost_follows_tiers_and_searches(model, fields, counts, extra_cost):
    async def cost(fields, counts):
        usage = {"input_tokens": 1000, "output_tokens": 100, "cache_creation_input_tokens": 1000}
        reply = {**fields, "usage": usage | counts}
        return (await exchange(model, reply, api_key="k"))[1].usage.cost

    assert await cost(fields, counts) - await cost({}, {}) == pytest.approx(extra_cost)


def test_cached_tokens_have_their_own_prices():
    usage = Usage(1000, 10, cached_tokens=600, cache_write_tokens=300)
    assert Price(10, 100, cached=1, cache_write=20).cost(usage) == 0.0086


async def test_a_fallback_client_is_asked_for_its_own_model():
    first, second = ScriptedClient(ModelError("down")), ScriptedClient("up")
    run = await create_agent(id="a", model="big").run("Hi", client=FallbackClient(first, second))
    assert run.output == "up"
    assert (first.requests[0].model, second.requests[0].model) == ("big", None)


async def test_when_every_client_fails_the_error_is_one_worth_retrying_and_names_the_rest():
    errors = ContextWindowError("full"), ModelError("busy", retryable=True)
    with pytest.raises(ModelError, match="busy") as caught:
        await FallbackClient(*map(ScriptedClient, errors)).generate(HELLO)
    assert caught.value.__notes__ == ["Another client failed too: full"]
