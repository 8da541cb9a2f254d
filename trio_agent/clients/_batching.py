"""Lets a stream's tokens gather in its socket, so that one read serves several of them.

Waking up for a token costs far more than parsing it, and so does each write that passes it on to a
browser. A stream whose tokens come quickly therefore pauses between its reads: for too short a time
to see when it is alone, and for longer as more streams are open. The pauses begin only after the
first token. They change when a reply is read, and never what is read.
"""

import contextlib
import math
import ssl
from collections.abc import Iterator
from typing import Any

import attrs
import httpx2
import trio

from ._exchange import Exchange

_PAUSE_PER_STREAM, _LONGEST_PAUSE = 0.008, 0.08
# A read this large is a batch already, and pausing after it would limit the stream's speed.
_LARGE_READ_BYTES = 2**14
# With fewer seconds than this to its deadline, a stream does not pause.
_MARGIN = 1
# Streams that wake together share the cost of the scheduler, but wait for each other's work.
_GROUP_SIZE = 10


@attrs.define
class _Streams:
    """The open streams of one event loop. Those that pause at about the same time wake together."""

    count: int = 0
    _group: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)
    _group_closes_at: float = -math.inf

    async def pause(self, now: float, seconds: float) -> None:
        if now < self._group_closes_at and len(self._group) < _GROUP_SIZE:
            await self._group.park()
            return
        if trio.lowlevel.current_clock().deadline_to_sleep_time(now + seconds) > 2 * seconds:
            return  # This is a virtual clock, which may never get there.
        # The first member of a group keeps the time for all.
        group = self._group = trio.lowlevel.ParkingLot()
        self._group_closes_at = now + seconds / 4
        try:
            await trio.sleep_until(now + seconds)
        finally:
            if group is self._group:
                self._group_closes_at = -math.inf
            group.unpark_all()


_STREAMS = trio.lowlevel.RunVar[_Streams | None]("trio_agent.clients.streams", None)


@contextlib.contextmanager
def batching(response: httpx2.Response, exchange: Exchange) -> Iterator[None]:
    """Pace the reads of `response`, if it is a stream that has a connection to itself."""
    connection: Any = response.extensions.get("network_stream")
    is_alone = connection is not None and response.http_version == "HTTP/1.1"
    if not (is_alone and exchange.is_stream) or _is_tls_inside_tls(connection):
        yield
        return
    if (streams := _STREAMS.get()) is None:
        _STREAMS.set(streams := _Streams())
    streams.count += 1
    # A pause belongs after the last chunk of one read and before the next read. httpx2 yields
    # chunks without saying which is the last, so we stand in for the connection's `read`.
    connection.read = _Reader(connection, exchange, streams).read
    try:
        yield
    finally:
        streams.count -= 1
        vars(connection).pop("read", None)


def _is_tls_inside_tls(connection: Any) -> bool:
    """Whether this is a tunnel through an `https://` proxy.

    A read then takes only one of the proxy's records, so with pauses the stream would fall ever
    further behind. httpx2 has no public way to ask this.
    """
    stream = getattr(connection, "_stream", None)
    return isinstance(getattr(stream, "transport_stream", None), trio.SSLStream)


class _Reader:
    """Reads one stream's connection, after a pause if that is worthwhile."""

    def __init__(self, connection: Any, exchange: Exchange, streams: _Streams) -> None:
        self._read = connection.read
        self._tls: ssl.SSLObject | None = connection.get_extra_info("ssl_object")
        self._tls_error: ssl.SSLError | None = None
        self._exchange = exchange
        self._streams = streams
        self._tokens = self._last_read_size = 0
        self._first_token_at = self._last_token_at = math.inf

    async def read(self, max_bytes: int, **options: Any) -> bytes:
        if self._tls_error is not None:
            raise self._tls_error
        now = trio.current_time()
        if seconds := self._seconds_to_pause(now):
            await self._streams.pause(now, seconds)
        data: bytes = await self._read(max_bytes, **options)
        if data and self._tls is not None:
            # Trio reads one TLS record at a time. Add the others that arrived together with it.
            try:
                while len(data) < max_bytes and (record := self._tls.read(max_bytes - len(data))):
                    data += record
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:  # The records before it may complete the reply.
                self._tls_error = error
        self._last_read_size = len(data)
        return data

    def _seconds_to_pause(self, now: float) -> float:
        reply = self._exchange.reply
        if not (new_tokens := len(reply.said) + len(reply.thought) - self._tokens):
            return 0
        gap = (now - self._last_token_at) / new_tokens
        self._tokens += new_tokens
        self._first_token_at, self._last_token_at = min(self._first_token_at, now), now
        seconds = min(_PAUSE_PER_STREAM * self._streams.count, _LONGEST_PAUSE)
        is_worthwhile = (
            gap < seconds
            and now - self._first_token_at > _PAUSE_PER_STREAM  # Or it may end in the same burst.
            and self._last_read_size < _LARGE_READ_BYTES
            and reply.finish_reason is None
            and self._exchange.scope.deadline - now > _MARGIN
        )
        return seconds if is_worthwhile else 0
