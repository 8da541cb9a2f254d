"""Who owns a run: disconnects, reconnects, shutdown and mounting, over real sockets."""

import asyncio
import contextlib
import json
import re

import httpx2
import pytest
import trio
import trio.testing
from starlette.applications import Starlette
from starlette.routing import Mount

from trio_agent import ModelResponse, ToolCall, ToolContext, create_agent, tool
from trio_agent.integrations.asgi import _sse, create_app
from trio_agent.stores import MemoryStore, open_store
from trio_agent.testing import Reasoning, ScriptedClient, Streamed

from .asgi_client import Chat, in_process, serving, until
from .test_asgi import YES, payer
from .test_asgi_trust import by_header

WHOLE = [("user", "Go"), ("assistant", "Working."), ("tool", "worked"), ("assistant", "Done.")]


class Job:
    """An agent whose tool works until it is released."""

    def __init__(self):
        self.release = trio.Event()
        self.log = []

        @tool
        async def work(context: ToolContext):
            self.log.append("started")
            context.emit_progress("busy")
            try:
                await self.release.wait()
            except trio.Cancelled:
                self.log.append("cancelled")
                raise
            return "worked"

        self.agent = create_agent(id="a", tools=[work])

    async def generate(self, request, sink):
        await trio.lowlevel.checkpoint()
        if request.messages[-1].text == "Go":
            return ModelResponse("Working.", [ToolCall("c1", "work")])
        return ModelResponse("Done.")

    def app(self, store=None, **options):
        return create_app(self.agent, client=self, store=store, **options)


async def start_and_drop(chat):
    async with chat.open(body := chat.body("Go")) as read:
        await read("ACTIVITY_SNAPSHOT")
    return body


async def statuses(store):
    return [summary.status for summary in await store.list()]


def tasks():
    return trio.lowlevel.current_statistics().tasks_living


async def test_without_a_store_a_disconnect_cancels_the_run():
    async with serving((job := Job()).app()) as http:
        await start_and_drop(Chat(http))
        await until(lambda: job.log == ["started", "cancelled"])


@pytest.mark.parametrize("how", ["the same request", "what it has", "nothing"])
@pytest.mark.parametrize("finished", [False, True])
async def test_with_a_store_a_client_reconnects_and_catches_up(how, finished):
    job = Job()
    async with serving(job.app(MemoryStore())) as http:
        first = await start_and_drop(chat := Chat(http))
        if finished:
            job.release.set()
            await Chat(http).say()
        if how == "nothing":
            chat.messages = []
        async with chat.open(first if how == "the same request" else chat.body()) as read:
            await read("MESSAGES_SNAPSHOT")
            job.release.set()
            assert (await read()).outcome == "success"
        streamed = [message["id"] for message in chat.messages]
        assert (chat.transcript, job.log) == (WHOLE, ["started"])
        await chat.say()
        assert [message["id"] for message in chat.messages] == streamed


async def test_a_thread_whose_run_has_a_reader_refuses_a_message_and_keeps_its_run():
    job = Job()
    async with (
        serving(job.app(MemoryStore())) as http,
        Chat(http).open(Chat(None).body("Go")) as read,
    ):
        await read("ACTIVITY_SNAPSHOT")
        assert (await Chat(http).say("Hello?")).outcome == "thread_busy"
        job.release.set()
        assert ((await read()).outcome, job.log) == ("success", ["started"])


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("how", ["a new message", "cancel"])
async def test_a_run_that_nobody_reads_is_stopped_from_any_process(how, elsewhere, autojump_clock):
    job, store = Job(), MemoryStore()
    async with (here := job.app(store)).lifespan(), (there := job.app(store)).lifespan():
        with trio.move_on_after(1):
            await (chat := Chat(in_process(here))).say("Go")
        chat.http = in_process(there if elsewhere else here)
        if how == "cancel":
            assert (await chat.cancel(), job.log) == (True, ["started", "cancelled"])
        assert (await chat.say("Hello?")).text == "Done."
    assert (job.log, await statuses(store)) == (
        ["started", "cancelled"],
        ["completed", "cancelled"],
    )


