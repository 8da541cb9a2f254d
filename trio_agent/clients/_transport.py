"""Posts a request with httpx2, and hands the reply to an `Exchange` as it arrives.

httpx2 is slow to import, so this module is imported only when a client is entered.
"""

import contextlib
import socket
import ssl
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from functools import lru_cache, partial
from typing import Any, cast

import httpx2
import trio

from .._core.errors import ModelError, describe
from ._batching import batching
from ._exchange import Exchange
from ._protocol import HttpRequest

# Load balancers and NATs commonly drop a connection that has been idle for a minute.
_IDLE_SECONDS = 30
_CLOSE_SECONDS = 5
# More than httpx2 reads from a socket at once.
_READ_AHEAD_BYTES = 2**18
# A model can be silent for minutes. TCP keep-alive probes stop a NAT from dropping the connection
# meanwhile, and detect a peer that has vanished. macOS calls TCP_KEEPIDLE "TCP_KEEPALIVE".
_KEEP_ALIVE = {"TCP_KEEPIDLE": 45, "TCP_KEEPALIVE": 45, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 5}
_NOT_RESCHEDULED = object()


class Transport:
    """Sends one client's requests, through the application's httpx2 transport or our own.

    Creating one may read the system's certificates, so do it in a thread.
    """

    def __init__(
        self,
        given: httpx2.AsyncBaseTransport | None,
        ssl_context: ssl.SSLContext | None,
        connect_timeout: float,
        scheme: str,
    ) -> None:
        if given is not None and not isinstance(given, httpx2.AsyncBaseTransport):
            raise TypeError("transport must be an httpx2.AsyncBaseTransport")
        if scheme == "http":  # Loading certificates is slow. This context trusts none.
            ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._transport = _SmallPools(ssl_context) if given is None else given
        self._owned = given is None
        self._timeouts = httpx2.Timeout(None, connect=connect_timeout).as_dict()
        self._parse_url = lru_cache(httpx2.URL)

    async def post(self, request: HttpRequest, exchange: Exchange) -> None:
        """Send `request` and feed the reply to `exchange`. If that is interrupted, hang up."""
        await trio.lowlevel.checkpoint()  # A mock transport may never reach a checkpoint.
        try:
            url = self._parse_url(request.url)
        except httpx2.InvalidURL:  # Its message may quote a secret.
            raise ModelError("The request's address is not valid. Check base_url.") from None
        outgoing = httpx2.Request("POST", url, headers=request.headers, content=request.body)
        outgoing.extensions["timeout"] = self._timeouts
        try:
            response = await self._transport.handle_async_request(outgoing)
            response.stream = _ClosingStream(response.stream)
            chunks = response.aiter_bytes()
            try:
                exchange.start(response.status_code, dict(response.headers.items()))
                # This loop does not yield to the scheduler between the chunks of one socket read.
                # A consumer of a busy stream therefore wakes once for all of them.
                with batching(response, exchange):
                    async for chunk in chunks:
                        exchange.feed(chunk)
                        await trio.lowlevel.checkpoint_if_cancelled()
            except BaseException:
                # Shielded, because a cancelled request must still release its connection.
                with trio.move_on_after(_CLOSE_SECONDS, shield=True):
                    await chunks.aclose()
                    await response.aclose()
                raise
        except (httpx2.RequestError, OSError, UnicodeError) as error:
            raise _network_error(error, url.netloc.decode()) from None

    async def aclose(self) -> None:
        """Close our own connections. The application closes a transport that it passed in."""
        if self._owned:
            # Shielded, because a client that is left by a cancellation must not leak sockets.
            with trio.move_on_after(_CLOSE_SECONDS, shield=True):
                await self._transport.aclose()


def _network_error(error: Exception, server: str) -> ModelError:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if cause is not None:
        return ModelError(
            f"The TLS certificate of {server} was refused ({cause}). If it comes from your own "
            "authority, set SSL_CERT_FILE or pass ssl_context."
        )
    if isinstance(error, httpx2.ConnectTimeout):
        message = f"Could not connect to {server} within connect_timeout. Check the network."
    elif isinstance(error, httpx2.ConnectError | httpx2.ProxyError | UnicodeError):
        message = f"Could not connect to {server} ({error}). Check base_url, and any proxy."
    else:
        message = f"The connection to {server} broke ({describe(error)}). Try again."
    return ModelError(message, retryable=True)


