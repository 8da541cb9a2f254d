"""Bad servers and bad networks, on real sockets."""

import email.utils
import gzip
import itertools
import json
import logging
import time
import traceback
import zlib

import attrs
import httpx2
import pytest
import trio
import trio.testing

from trio_agent import ContextWindowError, Message, ModelError, RetryPolicy, create_agent
from trio_agent.clients import FallbackClient, open_client

from .replies import PROTOCOLS, TEXT, answer, body, chat_delta, events
from .server import HELLO, STREAM_HEAD, Collector, chunk, connected, serve, sse, streamed, whole

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
NO_RETRIES = create_agent(id="a", model_retry=RetryPolicy(max_retries=0))
KEY = "sk-test-0123456789"


def sending(*pieces, then=None):
    """Sends `pieces`, then `then` again and again, or hangs up if there is none."""

    async def reply(stream, received):
        await stream.send_all(b"".join(pieces))
        if then == b"":
            await stream.receive_some()
        while then:
            await stream.send_all(then)
            await trio.sleep(0.002)

    return reply


async def failure(reply, model="chat:m", streaming=False, **options):
    async with connected(model, reply, **options) as (client, server):
        with pytest.raises(ModelError) as caught:
            await client.generate(HELLO, Collector() if streaming else None)
        if callable(reply):  # It never finishes its reply, so the client must hang up.
            await server.all_closed()
    return caught.value


def error_body(message, **fields):
    return {"error": {"message": message, **fields}}


HTML = {"content-type": "text/html"}
SPEND_CAP = error_body(
    "", type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}
)
FAULTS = {
    "401": (whole(error_body("Bad key"), 401), False, "Check the API key"),
    "429": (whole(error_body("Slow"), 429, {"retry-after": 0}), True, "requests_per_minute"),
    "no quota": (whole(error_body("", code="insufficient_quota"), 429), False, "Add credit"),
    "spend cap": (whole(SPEND_CAP, 429), False, "Add credit"),
    "no balance": (whole(error_body("", code="credit_balance_exhausted"), 429), False, "credit"),
    "bad sample": (whole(error_body("", code="tool_use_failed"), 400), True, "Try again"),
    "529": (whole(error_body("Overloaded"), 529), True, "Overloaded"),
    "told not to retry": (whole("", 500, {"x-should-retry": "false"}), False, "HTTP 500"),
    "HTML 502": (whole("<html>Bad gateway</html>", 502, HTML), True, "Bad gateway"),
    "HTML 200": (whole("<html>Log in</html>", 200, HTML), True, "proxy"),
    "another API": (whole({"ok": True}), True, "base_url"),
    "error in a 200": (whole(error_body("Oops")), True, "Oops"),
    "redirect": (whole("", 307, {"location": "/elsewhere"}), False, "Redirects"),
    "not HTTP": (sending(b"SSH-2.0\r\n\r\n"), True, "illegal status line"),
    "no reply": (sending(), True, "without sending a response"),
    "cut body": (sending(whole({"a": 1})[:-2]), True, "without sending complete message"),
    "endless headers": (sending(b"HTTP/1.1 200 OK\r\na: ", then=b"a" * 2**16), True, "too long"),
    "endless error": (sending(b"HTTP/1.1 500 X\r\n\r\n", then=b"a" * 2**18), True, "HTTP 500"),
    "damaged gzip": (whole("{}{}", 200, {"content-encoding": "gzip"}), True, "decompressing"),
    "wrong API": (whole(error_body("Use /v1/responses"), 400), False, "protocol='responses'"),
    "too deep": (whole("[" * 100_000), True, "not JSON"),
}


@each_protocol
@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_gives_advice_and_a_run_that_can_be_continued(protocol, fault):
    reply, retryable, advice = FAULTS[fault]
    async with connected(f"{protocol}:m", reply, answer(protocol)) as (client, _):
        with pytest.raises(ModelError, match=advice) as caught:
            await NO_RETRIES.run("Hi", client=client)
        assert caught.value.retryable is retryable
        assert len(str(caught.value)) < 2000
        assert (await NO_RETRIES.continue_run(caught.value.run, client=client)).output == TEXT


