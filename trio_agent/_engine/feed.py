"""A stream's events, kept so that any number of readers can go through them at their own pace."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from .._core.events import Event

_YIELD_EVERY = 64


class Feed:
    def __init__(self) -> None:
        self.events: dict[int, Event] = {}  # by position. Dropped progress leaves gaps.
        self.end = 0
        self.closed = trio.Event()
        self.error: BaseException | None = None
        self.error_was_raised = False
        self._arrival: trio.Event | None = None

    def add(self, event: Event) -> None:
        self.events[self.end] = event
        self.end += 1
        if self._arrival is not None:
            self._wake_readers()

    def close(self, error: BaseException | None) -> None:
        self.error = error
        self.closed.set()
        self._wake_readers()

    async def wait(self) -> None:
        """Wait for another event, or for the end."""
        if self._arrival is None:
            self._arrival = trio.Event()
        await self._arrival.wait()

    def raise_any_error(self) -> None:
        if self.error is not None:
            self.error_was_raised = True
            raise self.error

    def _wake_readers(self) -> None:
        if self._arrival is not None:
            self._arrival.set()
            self._arrival = None


class Reader:
    """One pass over a feed's events of one `kind`. It gives `first`, and then `pick(event)`.

    It is not a generator, so it can be dropped at any point without any cleanup.
    """

    def __init__(
        self,
        feed: Feed,
        kind: type[Event],
        pick: Callable[[Any], Any] | None = None,
        *,
        nested: bool = False,
        first: Sequence[Any] = (),
    ) -> None:
        self._feed = feed
        self._kind = kind
        self._pick = pick
        self._nested = nested
        self._first = list(reversed(first))
        self._position = 0
        self._since_yield = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._since_yield += 1
        if self._since_yield < _YIELD_EVERY:
            await checkpoint_if_cancelled()
        else:
            self._since_yield = 0
            await checkpoint()
        if self._first:
            return self._first.pop()
        feed = self._feed
        while True:
            while self._position < feed.end:
                event = feed.events.get(self._position)
                self._position += 1
                if isinstance(event, self._kind) and (self._nested or not event.path):
                    return event if self._pick is None else self._pick(event)
            if feed.closed.is_set():
                await trio.lowlevel.cancel_shielded_checkpoint()
                feed.raise_any_error()
                raise StopAsyncIteration
            await feed.wait()
            self._since_yield = 0

    async def aclose(self) -> None:
        """There is nothing to release; this is for `contextlib.aclosing`."""
        await checkpoint()