@pytest.mark.parametrize("store", [None, MemoryStore])
async def test_only_its_user_can_cancel_a_run_and_the_thread_goes_on(store):
    job = Job()
    async with serving(job.app(store and store(), identify=by_header)) as http:
        ada = Chat(http, user="ada")
        async with ada.open(ada.body("Go")) as read:
            await read("ACTIVITY_SNAPSHOT")
            assert (await Chat(http, user="bob").cancel(), job.log) == (False, ["started"])
            assert (await ada.cancel(), job.log) == (True, ["started", "cancelled"])
            reply = await read()
        assert (reply.outcome, reply.results) == ("cancelled", [("c1", "The call was cancelled.")])
        assert (await ada.say("Next")).text == "Done."


async def test_shutdown_lets_the_step_finish_and_a_reconnect_continues_the_run(tmp_path):
    job, url = Job(), f"sqlite:///{tmp_path}/runs.db"

    async def release_during_shutdown(app):
        await until(lambda: app._runs._stopping)
        job.release.set()

    async with open_store(url) as store, trio.open_nursery() as nursery:
        nursery.start_soon(release_during_shutdown, app := job.app(store))
        async with serving(app) as http:
            await start_and_drop(Chat(http))
        assert await statuses(store) == ["stopped"]

    async with open_store(url) as store, serving(job.app(store)) as http:
        await (chat := Chat(http)).say()
        assert (chat.transcript, job.log) == (WHOLE, ["started"])
        assert await statuses(store) == ["completed"]


async def test_stop_runs_tells_those_who_are_connected_and_refuses_new_runs():
    job = Job()
    async with serving(app := job.app(MemoryStore())) as http:
        async with (chat := Chat(http)).open(chat.body("Go")) as read:
            await read("ACTIVITY_SNAPSHOT")
            app.stop_runs()
            job.release.set()
            assert (await read())[-1]["metadata"] == {"stopReason": "shutdown"}
        assert (await chat.post(chat.body("More"))).status_code == 503


async def test_a_step_that_outlasts_shutdown_timeout_is_cancelled(autojump_clock):
    app = (job := Job()).app(store := MemoryStore(lease=1000), shutdown_timeout=7)
    async with app.lifespan():
        with trio.move_on_after(1):
            await Chat(in_process(app)).say("Go")

    assert trio.current_time() == 8
    assert (job.log, await statuses(store)) == (["started", "cancelled"], ["cancelled"])


@pytest.mark.parametrize("cause", ["shutdown_timeout", "lifespan cancelled", "user"])
async def test_a_cancelled_run_goes_on_after_a_restart_unless_its_user_asked(cause, autojump_clock):
    app = (job := Job()).app(store := MemoryStore(lease=1000))
    with trio.CancelScope() as scope:
        async with app.lifespan():
            with trio.move_on_after(1):
                await Chat(in_process(app)).say("Go")
            if cause == "user":
                await in_process(app).post("/cancel", json={"threadId": "t"})
            elif cause == "lifespan cancelled":
                scope.cancel()
    assert await statuses(store) == ["cancelled"]

    async with (restarted := job.app(store)).lifespan():
        reply = await Chat(in_process(restarted)).say()
    assert reply.outcome == ("cancelled" if cause == "user" else "interrupt")
    assert job.log == ["started", "cancelled"]


async def test_another_process_follows_the_run_through_the_store():
    job, store = Job(), MemoryStore()
    async with serving(job.app(store)) as here, serving(job.app(store)) as there:
        await start_and_drop(Chat(here))
        async with (chat := Chat(there)).open(chat.body()) as read:
            await read("TOOL_CALL_END")
            job.release.set()
            assert (await read()).outcome == "success"
    assert (chat.transcript, job.log) == (WHOLE, ["started"])


async def test_a_call_whose_process_was_killed_is_not_run_again_on_a_browsers_word():
    job, store, survivor = Job(), MemoryStore(), MemoryStore()
    commit = store.commit

    async def copy_until_the_call_has_started(each):
        if b"call_started" in b"".join(each.entries):
            store.commit, survivor.lease = commit, 1e-9
        await survivor.commit(each)
        await commit(each)

    store.commit = copy_until_the_call_has_started
    async with serving(job.app(store)) as http:
        await start_and_drop(Chat(http))
        job.release.set()
    survivor.lease = 30

    chat = Chat(in_process(job.app(survivor)))
    paused = await chat.say()
    (interrupt,) = paused.interrupts
    rerun = [{"interruptId": interrupt["id"], "status": "resolved", "payload": YES}]
    assert interrupt["metadata"]["kind"] == "interrupted"
    assert (await chat.post(chat.body(resume=rerun))).status_code == 403
    assert ((await chat.answer(paused, None)).text, job.log) == ("Done.", ["started"])