@pytest.mark.parametrize(
    "value",
    [
        error_body("Too much", code="context_length_exceeded"),
        error_body("This model's maximum context length is 8192 tokens."),
        error_body("Your input exceeds the context window of this model."),
        error_body("prompt is too long: 200001 tokens > 200000 maximum"),
        error_body("input length and `max_tokens` exceed context limit: 1 + 2 > 2"),
        error_body("Input (9 tokens) is longer than the model's context length (8 tokens)"),
        error_body("prompt too long; exceeded max context length"),
        error_body("", type="exceed_context_size_error"),
        [error_body("The input token count (9) exceeds the maximum number of tokens allowed (8).")],
    ],
)
async def test_a_full_context_window_has_its_own_error(value):
    error = await failure(whole(value, 400))
    assert (type(error), error.retryable) == (ContextWindowError, False)


async def test_waits_are_read_in_all_three_forms():
    async def wait(headers):
        return (await failure(whole("", 503, headers))).retry_after

    assert await wait({"retry-after-ms": 250, "retry-after": 9}) == 0.25
    assert await wait({"retry-after": 1.5}) == 1.5
    assert 800 < await wait({"retry-after": email.utils.formatdate(time.time() + 900)}) <= 900
    assert [await wait({"retry-after": bad}) for bad in ("nan", "-1", "soon")] == [None] * 3


async def test_phaseos_diagnostics_are_kept():
    value = {
        "error": "upstream_error",
        "description": "All failed",
        "generation_id": "G-1",
        "failed_providers": ["openai"],
        "provider_failure_diagnostics": {"hint": "Check the region"},
    }
    error = await failure(whole(value, 502), "phaseo")
    assert (error.status, error.request_id, error.diagnostics) == (502, "G-1", value)
    assert "upstream_error: All failed: Check the region" in str(error)


@pytest.mark.parametrize(
    ("protocol", "event", "retryable"),
    [
        ("chat", error_body("Oops", code=502), True),
        ("chat", error_body("Oops", status_code=400), False),
        ("responses", {"type": "error", "code": "server_error", "message": "Oops"}, True),
        ("responses", {"type": "response.failed", "response": error_body("Oops")}, True),
        ("messages", {"type": "error", **error_body("Oops", type="overloaded_error")}, True),
    ],
)
async def test_an_error_in_mid_stream_is_raised(protocol, event, retryable):
    reply = streamed(*events(protocol)[:4], event)
    error = await failure(reply, f"{protocol}:m", streaming=True)
    assert (error.status, error.retryable, "Oops" in str(error)) == (200, retryable, True)


@pytest.mark.parametrize("key", [KEY, lambda: KEY])
@pytest.mark.parametrize("status", [200, 401])
async def test_secrets_that_a_server_echoes_appear_nowhere(key, status, caplog):
    caplog.set_level(logging.DEBUG)
    reply = whole(error_body(f"{KEY} and other-secret\x1b[2J", more={KEY: [KEY]}), status)
    options = {"api_key": key, "extra_headers": {"X-Gateway-Token": "other-secret"}}
    async with connected("chat:m", reply, **options) as (client, server):
        with pytest.raises(ModelError) as caught:
            await NO_RETRIES.run("Hi", client=client)
    error = caught.value
    shown = [traceback.format_exception(error), error.diagnostics, error.run.to_json(), client]
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in repr(shown) + caplog.text
    assert "other-secret" not in repr(shown) + caplog.text
    assert str(error).isprintable()


async def test_a_key_echoed_in_broken_http_is_nowhere_in_the_errors_chain():
    error = await failure(sending(f"oops {KEY}\r\n\r\n".encode()))
    assert "[redacted]" in str(error)
    assert (error.__cause__, error.__context__) == (None, None)


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_a_compressed_reply_is_read_and_limited_by_its_full_size(name, pack):
    text, headers = "many words " * 20_000, {"content-encoding": name}
    plain = whole(pack(json.dumps(body("chat", text)).encode()), 200, headers)
    stream = whole(pack(sse(*events("chat", text))), 200, headers | {"content-type": "text/plain"})
    async with connected("chat:m", plain, stream) as (client, _):
        assert [(await client.generate(HELLO, s)).text for s in (None, Collector())] == [text] * 2
    assert "max_reply_bytes" in str(await failure(plain, max_reply_bytes=100_000))


