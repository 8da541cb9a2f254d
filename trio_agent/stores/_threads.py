"""A store's worker threads. They are not Trio's, so tools that block cannot starve the store."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import trio

from .._core.errors import StoreError
from .._core.sources import current_sources


@attrs.define(eq=False)
class Job:
    request: Any
    give_up_at: float  # by `time.monotonic`, for the thread
    token: trio.lowlevel.TrioToken = attrs.Factory(trio.lowlevel.current_trio_token)
    done: trio.Event = attrs.Factory(trio.Event)
    abandoned: bool = False
    last_failure: str | None = None
    result: Any = None
    error: Exception | None = None


class Workers:
    """Threads that pass jobs to `work` in order, in batches whose size `count_next` chooses.

    They are daemons: a database that hangs must not stop the process from ending.
    """

    def __init__(
        self,
        name: str,
        threads: int,
        work: Callable[[list[Job]], None],
        count_next: Callable[[Sequence[Job]], int] = lambda waiting: 1,
    ) -> None:
        self._work = work
        self._count_next = count_next
        self._waiting: collections.deque[Job] = collections.deque()
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    async def run(self, request: Any, seconds: float) -> Any:
        """Wait for a job's result. If cancelled, the job is dropped unless it has begun."""
        await trio.lowlevel.checkpoint_if_cancelled()
        # The thread gives up a little before the task would, so that the error can say why.
        job = Job(request, time.monotonic() + 0.9 * seconds)
        with self._changed:
            if self._closed:
                raise StoreError(
                    "the store is closed: use it inside its `async with` block. To continue one "
                    "of its runs, pass an open store as store="
                )
            self._waiting.append(job)
            self._changed.notify()
        try:
            with current_sources().real_work(), trio.move_on_after(seconds):
                await job.done.wait()
        finally:
            job.abandoned = True
        if not job.done.is_set():
            raise StoreError(
                job.last_failure
                or f"the database did not answer within the store's timeout of {seconds:g} s: "
                "check that it is up and not overloaded, then try again"
            )
        if job.error is not None:
            raise job.error
        return job.result

    def close(self) -> None:
        """Accept no more jobs. The threads end once the queue is empty."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while self._serve_once():
            pass

    def _serve_once(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if not self._waiting:
                return False
            jobs = [self._waiting.popleft() for _ in range(self._count_next(self._waiting))]
        try:
            self._work(jobs)
        except Exception as error:
            for job in jobs:
                job.error = error
        finish(jobs)
        return True


def finish(jobs: list[Job]) -> None:
    """From a thread, wake the tasks that wait for `jobs`. Doing so twice is harmless."""
    for token in {job.token for job in jobs}:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(_wake, [job for job in jobs if job.token is token])


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        job.done.set()
