"""Delivering events to `on_event`: one at a time, in order, without holding up a tool."""

import inspect
import math
from collections import deque
from collections.abc import Awaitable, Callable

import trio

from .._core.errors import ungroup
from .._core.events import Event

OnEvent = Callable[[Event], object]

GRACE = 5.0


class Listener:
    """A plain handler is called on the spot; an async one, from a task of `nursery`."""

    nursery: trio.Nursery
    on_error: Callable[[BaseException], None]

    def __init__(self, handler: OnEvent) -> None:
        if not callable(handler):
            raise TypeError(f"on_event must be a function, not {type(handler).__name__}")
        self._handler: OnEvent | None = handler
        self._backlog: deque[Event] = deque()
        self._idle = trio.lowlevel.ParkingLot()
        self._scope: trio.CancelScope | None = None
        self._deadline = math.inf
        self.busy = False

    def deliver(self, event: Event) -> None:
        self._backlog.append(event)
        if self.busy:
            return
        self.busy = True
        if (waiting := self._call_until_one_waits()) is None:
            self.busy = False
        else:
            self.nursery.start_soon(self._pump, waiting, name="on_event")

    async def catch_up(self) -> None:
        while self.busy:
            await self._idle.park()

    def hurry(self) -> None:
        """The run was cancelled: the handler has `GRACE` seconds for all that is left."""
        self._deadline = min(self._deadline, trio.current_time() + GRACE)
        if self._scope is not None:
            self._scope.deadline = self._deadline

    def _call_until_one_waits(self) -> Awaitable[object] | None:
        while self._backlog:
            event = self._backlog.popleft()
            try:
                result = None if self._handler is None else self._handler(event)
            except BaseException as error:
                self._give_up(error)
            else:
                if result is not None and inspect.isawaitable(result):
                    return result
        return None

    @trio.lowlevel.enable_ki_protection
    async def _pump(self, waiting: Awaitable[object] | None) -> None:
        while waiting is not None:
            try:
                # Shielded, so that a cancelled run's last events arrive. See `hurry`.
                with trio.CancelScope(shield=True, deadline=self._deadline) as self._scope:
                    while waiting is not None:
                        await waiting
                        waiting = self._call_until_one_waits()
            except BaseException as error:
                self._give_up(ungroup(error))
            if waiting is not None:
                waiting = self._call_until_one_waits()
        self._scope, self.busy = None, False
        self._idle.unpark_all()

    def _give_up(self, error: BaseException) -> None:
        self._handler = None
        self.on_error(error)
