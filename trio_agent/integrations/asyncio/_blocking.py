"""The bridge as plain code uses it."""

import functools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, ParamSpec, Self, TypeVar, Unpack

from trio_agent import (
    Agent,
    ContinueOptions,
    Event,
    Item,
    ModelClient,
    ReasoningDeltaEvent,
    Run,
    RunOptions,
    Store,
    Stream,
    TextDeltaEvent,
    ToolEvent,
)

from ._relay import DELTA, Cursor, PartialCursor, Relay, RelayedStream
from ._thread import Job, TrioThread

P = ParamSpec("P")
T = TypeVar("T")
Deps = TypeVar("Deps")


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
        """Cancel what is running, wait for it, and close the resources in reverse order.

        Raises what a resource raised.
        """
        self._thread.close().result()

    def call(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Wait for the Trio function `fn(*args, **kwargs)`, and return its result.

        Args:
            fn: Any async function that needs Trio, such as `store.load`.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.
        """
        return _call(self._thread, functools.partial(fn, *args, **kwargs))

    def enter(self, manager: AbstractAsyncContextManager[T]) -> T:
        """Enter a Trio `async with` until the bridge is closed, and return what it gives.

        Args:
            manager: For example, `open_client(...)` or `open_store(...)`.
        """
        return self.call(self._thread.hold, manager)

    def run(
        self,
        agent: Agent[T, Deps],
        input: object = None,
        *,
        client: ModelClient,
        **options: Unpack[RunOptions[Deps]],
    ) -> Run[T]:
        """Run an agent, as `agent.run` does. Its tools and callbacks run on the Trio thread.

        Args:
            agent: The agent.
            input: As for `agent.run`.
            client: The model.
            **options: See `RunOptions`.

        Raises:
            AgentError: The run failed.
        """
        return self.call(agent.run, input, client=client, **options)

    def continue_run(
        self,
        agent: Agent[T, Deps],
        run: Run[Any] | str,
        *,
        client: ModelClient,
        **options: Unpack[ContinueOptions[Deps]],
    ) -> Run[T]:
        """Continue a run, as `agent.continue_run` does.

        Args:
            agent: The run's agent.
            run: The run, or with `store=` its id.
            client: The model.
            **options: See `ContinueOptions`.

        Raises:
            ValueError: A decision is wrong.
            AgentError: The run failed, or someone else continued it first.
        """
        return self.call(agent.continue_run, run, client=client, **options)

    def fork(
        self,
        agent: Agent[T],
        run: Run[Any],
        *,
        step: int | None = None,
        store: Store | None = None,
        run_id: str | None = None,
    ) -> Run[T]:
        """Make a new run from the start of another, as `agent.fork` does.

        Args:
            agent: The run's agent.
            run: The run to copy, which does not change.
            step: How many of its steps to keep. By default, all of them.
            store: Where to save the new run.
            run_id: Its id. By default it is random.

        Raises:
            ValueError: The run is another agent's, or has fewer steps.
        """
        return self.call(agent.fork, run, step=step, store=store, run_id=run_id)

    def stream(
        self,
        agent: Agent[T, Deps],
        input: object = None,
        *,
        client: ModelClient,
        **options: Unpack[RunOptions[Deps]],
    ) -> AbstractContextManager["BlockingStream[T]"]:
        """Stream a run. Leaving the block early cancels it, and waits for its cleanup.

        Args:
            agent: The agent.
            input: As for `agent.run`.
            client: The model.
            **options: See `RunOptions`.
        """
        return _Block(self._thread, agent.stream(input, client=client, **options))

    def continue_stream(
        self,
        agent: Agent[T, Deps],
        run: Run[Any] | str,
        *,
        client: ModelClient,
        **options: Unpack[ContinueOptions[Deps]],
    ) -> AbstractContextManager["BlockingStream[T]"]:
        """`continue_run` as a stream. A wrong decision is raised on entering the block.

        Args:
            agent: The run's agent.
            run: The run, or with `store=` its id.
            client: The model.
            **options: See `ContinueOptions`.
        """
        return _Block(self._thread, agent.continue_stream(run, client=client, **options))


class _Block(Generic[T]):
    """A stream's `with` block.

    With `contextlib.contextmanager`, a Ctrl-C just after the `yield` would skip both the block and
    its exit, and leave the run going.
    """

    def __init__(self, thread: TrioThread, manager: AbstractAsyncContextManager[Stream[T]]) -> None:
        self._thread = thread
        self._manager = manager

    def __enter__(self) -> "BlockingStream[T]":
        relay = self._relay = Relay(self._thread, self._manager, self._thread.spare_loop.find)
        self._stream = BlockingStream(relay)

        def wait_until_open() -> None:
            relay.opened.result()
            relay.check_opened()

        _start(self._thread, relay.job, wait_until_open)
        return self._stream

    def __exit__(self, _kind: object, raised: BaseException | None, _traceback: object) -> None:
        self._stream.cancel()
        self._relay.job.done.result()
        self._relay.leave(raised)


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

    def events(self, *, nested: bool = False) -> Iterator[Event]:
        """Every event.

        Args:
            nested: Whether to include the events of sub-agents. Each of those has a `path`.
        """
        return _Reader(self._relay, self._relay.events, nested=nested)

    def partial_output(self) -> Iterator[Any]:
        """The answer as JSON values while it grows. Read this before the bridge is closed."""
        return _PartialReader(self._relay)

    def result(self) -> Run[T]:
        """Wait for the run to end, and return it. Raises its `AgentError` if it failed."""
        self._relay.job.done.result()
        return self._relay.result()

    def send(self, message: object, *, interrupt: bool = False) -> None:
        """Add a user's message. If the run was about to end, it takes another turn for it.

        Args:
            message: Anything that `agent.run` takes as input.
            interrupt: Whether to cancel the request or the calls at work, and ask the model next.

        Raises:
            RunConflictError: The run has ended, so the message was not sent.
        """
        _call(self._relay.thread, functools.partial(self._send, message, interrupt))


class _Reader(Cursor[T], Iterator[T]):
    def __next__(self) -> T:
        while (news := self._wait_for()) is not None:
            news.result()
        return self._take(StopIteration)


class _PartialReader(PartialCursor, Iterator[Any]):
    def __next__(self) -> Any:
        for value in _call(self._relay.thread, self._fetch):
            return value
        self._relay.job.done.result()
        self._relay.result()
        raise StopIteration


def _call(thread: TrioThread, fn: Callable[[], Awaitable[T]]) -> T:
    job = Job(fn, thread.spare_loop.find)
    _start(thread, job, job.done.result)
    return job.result()


def _start(thread: TrioThread, job: Job[Any], wait: Callable[[], None]) -> None:
    try:
        thread.submit(job)
        wait()
    except BaseException as interrupt:  # Ctrl-C, or whatever another signal's handler raises
        thread.cancel(job)
        if job.submitted and thread.is_running:
            job.done.result()
        job.note_error_on(interrupt)
        raise
