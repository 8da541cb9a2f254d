"""The one HTTP path: deadlines, content types, sockets, and what a client keeps."""

import gc
import logging
import socket
import traceback
import weakref

import attrs
import httpx2
import pytest
import trio

from trio_agent import Message, ModelError, create_agent
from trio_agent.clients import Price, open_client

from .replies import PROTOCOLS, TEXT, answer, body, chat_delta, events
from .server import (
    HELLO,
    STREAM_HEAD,
    Collector,
    chunk,
    connected,
    serve,
    sse,
    steps_of_deltas,
    streamed,
    whole,
)
from .test_faults import sending

PING = b"event: ping\n" + sse({"type": "ping"})


def client_of(model, *script):
    """A client whose reply is a stream. A number in `script` is a pause, in seconds."""

    async def stream():
        for step in script:
            if isinstance(step, bytes):
                yield step
            else:
                await trio.sleep(step)

    headers = {"content-type": "text/event-stream"}
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, content=stream())
    )
    return open_client(model, "http://127.0.0.1:1", "key", transport=transport)


async def test_a_model_may_think_for_six_minutes_behind_pings(autojump_clock):
    start, *rest = events("messages")
    async with client_of("messages:m", sse(start), *[10, PING] * 36, sse(*rest)) as client:
        assert (await client.generate(HELLO, Collector())).text == TEXT
    assert trio.current_time() == 360


async def test_the_idle_timeout_counts_from_the_latest_token(autojump_clock):
    token, end = sse(chat_delta(content="a")), sse(chat_delta("stop"), "[DONE]")
    async with client_of("chat:m", token, 0.9, token, 299.5, end) as client:
        assert (await client.generate(HELLO, Collector())).text == "aa"


async def test_a_reply_may_stream_for_twenty_minutes(autojump_clock):
    deltas = [10, sse(chat_delta(content="a"))] * 120
    async with client_of("chat:m", *deltas, sse(chat_delta("stop"), "[DONE]")) as client:
        assert (await client.generate(HELLO, Collector())).text == "a" * 120


@pytest.mark.parametrize(
    ("script", "end", "option"),
    [
        ([10**6], 300, "idle_timeout"),
        ([7, PING] * 200, 1200, "idle_timeout"),
        ([70, sse(chat_delta(content="a"))] * 200, 7200, "client's timeout"),
    ],
    ids=["silent", "only pings", "endless"],
)
async def test_a_stream_that_never_finishes_ends_at_a_deadline(autojump_clock, script, end, option):
    async with client_of("chat:m", *script) as client:
        with pytest.raises(ModelError, match=option):
            await client.generate(HELLO, Collector())
    assert trio.current_time() == end


@pytest.mark.parametrize(
    ("reply", "is_whole"),
    [
        (streamed(*events("chat")[:-1]), True),
        (sending(STREAM_HEAD, chunk(sse(*events("chat")[:-1])), chunk(b"")), True),
        (sending(b"HTTP/1.0 200 OK\r\n\r\n", sse(*events("chat")[:-1])), True),
        (sending(STREAM_HEAD, chunk(sse(*events("chat")[:-1]))), False),
        (sending(b"HTTP/1.0 200 OK\r\n\r\n", sse(*events("chat")[:-2])), False),
        (streamed(*events("chat")[:-3]), False),
    ],
    ids=["length", "chunked", "closed after usage", "cut", "closed before usage", "no finish"],
)
async def test_a_stream_without_done_counts_only_if_it_is_known_to_be_whole(reply, is_whole):
    async with connected("chat:m", reply) as (client, _):
        if is_whole:
            response = await client.generate(HELLO, Collector())
            assert (response.text, response.usage.output_tokens) == (TEXT, 5)
        else:
            with pytest.raises(ModelError, match="Try again"):
                await client.generate(HELLO, Collector())


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_reply_is_read_by_its_content_type_whichever_form_was_asked_for(protocol):
    stream = whole(sse(*events(protocol)), headers={"content-type": "Text/Event-Stream; a=b"})
    async with connected(f"{protocol}:m", stream, whole(body(protocol))) as (client, _):
        assert (await client.generate(HELLO)).text == TEXT
        assert (await client.generate(HELLO, sink := Collector())).text == TEXT
    assert "".join(sink.said) == TEXT


