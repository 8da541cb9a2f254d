"""Closes the async generators that read an event stream, when its response is closed.

The SDK stops reading once it has its answer, and leaves httpx2's chain of generators unclosed. Trio
issues a `ResourceWarning` for each. The only way to get hold of the outermost one is Python's
`firstiter` hook. Our hook calls Trio's, and Trio removes both at the end of its run.
"""

import contextvars
import sys
from collections.abc import AsyncIterator, Callable
from types import AsyncGeneratorType
from typing import Any

import attrs
import httpx2
import trio

_CLOSE_TIMEOUT = 5
_READING = contextvars.ContextVar["_Body | None"]("the response this task reads", default=None)


async def close_generators_with(response: httpx2.Response) -> None:
    """Track the generators that will read `response`. Call it in the task that reads."""
    if not isinstance(hook := sys.get_asyncgen_hooks().firstiter, _Watch):
        sys.set_asyncgen_hooks(firstiter=_Watch(hook))
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = body = _Body(response.stream)
    _READING.set(body)


@attrs.frozen
class _Watch:
    previous: Callable[[Any], None] | None

    def __call__(self, generator: Any) -> None:
        body = _READING.get()
        if body is not None and not body.closed:
            module = generator.ag_frame.f_globals.get("__name__", "")
            if module.startswith(("httpx2.", "httpcore2.")):
                body.generators.append(generator)
        if self.previous is not None:
            self.previous(generator)


@attrs.define
class _Body(httpx2.AsyncByteStream):
    stream: httpx2.AsyncByteStream
    generators: list[AsyncGeneratorType[Any, Any]] = attrs.Factory(list)  # outermost first
    closed: bool = False

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self.stream)

    async def aclose(self) -> None:
        self.closed = True
        # Shielded, because a cancelled request also leaves its generators unclosed.
        with trio.CancelScope(shield=True, relative_deadline=_CLOSE_TIMEOUT):
            for generator in self.generators:
                if not generator.ag_running:  # one that is running has reached the body's end
                    await generator.aclose()
            await self.stream.aclose()
        self.generators.clear()
