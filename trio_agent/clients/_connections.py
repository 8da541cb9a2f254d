"""A client's own connections, which httpcore2 opens and speaks HTTP on.

An httpcore2 pool scans all of its connections on every request, so with hundreds of runs at once it
costs more than everything else that they do. We keep the idle connections in a stack instead.
"""

import ssl
from collections import deque
from collections.abc import AsyncIterable
from functools import lru_cache, partial
from typing import Any, cast

import attrs
import httpcore2
import httpx2
import trio

from ._protocol import HttpRequest
from ._proxies import Proxies
from ._response import CLOSE_SECONDS, Response, decompressed
from ._sockets import Network

# Load balancers and NATs commonly drop a connection that has been idle for a minute.
_IDLE_SECONDS = 30

Connection = httpcore2.AsyncConnectionInterface


@attrs.frozen
class _Target:
    """What all requests to one URL have in common."""

    url: httpcore2.URL
    origin: httpcore2.Origin
    host: bytes
    pool: httpcore2.AsyncConnectionPool  # It only creates connections, direct or through a proxy.


def _target(address: str, ssl_context: ssl.SSLContext, proxies: Proxies) -> _Target:
    url = httpx2.URL(address)
    parts = httpcore2.URL(
        scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
    )
    if url.scheme not in ("http", "https"):
        raise httpx2.InvalidURL("the scheme must be http or https")
    proxy = proxies.for_url(url)
    pool = httpcore2.AsyncConnectionPool(ssl_context, proxy, network_backend=Network())
    return _Target(parts, parts.origin, url.netloc, pool)


class Connections:
    """Sends each request on a connection of its own, and reuses the idle ones."""

    def __init__(self, ssl_context: ssl.SSLContext, connect_timeout: float) -> None:
        self._target = lru_cache(partial(_target, ssl_context=ssl_context, proxies=Proxies()))
        self._extensions = {"timeout": {"connect": connect_timeout}}
        self._closed = False
        self._busy: set[Connection] = set()
        self._idle: deque[tuple[float, Connection]] = deque()  # With the time to close each.

    async def send(self, request: HttpRequest) -> Response:
        target = self._target(request.url)
        length = b"%d" % len(request.body)
        outgoing = httpcore2.Request(
            b"POST",
            target.url,
            headers=[(b"host", target.host), *request.headers.items(), (b"content-length", length)],
            content=request.body,
            extensions=self._extensions,
        )
        while True:
            connection = await self._acquire(target)
            try:
                incoming = await connection.handle_async_request(outgoing)
            except httpcore2.ConnectionNotAvailable:
                pass  # The server closed it while it was idle.
            except BaseException:
                await self._discard(connection)
                raise
            else:
                # A reply that is there before the request has gone out was left over from the
                # previous one, and could be the answer to another user's request.
                if not incoming.extensions["network_stream"].unsent:
                    return self._response(incoming, connection)
            await self._discard(connection)

    def _response(self, incoming: httpcore2.Response, connection: Connection) -> Response:
        headers: dict[str, str] = {}
        for raw_name, raw_value in incoming.headers:
            name, value = raw_name.decode().lower(), raw_value.decode(errors="replace")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        chunks: Any = aiter(cast("AsyncIterable[bytes]", incoming.stream))  # It is a generator.
        release = partial(self._release, incoming, connection)
        socket = incoming.extensions["network_stream"]
        response = Response(incoming.status, headers, chunks, release, socket)
        return decompressed(response) if "content-encoding" in headers else response

    async def _acquire(self, target: _Target) -> Connection:
        idle = self._idle
        while idle and idle[0][0] < trio.current_time():
            await self._discard(idle.popleft()[1])
        if self._closed:
            raise httpcore2.ReadError("the client was closed")
        if idle and idle[-1][1].can_handle_request(target.origin):
            connection = idle.pop()[1]
        else:
            connection = target.pool.create_connection(target.origin)
        self._busy.add(connection)
        return connection

    async def _release(self, incoming: httpcore2.Response, connection: Connection) -> None:
        try:
            await incoming.aclose()
        finally:
            if connection in self._busy and connection.is_idle():
                self._busy.remove(connection)
                self._idle.append((trio.current_time() + _IDLE_SECONDS, connection))
            else:
                await self._discard(connection)

    async def _discard(self, connection: Connection) -> None:
        self._busy.discard(connection)
        # Shielded, because a cancelled request or client must not leak its socket.
        with trio.move_on_after(CLOSE_SECONDS, shield=True):
            await connection.aclose()

    async def aclose(self) -> None:
        self._closed = True
        connections = [*self._busy, *(connection for _, connection in self._idle)]
        self._busy.clear()
        self._idle.clear()
        for connection in connections:
            await self._discard(connection)
