"""One response of server-sent events.

A write costs far more than the bytes in it. So when a process has many responses open, those
that are in the middle of a text wait for a shared tick, and then send all that has arrived as one
event in one write. The first piece of a text never waits, and a quiet process does not wait at all.
"""

import contextvars
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs
import msgspec
import trio
from starlette.types import Receive, Send

Json = dict[str, Any]
Headers = Sequence[tuple[bytes, bytes]]

KEEP_ALIVE = 15.0
SEND_TIMEOUT = 60.0
BUSY_RESPONSES = 8  # with fewer than this open, each piece of text is sent by itself
_TICK = 0.06  # the longest that text waits, in seconds
_BACKLOG = 256  # events that may wait for a slow reader, before their producer waits too
_PIECE_BYTES = 2**16  # each has `SEND_TIMEOUT`, so a slow reader is not taken for a stalled one
_UNWIND_TIMEOUT = 1
_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
    (b"x-content-type-options", b"nosniff"),
)


@attrs.define
class _Pace:
    """What the responses of one event loop share."""

    responses: int = 0
    _ticking: bool = False
    _waiting: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)

    @property
    def is_busy(self) -> bool:
        return self.responses >= BUSY_RESPONSES

    async def wait_for_tick(self) -> None:
        """The first task to wait keeps the time for all of them."""
        if self._ticking:
            await self._waiting.park()
            return
        self._ticking = True
        try:
            await trio.sleep(_TICK)
        finally:
            self._ticking = False
            self._waiting.unpark_all()


_PACE = trio.lowlevel.RunVar[_Pace | None]("trio_agent.asgi.pace", None)


def _current_pace() -> _Pace:
    if (pace := _PACE.get()) is None:
        _PACE.set(pace := _Pace())
    return pace


@attrs.define
class _Text:
    """An event whose `field` is still growing."""

    event: Json
    field: str
    pieces: list[str]


class Outbox:
    """The events that are waiting to be written."""

    def __init__(self) -> None:
        self.closed = False
        self._events: list[Json | _Text | bytes] = []
        self._in_text = False  # whether the last write ended with a piece of text
        self._pace = _current_pace()
        self._writer = trio.lowlevel.ParkingLot()
        self._producer = trio.lowlevel.ParkingLot()

    def add(self, event: Json | _Text | bytes) -> None:
        """Bytes are sent as they are."""
        if not self._events:
            self._writer.unpark()
        self._events.append(event)

    def add_text(self, event: Json, field: str, text: str) -> None:
        """Add `event` with `text` as its `field`. Pieces for one `event` object may be merged."""
        last = self._events[-1] if self._events else None
        if type(last) is _Text and last.event is event and self._pace.is_busy:
            last.pieces.append(text)
        else:
            self.add(_Text(event, field, [text]))

    def must_wait(self) -> bool:
        """Whether the producer should call `wait` before it adds more."""
        if self._events:
            return len(self._events) >= _BACKLOG
        return self._in_text and self._pace.is_busy

    async def wait(self) -> None:
        await (self._producer.park() if self._events else self._pace.wait_for_tick())

    def close(self) -> None:
        self.closed = True
        self._writer.unpark()

    async def take(self) -> bytes:
        """Wait for events, and encode them. Gives nothing once the outbox is closed and empty."""
        while not self._events and not self.closed:
            await self._writer.park()
        events, self._events = self._events, []
        self._in_text = bool(events) and type(events[-1]) is _Text
        if len(events) >= _BACKLOG:
            self._producer.unpark_all()
        return b"".join(map(_frame, events))


def _frame(event: Json | _Text | bytes) -> bytes:
    if isinstance(event, bytes):
        return event
    if isinstance(event, _Text):
        event = {**event.event, event.field: "".join(event.pieces)}
    return b"data: %b\n\n" % msgspec.json.encode(event)


async def serve_events(
    produce: Callable[[], Awaitable[None]],
    outbox: Outbox,
    headers: Headers,
    receive: Receive,
    send: Send,
) -> None:
    """Send what `produce` adds to `outbox`, until it returns or the client has gone or stalled."""
    writer = _Writer(outbox, send, [*_HEADERS, *headers])

    async def fill() -> None:
        await produce()
        outbox.close()

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            await trio.lowlevel.checkpoint()
        # A server also reports a disconnect from inside the last `send`. Cancelling that would
        # keep Hypercorn from closing the connection, or from starting its idle timeout.
        if not writer.ending:
            nursery.cancel_scope.cancel()

    pace = _current_pace()
    pace.responses += 1
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            nursery.start_soon(fill)
            await writer.run()
            nursery.cancel_scope.cancel()
    finally:
        pace.responses -= 1


@attrs.define
class _Writer:
    """Sends from a task that the request can leave behind.

    Hypercorn shields its writes, so a write to a client that reads nothing would never end. When
    the app returns, the server closes the connection, and that ends the write and its task.
    """

    _outbox: Outbox
    _send: Send
    _headers: Headers
    ending: bool = False
    _sending: bool = False
    _since: float = attrs.Factory(trio.current_time)  # when a send last began or ended
    _error: Exception | None = None
    _scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    _done: trio.Event = attrs.Factory(trio.Event)

    async def run(self) -> None:
        trio.lowlevel.spawn_system_task(self._work, context=contextvars.copy_context())
        try:
            await self._supervise()
        finally:
            self._scope.cancel()
            # Shielded, so that a write which can be cancelled does not outlive its request.
            with trio.CancelScope(shield=True, relative_deadline=_UNWIND_TIMEOUT):
                await self._done.wait()
        if self._error is not None:
            raise self._error

    async def _supervise(self) -> None:
        """Both timers are kept here, so that a write does not have to set and clear any."""
        while not self._done.is_set():
            now = trio.current_time()
            due = self._since + (SEND_TIMEOUT if self._sending else KEEP_ALIVE)
            if now < due:
                with trio.move_on_at(min(due, now + KEEP_ALIVE)):
                    await self._done.wait()
            elif self._sending:
                return
            else:
                self._outbox.add(b": keep-alive\n\n")
                self._since = now

    async def _work(self) -> None:
        try:
            with self._scope:
                await self._write()
        except OSError:
            pass  # this is how ASGI lets a server say that the client has gone
        except Exception as error:  # an error that left a system task would end the whole program
            self._error = error
        finally:
            self._done.set()

    async def _write(self) -> None:
        await self._timed({"type": "http.response.start", "status": 200, "headers": self._headers})
        while body := await self._outbox.take():
            for start in range(0, len(body), _PIECE_BYTES):
                piece = body[start : start + _PIECE_BYTES]
                await self._timed({"type": "http.response.body", "body": piece, "more_body": True})
        self.ending = True
        await self._timed({"type": "http.response.body", "body": b"", "more_body": False})

    async def _timed(self, message: Json) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._sending, self._since = True, trio.current_time()
        await self._send(message)
        self._sending, self._since = False, trio.current_time()