async def test_a_mounted_app_that_shares_its_lifespan_keeps_runs_past_a_disconnect():
    app = (job := Job()).app(MemoryStore())
    async with serving(Starlette(routes=[Mount("/agent", app)], lifespan=app.lifespan)) as http:
        await start_and_drop(chat := Chat(http, path="/agent/"))
        job.release.set()
        await chat.say()
    assert (chat.transcript, job.log) == (WHOLE, ["started"])


async def test_with_no_lifespan_a_run_belongs_to_its_request_and_the_log_says_so(caplog):
    app = (job := Job()).app(store := MemoryStore())
    async with serving(Starlette(routes=[Mount("/agent", app)])) as http:
        await start_and_drop(Chat(http, path="/agent/"))
        assert (await Chat(http, "other", path="/agent/").say("Hi")).text == "Done."
    assert await statuses(store) == ["completed", "cancelled"]
    assert caplog.text.count("lifespan=app.lifespan") == 1
    assert job.log == ["started", "cancelled"]


def test_under_asyncio_the_answer_says_to_use_trio():
    app = create_app(create_agent(id="a"), client=ScriptedClient())
    response = asyncio.run(in_process(app).post("/", json={}))
    assert (response.status_code, "--worker-class trio" in response.text) == (500, True)


async def test_past_max_runs_a_run_is_refused_until_one_ends():
    job = Job()
    async with serving(job.app(MemoryStore(), max_runs=1)) as http:
        await start_and_drop(first := Chat(http))
        body = (second := Chat(http, "other")).body("Hi")
        response = await second.post(body)
        assert (response.status_code, "max_runs" in response.text) == (503, True)
        await first.cancel()
        assert (await second.send(body)).text == "Done."


async def test_without_a_store_the_oldest_pause_is_forgotten_past_max_runs():
    client = ScriptedClient(*[ToolCall("c", "pay", {"amount": n}) for n in range(3)], "Ok")
    agent = create_agent(id="a", tools=[payer(paid := [])])
    http = in_process(create_app(agent, client=client, max_runs=2))
    chats = [Chat(http, name) for name in "abc"]
    pauses = [await chat.say("Pay") for chat in chats]

    assert (await chats[0].answer(pauses[0], YES)).outcome == "unknown_interrupt"
    assert ((await chats[1].answer(pauses[1], YES)).outcome, paid) == ("success", [1])


@pytest.mark.parametrize("path", ["/", "/cancel", "/nowhere"])
@pytest.mark.parametrize("chunked", [False, True])
async def test_a_large_body_is_refused_and_leaves_no_task(path, chunked):
    status = 404 if chunked and path == "/nowhere" else 413
    piece = b" " * 100
    framing = b"transfer-encoding: chunked" if chunked else b"content-length: 2000000"
    body = (b"64\r\n%b\r\n" % piece if chunked else piece) * 20_000
    app = Job().app(max_body_bytes=1000)
    # The short queue is full by the time of the refusal, as the default one is under load.
    async with serving(app, keep_alive_timeout=1, max_app_queue_size=1) as http:
        await trio.testing.wait_all_tasks_blocked()
        before = tasks()
        async with await trio.open_tcp_stream("127.0.0.1", http.base_url.port) as stream:
            head = b"POST %b HTTP/1.1\r\nhost: app\r\n%b\r\n\r\n" % (path.encode(), framing)
            await stream.socket.send(head + body)  # as much as fits without waiting
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 %d" % status)
        await until(lambda: tasks() <= before)


async def test_an_endless_body_is_refused_after_little_more_than_the_limit():
    sent = []

    class Endless(httpx2.AsyncByteStream):
        def __aiter__(self):
            return self

        async def __anext__(self):
            sent.append(piece := b" " * 2**20)
            return piece

    transport = httpx2.ASGITransport(Job().app())
    request = httpx2.Request("POST", "http://app/")
    request.stream = Endless()
    del request.headers["content-length"]
    assert (await transport.handle_async_request(request)).status_code == 413
    assert len(sent) < 10


def request(extra_headers=b""):
    body = json.dumps(Chat(None).body("Go")).encode()
    head = b"POST / HTTP/1.1\r\nhost: app\r\ncontent-length: %d\r\n" % len(body)
    return head + extra_headers + b"\r\n" + body


async def flood(_request, sink):
    for _ in range(400):
        sink.text("x" * 50_000)
        await trio.lowlevel.checkpoint()
    return ModelResponse("Done.")