class _ClosingStream(httpx2.AsyncByteStream):
    """A reply's body that can be closed part-way without a `ResourceWarning`.

    httpx2 reads a body through nested async generators, and closing the outer one abandons the
    inner ones. A cancellation is raised in the innermost, so it ends them all.
    """

    def __init__(self, stream: object) -> None:
        assert isinstance(stream, httpx2.AsyncByteStream)
        self._stream = stream
        self._chunks = aiter(stream)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    def __anext__(self) -> Awaitable[bytes]:
        return anext(self._chunks)

    async def aclose(self) -> None:
        if getattr(self._chunks, "ag_frame", None) is not None:  # It is an unfinished generator.
            room = _READ_AHEAD_BYTES  # A mock's body may have no end and no checkpoint.
            with trio.CancelScope() as scope, contextlib.suppress(Exception):
                scope.cancel()
                while room > 0:
                    room -= 1 + len(await anext(self._chunks))
            await cast("AsyncGenerator[bytes]", self._chunks).aclose()
        await self._stream.aclose()


class _SmallPools(httpx2.AsyncBaseTransport):
    """Gives each request in flight an `httpx2.AsyncClient` of its own, and reuses idle ones.

    An httpx2 pool scans all of its connections on every request, so with hundreds of runs at once
    a single pool costs more than everything else that they do. We use clients, and not bare
    transports, because it is the client that reads the proxy variables.
    """

    def __init__(self, ssl_context: ssl.SSLContext | None) -> None:
        self._new_pool = partial(
            httpx2.AsyncClient,
            verify=ssl_context or httpx2.create_ssl_context(),
            limits=httpx2.Limits(keepalive_expiry=_IDLE_SECONDS),
        )
        # Making the first pool now reports a bad proxy address when the client is entered.
        try:
            self._unused = [self._new_pool()]
        except (ValueError, httpx2.InvalidURL):  # Its message may quote a password.
            raise ValueError("A proxy variable must be an http, https or socks5 address") from None
        self._closed = False
        self._busy: set[httpx2.AsyncClient] = set()
        self._idle: deque[tuple[float, httpx2.AsyncClient]] = deque()  # With the time to close it.

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        request.url = _UrlWithHiddenQuery(request.url)
        try:
            return await self._send(request)
        except _UnsolicitedReply:
            return await self._send(request)  # That connection is now closed.

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        while self._idle and self._idle[0][0] < trio.current_time():
            await self._idle.popleft()[1].aclose()
        if self._closed:
            raise httpx2.ReadError("the client was closed")
        if self._idle:
            pool = self._idle.pop()[1]
        else:
            pool = self._unused.pop() if self._unused else self._new_pool()
        self._busy.add(pool)
        request.extensions["trace"] = _on_connection_event
        try:
            response = await pool.send(request, stream=True)
        except BaseException:
            self._release(pool)
            raise
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _ReleasingStream(response.stream, partial(self._release, pool))
        return response

    def _release(self, pool: httpx2.AsyncClient) -> None:
        if pool in self._busy:
            self._busy.remove(pool)
            self._idle.append((trio.current_time() + _IDLE_SECONDS, pool))

    async def aclose(self) -> None:
        self._closed = True
        pools = [*self._busy, *(pool for _, pool in self._idle)]
        self._busy.clear()
        self._idle.clear()
        for pool in pools:
            await pool.aclose()


class _ReleasingStream(httpx2.AsyncByteStream):
    """A reply's body, which calls `release` when it is closed."""

    def __init__(self, stream: httpx2.AsyncByteStream, release: Callable[[], None]) -> None:
        self._stream = stream
        self._release = release

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        await self._stream.aclose()
        self._release()


class _UrlWithHiddenQuery(httpx2.URL):
    """`httpx2.AsyncClient` logs each URL, and some gateways take their key in the query."""

    def __str__(self) -> str:
        return super().__str__().partition("?")[0]


class _UnsolicitedReply(httpx2.RemoteProtocolError):
    """The server had sent this reply before it got the request."""


async def _on_connection_event(event: str, info: dict[str, Any]) -> None:
    """The callback for httpx2's `trace` extension."""
    if event.endswith("connect_tcp.complete"):
        _enable_keep_alive(info["return_value"].get_extra_info("socket"))
    elif event == "http11.receive_response_headers.started":
        trio.lowlevel.current_task().custom_sleep_data = _NOT_RESCHEDULED
    elif event == "http11.receive_response_headers.complete":  # noqa: SIM102
        # Reading a socket reschedules the task, and Trio then clears this attribute. Headers that
        # needed no read were left over from the connection's previous reply, and could be the
        # answer to another user's request.
        if trio.lowlevel.current_task().custom_sleep_data is _NOT_RESCHEDULED:
            raise _UnsolicitedReply("the server sent a reply that was not asked for")


def _enable_keep_alive(connection: trio.socket.SocketType) -> None:
    with contextlib.suppress(OSError):  # Some systems define an option and then refuse it.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
