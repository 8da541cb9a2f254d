"""The bridge as plain code uses it."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from trio_agent import (
    Agent,
    ContinueOptions,
    Event,
    Item,
    ModelClient,
    ReasoningDeltaEvent,
    Run,
    RunOptions,
    Stream,
    TextDeltaEvent,
    ToolEvent,
)

from ._relay import DELTA, Cursor, Relay, RelayedStream
from ._thread import Job, TrioThread

P = ParamSpec("P")
T = TypeVar("T")


class BlockingBridge:
    """Runs agents for plain code, on one Trio thread that lasts until the bridge is closed.

    Use it with `with`, or call `close`. Any number of threads may share it, and it works where a
    loop is already running, as in a notebook.

    Ctrl-C cancels the call that it interrupts, and `KeyboardInterrupt` goes on once that has
    cleaned up; a second Ctrl-C stops the waiting. Errors arrive as they were raised. Every method
    raises `BridgeClosedError` if the bridge is closed before it or during it.
    """

    def __init__(self) -> None:
        self._thread = TrioThread()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel what is running, wait for it, and leave the resources, last entered first.

        Raises what a resource raised.
        """
        self._thread.close().result()

    def call(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Wait for the Trio function `fn(*args, **kwargs)`, such as `store.load`."""
        return _call(self._thread, functools.partial(fn, *args, **kwargs))

    def enter(self, manager: AbstractAsyncContextManager[T]) -> T:
        """Enter a Trio `async with`, such as `open_client(...)`, until the bridge is closed."""
        return self.call(self._thread.hold, manager)

    def run(
        self, agent: Agent[T], input: object, *, client: ModelClient, **options: Unpack[RunOptions]
    ) -> Run[T]:
        """`agent.run`. Its tools and callbacks run on the Trio thread."""
        return self.call(agent.run, input, client=client, **options)

    def continue_run(
        self,
        agent: Agent[T],
        run: Run[Any] | str,
        *,
        client: ModelClient,
        **options: Unpack[ContinueOptions],
    ) -> Run[T]:
        """`agent.continue_run`."""
        return self.call(agent.continue_run, run, client=client, **options)

    def stream(
        self, agent: Agent[T], input: object, *, client: ModelClient, **options: Unpack[RunOptions]
    ) -> AbstractContextManager["BlockingStream[T]"]:
        """`agent.stream`. Leaving the block early cancels the run, and waits for its cleanup."""
        return self._open(agent.stream(input, client=client, **options))

    def continue_stream(
        self,
        agent: Agent[T],
        run: Run[Any] | str,
        *,
        client: ModelClient,
        **options: Unpack[ContinueOptions],
    ) -> AbstractContextManager["BlockingStream[T]"]:
        """`agent.continue_stream`. A wrong decision is raised on entering the block."""
        return self._open(agent.continue_stream(run, client=client, **options))

    @contextlib.contextmanager
    def _open(
        self, manager: AbstractAsyncContextManager[Stream[T]]
    ) -> Iterator["BlockingStream[T]"]:
        relay = Relay(self._thread, manager, self._thread.spare_loop.find)
        _start(self._thread, relay.job, relay.opened)
        relay.check_opened()
        stream, raised = BlockingStream(relay), None
        try:
            yield stream
        except BaseException as error:
            raised = error
            raise
        finally:
            stream.cancel()
            relay.job.done.result()
            relay.leave(raised)


class BlockingStream(RelayedStream[T]):
    """A `trio_agent.Stream` for plain code, with the same views as ordinary iterators."""

    def text(self) -> Iterator[str]:
        """The pieces of the model's text, from every step."""
        return _Reader(self._relay, self._relay.events, TextDeltaEvent, DELTA)

    def reasoning(self) -> Iterator[str]:
        """The pieces of the model's reasoning."""
        return _Reader(self._relay, self._relay.events, ReasoningDeltaEvent, DELTA)

    def items(self) -> Iterator[Item]:
        """What `run.items` will hold, each as soon as it is complete."""
        return _Reader(self._relay, self._relay.items)

    def tools(self) -> Iterator[ToolEvent]:
        """The `tool.*` events."""
        return _Reader(self._relay, self._relay.events, ToolEvent)

    def events(self) -> Iterator[Event]:
        """Every event."""
        return _Reader(self._relay, self._relay.events)

    def result(self) -> Run[T]:
        """Wait for the run to end, and return it. Raises its `AgentError` if it failed."""
        self._relay.job.done.result()
        return self._relay.result()

    def send(self, message: object) -> None:
        """Add a user's message at the next turn. Raises `RunConflictError` if the run has ended."""
        _call(self._relay.thread, functools.partial(self._send, message))


class _Reader(Cursor[T], Iterator[T]):
    def __next__(self) -> T:
        while (news := self._wait_for()) is not None:
            news.result()
        return self._take(StopIteration)


def _call(thread: TrioThread, fn: Callable[[], Awaitable[T]]) -> T:
    job = Job(fn, thread.spare_loop.find)
    _start(thread, job, job.done)
    return job.result()


def _start(thread: TrioThread, job: Job[Any], until: Future[None]) -> None:
    try:
        thread.submit(job)
        until.result()
    except BaseException as interrupt:  # Ctrl-C, or whatever another signal's handler raises
        thread.cancel(job)
        if job.submitted:
            job.done.result()
        job.note_error_on(interrupt)
        raise
