"""One response of server-sent events.

A write costs far more than the bytes in it, so each one takes all the events that are waiting. When
a process has many responses open, it also joins the waiting pieces of a text into one event.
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
_BACKLOG = 256  # events that may wait for a slow reader, before their producer waits too
_PIECE_BYTES = 2**16  # each has `SEND_TIMEOUT`, so a slow reader is not taken for a stalled one
_UNWIND_TIMEOUT = 1
_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
    (b"x-content-type-options", b"nosniff"),
)
_OPEN_RESPONSES = trio.lowlevel.RunVar("trio_agent.asgi.open_responses", 0)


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
        if type(last) is _Text and last.event is event and _OPEN_RESPONSES.get() >= BUSY_RESPONSES:
            last.pieces.append(text)
        else:
            self.add(_Text(event, field, [text]))

    def is_full(self) -> bool:
        return len(self._events) >= _BACKLOG

    async def wait_for_room(self) -> None:
        await self._producer.park()

    def close(self) -> None:
        self.closed = True
        self._writer.unpark()

    async def take(self) -> bytes:
        """Wait for events, and encode them. Gives nothing once the outbox is closed and empty."""
        while not self._events and not self.closed:
            await self._writer.park()
        events, self._events = self._events, []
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

    _OPEN_RESPONSES.set(_OPEN_RESPONSES.get() + 1)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            nursery.start_soon(fill)
            await writer.run()
            nursery.cancel_scope.cancel()
    finally:
        _OPEN_RESPONSES.set(_OPEN_RESPONSES.get() - 1)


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
