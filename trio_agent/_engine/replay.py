"""Gives a durable tool its results in the order that they first came.

When a tool is entered again, the results of all its finished calls are ready at once. If each were
returned as soon as it was asked for, the tool's parallel tasks would interleave in a new way: a
race could have another winner, and changes of state could come in another order. So each task
waits until the results that came before its own have been given out.
"""

import bisect
import math
from collections import deque
from collections.abc import Iterable

import attrs
import trio

from .._core.record import CallRecord

# A task that has just been started, or handed a result, takes a few turns of Trio's scheduler to
# reach its next call. After this many turns in which nothing happens, no such task is left.
QUIET_TICKS = 8


@attrs.frozen(eq=False)
class _Waiter:
    order: float
    lot: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)


class ResultOrder:
    """`calls` are those that the tool made before this entry into it."""

    def __init__(self, calls: Iterable[CallRecord]) -> None:
        self._to_give = deque(sorted(call.end_order for call in calls if call.closed))
        self._waiters: list[_Waiter] = []  # in order. All but the first are parked.

    @property
    def is_replaying(self) -> bool:
        return bool(self._to_give or self._waiters)

    async def wait_turn(self, call: CallRecord) -> None:
        """Wait for the calls that ended before `call`. An open call comes after all of them.

        A result that the tool does not ask for soon is passed over, since it may never ask.
        """
        me = _Waiter(call.end_order if call.closed else math.inf)
        bisect.insort(self._waiters, me, key=lambda waiter: waiter.order)
        try:
            quiet = 0
            while quiet < QUIET_TICKS:
                await trio.lowlevel.checkpoint()
                quiet += 1
                if self._waiters[0] is not me:
                    await me.lot.park()
                    quiet = 0
                elif not self._to_give or self._to_give[0] >= me.order:
                    break
            while self._to_give and self._to_give[0] <= me.order:
                self._to_give.popleft()
        finally:
            self._waiters.remove(me)
            if self._waiters:
                self._waiters[0].lot.unpark()
