"""Virtual time, and one seed for all that would differ between two runs."""

import contextlib
import inspect
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from math import inf
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import trio

from .._core.sources import SOURCES, Sources, current_sources
from ._internals import seed_scheduler

if TYPE_CHECKING:
    from trio.testing import MockClock

T = TypeVar("T")
Args = TypeVarTuple("Args")

_EPOCH = 1_735_689_600.0  # the start of 2025
_REAL_WAITS = [inspect.unwrap(fn).__code__ for fn in (trio.to_thread.run_sync, trio.Process.wait)]


def seeded_clock(seed: int = 0) -> "MockClock":
    """A clock for `trio.run` that jumps to the next deadline whenever every task is waiting.

    While a thread, a process or a store is busy it keeps real time instead, so no timeout fires
    falsely. For the length of the run, `seed` fixes the order of tasks, ids and jitter.
    """
    if isinstance(seed, bool) or not isinstance(seed, int):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    from trio.testing import MockClock  # which imports pytest, if that is installed

    clock = MockClock(autojump_threshold=0)
    start = clock.start_clock

    def start_clock() -> None:
        start()
        SOURCES.set(sources := _SeededSources(clock, seed))
        trio.lowlevel.add_instrument(sources)

    # Only a `MockClock` can jump by itself, and it cannot be subclassed.
    clock.start_clock = start_clock  # type: ignore[method-assign]
    return clock


def run_seeded(fn: Callable[[*Args], Awaitable[T]], *args: *Args, seed: int = 0) -> T:
    """`trio.run` on a `seeded_clock`. Whatever it raises has a note of the seed."""
    clock = seeded_clock(seed)
    try:
        return trio.run(fn, *args, clock=clock)
    except BaseException as error:
        error.add_note(f"To repeat this run, pass seed={seed}.")
        raise


def real_time() -> AbstractContextManager[None]:
    """Make a mock clock wait, for a `with` block that talks to something outside this `trio.run`.

    Tools' threads and processes, stores, `trio.to_thread` and `trio.run_process` need no help.
    """
    return current_sources().real_work()


class _SeededSources(Sources, trio.abc.Instrument):
    def __init__(self, clock: "MockClock", seed: int) -> None:
        super().__init__()
        self._clock = clock
        self._random = random.Random(f"sources {seed}")
        self._restore_scheduler = seed_scheduler(seed)
        self._threads = trio.to_thread.current_default_thread_limiter()
        self._waiters: set[trio.lowlevel.Task] = set()
        self._has_work = False
        self._busy_since = self._real_seconds = 0.0

    def now(self) -> float:
        # Without the real time that has passed, which is never the same twice.
        time = self._busy_since if self._busy else self._clock.current_time()
        return _EPOCH + round(time - self._real_seconds, 6)

    def new_id(self) -> str:
        return self._random.randbytes(12).hex()

    def random(self) -> float:
        return self._random.random()

    @contextlib.contextmanager
    def real_work(self) -> Iterator[None]:
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        clock = self._clock
        if not self._busy:
            self._busy_since, self._threshold = clock.current_time(), clock.autojump_threshold
            clock.rate, clock.autojump_threshold = 1, inf
        self._busy += change
        if not self._busy:
            clock.rate, clock.autojump_threshold = 0, self._threshold
            self._real_seconds += clock.current_time() - self._busy_since

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if _waits_for_real_work(task):
            self._waiters.add(task)
        else:
            self._waiters.discard(task)
        # The limiter also shows threads that were abandoned, for which no task waits.
        if bool(self._waiters or self._threads.borrowed_tokens) != self._has_work:
            self._has_work = not self._has_work
            self._count(+1 if self._has_work else -1)

    def after_run(self) -> None:
        self._restore_scheduler()


def _waits_for_real_work(task: trio.lowlevel.Task) -> bool:
    if getattr(task.coro, "cr_frame", None) is None:  # it has ended
        return False
    return any(frame.f_code in _REAL_WAITS for frame, _ in task.iter_await_frames())
