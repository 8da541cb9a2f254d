"""The bridge as asyncio code uses it."""

import asyncio
import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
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
    Store,
    Stream,
    TextDeltaEvent,
    ToolEvent,
)

from ._loops import FindLoop
from ._relay import DELTA, Cursor, PartialCursor, Relay, RelayedStream
from ._thread import Job, TrioThread, logger

P = ParamSpec("P")
T = TypeVar("T")
Deps = TypeVar("Deps")

_YIELD_EVERY = 64
_NOTEBOOK_TICK = 0.1


class Bridge:
    """Runs agents for asyncio code, on one Trio thread that lasts until the bridge is closed.

    Use it with `async with`, or call `aclose`. Any number of tasks and loops may share it.

    Cancelling a caller cancels its work on the Trio side, and `asyncio.CancelledError` goes on
    only once that has cleaned up. Errors arrive as they were raised. Every method raises
    `BridgeClosedError` if the bridge is closed before it or during it.
    """

    def __init__(self) -> None:
        self._thread = TrioThread()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Cancel what is running, wait for it, and close the resources in reverse order.

        It waits even if it is cancelled. Raises what a resource raised.
        """
        ended = self._thread.close()
        try:
            await _wait_regardless(ended)
        finally:
            if ended.done():
                ended.result()

    async def call(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Await the Trio function `fn(*args, **kwargs)`, and return its result.

        Args:
            fn: Any async function that needs Trio, such as `store.load`.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.
        """
        return await _call(self._thread, functools.partial(fn, *args, **kwargs))

    async def enter(self, manager: AbstractAsyncContextManager[T]) -> T:
        """Enter a Trio `async with` until the bridge is closed, and return what it gives.

        Args:
            manager: For example, `open_client(...)` or `open_store(...)`.
        """
        return await self.call(self._thread.hold, manager)

    async def run(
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
        return await self.call(agent.run, input, client=client, **options)

    async def continue_run(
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
        return await self.call(agent.continue_run, run, client=client, **options)

    async def fork(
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
        return await self.call(agent.fork, run, step=step, store=store, run_id=run_id)

    def stream(
        self,
        agent: Agent[T, Deps],
        input: object = None,
        *,
        client: ModelClient,
        **options: Unpack[RunOptions[Deps]],
    ) -> AbstractAsyncContextManager["AsyncioStream[T]"]:
        """Stream a run. Leaving the block early cancels it, and waits for its cleanup.

        Args:
            agent: The agent.
            input: As for `agent.run`.
            client: The model.
            **options: See `RunOptions`.
        """
        return self._open(agent.stream(input, client=client, **options))

    def continue_stream(
        self,
        agent: Agent[T, Deps],
        run: Run[Any] | str,
        *,
        client: ModelClient,
        **options: Unpack[ContinueOptions[Deps]],
    ) -> AbstractAsyncContextManager["AsyncioStream[T]"]:
        """`continue_run` as a stream. A wrong decision is raised on entering the block.

        Args:
            agent: The run's agent.
            run: The run, or with `store=` its id.
            client: The model.
            **options: See `ContinueOptions`.
        """
        return self._open(agent.continue_stream(run, client=client, **options))

    @contextlib.asynccontextmanager
    async def _open(
        self, manager: AbstractAsyncContextManager[Stream[T]]
    ) -> AsyncIterator["AsyncioStream[T]"]:
        relay = Relay(self._thread, manager, _this_loop())
        await _start(self._thread, relay.job, relay.opened)
        relay.check_opened()
        stream, raised = AsyncioStream(relay), None
        task, abandoned = asyncio.current_task(), functools.partial(_cancel_if_abandoned, relay)
        assert task is not None
        task.add_done_callback(abandoned)
        try:
            yield stream
        except BaseException as error:
            raised = error
            raise
        finally:
            task.remove_done_callback(abandoned)
            stream.cancel()
            try:
                await _wait_regardless(relay.job.done)
            except asyncio.CancelledError as error:
                raised = error
                raise
            finally:
                if isinstance(raised, asyncio.CancelledError) and relay.job.error is not None:
                    raised = None  # a real error wins over a cancellation
                relay.leave(raised)


class AsyncioStream(RelayedStream[T]):
    """A `trio_agent.Stream` for asyncio code, with the same views. Here `send` is awaited."""

    def text(self) -> AsyncIterator[str]:
        """The pieces of the model's text, from every step."""
        return _Reader(self._relay, self._relay.events, TextDeltaEvent, DELTA)

    def reasoning(self) -> AsyncIterator[str]:
        """The pieces of the model's reasoning."""
        return _Reader(self._relay, self._relay.events, ReasoningDeltaEvent, DELTA)

    def items(self) -> AsyncIterator[Item]:
        """What `run.items` will hold, each as soon as it is complete."""
        return _Reader(self._relay, self._relay.items)

    def tools(self) -> AsyncIterator[ToolEvent]:
        """The `tool.*` events."""
        return _Reader(self._relay, self._relay.events, ToolEvent)

    def events(self, *, nested: bool = False) -> AsyncIterator[Event]:
        """Every event.

        Args:
            nested: Whether to include the events of sub-agents. Each of those has a `path`.
        """
        return _Reader(self._relay, self._relay.events, nested=nested)

    def partial_output(self) -> AsyncIterator[Any]:
        """The answer as JSON values while it grows. Read this before the bridge is closed."""
        return _PartialReader(self._relay)

    async def result(self) -> Run[T]:
        """Wait for the run, or raise its `AgentError`. Cancelling this leaves the run going."""
        await _wait(self._relay.job.done)
        return self._relay.result()

    async def send(self, message: object, *, interrupt: bool = False) -> None:
        """Add a user's message. If the run was about to end, it takes another turn for it.

        Args:
            message: Anything that `agent.run` takes as input.
            interrupt: Whether to cancel the request or the calls at work, and ask the model next.

        Raises:
            RunConflictError: The run has ended, so the message was not sent.
        """
        await _call(self._relay.thread, functools.partial(self._send, message, interrupt))


class _Reader(Cursor[T], AsyncIterator[T]):
    _unyielded = 0

    async def __anext__(self) -> T:
        self._unyielded += 1
        if self._unyielded >= _YIELD_EVERY:
            self._unyielded = 0
            await asyncio.sleep(0)
        while (news := self._wait_for()) is not None:
            await _wait(news)
        return self._take(StopAsyncIteration)

    async def aclose(self) -> None:
        """There is nothing to release; this is for `contextlib.aclosing`."""


class _PartialReader(PartialCursor, AsyncIterator[Any]):
    async def __anext__(self) -> Any:
        for value in await _call(self._relay.thread, self._fetch):
            return value
        await _wait(self._relay.job.done)
        self._relay.result()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """There is nothing to release; this is for `contextlib.aclosing`."""


def _cancel_if_abandoned(relay: Relay[Any], task: "asyncio.Task[Any]") -> None:
    """`task` has ended inside the stream's block, which may be in a suspended generator.

    Starlette leaves a response's generator like that when its client hangs up, and nothing closes
    it before the garbage collector does. But a task may also end after only opening the stream, or
    after fetching one value, as in `asyncio.wait_for(anext(generator))`. Then the run goes on.
    """
    error = None if task.cancelled() else task.exception()
    if error is not None:  # asking for it has kept asyncio from reporting it
        logger.warning("cancelling run %s, as its task failed", relay.stream.run_id, exc_info=error)
    if task.cancelled() or error is not None or (task.result() is None and relay.has_reader):
        relay.thread.soon(relay.stream.cancel)


def _this_loop() -> FindLoop:
    loop = asyncio.get_running_loop()
    return lambda: loop


async def _call(thread: TrioThread, fn: Callable[[], Awaitable[T]]) -> T:
    job = Job(fn, _this_loop())
    await _start(thread, job, job.done)
    return job.result()


async def _start(thread: TrioThread, job: Job[Any], until: Future[None]) -> None:
    thread.submit(job)
    try:
        await _wait(until)
    except asyncio.CancelledError:
        thread.cancel(job)
        with contextlib.suppress(asyncio.CancelledError):
            await _wait_regardless(job.done)
        if job.error is None:
            raise
    else:
        return
    raise job.error  # a real error wins over a cancellation


async def _wait(latch: Future[None]) -> None:
    """Unlike `asyncio.wrap_future`, this ignores the result, and a loop that closes first."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake(_latch: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(woken.set)

    def tick() -> None:
        if not woken.is_set():
            loop.call_later(_NOTEBOOK_TICK, tick)

    if latch.done():
        return
    latch.add_done_callback(wake)
    # ipykernel's handler for an interrupt queues the cell's cancellation, but does not wake the
    # loop. Unless something else does, the run would go on.
    if "ipykernel" in sys.modules:
        tick()
    try:
        await woken.wait()
    finally:
        woken.set()


async def _wait_regardless(latch: Future[None]) -> None:
    """Wait for Trio's cleanup, which has its own deadlines. Then raise any cancellation."""
    # Starlette cancels through AnyIO, which cancels again on every pass of the loop: without its
    # own kind of shield, this wait would spin.
    anyio, cancelled = sys.modules.get("anyio"), None
    with anyio.CancelScope(shield=True) if anyio else contextlib.nullcontext():
        while not latch.done():
            try:
                await _wait(latch)
            except asyncio.CancelledError as error:
                cancelled = error
    if cancelled is not None:
        raise cancelled
