"""An asyncio loop for `call_asyncio`, which reports each await and each task that is left."""

import asyncio
import contextlib
import sys
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from ..integrations.asyncio._loops import FIND_LOOP
from ._killing import keep_forever
from ._leaks import GRACE, Leak, wait_until
from ._places import Place, awaited_frames, callers, place_of

_CLOSING_SECONDS = 5


class SteppedLoop:
    """One loop for all the runs of a sweep, since a pool of connections belongs to one loop.

    Its thread starts when it is first needed. Close it with `contextlib.closing`.
    """

    def __init__(self) -> None:
        self.on_await: Callable[[Place], None] = lambda _place: None  # called on the loop's thread
        self._loop = asyncio.new_event_loop()  # now, so that its descriptors belong to no run
        self._loop.set_task_factory(self._new_task)
        self._thread: threading.Thread | None = None
        self._tasks: dict[asyncio.Task[Any], Place] = {}
        self._reported: list[asyncio.Task[Any]] = []  # kept, to be cancelled as the loop closes
        self._generation = 0

    def install(self) -> None:
        """Give this loop to the current Trio task, and to the tasks that it starts."""
        FIND_LOOP.set(self._find)

    def leftover_tasks(self) -> list[Leak]:
        """The tasks that were started since the last call, and that are still running."""
        wait_until(lambda: all(task.done() for task in list(self._tasks)), GRACE)
        tasks, self._tasks = self._tasks, {}
        self._reported += [task for task in list(tasks) if not task.done()]
        return [
            Leak("task", "a running asyncio task", place, "cache")
            for task, place in list(tasks.items())
            if not task.done()
        ]

    def kill_tasks(self) -> None:
        """No task that exists now takes another step, not even to clean up."""
        self._generation += 1

    def close(self) -> None:
        if self._thread is None:
            self._loop.close()
        else:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(_CLOSING_SECONDS)

    def _find(self) -> asyncio.AbstractEventLoop:
        if self._thread is None:
            self._thread = threading.Thread(target=_run, args=[self._loop], daemon=True)
            self._thread.start()
        return self._loop

    def _new_task(self, loop: Any, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(self._stepped(coroutine, self._generation), loop=loop, **options)
        self._tasks[task] = place_of(callers(sys._getframe()))
        # A task that is cancelled before its first step never starts the coroutine inside it.
        task.add_done_callback(lambda _task: _close_if_unstarted(coroutine))
        return task

    async def _stepped(self, coroutine: Coroutine[Any, Any, Any], generation: int) -> Any:
        return await self._steps(coroutine, generation)

    @types.coroutine
    def _steps(self, coroutine: Any, generation: int) -> Generator[Any, Any, Any]:
        resume, value = coroutine.send, None
        while generation == self._generation:
            try:
                awaited = resume(value)
            except StopIteration as stop:
                return stop.value
            self.on_await(place_of(awaited_frames(coroutine)))
            try:
                resume, value = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, value = coroutine.throw, error
        keep_forever(coroutine)


def _close_if_unstarted(coroutine: Any) -> None:
    if not getattr(coroutine, "cr_suspended", True):
        coroutine.close()


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(asyncio.Runner(loop_factory=lambda: loop)) as runner:
        runner.get_loop().run_forever()
