"""MCP over HTTP: the SDK's two transports, with a limit on each message and clearer errors."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import anyio
import attrs
import httpx2
import trio
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from ._generators import close_generators_with
from ._stdio import MAX_MESSAGE_BYTES, TOO_LONG


class StatusError(ConnectionError):
    """The server answered with an HTTP error."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status} {httpx2.codes.get_reason_phrase(status)}")
        self.status = status


def may_need_sse(error: Exception) -> bool:
    """Whether `error` is how a server of the older transport refuses the newer one."""
    causes = error.exceptions if isinstance(error, ExceptionGroup) else ()
    return any(isinstance(each, StatusError) and each.status in (400, 404, 405) for each in causes)


def never_connected(error: Exception) -> bool:
    """Whether a request failed before any of it was sent."""
    # A failure to resume an answer's stream has the same cause, but another message.
    return (
        isinstance(error, ConnectionClosedError)
        and isinstance(error.__cause__, httpx2.ConnectError)
        and error.message.startswith("HTTP request failed")
    )


@contextlib.asynccontextmanager
async def open_http(
    url: str, headers: Mapping[str, str], auth: httpx2.Auth | None
) -> AsyncIterator[Any]:
    """The streamable HTTP transport, for the SDK's `Client`."""
    refusal = None

    async def inspect_post(response: httpx2.Response) -> None:
        nonlocal refusal
        refusal = response.status_code if response.is_error else None
        # A session that the server does not know should get a 404. Many servers answer 400.
        in_session = MCP_SESSION_ID in response.request.headers
        if refusal == 400 and in_session and b"session" in (await response.aread()).lower():
            response.status_code = 404

    http = _create_client(headers, auth, inspect_post)
    transport = streamable_http_client(
        url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
    )
    try:
        async with http, transport as streams:
            yield streams
    except Exception as error:
        if refusal is None:
            raise
        # The SDK's error does not give the status, so a 401 would read like a 500.
        raise ExceptionGroup("the server refused", [StatusError(refusal), error]) from None


@contextlib.asynccontextmanager
async def open_sse(
    url: str, headers: Mapping[str, str], auth: httpx2.Auth | None, on_lost: Callable[[], None]
) -> AsyncIterator[Any]:
    """The older HTTP+SSE transport, for the SDK's `Client`. It lasts as long as one stream."""

    async def inspect_post(response: httpx2.Response) -> None:
        # After this the SDK sends nothing more, but would leave requests waiting for answers.
        if response.is_error and not (auth and response.status_code in (401, 403)):
            relaying.cancel()

    async def relay() -> None:
        with incoming, relaying, contextlib.suppress(anyio.BrokenResourceError):
            try:
                async for message in stream:
                    await incoming.send(message)
            finally:
                on_lost()

    relaying = trio.CancelScope()
    transport = sse_client(
        url,
        httpx_client_factory=lambda *_args, **_options: _create_client(headers, auth, inspect_post),
        max_sse_event_size=MAX_MESSAGE_BYTES,
    )
    async with transport as (stream, writer), trio.open_nursery() as nursery:
        incoming, reader = anyio.create_memory_object_stream[Any]()
        nursery.start_soon(relay)
        with reader:
            yield reader, writer
        nursery.cancel_scope.cancel()


def _create_client(
    headers: Mapping[str, str],
    auth: httpx2.Auth | None,
    inspect_post: Callable[[httpx2.Response], Awaitable[None]],
) -> httpx2.AsyncClient:
    async def inspect(response: httpx2.Response) -> None:
        # The SDK limits each event of a stream, but reads any other body whole.
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _LimitedBody(response.stream)
        await close_generators_with(response)
        if response.request.method == "POST":
            await inspect_post(response)

    return httpx2.AsyncClient(
        headers={**headers, "accept-encoding": "identity"},  # so that the limit counts real bytes
        auth=auth,
        timeout=None,  # the callers have deadlines of their own
        event_hooks={"response": [inspect]},
    )


@attrs.define
class _LimitedBody(httpx2.AsyncByteStream):
    """Fails past `MAX_MESSAGE_BYTES`. It is a class because a generator could be left unclosed."""

    _stream: httpx2.AsyncByteStream
    _pieces: AsyncIterator[bytes] = attrs.field(init=False)
    _left: int = MAX_MESSAGE_BYTES

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._pieces = aiter(self._stream)
        return self

    async def __anext__(self) -> bytes:
        self._left -= len(piece := await anext(self._pieces))
        if self._left < 0:
            raise httpx2.StreamError(TOO_LONG)
        return piece

    async def aclose(self) -> None:
        await self._stream.aclose()
