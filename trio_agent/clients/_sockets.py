"""httpcore2's sockets for Trio, adjusted to make fewer and larger reads and writes."""

import contextlib
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import httpcore2

# ruff: noqa: ASYNC109 (httpcore2 passes the timeouts)

# A model can be silent for minutes. TCP keep-alive probes stop a NAT from dropping the connection
# meanwhile, and detect a peer that has vanished. macOS calls TCP_KEEPIDLE "TCP_KEEPALIVE".
_KEEP_ALIVE = {"TCP_KEEPIDLE": 45, "TCP_KEEPALIVE": 45, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 5}


class Network(httpcore2.TrioBackend):
    """Opens each connection as a `Socket`, with TCP keep-alive."""

    async def connect_tcp(self, *arguments: Any, **options: Any) -> "Socket":
        stream = await super().connect_tcp(*arguments, **options)
        connection = stream.get_extra_info("socket")
        with contextlib.suppress(OSError):  # Some systems define an option and then refuse it.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEP_ALIVE.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return Socket(stream)


class Socket(httpcore2.AsyncNetworkStream):
    """Holds what is written until the next read, so that a request goes out in one piece."""

    def __init__(self, stream: httpcore2.AsyncNetworkStream) -> None:
        self.unsent: list[bytes] = []
        self.last_read_size = 0
        self.before_read: Callable[[], Awaitable[None]] | None = None
        self._stream = stream
        self._tls: ssl.SSLObject | None = stream.get_extra_info("ssl_object")

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self.unsent.append(buffer)

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self.unsent:
            # A server may refuse a request and hang up before it has read all of it.
            with contextlib.suppress(httpcore2.WriteError):
                await self._stream.write(self._take_unsent(), timeout)
        elif self.before_read is not None:
            await self.before_read()
        data = await self._stream.read(max_bytes, timeout)
        if data and self._tls is not None:
            data = _with_later_records(data, self._tls, max_bytes)
        self.last_read_size = len(data)
        return data

    def _take_unsent(self) -> bytes:
        pieces, self.unsent = self.unsent, []
        return b"".join(pieces)

    async def start_tls(self, *arguments: Any, **options: Any) -> "Socket":
        return Socket(await self._stream.start_tls(*arguments, **options))

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)

    async def aclose(self) -> None:
        await self._stream.aclose()


def _with_later_records(data: bytes, tls: ssl.SSLObject, max_bytes: int) -> bytes:
    """Trio reads one TLS record at a time. Add the others that arrived together with it."""
    with contextlib.suppress(ssl.SSLWantReadError):
        while len(data) < max_bytes and (record := tls.read(max_bytes - len(data))):
            data += record
    return data
