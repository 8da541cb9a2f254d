"""The things that differ from one run to the next: ids, jitter, wall time and real waiting.

They all come from one object per `trio.run`, so that `trio_agent.testing` can replace them.
"""

import contextlib
import os
import random
import time
from collections.abc import Iterator
from typing import Any

import trio

MOCK_CLOCK_PATIENCE = 1.0


class Sources:
    is_virtual = False  # whether `now` follows a clock that jumps

    def __init__(self) -> None:
        self._busy = 0
        self._threshold = 0.0

    now = staticmethod(time.time)  # for labels only: durations use Trio's clock

    def new_id(self) -> str:
        return os.urandom(12).hex()

    def random(self) -> float:
        return random.random()

    @contextlib.contextmanager
    def real_work(self) -> Iterator[None]:
        """Mark a wait for a thread or a process, which a mock clock would mistake for idleness.

        Trio's `MockClock` then waits a real second before it jumps to the next deadline.
        """
        clock: Any = trio.lowlevel.current_clock()
        if not hasattr(clock, "autojump_threshold"):
            yield
            return
        if not self._busy:
            self._threshold = clock.autojump_threshold
            clock.autojump_threshold = max(self._threshold, MOCK_CLOCK_PATIENCE)
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            if not self._busy:
                clock.autojump_threshold = self._threshold


SOURCES = trio.lowlevel.RunVar[Sources]("trio_agent.sources")


def current_timestamp() -> float:
    """Now, in seconds since the epoch, to compare with `run.wake_at` or `store.list(due_by=)`.

    This is `time.time()`, except under a seeded clock, whose virtual time it follows.
    """
    return current_sources().now() if trio.lowlevel.in_trio_run() else time.time()


def current_sources() -> Sources:
    try:
        return SOURCES.get()
    except LookupError:
        SOURCES.set(sources := Sources())
        return sources
    except RuntimeError:
        raise RuntimeError(
            "agents run on Trio: use trio.run or, from asyncio or a notebook, "
            "trio_agent.integrations.asyncio.Bridge"
        ) from None