async def test_deltas_that_arrive_with_broken_framing_are_published_before_the_error():
    reply, sink = sending(STREAM_HEAD, chunk(sse(chat_delta(content="a"))), b"?\r\n"), Collector()
    async with connected("chat:m", reply) as (client, _):
        with pytest.raises(ModelError, match="broke"):
            await client.generate(HELLO, sink)
    assert sink.said == ["a"]


async def test_a_request_larger_than_the_sockets_buffer_arrives_whole():
    text = "0123456789" * 800_000
    async with connected("chat:m", answer("chat")) as (client, server):
        await client.generate(attrs.evolve(HELLO, messages=[Message("user", text)]))
    assert server.requests[0].json["messages"][0]["content"] == text


async def test_closing_the_client_fails_a_request_in_flight():
    async def ask():
        with pytest.raises(ModelError, match="broke"):
            await client.generate(HELLO)

    async with (
        serve(sending(STREAM_HEAD, then=b"")) as server,
        trio.open_nursery() as nursery,
        open_client("chat:m", server.url) as client,
    ):
        nursery.start_soon(ask)
        while not server.requests:  # noqa: ASYNC110
            await trio.sleep(0.005)


@pytest.mark.parametrize(
    ("protocol", "ping"),
    [
        *((protocol, b": ping\n\n") for protocol in PROTOCOLS),
        ("chat", sse(chat_delta(content=""))),
        ("responses", sse({"type": "keepalive"})),
        ("messages", b"event: ping\n" + sse({"type": "ping"})),
        ("chat", b""),
    ],
)
async def test_a_keep_alive_is_not_progress(protocol, ping):
    reply = sending(STREAM_HEAD, then=ping and chunk(ping))
    error = await failure(reply, f"{protocol}:m", streaming=True, idle_timeout=0.05)
    assert ("idle_timeout" in str(error), error.retryable) == (True, True)


@pytest.mark.parametrize("streaming", [False, True])
async def test_an_endless_reply_meets_the_size_limit_or_the_overall_deadline(streaming):
    reply = sending(STREAM_HEAD, then=chunk(sse(chat_delta(content="a" * 1000))))
    error = await failure(reply, streaming=streaming, max_reply_bytes=5000)
    assert ("max_reply_bytes (5,000)" in str(error), error.retryable) == (True, False)
    assert "more than 0.05 s" in str(await failure(reply, streaming=streaming, timeout=0.05))


@pytest.mark.parametrize("then", [None, b""])
async def test_a_reply_is_kept_whatever_the_connection_does_after_its_last_event(then):
    reply = sending(STREAM_HEAD, chunk(sse(*events("chat"))), then=then)
    async with connected("chat:m", reply) as (client, _):
        assert (await client.generate(HELLO, Collector())).text == TEXT


@pytest.mark.parametrize(
    "reply",
    [
        sending(b"HTTP/1.0 200 OK\r\n\r\n", sse(*events("chat"))),
        b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\n" + whole(body("chat")),
        whole(body("chat")) + whole(body("chat", "a reply that nobody asked for")),
    ],
    ids=["ended by closing", "informational first", "a surplus reply"],
)
async def test_unusual_http_gives_each_request_its_own_reply(reply):
    async with connected("chat:m", reply, answer("chat", "Next")) as (client, _):
        texts = [(await client.generate(HELLO, Collector())).text for _ in range(2)]
    assert texts == [TEXT, "Next"]


async def test_text_before_a_cut_is_not_repeated_by_a_retry_or_a_fallback():
    cut = sending(STREAM_HEAD, chunk(sse(chat_delta(content="a"), chat_delta(content="b"))))
    deltas = []

    async def read(client):
        async with create_agent(id="a", models=["other"]).stream("Hi", client=client) as stream:
            async for delta in stream.text():
                deltas.append(delta)

    async with connected("chat:m", cut, answer("chat")) as (client, server):
        with pytest.raises(ModelError):
            await read(FallbackClient(client, client))
    assert (deltas, len(server.requests)) == (["a", "b"], 1)


