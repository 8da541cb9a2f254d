"""A stream, copied on the Trio thread into lists that other threads read at their own pace.

The run never waits for a reader. A reader that has caught up is woken once, however many values
arrive before it looks again.
"""

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import trio

from trio_agent import AgentError, Event, Run, Stream, ToolPreliminaryResultEvent

from ._loops import FindLoop
from ._thread import Job, TrioThread, new_latch

T = TypeVar("T")

DELTA = operator.attrgetter("delta")


class Tape:
    """A sequence that one thread appends to.

    Progress is held weakly. So it goes when the run's own stream drops it, and leaves a gap.
    """

    def __init__(self) -> None:
        self.end = 0
        self._values: dict[int, Any] = {}  # by position
        self.closed = False
        self._lock = threading.Lock()
        self._news: Future[None] | None = None

    async def record(self, view: AsyncIterator[Any]) -> None:
        with contextlib.suppress(Exception):  # the run's own failure, which `result` gives too
            async for value in view:
                if type(value) is ToolPreliminaryResultEvent:
                    value = weakref.ref(value, functools.partial(self._values.pop, self.end))
                self._values[self.end] = value
                self.end += 1
                self._announce()

    def get(self, position: int) -> Any:
        """The value at `position`, or `None` if it has been dropped."""
        value = self._values.get(position)
        return value() if type(value) is weakref.ref else value

    def close(self) -> None:
        self.closed = True
        self._announce()

    def news_after(self, position: int) -> Future[None] | None:
        """What to wait for before reading at `position`, if anything."""
        with self._lock:
            if position < self.end or self.closed:
                return None
            self._news = self._news or new_latch()
            return self._news

    def _announce(self) -> None:
        with self._lock:
            news, self._news = self._news, None
        if news is not None:
            news.set_result(None)


class Relay(Generic[T]):
    """The job that holds one stream open until its run ends."""

    stream: Stream[T]

    def __init__(
        self,
        thread: TrioThread,
        manager: AbstractAsyncContextManager[Stream[T]],
        find_loop: FindLoop,
    ) -> None:
        self.thread = thread
        self.events, self.items = Tape(), Tape()
        self.opened = new_latch()  # also set if the stream could not be opened
        self.job = Job(lambda: self._run(manager), find_loop)
        self.job.done.add_done_callback(self._finish)
        self.has_reader = self._outcome_was_read = False

    def check_opened(self) -> None:
        if not hasattr(self, "stream"):
            self.result()

    def result(self) -> Run[T]:
        self._outcome_was_read = True
        return self.job.result()

    def leave(self, raised: BaseException | None) -> None:
        """Call this when the block ends. It raises the run's failure, unless a reader has."""
        if self._outcome_was_read:
            return
        if raised is None:
            self.result()
        else:
            self.job.note_error_on(raised)

    async def _run(self, manager: AbstractAsyncContextManager[Stream[T]]) -> Run[T]:
        async with manager as stream:
            self.stream = stream
            self.opened.set_result(None)
            # Shielded, so that a cancelled run's last events are copied. The run is outside the
            # shield, and this lasts no longer than it does.
            with trio.CancelScope(shield=True):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self.items.record, stream.items())
                    await self.events.record(stream.events(nested=True))
                run = await stream.result()
        return run

    def _finish(self, _done: object) -> None:
        if not self.opened.done():
            self.opened.set_result(None)
        self.events.close()
        self.items.close()


class Cursor(Generic[T]):
    """One pass over a tape. It is not a generator, so it can be dropped at any point."""

    def __init__(
        self,
        relay: Relay[Any],
        tape: Tape,
        kind: type = object,
        select: Callable[[Any], T] = lambda value: value,
        *,
        nested: bool = False,
    ) -> None:
        self._relay = relay
        self._tape = tape
        self._kind = kind
        self._select = select
        self._nested = nested
        relay.has_reader = True
        self._position = 0
        self._next: Any = None

    def _wait_for(self) -> Future[None] | None:
        """Skip to the next value of this view, or give what to wait for first."""
        tape = self._tape
        while self._next is None:
            if self._position < tape.end:
                value = tape.get(self._position)
                self._position += 1
                hidden = isinstance(value, Event) and value.path and not self._nested
                self._next = value if isinstance(value, self._kind) and not hidden else None
            elif (news := tape.news_after(self._position)) is not None:
                return news
            elif self._position == tape.end:  # the tape is closed
                break
        return None

    def _take(self, end: type[Exception]) -> T:
        value, self._next = self._next, None
        if value is None:
            self._relay.result()
            raise end
        return self._select(value)


class PartialCursor:
    """One pass over `partial_output()`. Each value is fetched from the Trio thread when it is
    wanted, because a tape of them all would grow with the square of the answer's length."""

    def __init__(self, relay: Relay[Any]) -> None:
        self._relay = relay
        self._view: AsyncIterator[Any] | None = None
        relay.has_reader = True

    async def _fetch(self) -> list[Any]:
        """The next value, or nothing at the end."""
        if self._view is None:
            self._view = self._relay.stream.partial_output()
        with contextlib.suppress(StopAsyncIteration, AgentError):  # `result` raises the error
            return [await anext(self._view)]
        return []


class RelayedStream(Generic[T]):
    """The part of a stream that never waits, and so is the same for every kind of caller."""

    def __init__(self, relay: Relay[T]) -> None:
        self._relay = relay

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of run {self.run_id}>"

    @property
    def run_id(self) -> str:
        """The id of the run."""
        return self._relay.stream.run_id

    def cancel(self, reason: str | None = None) -> None:
        """Cancel the run now. `result` returns it as `cancelled`. Any thread may call this.

        Args:
            reason: Becomes the run's `stop_reason`.
        """
        _check_reason(reason, str | None)
        self._relay.thread.soon(self._relay.stream.cancel, reason)

    def stop(self, reason: str = "stopped") -> None:
        """Let the step finish, and then end the run as `stopped`. Any thread may call this.

        Args:
            reason: Becomes the run's `stop_reason`.
        """
        _check_reason(reason, str)
        self._relay.thread.soon(self._relay.stream.stop, reason)

    async def _send(self, message: object, interrupt: bool) -> None:
        self._relay.stream.send(message, interrupt=interrupt)


def _check_reason(reason: object, kind: Any) -> None:
    """An error that was raised on the Trio thread instead would end that thread."""
    if not isinstance(reason, kind):
        raise TypeError(f"reason must be a string, not {type(reason).__name__}")
