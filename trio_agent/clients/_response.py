"""An HTTP reply whose body is still to be read, from our connections or an httpx2 transport."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import cast

import attrs
import httpx2
import trio

from ._sockets import Socket

CLOSE_SECONDS = 5
# More than httpx2 reads from a socket at once.
_READ_AHEAD_BYTES = 2**18


@attrs.define
class Response:
    status: int
    headers: dict[str, str]  # Their names are in lower case.
    chunks: AsyncGenerator[bytes]
    release: Callable[[], Awaitable[None]]  # Call it once `chunks` has ended or been closed.
    socket: Socket | None = None


def from_httpx2(response: httpx2.Response) -> Response:
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _ClosingStream(aiter(response.stream), response.stream.aclose)
    headers = dict(response.headers.items())
    return Response(response.status_code, headers, response.aiter_bytes(), response.aclose)


def decompressed(response: Response) -> Response:
    encoding = {b"content-encoding": response.headers["content-encoding"].encode()}
    stream = _ClosingStream(response.chunks, response.release)
    decoding = httpx2.Response(response.status, headers=encoding, stream=stream)
    return attrs.evolve(response, chunks=decoding.aiter_bytes(), release=decoding.aclose)


class _ClosingStream(httpx2.AsyncByteStream):
    """A reply's body that can be closed part-way without a `ResourceWarning`.

    httpx2 reads a body through nested async generators, and closing the outer one abandons the
    inner ones. A cancellation is raised in the innermost, so it ends them all.
    """

    def __init__(self, chunks: AsyncIterator[bytes], release: Callable[[], Awaitable[None]]):
        self._chunks = chunks
        self._release = release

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
        await self._release()
