"""The Trio thread, and the jobs that other threads give it. Nothing here waits for a job."""

import atexit
import contextlib
import contextvars
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import trio

from ._loops import FIND_LOOP, FindLoop, SpareLoop

T = TypeVar("T")

EXIT_GRACE = 10.0  # seconds that the interpreter's exit waits for a bridge that was left open

logger = logging.getLogger("trio_agent.asyncio")


class BridgeClosedError(RuntimeError):
    """The bridge was closed before a call, or during it, which cancelled the call."""


def new_latch() -> Future[None]:
    """A future that any thread can wait for, and that no waiter can cancel for the others."""
    latch = Future[None]()
    latch.set_running_or_notify_cancel()
    return latch


class Job(Generic[T]):
    """One call of a Trio function, in its caller's context and a cancel scope of its own."""

    _value: T

    def __init__(self, fn: Callable[[], Awaitable[T]], find_loop: FindLoop) -> None:
        self._fn = fn
        self.context = contextvars.copy_context()
        self.context.run(FIND_LOOP.set, find_loop)
        self.scope = trio.CancelScope()
        self.submitted = False
        self.done = new_latch()
        self.error: BaseException | None = None

    async def run(self) -> None:
        with self.scope:
            try:
                self._value = await self._fn()
            except BaseException as error:
                if not _is_cancellation(error):
                    self.error = error
                    return
                raise

    def result(self) -> T:
        """Call this once the job is `done`. A caller who cancels its own job never does."""
        if self.error is not None:
            raise self.error
        if self.scope.cancelled_caught:
            raise BridgeClosedError("the bridge was closed, which cancelled this call")
        return self._value

    def note_error_on(self, raised: BaseException) -> None:
        """Mention this job's error on `raised`, which is propagating in its place."""
        if self.error is not None and self.error is not raised:
            raised.add_note(f"The run had failed too: {self.error!r}")


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_cancellation, error.exceptions))
    return isinstance(error, trio.Cancelled)


class TrioThread:
    """It starts with its first job, so a bridge can be made before a server forks."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._token = Future[trio.lowlevel.TrioToken]()
        self._ended = new_latch()
        self._closed = False
        # The rest belongs to the Trio thread.
        self.spare_loop = SpareLoop()
        self._closing = trio.Event()
        self._jobs: set[Job[Any]] = set()
        self._held: list[tuple[trio.Event, trio.Event]] = []  # each resource's (release, released)
        self._errors: list[BaseException] = []

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def submit(self, job: Job[Any]) -> None:
        self._check_caller()
        with self._lock:
            if self._closed:
                raise BridgeClosedError("the bridge is closed")
            if self._thread is None:
                # A daemon, so that the interpreter gets as far as `_close_at_exit`.
                self._thread = threading.Thread(target=self._run, name="trio-agent", daemon=True)
                self._thread.start()
                atexit.register(self._close_at_exit)
            elif not self._thread.is_alive():
                raise BridgeClosedError("a bridge does not survive a fork: make one in the child")
            token = self._token.result()
            job.submitted = True  # First, since Ctrl-C may come just after the job is handed over.
            token.run_sync_soon(self._start, job)

    def soon(self, fn: Callable[..., object], *args: object) -> None:
        """Call `fn`, which must not raise, on the Trio thread, if that is still there."""
        if self.is_running:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.result().run_sync_soon(fn, *args)

    def cancel(self, job: Job[Any]) -> None:
        """Cancel `job`. It becomes `done` even if Ctrl-C kept it from being handed over."""
        self.soon(self._cancel, job)

    def close(self) -> Future[None]:
        """Begin to close. The future raises whatever the resources raised."""
        self._check_caller()
        atexit.unregister(self._close_at_exit)
        return self._close()

    async def hold(self, manager: AbstractAsyncContextManager[T]) -> T:
        """On the Trio thread: enter `manager`, and leave it when the thread closes."""
        value: T = await self._resources.start(self._hold, manager)
        return value

    def _check_caller(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError("this is the bridge's own Trio thread: await the agent directly")

    def _close(self) -> Future[None]:
        with self._lock:
            self._closed = True
            if self.is_running:
                self.soon(self._closing.set)
            elif not self._ended.done():
                self._ended.set_result(None)
        return self._ended

    def _close_at_exit(self) -> None:
        try:
            self._close().result(EXIT_GRACE)
        except TimeoutError:
            logger.warning("exiting with a bridge still cleaning up after %g s", EXIT_GRACE)
        except Exception:
            logger.exception("a resource of the bridge failed")

    def _run(self) -> None:
        try:
            with contextlib.closing(self.spare_loop):
                trio.run(self._main)
        except BaseException as error:
            self._errors.append(error)
        if not self._token.done():  # Trio could not start, perhaps for lack of file descriptors
            self._token.set_exception(self._errors[0])
        if len(self._errors) > 1:
            self._ended.set_exception(BaseExceptionGroup("resources failed", self._errors))
        elif self._errors:
            self._ended.set_exception(self._errors[0])
        else:
            self._ended.set_result(None)

    async def _main(self) -> None:
        async with trio.open_nursery() as self._resources:
            async with trio.open_nursery() as self._nursery:
                self._token.set_result(trio.lowlevel.current_trio_token())
                await self._closing.wait()
                for job in self._jobs:
                    job.scope.cancel()
            for release, released in reversed(self._held):
                release.set()
                await released.wait()

    def _start(self, job: Job[Any]) -> None:
        self._jobs.add(job)
        job.context.run(self._nursery.start_soon, self._work, job)

    def _cancel(self, job: Job[Any]) -> None:
        job.scope.cancel()
        if job not in self._jobs and not job.done.done():
            job.done.set_result(None)

    async def _work(self, job: Job[Any]) -> None:
        await job.run()
        self._jobs.remove(job)
        job.done.set_result(None)

    async def _hold(
        self, manager: AbstractAsyncContextManager[T], task_status: trio.TaskStatus[T]
    ) -> None:
        # A task for each resource, since one may keep a nursery or a cancel scope open.
        release, released = held = trio.Event(), trio.Event()
        try:
            async with manager as value:
                self._held.append(held)
                task_status.started(value)
                await release.wait()
        except BaseException as error:
            if held not in self._held or _is_cancellation(error):
                raise
            if not release.is_set():
                logger.exception("a resource of the bridge failed")
            self._errors.append(error)
        finally:
            released.set()