@pytest.mark.parametrize("then", ["the client closes", "time passes", "the server shuts down"])
async def test_a_socket_that_is_not_read_holds_up_no_run_and_leaves_no_task(then, mock_clock):
    mock_clock.rate = 1
    job, outside = Job(), tasks()
    job.generate = flood
    app = job.app(store := MemoryStore())
    async with contextlib.AsyncExitStack() as sockets:
        async with serving(app, keep_alive_timeout=1, graceful_timeout=0) as http:
            await trio.testing.wait_all_tasks_blocked()
            idle, stream = tasks(), await trio.open_tcp_stream("127.0.0.1", http.base_url.port)
            await (await sockets.enter_async_context(stream)).send_all(request())
            while await statuses(store) != ["completed"]:  # noqa: ASYNC110
                await trio.sleep(0.005)
            await trio.testing.wait_all_tasks_blocked(0.05)
            assert tasks() > idle
            if then == "the client closes":
                await stream.aclose()
                await until(lambda: tasks() <= idle)
            elif then == "time passes":
                mock_clock.jump(_sse.SEND_TIMEOUT)
                await until(lambda: tasks() <= idle)
        await until(lambda: tasks() <= outside)


@pytest.mark.parametrize("headers", [b"", b"connection: close\r\n"])
async def test_the_server_closes_a_connection_that_is_idle_after_its_stream(headers):
    app = create_app(create_agent(id="a"), client=ScriptedClient("Hi"))
    async with (
        serving(app, keep_alive_timeout=1) as http,
        await trio.open_tcp_stream("127.0.0.1", http.base_url.port) as stream,
    ):
        await stream.send_all(request(headers))
        with trio.fail_after(60):
            assert b"RUN_FINISHED" in b"".join([piece async for piece in stream])


async def call(app, body, send):
    """One request straight to the app, from a client that never disconnects."""
    messages = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        return messages.pop() if messages else await trio.sleep_forever()

    await app({"type": "http", "method": "POST", "path": "/", "headers": []}, receive, send)


async def test_a_quiet_run_sends_comments_to_keep_proxies_from_closing_it(autojump_clock):
    sent = []

    async def send(message):
        if message.get("body", b"").startswith(b":"):
            sent.append(trio.current_time())

    with trio.move_on_after(40):
        await call(Job().app(), Chat(None).body("Go"), send)
    assert sent == [15, 30]


async def test_a_reader_that_stalls_is_dropped(autojump_clock):
    async def send(message):
        if message["type"] == "http.response.body":
            await trio.sleep_forever()

    before = tasks()
    await call((job := Job()).app(), Chat(None).body("Go"), send)

    assert trio.current_time() == _sse.SEND_TIMEOUT
    assert (job.log, tasks()) == (["started", "cancelled"], before)


async def test_a_reader_that_is_slow_is_not_dropped(autojump_clock):
    received = []

    async def send(message):
        received.append(body := message.get("body", b""))
        await trio.sleep(len(body) / 10_000)

    app = create_app(create_agent(id="a"), client=ScriptedClient("x" * 2_000_000))
    await call(app, Chat(None).body("Go"), send)
    assert trio.current_time() > 400
    assert b"RUN_FINISHED" in b"".join(received)


async def test_an_error_from_the_servers_send_is_the_requests_own():
    async def send(_message):
        raise KeyError("send")

    with pytest.RaisesGroup(KeyError, allow_unwrapped=True, flatten_subgroups=True):
        await call(Job().app(), Chat(None).body("Go"), send)


async def test_catching_up_does_not_repeat_the_reasoning_that_a_client_has(autojump_clock):
    client = ScriptedClient(Streamed(Reasoning("one "), Reasoning("two"), 5, "Done."))
    app = create_app(create_agent(id="a"), client=client, store=MemoryStore(), reveal=["reasoning"])
    chat, sent = Chat(in_process(app)), []

    async def send(message):
        sent.append(message.get("body", b""))

    async with app.lifespan():
        with trio.move_on_after(1):
            await call(app, chat.body("Go"), send)
        id = re.search(rb'"REASONING_START","messageId":"(.*?)"', b"".join(sent))[1].decode()
        chat.messages = [{"id": id, "role": "reasoning", "content": "one t"}]
        reply = await chat.say()
    assert [event["delta"] for event in reply.of("REASONING_MESSAGE_CONTENT")] == ["wo"]
