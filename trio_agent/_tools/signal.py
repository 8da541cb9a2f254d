"""`context.signal`: a call's cancel scope, as seen from code that cannot await.

A cancel scope cannot say whether its own deadline or an enclosing scope came first, and it does
nothing to a thread or to a loop with no awaits. The signal covers both: it remembers the first
cause of the cancellation, and it can be polled from anywhere.
"""

import math
import threading
from collections.abc import Callable
from typing import Literal

import trio

from .._core.errors import ToolCancelled
from .callbacks import is_async

CancelReason = Literal["timeout", "sibling_failed", "cancelled"]
"""Why a call was cancelled."""


class CancelSignal:
    """Says whether a call has been cancelled, and why. It is safe to use from the tool's thread.

    An `await` in a tool is cancelled without this. It is for threads, for loops with no awaits,
    and for cleanup that depends on the cause.
    """

    __slots__ = (
        "_alarm", "_callbacks", "_clock", "_deadline", "_errors", "_event", "_finished", "_live",
        "_nursery", "_observed", "_outer_deadline", "_reason", "_scope", "_task", "_thread",
        "_token",
    )  # fmt: skip
    _clock: trio.abc.Clock
    _nursery: trio.Nursery
    _task: trio.lowlevel.Task
    _thread: int
    _token: trio.lowlevel.TrioToken

    def __init__(self) -> None:
        self._reason: CancelReason | None = None
        self._observed = False  # the tool has been shown the cancellation
        self._live = False  # the tool is running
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
    def reason(self) -> CancelReason | None:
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
        """Stop the tool here if its call has been cancelled.

        Raises:
            ToolCancelled: It has been. Let this propagate, like `trio.Cancelled`.
        """
        if reason := self.reason:
            raise ToolCancelled(reason)

    def on_cancel(self, fn: Callable[[], object]) -> None:
        """Call `fn` once when the call is cancelled, or now if it already has been.

        Args:
            fn: A plain function that interrupts something which blocks. It runs on Trio's
                thread, so it must be quick. If it raises, the call fails.
        """
        if not callable(fn) or is_async(fn):
            raise TypeError("on_cancel takes a plain function; for async cleanup use context.defer")
        self._callbacks.append(fn)
        if self._poll():
            self._run_callbacks()
        elif self._live and threading.get_ident() == self._thread:
            self._set_alarm()
        elif self._live:
            self._token.run_sync_soon(self._set_alarm)

    async def wait(self) -> None:
        """Wait until the call is cancelled. If the call ends without that, this never returns."""
        if self._event is None:
            self._event = trio.Event()
            self.on_cancel(self._event.set)
        await self._event.wait()

    def _poll(self) -> CancelReason | None:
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
        """Run the callbacks at the deadline, even if the tool has shielded itself."""
        if self._live and self._alarm is None and self._deadline < math.inf:
            self._alarm = trio.CancelScope()
            self._nursery.start_soon(self._ring, self._alarm)

    async def _ring(self, alarm: trio.CancelScope) -> None:
        with alarm:
            await trio.sleep_until(self._deadline)
            self._poll()
            self._run_callbacks()

    def _in_own_task(self) -> bool:
        return trio.lowlevel.in_trio_task() and trio.lowlevel.current_task() is self._task


class SignalSource(CancelSignal):
    """The engine's side of a signal. Nothing here counts as the tool having seen it."""

    __slots__ = ()

    @property
    def cause(self) -> CancelReason | None:
        return self._poll()

    @property
    def observed(self) -> bool:
        return self._observed

    @property
    def live(self) -> bool:
        return self._live

    @property
    def deadline(self) -> float:
        return self._deadline

    @property
    def token(self) -> trio.lowlevel.TrioToken | None:
        """The way into Trio, if the caller is another thread of a call that has started."""
        started = self._live or self._finished
        return self._token if started and threading.get_ident() != self._thread else None

    def new_scope(self) -> trio.CancelScope:
        """A scope for waiting to start, which `cancel` cancels."""
        self._scope = trio.CancelScope()
        return self._scope

    def start(self, scope: trio.CancelScope, nursery: trio.Nursery, outer_deadline: float) -> None:
        """The tool is about to run in `scope`, which has been entered and holds its timeout."""
        self._clock = trio.lowlevel.current_clock()
        self._token = trio.lowlevel.current_trio_token()
        self._task = trio.lowlevel.current_task()
        self._thread = threading.get_ident()
        self._nursery = nursery
        self._deadline, self._outer_deadline = scope.deadline, outer_deadline
        self._scope, self._live = scope, True

    def note(self, reason: CancelReason) -> None:
        """Fix the cause, unless there was an earlier one. This runs none of the tool's code."""
        if not self._finished and self._poll() is None:
            self._reason = reason

    def cancel(self, reason: CancelReason) -> None:
        if self._finished:
            return
        self.note(reason)
        if self._scope is not None:
            self._scope.cancel()
        self._run_callbacks()

    def drop_callbacks(self) -> None:
        self._callbacks.clear()

    def finish(self) -> list[BaseException]:
        """The tool has stopped, so the cause is final. Returns what the callbacks raised."""
        if self._poll():
            self._run_callbacks()
        self._live, self._finished = False, True
        self._callbacks.clear()
        if self._alarm is not None:
            self._alarm.cancel()
        errors, self._errors = self._errors, []
        return errors


@trio.lowlevel.enable_ki_protection
async def watch_for_cancellation(until: trio.CancelScope, fn: Callable[[], None]) -> None:
    """Call `fn` at the very moment that an enclosing scope is cancelled. Cancel `until` to stop.

    A task that only caught `Cancelled` could be too late, since Trio may run the other cancelled
    tasks first. It calls a waiting task's `abort` function at once.
    """

    def abort(_raise_cancel: object) -> trio.lowlevel.Abort:
        if not until.cancel_called:
            fn()
        return trio.lowlevel.Abort.SUCCEEDED

    with until:
        await trio.lowlevel.wait_task_rescheduled(abort)
