"""Driving generator tools: each value is progress, until `Final`."""

import contextlib
import math
from collections.abc import Generator
from types import AsyncGeneratorType
from typing import Any

import trio

from .context import ToolContext
from .definition import Final
from .signal import SignalSource

# A generator that never awaits lets the collector and other tasks run after this many values, or
# this many seconds, whichever comes first.
_BATCH, _SLICE = 64, 0.001


class Yields:
    """Runs one generator to its end, and sorts what it yields into progress and a result."""

    def __init__(self, context: ToolContext[Any], signal: SignalSource) -> None:
        self._context = context
        self._signal = signal
        self._clock = trio.lowlevel.current_clock()
        self._count = 0
        self.final: Final[Any] | None = None
        self._seen_cancelled = False
        self._batch_ends = -math.inf

    async def drive_async(self, generator: "AsyncGeneratorType[Any, None]") -> Any:
        # The generator may be inside its own cancel scope or nursery at a yield. So this task
        # alone advances and closes it, and what is raised between two yields is raised inside it.
        problem: BaseException | None = None
        while True:
            try:
                value = await (anext(generator) if problem is None else generator.athrow(problem))
                while True:
                    if self._take(value) and self._needs_a_break():
                        await self._take_a_break()
                    value = await anext(generator)
            except StopAsyncIteration:
                break
            except BaseException as error:  # Ctrl-C too, which can come at any line
                if generator.ag_frame is None:
                    raise
                problem = error
        return self._result()

    def drive(self, generator: Generator[Any, None, Any]) -> Any:
        with contextlib.closing(generator):
            while True:
                try:
                    value = next(generator)
                except StopIteration as stop:
                    returned = stop.value
                    return self._result() if self.final or returned is None else returned
                if self._take(value) and self._overdue():
                    self._signal.raise_if_cancelled()

    def _needs_a_break(self) -> bool:
        self._count += 1
        return (
            not self._count % _BATCH
            or self._clock.current_time() >= self._batch_ends
            or self._signal.cause is not None
        )

    async def _take_a_break(self) -> None:
        await trio.lowlevel.cancel_shielded_checkpoint()
        self._batch_ends = self._clock.current_time() + _SLICE
        if self._overdue():
            await trio.lowlevel.checkpoint()

    def _overdue(self) -> bool:
        """Whether to interrupt a generator that yields on after being cancelled.

        The first yield is let through, since the result may be all that is left.
        """
        overdue = self._seen_cancelled
        self._seen_cancelled = self._signal.cause is not None
        return overdue

    def _take(self, value: Any) -> bool:
        """Deal with one value, and return whether it was progress."""
        if not isinstance(value, Final):
            self._context.emit_progress(value)
            return True
        if self.final is not None:
            raise RuntimeError("the generator yielded Final twice")
        self.final = value
        return False

    def _result(self) -> Any:
        if self.final is None:
            raise RuntimeError("the generator ended without a result: `yield Final(result)`")
        return self.final.value
