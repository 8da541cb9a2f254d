"""Lets Trio code await asyncio code."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Generic, ParamSpec, TypeVar

import trio

P = ParamSpec("P")
T = TypeVar("T")

FindLoop = Callable[[], asyncio.AbstractEventLoop]

# Set in each job's context, to give the loop that its asyncio code belongs on.
FIND_LOOP = contextvars.ContextVar[FindLoop]("trio_agent.find_loop")

_LOOP_CHECK = 0.1  # seconds between looks at whether a loop that we wait for still runs


async def call_asyncio(fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """From a tool or a callback, await `fn(*args, **kwargs)` in an asyncio task.

    Under a `Bridge` the task is on the caller's own loop, where its connections and pools live.
    Under a `BlockingBridge` it is on a loop that the bridge keeps.

    Cancelling this, as a tool's timeout does, cancels the task and waits for its cleanup. Whatever
    `fn` raises is raised here.

    Args:
        fn: An async function that needs asyncio.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Raises:
        RuntimeError: No bridge started the run, or asyncio cancelled the task.
    """
    if not callable(fn):
        raise TypeError("write call_asyncio(fn, argument), not call_asyncio(fn(argument))")
    if (find_loop := FIND_LOOP.get(None)) is None:
        raise RuntimeError(
            "call_asyncio needs a run that a Bridge or a BlockingBridge started; "
            "a tool made with @asyncio_tool works without one"
        )
    return await _call_on(find_loop, lambda: fn(*args, **kwargs))


async def call_on_any_loop(fn: Callable[..., Awaitable[T]], /, *args: Any) -> T:
    """Like `call_asyncio`, but without a bridge it uses a loop that the whole process shares."""
    return await _call_on(FIND_LOOP.get(_SHARED_LOOP.find), lambda: fn(*args))


async def _call_on(find_loop: FindLoop, fn: Callable[[], Awaitable[T]]) -> T:
    await trio.lowlevel.checkpoint_if_cancelled()
    loop, call = find_loop(), _Call(fn)
    loop.call_soon_threadsafe(call.start)
    try:
        await call.done.wait()
    except trio.Cancelled:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(call.cancel)
        while not call.done.is_set() and loop.is_running():
            # Shielded, because the task's cleanup is part of this call while its loop runs.
            with trio.CancelScope(shield=True, relative_deadline=_LOOP_CHECK):
                await call.done.wait()
        if not call.done.is_set() or call.task.cancelled():
            raise
    if call.task.cancelled():
        raise RuntimeError("the asyncio task was cancelled from its own side, not by the run")
    return call.task.result()


class _Call(Generic[T]):
    """Made on the Trio thread. Its methods run on the loop's."""

    task: asyncio.Task[T]

    def __init__(self, fn: Callable[[], Awaitable[T]]) -> None:
        self._fn = fn
        self._token = trio.lowlevel.current_trio_token()
        self.done = trio.Event()

    def start(self) -> None:
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._report)

    def cancel(self) -> None:
        self.task.cancel()

    async def _run(self) -> T:
        return await self._fn()

    def _report(self, _task: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.done.set)


class SpareLoop:
    """An asyncio loop for callers that have none. Its thread starts when it is first needed."""

    def __init__(self, name: str = "trio-agent asyncio") -> None:
        self._name = name
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._stop = asyncio.Event()
        self._lock = threading.Lock()

    def find(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._running is None or not self._running[1].is_alive():  # as after a fork
                loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
                thread = threading.Thread(
                    target=self._run, args=[loop], name=self._name, daemon=True
                )
                thread.start()
                self._running = loop, thread
            return self._running[0]

    def close(self) -> None:
        if self._running is not None:
            loop, thread = self._running
            loop.call_soon_threadsafe(self._stop.set)
            thread.join()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._stop.wait())


_SHARED_LOOP = SpareLoop("trio-agent shared loop")
