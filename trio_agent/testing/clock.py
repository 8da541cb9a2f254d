"""Virtual time, and one seed for all that would differ between two runs."""

import contextlib
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from math import inf
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import trio

from .._core.sources import SOURCES, Sources, current_sources
from ._internals import seed_scheduler
from ._waits import OutsideWaits

if TYPE_CHECKING:
    from trio.testing import MockClock

T = TypeVar("T")
Args = TypeVarTuple("Args")

_EPOCH = 1_735_689_600.0  # the start of 2025


def seeded_clock(seed: int = 0) -> "MockClock":
    """A clock for `trio.run` that jumps to the next deadline whenever every task is waiting.

    While a task waits for a thread, a process, a store or a server outside the run, it keeps real
    time instead, so no timeout fires falsely. For the length of the run, `seed` fixes the order of
    tasks, ids and jitter.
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
        trio.lowlevel.add_instrument(OutsideWaits(sources._count))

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

    A `seeded_clock` needs this only for a wait that it cannot see through, such as one for a
    `trio.Event` that a thread of your own will set.
    """
    return current_sources().real_work()


class _SeededSources(Sources, trio.abc.Instrument):
    is_virtual = True

    def __init__(self, clock: "MockClock", seed: int) -> None:
        super().__init__()
        self._clock = clock
        self._random = random.Random(f"sources {seed}")
        self._restore_scheduler = seed_scheduler(seed)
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

    def after_run(self) -> None:
        self._restore_scheduler()
