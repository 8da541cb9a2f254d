"""A scripted HTTP server on loopback, which can misbehave at the level of bytes."""

import contextlib
import json

import attrs
import h11
import trio

from trio_agent import Message, ModelRequest
from trio_agent.clients import open_client

HELLO = ModelRequest(messages=[Message("user", "Hello")])
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)


def whole(body, status=200, headers=None):
    """The bytes of a complete reply. A body that is not text is sent as JSON."""
    if not isinstance(body, str | bytes):
        body = json.dumps(body)
    data = body.encode() if isinstance(body, str) else body
    fields = {"content-type": "application/json", **(headers or {}), "content-length": len(data)}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} X\r\n{head}\r\n".encode() + data


def sse(*events):
    return "".join(
        f"data: {event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)}\n\n"
        for event in events
    ).encode()


def streamed(*events):
    return whole(sse(*events), headers={"content-type": "text/event-stream"})


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@attrs.frozen
class Received:
    target: str
    headers: dict
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)


@attrs.define
class Server:
    """Each reply is bytes, or `async fn(stream, received)`, after which the server hangs up
    unless it returns bytes to send. The last reply repeats."""

    replies: list
    url: str = ""
    requests: list = attrs.Factory(list)
    connections: int = 0
    open: int = 0

    async def handle(self, stream):
        self.connections += 1
        self.open += 1
        try:
            with contextlib.suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
                while received := await self._read(stream):
                    self.requests.append(received)
                    reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
                    if callable(reply) and (reply := await reply(stream, received)) is None:
                        break
                    await stream.send_all(reply)
        finally:
            self.open -= 1
            await trio.aclose_forcefully(stream)

    async def _read(self, stream):
        parser, body = h11.Connection(h11.SERVER), []
        while True:
            event = parser.next_event()
            if event is h11.NEED_DATA:
                parser.receive_data(await stream.receive_some())
            elif isinstance(event, h11.Request):
                head = event
            elif isinstance(event, h11.Data):
                body.append(event.data)
            elif isinstance(event, h11.EndOfMessage):
                headers = {name.decode(): value.decode() for name, value in head.headers}
                return Received(head.target.decode(), headers, b"".join(body))
            else:
                return None

    async def all_closed(self):
        with trio.fail_after(30):
            while self.open:  # noqa: ASYNC110
                await trio.sleep(0.005)


@contextlib.asynccontextmanager
async def serve(*replies, tls=None):
    server = Server(list(replies))
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    server.url = f"{'https' if tls else 'http'}://127.0.0.1:{listener.socket.getsockname()[1]}"
    listeners = [trio.SSLListener(listener, tls, https_compatible=True) if tls else listener]
    try:
        async with trio.open_nursery() as nursery:
            await nursery.start(trio.serve_listeners, server.handle, listeners)
            yield server
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) == 1:
            raise group.exceptions[0] from None
        raise


@contextlib.asynccontextmanager
async def connected(model, *replies, **options):
    options.setdefault("api_key", "sk-test-0123456789")
    async with (
        serve(*replies) as server,
        open_client(model, base_url=f"{server.url}/v1", **options) as client,
    ):
        yield client, server


@attrs.define
class Collector:
    """A sink."""

    said: list = attrs.Factory(list)
    thought: list = attrs.Factory(list)

    def text(self, delta):
        self.said.append(delta)

    def reasoning(self, delta):
        self.thought.append(delta)


async def steps_of_deltas(client):
    """Stream a reply, and return the number of the Trio task step in which each delta came."""

    class Steps(trio.abc.Instrument):
        count = 0

        def before_task_step(self, task):
            self.count += 1

    class Sink(Collector):
        def text(self, delta):
            self.said.append(steps.count)

    trio.lowlevel.add_instrument(steps := Steps())
    await client.generate(HELLO, sink := Sink())
    trio.lowlevel.remove_instrument(steps)
    return sink.said
