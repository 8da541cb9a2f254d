"""Virtual time, and one seed for everything that would otherwise differ between two runs."""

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

    While a task waits for a thread, a process, a store or a server outside the run, the clock keeps
    real time instead, so that no timeout fires falsely.

    Args:
        seed: Fixes the order of tasks, ids and jitter for the length of the run.

    Raises:
        TypeError: The seed is not an integer.
    """
    return Timeline(seed).clock


def run_seeded(fn: Callable[[*Args], Awaitable[T]], *args: *Args, seed: int = 0) -> T:
    """`trio.run` on a `seeded_clock`. Anything that it raises gets a note of the seed.

    Args:
        fn: An async function.
        *args: Its arguments.
        seed: As for `seeded_clock`.
    """
    clock = seeded_clock(seed)
    try:
        return trio.run(fn, *args, clock=clock)
    except BaseException as error:
        error.add_note(f"To repeat this run, pass seed={seed}.")
        raise


def real_time() -> AbstractContextManager[None]:
    """Keep a mock clock from jumping during a `with` block that waits for something outside.

    A `seeded_clock` needs this only for a wait that it cannot recognize, such as a wait for a
    `trio.Event` that a thread of your own will set.
    """
    return current_sources().real_work()


class Timeline(Sources, trio.abc.Instrument):
    """The clock, the ids and the jitter of one seeded run.

    Two runs with one `seed` get different ids if their `label` differs. `epoch` is the wall time
    at which the run begins.
    """

    is_virtual = True

    def __init__(self, seed: int, label: str = "", epoch: float = _EPOCH) -> None:
        if isinstance(seed, bool) or not isinstance(seed, int):
            raise TypeError(f"seed must be an integer, not {seed!r}")
        from trio.testing import MockClock  # which imports pytest, if that is installed

        super().__init__()
        self.clock = MockClock(autojump_threshold=0)
        self._seed, self._label, self._epoch = seed, label, epoch
        # Only a `MockClock` can jump by itself, and it cannot be subclassed.
        self._start_clock = self.clock.start_clock
        self.clock.start_clock = self._start  # type: ignore[method-assign]

    def _start(self) -> None:
        self._start_clock()
        self._random = random.Random(f"sources {self._seed}{self._label}")
        self._busy_since = self._real_seconds = 0.0
        self._restore_scheduler = seed_scheduler(self._seed)
        SOURCES.set(self)
        trio.lowlevel.add_instrument(self)
        trio.lowlevel.add_instrument(OutsideWaits(self._count))

    def now(self) -> float:
        # Real time is left out, because it is never the same twice.
        time = self._busy_since if self._busy else self.clock.current_time()
        return self._epoch + round(time - self._real_seconds, 6)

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
        clock = self.clock
        if not self._busy:
            self._busy_since, self._threshold = clock.current_time(), clock.autojump_threshold
            clock.rate, clock.autojump_threshold = 1, inf
        self._busy += change
        if not self._busy:
            clock.rate, clock.autojump_threshold = 0, self._threshold
            self._real_seconds += clock.current_time() - self._busy_since

    def after_run(self) -> None:
        self._restore_scheduler()