async def test_the_events_of_one_read_are_all_published_in_one_step():
    deltas = [chunk(sse(chat_delta(content="a")))] * 100
    reply = STREAM_HEAD + b"".join(deltas) + chunk(sse(chat_delta("stop"), "[DONE]")) + chunk(b"")
    async with connected("chat:m", reply) as (client, _):
        steps = await steps_of_deltas(client)
    assert (len(steps), len(set(steps))) == (100, 1)


@pytest.mark.parametrize("proxied", [False, True])
async def test_a_socket_has_tcp_keep_alive_before_its_request_is_answered(monkeypatch, proxied):
    sockets, seen, connect = [], [], trio.open_tcp_stream

    async def spy(**options):
        sockets.append(await connect(**options))
        return sockets[-1]

    async def reply(stream, received):
        seen.append(bool(sockets[0].getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)))
        return whole(body("chat"))

    monkeypatch.setattr(trio, "open_tcp_stream", spy)
    async with serve(reply) as server:
        monkeypatch.setenv("HTTP_PROXY", server.url if proxied else "")
        async with open_client("chat:m", server.url) as client:
            await client.generate(HELLO)
    assert seen == [True]


async def test_a_connection_that_has_been_idle_for_long_is_closed(mock_clock):
    async with connected("chat:m", answer("chat")) as (client, server):
        for seconds, connections in [(0, 1), (29, 1), (31, 2)]:
            mock_clock.jump(seconds)
            await client.generate(HELLO)
            assert server.connections == connections


async def test_a_key_in_the_query_is_sent_and_not_logged(caplog):
    caplog.set_level(logging.DEBUG)
    async with serve(answer("chat")) as server:
        async with open_client("chat:m", f"{server.url}/v1?api-key=hunter2") as client:
            await client.generate(HELLO)
        assert client.base_url == f"{server.url}/v1"
    assert server.requests[0].target == "/v1/chat/completions?api-key=hunter2"
    assert ("/v1/chat/completions" in caplog.text, "hunter2" in caplog.text) == (True, False)


async def test_a_cookie_from_one_reply_is_not_sent_with_the_next_request():
    async with connected("chat:m", whole(body("chat"), 200, {"set-cookie": "a=b"})) as (c, server):
        for _ in range(2):
            await c.generate(HELLO)
    assert "cookie" not in server.requests[1].headers


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_client_does_not_keep_a_message_alive(protocol):
    async with connected(f"{protocol}:m", answer(protocol)) as (client, server):
        watchers = []
        for number in range(20):  # New messages reuse the ids of collected ones.
            message = Message("user", f"Message {number}.")
            watchers.append(weakref.ref(message))
            await client.generate(attrs.evolve(HELLO, messages=[message]))
            assert f"Message {number}.".encode() in server.requests[-1].raw
            del message
        gc.collect()
        assert [watcher() for watcher in watchers] == [None] * 20


async def test_a_requests_extra_body_is_laid_over_the_clients():
    ours = {"a": {"b": {"c": 1, "d": 2}}, "list": [1], "gone": 1, "kind": {"type": "x", "x": 1}}
    theirs = {"a": {"b": {"d": 3}}, "list": [2], "gone": None, "kind": {"type": "y"}}
    async with connected("chat:m", answer("chat"), extra_body=ours) as (client, server):
        await client.generate(attrs.evolve(HELLO, extra_body=theirs))
        await client.generate(HELLO)
        with pytest.raises(ModelError, match="extra_body cannot set 'messages'"):
            await client.generate(attrs.evolve(HELLO, extra_body={"messages": []}))
    first, second = ({key: each.json.get(key) for key in ours} for each in server.requests)
    assert first == theirs | {"a": {"b": {"c": 1, "d": 3}}, "list": [1, 2]}
    assert second == ours


