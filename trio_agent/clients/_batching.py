"""Lets a stream's tokens gather in its socket, so that one read serves several of them.

Waking up for a token costs far more than parsing it, and so does each write that passes it on to a
browser. A stream whose tokens come quickly therefore pauses between its reads: for too short a time
to see when it is alone, and for longer as more streams are open. The pauses begin only after the
first token. They change when a reply is read, and never what is read.
"""

import math

import attrs
import trio

from ._reply import Reply
from ._sockets import Socket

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


class Batching:
    """Paces the reads of one stream, for the length of a `with` block.

    Args:
        socket: What the stream is read from.
        reply: What the stream is read into.
        scope: Holds the stream's deadline.
    """

    def __init__(self, socket: Socket, reply: Reply, scope: trio.CancelScope) -> None:
        if (streams := _STREAMS.get()) is None:
            _STREAMS.set(streams := _Streams())
        self._streams = streams
        self._socket = socket
        self._reply = reply
        self._scope = scope
        self._tokens = 0
        self._first_token_at = self._last_token_at = math.inf

    def __enter__(self) -> None:
        self._streams.count += 1
        self._socket.before_read = self._pause

    def __exit__(self, *exc_info: object) -> None:
        self._streams.count -= 1
        self._socket.before_read = None

    async def _pause(self) -> None:
        reply, now = self._reply, trio.current_time()
        if not (new_tokens := len(reply.said) + len(reply.thought) - self._tokens):
            return
        gap = (now - self._last_token_at) / new_tokens
        self._tokens += new_tokens
        self._first_token_at, self._last_token_at = min(self._first_token_at, now), now
        seconds = min(_PAUSE_PER_STREAM * self._streams.count, _LONGEST_PAUSE)
        if (
            gap < seconds
            and now - self._first_token_at > _PAUSE_PER_STREAM  # Or it may end in the same burst.
            and self._socket.last_read_size < _LARGE_READ_BYTES
            and reply.finish_reason is None
            and self._scope.deadline - now > _MARGIN
        ):
            await self._streams.pause(now, seconds)
