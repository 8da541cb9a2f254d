"""A direct HTTP/1.1 connection for httpcore2's pool, read by llhttp.

httpcore2's own connection parses in Python, which costs more for a request, and for each delta of
a stream, than everything else in a run. It still serves whatever goes through a proxy.
"""

import ssl
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import httpcore2
import httptools
import trio

_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)
_READ_BYTES = 2**16
# The most that may arrive without any of the body: headers, trailers and other framing.
_MAX_FRAMING = 2**18


class _Message:
    """What the parser has found. Its `on_` methods are the parser's callbacks."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.body: list[bytes] = []
        self.ended = False
        self.reusable = False
        self.on_body = self.body.append
        self.parser = httptools.HttpResponseParser(self)  # type: ignore[arg-type,unused-ignore]

    def on_message_begin(self) -> None:
        if self.ended:
            raise ValueError("a second reply to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers.append((name, value.strip()))

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) >= 200:
            self.status = status
        else:
            self.headers.clear()

    def on_message_complete(self) -> None:
        if self.status:
            self.ended, self.reusable = True, self.parser.should_keep_alive()

    def ends_by_closing(self) -> bool:
        names = {name.lower() for name, _ in self.headers}
        return bool(self.status) and not names & {b"content-length", b"transfer-encoding"}


class _Reader:
    """One reply: `receive` until it has a status, then iterate over its body."""

    def __init__(self, stream: trio.abc.Stream, connection: "Connection") -> None:
        self.message = _Message()
        self._stream = stream
        self._connection = connection
        self._framing = 0

    async def receive(self) -> None:
        message = self.message
        try:
            data = await self._stream.receive_some(_READ_BYTES)
        except _BROKEN as error:
            raise httpcore2.ReadError(str(error.__cause__ or error)) from error
        if not data:
            if not message.ends_by_closing():
                when = "in the middle of its reply" if message.status else "without replying"
                raise httpcore2.RemoteProtocolError(f"the server hung up {when}")
            message.ended = True
            return
        try:
            message.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            message.reusable = False
            if not message.ended:
                raise httpcore2.RemoteProtocolError(f"the reply is not HTTP: {error}") from None
        self._framing = 0 if message.body else self._framing + len(data)
        if self._framing > _MAX_FRAMING:
            raise httpcore2.RemoteProtocolError("the reply's headers are too long")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        message = self.message
        while not message.body:
            if message.ended:
                raise StopAsyncIteration
            await self.receive()
        data = b"".join(message.body)
        message.body.clear()
        return data

    async def aclose(self) -> None:
        vars(self.message).pop("parser", None)  # It and the message refer to each other.
        self._connection.release(self.message.reusable)


class Connection(httpcore2.AsyncConnectionInterface):
    """It keeps the deadline for connecting. The caller keeps the rest, and checks the headers."""

    def __init__(self, origin: httpcore2.Origin, ssl_context: ssl.SSLContext | None) -> None:
        self._origin = origin
        self._ssl_context = ssl_context
        self._socket: trio.socket.SocketType | None = None
        self._stream: trio.abc.Stream | None = None
        self._idle = False
        self._closed = False

    async def handle_async_request(self, request: httpcore2.Request) -> httpcore2.Response:
        if self._socket is not None and self._socket.is_readable():
            self.release(reusable=False)  # The server hung up while it lay idle.
            raise httpcore2.ConnectionNotAvailable
        self._idle = False
        try:
            if self._stream is None:
                self._stream = await self._connect(request.extensions["timeout"]["connect"])
            await self._send(self._stream, request)
            reader = _Reader(self._stream, self)
            while not reader.message.status:
                await reader.receive()
        except BaseException:
            self.release(reusable=False)
            raise
        response = httpcore2.Response(reader.message.status, content=reader)
        response.headers = reader.message.headers
        return response

    async def _connect(self, seconds: float) -> trio.abc.Stream:
        host = self._origin.host.decode()
        with trio.move_on_after(seconds):
            try:
                stream = await trio.open_tcp_stream(host, self._origin.port)
                self._socket = stream.socket
                if self._closed:
                    raise trio.ClosedResourceError("the client was closed")
                if self._origin.scheme != b"https":
                    return stream
                assert self._ssl_context is not None
                secure = trio.SSLStream(
                    stream,
                    self._ssl_context,
                    server_hostname=host.removesuffix("."),
                    https_compatible=True,
                )
                await secure.do_handshake()
                return secure
            except _BROKEN as error:
                raise httpcore2.ConnectError(str(error.__cause__ or error)) from error
            except (OSError, UnicodeError) as error:
                raise httpcore2.ConnectError(str(error)) from error
        raise httpcore2.ConnectTimeout

    async def _send(self, stream: trio.abc.Stream, request: httpcore2.Request) -> None:
        assert isinstance(request.stream, Iterable)
        start = b"%b %b HTTP/1.1" % (request.method, request.url.target)
        lines = [start, *map(b": ".join, request.headers), b"", b"".join(request.stream)]
        # A server that hangs up on a request may have said why, so the reply is read regardless.
        with suppress(*_BROKEN):
            await stream.send_all(b"\r\n".join(lines))

    def release(self, reusable: bool) -> None:
        self._idle = reusable and not self._closed
        self._closed = not self._idle
        if self._closed and self._socket is not None:
            self._socket.close()

    async def aclose(self) -> None:
        self.release(reusable=False)

    def can_handle_request(self, origin: httpcore2.Origin) -> bool:
        return origin == self._origin

    def is_available(self) -> bool:
        return self._idle

    def is_idle(self) -> bool:
        return self._idle

    def is_closed(self) -> bool:
        return self._closed

    def has_expired(self) -> bool:
        return False

    def info(self) -> str:
        return f"{self._origin}, {'closed' if self._closed else 'idle' if self._idle else 'busy'}"


class DirectPool(httpcore2.AsyncConnectionPool):
    def __init__(self, ssl_context: ssl.SSLContext | None) -> None:
        super().__init__()
        self._tls = ssl_context

    def create_connection(self, origin: httpcore2.Origin) -> Connection:
        return Connection(origin, self._tls)
