"""A stream, copied on the Trio thread into lists that other threads read at their own pace.

The run never waits for a reader. A reader that has caught up is woken once, for all that follows.
"""

import contextlib
import operator
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import trio

from trio_agent import Run, Stream

from ._loops import FindLoop
from ._thread import Job, TrioThread, new_latch

T = TypeVar("T")

DELTA = operator.attrgetter("delta")


class Tape:
    """A list that one thread appends to."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.closed = False
        self._lock = threading.Lock()
        self._news: Future[None] | None = None

    async def record(self, view: AsyncIterator[Any]) -> None:
        with contextlib.suppress(Exception):  # the run's own failure, which `result` gives too
            async for value in view:
                self.values.append(value)
                self._announce()

    def close(self) -> None:
        self.closed = True
        self._announce()

    def news_after(self, position: int) -> Future[None] | None:
        """What to wait for before reading at `position`, if anything."""
        with self._lock:
            if position < len(self.values) or self.closed:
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
        self.opened = new_latch()  # or failed to
        self.job = Job(lambda: self._run(manager), find_loop)
        self.job.done.add_done_callback(self._finish)
        self._outcome_was_met = False

    def check_opened(self) -> None:
        if not hasattr(self, "stream"):
            self.result()

    def result(self) -> Run[T]:
        self._outcome_was_met = True
        return self.job.result()

    def leave(self, raised: BaseException | None) -> None:
        """As the block ends, after the job: raise the run's failure, if no reader has met it."""
        if self._outcome_was_met:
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
                    await self.events.record(stream.events())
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
    ) -> None:
        self._relay = relay
        self._tape = tape
        self._kind = kind
        self._select = select
        self._position = 0

    def _wait_for(self) -> Future[None] | None:
        """Skip to the next value of this view, or give what to wait for first."""
        values = self._tape.values
        while True:
            while self._position < len(values):
                if isinstance(values[self._position], self._kind):
                    return None
                self._position += 1
            if (news := self._tape.news_after(self._position)) is not None:
                return news
            if self._position == len(values):  # so it is closed
                return None

    def _take(self, end: type[Exception]) -> T:
        if self._position == len(self._tape.values):
            self._relay.result()
            raise end
        self._position += 1
        return self._select(self._tape.values[self._position - 1])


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

    def cancel(self) -> None:
        """Cancel the run now. `result` returns it as `cancelled`. Any thread may call this."""
        self._relay.thread.soon(self._relay.stream.cancel)

    def stop(self, reason: str = "stopped") -> None:
        """Let the step finish, and then end the run as `stopped`. Any thread may call this."""
        if not isinstance(reason, str):
            raise TypeError(f"reason must be a string, not {type(reason).__name__}")
        self._relay.thread.soon(self._relay.stream.stop, reason)

    async def _send(self, message: object) -> None:
        self._relay.stream.send(message)
