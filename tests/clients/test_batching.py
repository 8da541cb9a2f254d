"""Reading several tokens at a time, on real sockets and a clock that the test moves."""

import contextlib
import ssl

import pytest
import trio
import trio.testing

from trio_agent import ModelError
from trio_agent.clients import open_client

from .replies import chat_delta
from .server import HELLO, STREAM_HEAD, Collector, chunk, serve, sse, steps_of_deltas
from .test_tls_and_proxies import certified, trust

TOKEN = chunk(sse(chat_delta(content="a")))
LAST_EVENT = chunk(sse(chat_delta("stop"), "[DONE]"))
END = LAST_EVENT + chunk(b"")
BROKEN_RECORD = b"\x17\x03\x03\x00\x20" + bytes(32)


class SteppedClock(trio.abc.Clock):
    """Looks like a real clock, but moves only when it is told to."""

    now = 0

    def start_clock(self):
        pass

    def current_time(self):
        return self.now

    def deadline_to_sleep_time(self, deadline):
        return deadline - self.now

    def jump(self, seconds):
        self.now += seconds


class Timed(Collector):
    def text(self, delta):
        self.said.append(round(1000 * trio.current_time()))


@pytest.fixture
def arrivals(monkeypatch, tmp_path):
    """For each stream, the milliseconds at which it gave tokens that were sent `gap` apart."""

    async def accept(stream, scheme, proxy):
        if proxy == "https":
            stream = trio.SSLStream(stream, context, server_side=True)
        if proxy:
            await stream.receive_some()
            await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
        if scheme == "https":
            stream = trio.SSLStream(stream, context, server_side=True)
        await stream.send_all(STREAM_HEAD)
        servers.append(stream)

    async def main(sinks, gap, tokens, scheme, proxy, options):
        async def connect(**options):  # Unlike TCP, a socket pair delivers before `send` returns.
            ours, theirs = map(trio.SocketStream, trio.socket.socketpair())
            nursery.start_soon(accept, theirs, scheme, proxy)
            return ours

        monkeypatch.setattr(trio, "open_tcp_stream", connect)
        if proxy:
            monkeypatch.setenv("HTTPS_PROXY", f"{proxy}://127.0.0.1:2")
        async with (
            open_client("chat:m", f"{scheme}://127.0.0.1:1", **options) as client,
            trio.open_nursery() as nursery,
        ):
            for sink in sinks:
                nursery.start_soon(client.generate, HELLO, sink)
            await trio.testing.wait_all_tasks_blocked()
            for _ in range(tokens):
                for server in servers:
                    await server.send_all(TOKEN)
                await trio.testing.wait_all_tasks_blocked()
                trio.lowlevel.current_clock().jump(gap / 1000 + 1e-9)
                await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        while servers:
            await trio.aclose_forcefully(servers.pop())

    def arrivals(streams, gap, tokens, clock=SteppedClock, scheme="http", proxy=None, **options):
        sinks = [Timed() for _ in range(streams)]
        trio.run(main, sinks, gap, tokens, scheme, proxy, options, clock=clock())
        return [sink.said for sink in sinks]

    servers = []
    authority, context = certified("127.0.0.1")
    trust(authority, monkeypatch, tmp_path)
    return arrivals


def test_many_streams_are_read_four_tokens_at_a_time_after_the_first(arrivals):
    assert arrivals(25, gap=20, tokens=9) == [[0, 20, *[100] * 3, *[180] * 4]] * 25


@pytest.mark.parametrize(("streams", "gap"), [(1, 20), (25, 100)])
def test_tokens_that_come_slowly_do_not_wait(arrivals, streams, gap):
    assert arrivals(streams, gap, tokens=5) == [[gap * n for n in range(5)]] * streams


@pytest.mark.parametrize(("scheme", "proxy"), [("http", None), ("https", None), ("https", "http")])
def test_one_fast_stream_waits_eight_milliseconds(arrivals, scheme, proxy):
    (times,) = arrivals(1, gap=3, tokens=9, scheme=scheme, proxy=proxy)
    assert times == [0, 3, 6, 9, 18, 18, 27, 27, 27]


def test_streams_through_an_https_proxy_do_not_fall_behind(arrivals):
    at_once = [[20 * n for n in range(9)]] * 10
    assert arrivals(10, gap=20, tokens=9, scheme="https", proxy="https") == at_once


def test_a_stream_does_not_wait_for_a_virtual_clock_or_near_its_deadline(arrivals):
    at_once = [[20 * n for n in range(5)]] * 10
    assert arrivals(10, gap=20, tokens=5, clock=trio.testing.MockClock) == at_once
    assert arrivals(10, gap=20, tokens=5, idle_timeout=0.5) == at_once


@contextlib.asynccontextmanager
async def over_tls(*pieces, then=b""):
    """A client whose server sends each piece as a TLS record, and `then`, all in one write."""

    async def reply(stream, received):
        socket, records = stream.transport_stream, trio.testing.MemorySendStream()
        stream.transport_stream = records
        for piece in pieces:
            await stream.send_all(piece)
        stream.transport_stream = socket
        await socket.send_all(records.get_data_nowait() + then)

    authority, context = certified("127.0.0.1")
    authority.configure_trust(ours := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    async with (
        serve(reply, tls=context) as server,
        open_client("chat:m", server.url, ssl_context=ours) as client,
    ):
        yield client


async def test_the_tls_records_of_one_read_are_published_in_one_step():
    async with over_tls(STREAM_HEAD, *[TOKEN] * 20, END) as client:
        steps = await steps_of_deltas(client)
    assert (len(steps), len(set(steps))) == (20, 1)


@pytest.mark.parametrize("end", [END, LAST_EVENT])
async def test_a_broken_tls_record_after_the_last_event_loses_nothing(end):
    async with over_tls(STREAM_HEAD, TOKEN, TOKEN, end, then=BROKEN_RECORD) as client:
        assert (await client.generate(HELLO, Collector())).text == "aa"


async def test_a_broken_tls_record_fails_a_reply_after_the_tokens_that_came_before_it():
    async with over_tls(STREAM_HEAD, TOKEN, TOKEN, then=BROKEN_RECORD) as client:
        with pytest.raises(ModelError, match=r"broke.*SSL") as caught:
            await client.generate(HELLO, sink := Collector())
    assert (sink.said, caught.value.retryable) == (["a", "a"], True)
