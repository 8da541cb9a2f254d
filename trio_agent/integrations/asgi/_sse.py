"""One response of server-sent events."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec
import trio
from starlette.types import Receive, Send

Emit = Callable[[Iterable[dict[str, Any]]], Awaitable[None]]

KEEP_ALIVE = 15.0
SEND_TIMEOUT = 60.0
_BACKLOG = 256
_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
    (b"x-content-type-options", b"nosniff"),
)


async def serve_events(
    produce: Callable[[Emit], Awaitable[None]], receive: Receive, send: Send
) -> None:
    """Send what `produce` emits, until it returns or the client has gone."""
    sender, receiver = trio.open_memory_channel[bytes](_BACKLOG)

    async def emit(events: Iterable[dict[str, Any]]) -> None:
        for event in events:
            frame = b"data: %b\n\n" % msgspec.json.encode(event)
            try:
                sender.send_nowait(frame)
            except trio.WouldBlock:
                await sender.send(frame)

    async def fill() -> None:
        with sender:
            await produce(emit)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        nursery.start_soon(fill)
        # A server may raise OSError for a client that has gone.
        with contextlib.suppress(OSError, trio.TooSlowError):
            await _write(receiver, send)
        nursery.cancel_scope.cancel()


async def _write(frames: trio.MemoryReceiveChannel[bytes], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
    more = True
    while more:
        body = b": keep-alive\n\n"
        try:
            with trio.move_on_after(KEEP_ALIVE):
                body = await frames.receive()
        except trio.EndOfChannel:
            body, more = b"", False
        waiting = [frames.receive_nowait() for _ in range(frames.statistics().current_buffer_used)]
        body = b"".join([body, *waiting])
        with trio.fail_after(SEND_TIMEOUT):
            await send({"type": "http.response.body", "body": body, "more_body": more})