async def test_a_pooled_connection_that_the_server_closed_is_replaced():
    async with connected("chat:m", sending(whole(body("chat")))) as (client, server):
        for _ in range(2):
            assert (await client.generate(HELLO)).text == TEXT
            await server.all_closed()
    assert server.connections == 2


async def test_a_pooled_connection_that_dies_under_a_request_is_retried():
    agent = create_agent(id="a", model_retry=RetryPolicy(backoff=0))
    async with connected("chat:m", answer("chat"), sending(), answer("chat")) as (client, _):
        await agent.run("Hi", client=client)
        assert (await agent.run("Hi", client=client)).steps[0].model_attempts == 2


async def test_a_refused_connection_names_the_address():
    with trio.socket.socket() as unused:
        await unused.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unused.getsockname()[1]}"
        async with open_client("chat:m", f"http://{place}") as client:
            with pytest.raises(ModelError, match=f"Could not connect to {place}"):
                await client.generate(HELLO)


async def test_a_handshake_that_stalls_meets_the_connect_deadline():
    with trio.socket.socket() as silent:
        await silent.bind(("127.0.0.1", 0))
        silent.listen()
        url = f"https://127.0.0.1:{silent.getsockname()[1]}"
        async with open_client("chat:m", url, connect_timeout=0.05) as client:
            with pytest.raises(ModelError, match="connect_timeout"):
                await client.generate(HELLO)


@pytest.mark.slow
async def test_1000_runs_half_left_in_mid_stream_leave_no_socket_or_task():
    stalled = sending(STREAM_HEAD, chunk(sse(chat_delta(content="a"))), then=b"")
    async with connected("chat:m", *[answer("chat"), stalled] * 500) as (client, server):
        tasks = trio.lowlevel.current_statistics().tasks_living
        for number in range(1000):
            async with NO_RETRIES.stream("Hi", client=client) as stream:
                async for _ in stream.text():
                    if number % 2:
                        break
        await server.all_closed()
        await trio.testing.wait_all_tasks_blocked()
        assert server.connections == 500
        assert trio.lowlevel.current_statistics().tasks_living == tasks


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_cancellation_at_any_step_leaves_a_client_that_works(streaming):
    class CancelAt(trio.abc.Instrument):
        def after_task_step(self, stepped):
            nonlocal left
            if stepped is task and (left := left - 1) < 0:
                scope.cancel()

    task = trio.lowlevel.current_task()
    for steps in itertools.count():
        async with connected("chat:m", answer("chat"), max_concurrency=1) as (client, _):
            left, instrument = steps, CancelAt()
            trio.lowlevel.add_instrument(instrument)
            with trio.CancelScope() as scope:
                for _ in range(2):  # On a new connection, then on a pooled one.
                    await client.generate(HELLO, Collector() if streaming else None)
            trio.lowlevel.remove_instrument(instrument)
            assert (await client.generate(HELLO)).text == TEXT
        if not scope.cancelled_caught:
            break
    assert steps > 4


async def test_leaving_the_client_closes_its_connections_even_when_cancelled():
    async with serve(answer("chat")) as server:
        with trio.CancelScope() as scope:
            async with open_client("chat:m", server.url) as client:
                await client.generate(HELLO)
                assert server.open == 1
                scope.cancel()
        await server.all_closed()
        with pytest.raises(ModelError, match="not open"):
            await client.generate(HELLO)


async def test_the_applications_own_transport_gives_the_same_replies_and_errors():
    stalled = sending(STREAM_HEAD, then=b"")
    async with (
        httpx2.AsyncHTTPTransport() as transport,
        connected("chat:m", answer("chat"), sending(), stalled, transport=transport) as (c, server),
        trio.open_nursery() as nursery,
    ):
        assert (await c.generate(HELLO, Collector())).text == TEXT
        with pytest.raises(ModelError, match="broke"):
            await c.generate(HELLO)
        nursery.start_soon(c.generate, HELLO)
        while len(server.requests) < 3:  # noqa: ASYNC110
            await trio.sleep(0.005)
        nursery.cancel_scope.cancel()
        with trio.CancelScope(shield=True):  # `all_closed` has its own deadline.
            await server.all_closed()
