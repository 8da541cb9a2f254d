"""Delivers events to `on_event`: one at a time, in order, and without holding up a tool."""

import inspect
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable

import trio

from .._core.errors import ungroup
from .._core.events import Event

OnEvent = Callable[[Event], object]
"""A plain or async function that is given each event."""

GRACE = 5.0  # seconds that the application's code gets to finish, once its run is cancelled


class Listener:
    """A plain handler is called on the spot. An async one is awaited in a task of its own."""

    def __init__(
        self, handler: OnEvent, nursery: trio.Nursery, on_error: Callable[[BaseException], None]
    ) -> None:
        self.busy = False
        self._handler: OnEvent | None = handler
        self._nursery = nursery
        self._on_error = on_error
        self._backlog: OrderedDict[int, Event] = OrderedDict()  # by `seq`
        self._idle = trio.lowlevel.ParkingLot()
        self._scope: trio.CancelScope | None = None
        self._deadline = math.inf

    def deliver(self, event: Event) -> None:
        if self.busy:
            self._backlog[event.seq] = event
            return
        self.busy = True
        if (waiting := self._call(event) or self._call_until_one_waits()) is None:
            self.busy = False
        else:
            self._nursery.start_soon(self._pump, waiting, name="on_event")

    def drop(self, seq: int) -> None:
        """Leave an event out, if it has not been delivered yet."""
        self._backlog.pop(seq, None)

    async def catch_up(self) -> None:
        while self.busy:
            await self._idle.park()

    def hurry(self) -> None:
        """The run was cancelled: the handler has `GRACE` seconds for all that is left."""
        self._deadline = min(self._deadline, trio.current_time() + GRACE)
        if self._scope is not None:
            self._scope.deadline = self._deadline

    def _call(self, event: Event) -> Awaitable[object] | None:
        try:
            result = None if self._handler is None else self._handler(event)
        except BaseException as error:
            self._give_up(error)
            return None
        return result if result is not None and inspect.isawaitable(result) else None

    def _call_until_one_waits(self) -> Awaitable[object] | None:
        while self._backlog:
            if (waiting := self._call(self._backlog.popitem(last=False)[1])) is not None:
                return waiting
        return None

    @trio.lowlevel.enable_ki_protection
    async def _pump(self, waiting: Awaitable[object] | None) -> None:
        while waiting is not None:
            try:
                # Shielded, so that a cancelled run's last events arrive. `hurry` sets the deadline.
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
        self._on_error(error)
