"""Gives a durable tool its results in the order that they first came.

When a tool is entered again, the results of all its finished calls are ready at once. If each were
returned as soon as it was asked for, the tool's parallel tasks would interleave in a new way: a
race could have another winner, and changes of state could come in another order. So each task
waits until the results that came before its own have been given out.

Waits that came due during a pause follow, in the order that they did so, however late the run woke.
"""

import bisect
from collections import deque
from collections.abc import Iterable, Mapping

import attrs
import trio

from .._core.record import CallRecord

# A task that has just been started, or handed a result, takes a few turns of Trio's scheduler to
# reach its next call. After this many turns in which nothing happens, no such task is left.
QUIET_TICKS = 8


_ENDED, _DUE, _OPEN = range(3)
Position = tuple[int, float]


@attrs.frozen(eq=False)
class _Waiter:
    position: Position
    lot: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)


class ResultOrder:
    """`calls` are those that the tool made before this entry into it. `due` has the time at which
    each of its waits came due, by key."""

    def __init__(self, calls: Iterable[CallRecord], due: Mapping[str, float]) -> None:
        self._due = due
        self._to_give = deque(sorted(p for p in map(self._position, calls) if p[0] != _OPEN))
        self._waiters: list[_Waiter] = []  # in order. All but the first are parked.

    @property
    def is_replaying(self) -> bool:
        return bool(self._to_give or self._waiters)

    async def wait_turn(self, call: CallRecord, least_ticks: int = 1) -> None:
        """Wait for the results that come before `call`'s, and then for `least_ticks`.

        A result that the tool does not ask for soon is passed over, since it may never ask.
        """
        me = _Waiter(self._position(call))
        bisect.insort(self._waiters, me, key=lambda waiter: waiter.position)
        try:
            ticks = 0
            while ticks < (QUIET_TICKS if self._is_behind_a_result(me) else least_ticks):
                await trio.lowlevel.checkpoint()
                ticks += 1
                if self._waiters[0] is not me:
                    await me.lot.park()
                    ticks = 0
            while self._is_behind_a_result(me):
                self._to_give.popleft()
            if self._to_give and self._to_give[0] == me.position:
                self._to_give.popleft()
        finally:
            self._waiters.remove(me)
            if self._waiters:
                self._waiters[0].lot.unpark()

    def _is_behind_a_result(self, waiter: _Waiter) -> bool:
        return bool(self._to_give) and self._to_give[0] < waiter.position

    def _position(self, call: CallRecord) -> Position:
        if call.closed:
            return _ENDED, call.end_order
        return (_DUE, self._due[call.call.id]) if call.call.id in self._due else (_OPEN, 0)
