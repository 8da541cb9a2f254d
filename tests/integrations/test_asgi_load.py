"""500 streams at once, half of them dropped. Run with `-s` to see the figures."""

import gc
import json
import os
import re
import resource
import sys
import weakref

import pytest
import trio
import trio.testing

from trio_agent import ModelResponse, ToolCall, ToolContext, create_agent, tool
from trio_agent.integrations.asgi import create_app
from trio_agent.stores import open_store

from .asgi_client import Chat, serving, until

STREAMS = 500


class Load:
    """The model, the tool and the clients. No tool ends before every stream is open."""

    def __init__(self):
        @tool
        async def work(context: ToolContext):
            self.working += 1
            context.emit_progress("busy")
            try:
                await self.release.wait()
            except trio.Cancelled:
                self.cancelled += 1
                raise

        self.agent = create_agent(id="a", tools=[work])

    async def generate(self, request, sink):
        await trio.lowlevel.checkpoint()
        if request.messages[-1].role == "user":
            return ModelResponse(tool_calls=[ToolCall("c1", "work")])
        self.answered += 1
        for _ in range(20):
            sink.text("word ")
        return ModelResponse("word " * 20)

    async def client(self, port, thread, drop):
        body = json.dumps(Chat(None, thread).body("Go")).encode()
        # Hypercorn would otherwise keep each connection's tasks for its `keep_alive_timeout`.
        head = b"POST / HTTP/1.1\r\nhost: app\r\nconnection: close\r\n"
        head += b"content-length: %d\r\n\r\n" % len(body)
        async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
            await stream.send_all(head + body)
            received = b""
            while not received.endswith(b"\r\n0\r\n\r\n"):
                received += (piece := await stream.receive_some())
                assert piece, received
                if drop and b"ACTIVITY_SNAPSHOT" in received:
                    await self.all_open.wait()
                    break
        self.dropped += drop
        text = b"".join(re.findall(rb'"delta":"([word ]+)"', received))
        self.finished += text == b"word " * 20 and b'"success"' in received

    async def wave(self, port, name, streams, stored):
        self.working = self.cancelled = self.answered = self.dropped = self.finished = 0
        self.all_open, self.release = trio.Event(), trio.Event()
        async with trio.open_nursery() as nursery:
            for number in range(streams):
                nursery.start_soon(self.client, port, f"{name}{number}", number % 2)
            await until(lambda: self.working == streams)
            peak = levels()
            self.all_open.set()
            await until(lambda: (self.dropped if stored else self.cancelled) == streams // 2)
            self.release.set()
        return peak


def levels():
    # Two of Python's own caches are bounded, but swing by thousands of blocks: the names in its
    # cache of attributes, and each SQLite connection's weak references to its last 200 cursors.
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    gc.collect()
    dead_references = sum(type(each) is weakref.ref and each() is None for each in gc.get_objects())
    kinds = [os.path.isfile(f"/dev/fd/{name}") for name in os.listdir("/dev/fd")]
    return {
        "tasks": trio.lowlevel.current_statistics().tasks_living,
        "descriptors": kinds.count(False),
        "files": kinds.count(True),
        "memory blocks": sys.getallocatedblocks() - dead_references,
    }


async def settled(tasks):
    await until(lambda: trio.lowlevel.current_statistics().tasks_living <= tasks)
    # Trio keeps finished cancel scopes until their deadlines, but drops all once it has over 1,000.
    for _ in range(3000):
        with trio.move_on_after(3600):  # noqa: ASYNC100
            pass
    await trio.sleep(0.01)
    return levels()


@pytest.fixture
def enough_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * STREAMS), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def measure(store):
    load = Load()
    app = create_app(load.agent, client=load, store=store)
    async with serving(app, backlog=STREAMS, keep_alive_timeout=60) as http:
        await trio.testing.wait_all_tasks_blocked()
        idle, port = levels()["tasks"], http.base_url.port
        await load.wave(port, "warm", 20, store)
        before = await settled(idle)
        peak = await load.wave(port, "load", STREAMS, store)
        after = await settled(idle)

    for name in before:
        print(f"{name:>14}: {before[name]:,} before, {peak[name]:,} at peak, {after[name]:,} after")
    assert (load.finished, load.dropped) == (250, 250)
    assert (load.cancelled, load.answered) == ((0, 500) if store else (250, 250))
    assert peak["descriptors"] >= before["descriptors"] + 2 * STREAMS
    assert (after["tasks"], after["descriptors"]) == (before["tasks"], before["descriptors"])
    # Each of SQLite's few threads opens the database when it first gets a job, which may be late.
    assert after["files"] - before["files"] <= (16 if store else 0)
    # With no store, the app keeps each thread's journal in memory, up to a bound.
    assert after["memory blocks"] - before["memory blocks"] < (4 if store else 50) * STREAMS


@pytest.mark.usefixtures("enough_descriptors")
@pytest.mark.slow
async def test_500_streams_half_dropped_leave_nothing_behind():
    await measure(None)


@pytest.mark.usefixtures("enough_descriptors")
async def test_500_stored_streams_half_dropped_all_complete_and_leave_nothing_behind(tmp_path):
    async with open_store(f"sqlite:///{tmp_path}/runs.db", timeout=60, lease=180) as store:
        await measure(store)
        assert len(await store.list(status="completed")) == 20 + STREAMS
