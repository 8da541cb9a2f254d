"""`context.signal`: a call's cancel scope, as seen from code that cannot await."""

import math
import threading
from collections.abc import Callable
from typing import Literal

import trio

from .._core.errors import ToolCancelled
from .callbacks import is_async

Reason = Literal["timeout", "sibling_failed", "cancelled"]


class CancelSignal:
    """Says whether a call has been cancelled, and why. Safe to use from the tool's thread.

    An `await` in a tool is cancelled without it. It is for threads, loops with no awaits,
    and cleanup that depends on the cause.
    """

    __slots__ = (
        "_alarm", "_callbacks", "_clock", "_deadline", "_errors", "_event", "_finished", "_live",
        "_nursery", "_observed", "_outer_deadline", "_reason", "_scope", "_task", "_thread",
        "_token",
    )  # fmt: skip

    def __init__(self) -> None:
        self._reason: Reason | None = None
        self._observed = False  # the tool has been shown the cancellation
        self._live = False  # between `_start` and `_finish`
        self._finished = False
        self._deadline = self._outer_deadline = math.inf
        self._scope: trio.CancelScope | None = None
        self._alarm: trio.CancelScope | None = None
        self._event: trio.Event | None = None
        self._callbacks: list[Callable[[], object]] = []
        self._errors: list[BaseException] = []

    def __repr__(self) -> str:
        return f"<CancelSignal reason={self._reason!r}>"

    @property
    def reason(self) -> Reason | None:
        """`None`, or the first cause: `"timeout"`, `"sibling_failed"` or `"cancelled"`."""
        if reason := self._poll():
            self._observed = True
        return reason

    @property
    def cancelled(self) -> bool:
        """Whether the call has been cancelled."""
        return self.reason is not None

    @property
    def remaining(self) -> float:
        """Seconds until the nearest deadline, enclosing ones included; `inf` if there is none."""
        if self._poll():
            return 0.0
        if not self._live:
            return math.inf
        outer = trio.current_effective_deadline() if self._in_own_task() else self._outer_deadline
        return max(0.0, min(self._deadline, outer) - self._clock.current_time())

    def raise_if_cancelled(self) -> None:
        """Raise `ToolCancelled` if the call has been cancelled."""
        if reason := self.reason:
            raise ToolCancelled(reason)

    def on_cancel(self, fn: Callable[[], object]) -> None:
        """Call the plain function `fn` once on cancellation, or now if that has happened.

        Use it to interrupt something that blocks. It runs on Trio's thread, so it must be quick.
        If it raises, the call fails.
        """
        if not callable(fn) or is_async(fn):
            raise TypeError("on_cancel takes a plain function; for async cleanup use context.defer")
        self._callbacks.append(fn)
        if self._poll():
            self._run_callbacks()
        elif self._live:
            self._on_loop(self._set_alarm)

    async def wait(self) -> None:
        """Wait until the call is cancelled. If it ends without that, this waits for ever."""
        if self._event is None:
            self._event = trio.Event()
            self.on_cancel(self._event.set)
        await self._event.wait()

    def _start(self, timeout: float | None, nursery: trio.Nursery) -> trio.CancelScope:
        """Start the clock, and return the scope to run the tool in."""
        self._clock = trio.lowlevel.current_clock()
        self._token = trio.lowlevel.current_trio_token()
        self._task = trio.lowlevel.current_task()
        self._thread = threading.get_ident()
        self._nursery = nursery
        self._outer_deadline = trio.current_effective_deadline()
        if timeout is not None:
            self._deadline = self._clock.current_time() + timeout
        self._live = True
        return self._new_scope()

    def _new_scope(self) -> trio.CancelScope:
        self._scope = trio.CancelScope(deadline=-math.inf if self._reason else self._deadline)
        return self._scope

    def _finish(self) -> Reason | None:
        """Stop the clock: the reason can no longer change."""
        if self._poll():
            self._run_callbacks()
        self._live, self._finished = False, True
        self._callbacks.clear()
        if self._alarm is not None:
            self._alarm.cancel()
        return self._reason

    def _poll(self) -> Reason | None:
        # Trio looks at deadlines between tasks, so a loop with no awaits has to look for itself.
        if self._reason is None and self._live:
            now = self._clock.current_time()
            if (
                self._outer_deadline < self._deadline
                and now >= self._outer_deadline
                and self._in_own_task()
                and trio.current_effective_deadline() <= now  # it may have been moved since
            ):
                self._reason = "cancelled"
            elif now >= self._deadline:
                self._reason = "timeout"
        return self._reason

    def _note(self, reason: Reason) -> None:
        """Fix the cause, unless there was an earlier one. Runs none of the tool's code."""
        if not self._finished and self._poll() is None:
            self._reason = reason

    def _cancel(self, reason: Reason) -> None:
        if self._finished:
            return
        self._note(reason)
        if self._scope is not None:
            self._scope.cancel()
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        while True:
            try:
                fn = self._callbacks.pop(0)  # atomic, so two threads never both call it
            except IndexError:
                return
            self._observed = True
            try:
                fn()
            except BaseException as error:
                self._errors.append(error)

    def _set_alarm(self) -> None:
        if self._live and self._alarm is None and self._deadline < math.inf:
            self._alarm = trio.CancelScope()
            self._nursery.start_soon(self._ring, self._alarm)

    async def _ring(self, alarm: trio.CancelScope) -> None:
        with alarm:
            await trio.sleep_until(self._deadline)
            self._cancel("timeout")

    def _on_trio_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def _in_own_task(self) -> bool:
        return trio.lowlevel.in_trio_task() and trio.lowlevel.current_task() is self._task

    def _on_loop(self, fn: Callable[..., object], *args: object) -> None:
        if self._on_trio_thread():
            fn(*args)
        else:
            self._token.run_sync_soon(fn, *args)
