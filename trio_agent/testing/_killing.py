"""A `trio.run` that can be stopped dead, as if by `kill -9`, inside a process that lives on.

Trio's loop reads its clock between batches of task steps. If the clock raises, the loop closes its
own resources and gives up, and no task takes another step. Python would still run the tasks'
`finally` blocks when it collected them, so they are never collected.
"""

import contextlib
import ctypes
import functools
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

import trio
from trio.lowlevel import Task

from ._patches import patch

if TYPE_CHECKING:
    from trio.testing import MockClock


class _Killed(BaseException):
    pass


@functools.cache
def _graveyard() -> list[object]:
    graveyard: list[object] = []
    # An extra reference, or the interpreter would finalize what is in here as it exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(graveyard))
    return graveyard


def keep_forever(value: object) -> None:
    """Make sure that no `finally` block or finalizer inside `value` ever runs."""
    _graveyard().append(value)


def task_tree(task: Task) -> Iterator[Task]:
    """`task` and its descendants, children first."""
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from task_tree(child)
    yield task


class KillableRun:
    """Calls `on_stuck` once the run has had nothing to wake it for `patience` real seconds.

    Its user calls `note_step` after each step of a task.
    """

    def __init__(self, clock: "MockClock", patience: float, on_stuck: Callable[[], None]) -> None:
        self.dying = False
        self._clock = clock
        self._patience = patience
        self._on_stuck = on_stuck
        self._idle_since: float | None = None
        self._thread = threading.get_ident()

    def run(self, main: Callable[[], Awaitable[object]]) -> None:
        """Run `main` until it ends or is killed."""

        async def start() -> None:
            self.token = trio.lowlevel.current_trio_token()
            await main()

        with contextlib.ExitStack() as stack:
            patch(stack, self._clock, "deadline_to_sleep_time", self._watching_for_idleness)
            try:
                trio.run(start, clock=self._clock)
            except trio.TrioInternalError as error:
                if not isinstance(error.__cause__, _Killed):
                    raise

    def kill(self) -> None:
        """End the run after the current batch of steps. Any thread may call this."""
        read_clock = self._clock.current_time

        def die() -> float:
            in_loop = threading.get_ident() == self._thread and trio.lowlevel.in_trio_run()
            if not in_loop or trio.lowlevel.in_trio_task():
                return read_clock()
            root = trio.lowlevel.current_root_task()
            keep_forever(root and list(task_tree(root)))
            del self._clock.current_time
            raise _Killed

        if not self.dying:
            self.dying = True
            self._clock.current_time = die  # type: ignore[method-assign]
            self.token.run_sync_soon(lambda: None)  # to wake the loop

    def note_step(self) -> None:
        self._idle_since = None

    def _watching_for_idleness(self, sleep_time: Callable[[float], float]) -> Any:
        # An idle loop keeps asking this, as the clock tries to jump.
        def watched(deadline: float) -> float:
            if deadline < math.inf or self._clock.rate:  # with a rate, it waits for real work
                self._idle_since = None
            elif self._idle_since is None:
                self._idle_since = time.monotonic()
            elif time.monotonic() - self._idle_since > self._patience:
                self._idle_since = None
                self._on_stuck()
                return 0
            return sleep_time(deadline)

        return watched
