"""Trio's sockets, as httpcore2's network backend.

httpcore2's own backend opens a cancel scope for every read and write, and sends a request's head
and body apart. Here the client's one scope keeps the deadlines, and a request leaves in one piece.
"""

import ssl
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import httpcore2
import trio

_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)


def _cause(error: BaseException) -> str:
    return str(error.__cause__ or error)


class _Stream(httpcore2.AsyncNetworkStream):
    def __init__(self, stream: trio.abc.Stream, socket: trio.socket.SocketType) -> None:
        self._stream = stream
        self._socket = socket
        self._unsent: list[bytes] = []

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:  # noqa: ASYNC109
        # In HTTP/1.1, as in a proxy's handshake, a read follows whatever is written.
        self._unsent.append(buffer)

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:  # noqa: ASYNC109
        if self._unsent:
            data = b"".join(self._unsent)
            self._unsent.clear()
            with suppress(*_BROKEN):  # A server that hangs up on a request may have said why.
                await self._stream.send_all(data)
            del data
        try:
            return bytes(await self._stream.receive_some(max_bytes))
        except _BROKEN as error:
            raise httpcore2.ReadError(_cause(error)) from error

    async def aclose(self) -> None:
        self._socket.close()

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> "_Stream":
        stream = trio.SSLStream(
            self._stream, ssl_context, server_hostname=server_hostname, https_compatible=True
        )
        try:
            with trio.fail_after(timeout or float("inf")):
                await stream.do_handshake()
        except BaseException as error:
            self._socket.close()
            if isinstance(error, trio.TooSlowError):
                raise httpcore2.ConnectTimeout from None
            if isinstance(error, _BROKEN):
                raise httpcore2.ConnectError(_cause(error)) from error
            raise
        return _Stream(stream, self._socket)

    def get_extra_info(self, info: str) -> Any:
        if info == "is_readable":
            return self._socket.fileno() < 0 or self._socket.is_readable()
        return any(self._unsent) if info == "has_unsent" else None


class Backend(httpcore2.AsyncNetworkBackend):
    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,  # noqa: ASYNC109
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> _Stream:
        with trio.move_on_after(timeout or float("inf")):
            try:
                stream = await trio.open_tcp_stream(host, port)
            except (OSError, UnicodeError) as error:
                raise httpcore2.ConnectError(str(error)) from error
            return _Stream(stream, stream.socket)
        raise httpcore2.ConnectTimeout