@pytest.mark.parametrize(
    ("protocol", "field", "status", "complaint"),
    [
        ("chat", "stream_options", 400, {"error": {"message": "Unknown field: stream_options"}}),
        ("chat", "stream_options", 422, {"detail": [{"loc": ["stream_options"], "msg": "No"}]}),
        (
            "chat",
            "reasoning_details",
            400,
            {"message": "messages.1.reasoning_details: unsupported"},
        ),
        ("responses", "include", 400, {"error": {"message": "Unsupported", "param": "include"}}),
        ("responses", "store", 400, {"error": "Unknown parameter: 'store'"}),
    ],
)
async def test_a_field_that_we_added_is_left_out_when_refused(protocol, field, status, complaint):
    async def reply(stream, received):
        if field.encode() in received.raw:
            return whole(complaint, status)
        return await answer(protocol)(stream, received)

    async with connected(f"{protocol}:m", reply) as (client, server):
        history = ()
        for _ in range(3):
            async with create_agent(id="a").stream("Hi", client=client, history=history) as stream:
                run = await stream.result()
            history = run.messages
            assert (run.output, run.steps[-1].model_attempts) == (TEXT, 1)
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    "fields",
    [
        {"message": "Items are not persisted when `store` is set to false."},
        {"message": "The call must include a name.", "code": "tool_use_failed"},
    ],
)
async def test_an_error_that_only_mentions_a_field_does_not_remove_it(fields):
    replies = whole({"error": fields}, 400), answer("responses")
    async with connected("openai:gpt-5.5", *replies, prices=Price(0, 0)) as (client, server):
        with pytest.raises(ModelError):
            await client.generate(HELLO)
    assert len(server.requests) == 1


@pytest.mark.parametrize("proxy", ["ftp://me:hunter2@127.0.0.1", "http://me:hunter2@127.0.0.1:x"])
async def test_a_bad_proxy_address_is_refused_without_quoting_it(proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", proxy)
    with pytest.raises(ValueError, match="proxy variable") as caught:
        async with open_client("chat:m", "http://127.0.0.1:1"):
            pass
    assert "hunter2" not in "".join(traceback.format_exception(caught.value, limit=0))


async def test_an_address_that_httpx2_cannot_parse_is_a_model_error():
    transport = httpx2.MockTransport(pytest.fail)
    async with open_client("chat:m", "http://127.0.0.999", transport=transport) as client:
        with pytest.raises(ModelError, match="Check base_url"):
            await client.generate(HELLO)


async def test_a_signer_sees_the_final_request_and_its_secrets_are_redacted():
    async def sign(request):
        seen.append(request)
        return {"X-Signature": "hunter2-hunter2"}

    seen, echo = [], whole({"error": "Bad signature hunter2-hunter2"}, 403)
    async with connected("chat:m", echo, signer=sign) as (client, server):
        with pytest.raises(ModelError, match=r"Bad signature \[redacted\]"):
            await client.generate(HELLO)
    ((signed,), (received,)) = seen, server.requests
    assert (signed.url, signed.body) == (server.url + received.target, received.raw)
    assert received.headers["x-signature"] == "hunter2-hunter2"


@pytest.mark.parametrize("headers", [None, {"a": "b\r\nc: d"}, {"host": "example.com"}])
async def test_a_signer_that_returns_bad_headers_fails_before_anything_is_sent(headers):
    async def sign(request):
        return headers

    async with connected("chat:m", answer("chat"), signer=sign) as (client, server):
        with pytest.raises(ModelError, match="signer failed"):
            await client.generate(HELLO)
    assert server.connections == 0


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_streamed_reply_lets_go_of_its_sink_without_the_garbage_collector(protocol):
    async with connected(f"{protocol}:m", streamed(*events(protocol))) as (client, _):
        gc.disable()
        try:
            sink = Collector()
            await client.generate(HELLO, sink)
            assert "".join(sink.said) == TEXT
            reference, sink = weakref.ref(sink), None
            assert reference() is None
        finally:
            gc.enable()
